"""The cores whose state is kept once a sequence learn from just what they would with it kept at every step."""

from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import StopAt, built, checkpoint_of, same_weights, small
from simulators import IsaacLab

from lightrl import Env
from lightrl.algorithms import A3C, DQN, IMPALA, LESSON, PPO, SAC
from lightrl.collect.source import WorkerSpec
from lightrl.collect.tensor_collector import open_collector
from lightrl.networks import CoreInput, CoreSizes, Transformer
from lightrl.networks.mingru import linear_recurrence
from lightrl.replay import ReplayBuffer, Storage, UniformSampler
from lightrl.runtime import noise

CORES, SHORT = ["transformer", "mingru"], Env("CartPole-v1", max_episode_steps=13)


def rollouts(algorithm, env, count, large):
    built(algorithm, env).policy.trunk.core.has_large_state = large
    noise.seed(0)
    collector = open_collector(
        algorithm.policy, algorithm.rollout_plan(), WorkerSpec(env, 0, 3, 0, 0, torch.device("cpu"))
    )
    with closing(collector):
        return [collector.rollout() for _ in range(count)]


@pytest.mark.parametrize("env", [SHORT, Env(IsaacLab, limit=13)])
@pytest.mark.parametrize("core", CORES)
def test_ppos_first_ratio_is_one_and_its_targets_are_the_same(core, env):
    algorithm, targets = small(PPO, core=core, rollout_steps=24, sequence_length=6, epochs=1), []
    for large in (False, True):
        batch = rollouts(algorithm, env, 2, large)[1]
        algorithm.add_targets(batch, algorithm.critic(algorithm.features(batch)).squeeze(-1).detach())
        targets.append(batch["value_target"])
    torch.testing.assert_close(*targets, atol=1e-4, rtol=1e-4)
    assert "state" not in batch and batch["state_pieces"][0, :6].numel() < algorithm.policy.state_size + 6
    for minibatch in algorithm.minibatches(batch):
        torch.testing.assert_close(algorithm.evaluate_actions(minibatch)[1]["log_prob"], minibatch["action_log_prob"])


@pytest.mark.parametrize("core", CORES)
def test_a_sample_holds_the_drawn_step_and_starts_from_the_actors_state(core):
    algorithm, buffers = small(DQN, core=core, rollout_steps=6, burn_in=2), []
    for large in (False, True):
        buffers.append(replay := ReplayBuffer(Storage(3 * 27, 3), UniformSampler(), algorithm.sample_plan))
        for rollout in rollouts(algorithm, SHORT, 7, large):
            replay.add(rollout)
    sample = replay.gather(slots := replay.storage.held_slots())
    real = sample["weight"][:, 0].numpy() > 0
    is_drawn = (sample["observation"] == torch.tensor(replay.storage.read("observation", slots))[:, None]).all(-1)
    assert 72 <= real.sum() < 81 and is_drawn.any(1).all()
    starts = replay.storage.later(slots, -is_drawn.int().argmax(1).numpy())
    ours, theirs = (algorithm.features(each[real]) for each in (sample, buffers[0].gather(starts)))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(PPO, {}), (IMPALA, {}), (A3C, {"update_at_episode_end": True}), (LESSON, {"prioritized": True}), (SAC, {})],
)
def test_it_resumes_exactly(engine, method, settings):
    env = Env("Pendulum-v1", max_episode_steps=13) if method is SAC else SHORT
    settings = settings | ({"updates_per_frame": 0.05} if method in (SAC, LESSON) else {})
    whole, stopped = (engine(160, num_envs=2, workers=0) for _ in range(2))
    whole.fit(small(method, core="transformer", **settings), env)
    stopped.replace(callbacks=[StopAt(96)]).fit(small(method, core="transformer", **settings), env)
    assert stopped.fit(small(method, core="transformer", **settings), env, resume="auto")["updates"]
    assert same_weights(*(checkpoint_of(each.out)["state_dict"] for each in (whole, stopped)))


def test_the_transformer_sees_as_far_as_its_windows_and_no_further():
    core, x = Transformer(CoreSizes(3, 0, 3, 8), layers=2, window=3), torch.randn(1, 12, 3, requires_grad=True)
    outputs, _ = core(
        CoreInput(x, x[..., :0], torch.zeros(1, 12, dtype=torch.bool), x), torch.zeros(1, sum(core.widths))
    )
    outputs[0, 9].square().sum().backward()
    assert x.grad[0].any(1).nonzero().flatten().tolist() == list(range(3, 10))


def test_the_scan_is_the_recurrence():
    (decay, drive), hidden = torch.rand(2, 2, 11, 3), torch.randn(2, 3)
    found = linear_recurrence(decay, drive, hidden)
    for step in range(11):
        hidden = decay[:, step] * hidden + drive[:, step]
        assert np.allclose(found[:, step], hidden, atol=1e-5)


@pytest.mark.parametrize("core", CORES)
def test_next_features_are_those_of_the_following_step_or_of_an_episodes_last_observation(core):
    algorithm, found = small(PPO, core=core, rollout_steps=24, sequence_length=6), []
    for large in (False, True):
        batch = rollouts(algorithm, SHORT, 2, large)[1]
        found.append(algorithm.next_features(batch))
        goes_on = ~batch["next", "done"][:, :-1]
        following = algorithm.features(batch)[:, 1:]
        torch.testing.assert_close(found[-1][:, :-1][goes_on], following[goes_on], atol=1e-4, rtol=1e-4)
        assert not torch.allclose(found[-1][:, :-1][~goes_on], following[~goes_on], atol=1e-2)
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
