"""Environments that give tensors."""

import gymnasium as gym
import pytest
import torch
from helpers import StopAt, Witness, built, checkpoint_of, collector_for, same_weights, small
from simulators import DIALECTS, IsaacLab, NextStep, RslRl, SameStep, TorchRL
from torchrl.envs import InitTracker, TransformedEnv

from lightrl import Callback, Env, RunError, load_policy
from lightrl.algorithms import CEM, DQN, IMPALA, PPO, SAC, TD3
from lightrl.collect.collector import ArrayCollector, RolloutPlan
from lightrl.collect.source import Placement
from lightrl.collect.tensor_collector import open_collector
from lightrl.envs import simulators
from lightrl.envs.diagnose import diagnose
from lightrl.envs.spaces import named_leaves
from lightrl.policies import PolicyModule, StochasticPolicy
from lightrl.replay import ReplayBuffer, SamplePlan, Storage, UniformSampler
from lightrl.runtime import noise


@pytest.fixture(autouse=True)
def _closed():
    yield
    simulators.close_all()


class Pushing(StochasticPolicy):
    def choose(self, features, mask, explore):
        return (features[..., 2:] / 4).tanh(), {}


class Scripted(PPO):
    def make_policy(self, spaces, trunk, head):
        return Pushing(spaces, trunk, head)


def collect(algorithm, env, steps, kind=open_collector):
    policy, placement = built(algorithm, env).policy, Placement(env, 0, 1, 3, 3, torch.device("cpu"))
    noise.seed(0)
    collector = kind(policy, RolloutPlan(steps, 0.9, info_keys=("cost",)), placement)
    return collector.rollout(), collector.episodes


def leaf(observation):
    return next(iter(named_leaves(observation).values()))


@pytest.mark.parametrize("dialect", DIALECTS[1:])
def test_every_dialect_stores_the_same_transitions(dialect):
    def stored(dialect):
        steps = 14 if dialect is NextStep else 12
        batch, episodes = collect(Scripted(normalize_observations=False), Env(dialect, num_envs=3, limit=5), steps)
        return batch[batch["weight"] > 0], [each[:2] for each in episodes]

    (ours, episodes), (reference, expected) = stored(dialect), stored(SameStep)
    assert len(ours) == 36 and len(episodes) == 6 and episodes == expected
    for key in ("action", "is_init", ("next", "reward"), ("next", "truncated"), ("next", "info", "cost")):
        assert torch.equal(ours[key], reference[key]), key
    lost, seen = ours["next", "lost"], leaf(ours["observation"])
    assert torch.equal(seen, reference["observation"]) and not ours["next", "terminated"].any()
    assert torch.equal(lost, ours["next", "truncated"] & (dialect in (IsaacLab, RslRl)))
    assert torch.equal(leaf(ours["next", "observation"]), seen.where(lost[:, None], reference["next", "observation"]))


@pytest.mark.parametrize("settings", [{}, {"core": "gru", "frame_stack": 2, "time_aware": True}])
def test_a_rollout_is_that_of_the_collector_of_arrays(settings):
    algorithm, env = small(PPO, **settings), Env(SameStep, num_envs=3, limit=5)
    (ours, episodes), (theirs, expected) = (
        collect(algorithm, env, 12, kind) for kind in (open_collector, ArrayCollector)
    )
    for key, values in theirs.items(True, True):
        torch.testing.assert_close(ours[key], values, msg=str(key), atol=1e-5, rtol=1e-5)
    assert [each.metrics for each in episodes] == [each.metrics for each in expected] and "success" in episodes[
        0
    ].metrics


def test_a_lost_end_bootstraps_from_its_own_step_and_replay_leaves_it_out():
    algorithm = small(PPO, core="lstm", frame_stack=2)
    batch, _ = collect(algorithm, Env(IsaacLab, num_envs=1, limit=5), 12)
    value, lost = algorithm.critic(algorithm.features(batch)).squeeze(-1).detach(), batch["next", "lost"]
    torch.testing.assert_close(algorithm.next_values(batch["next"], value)[lost], value[lost])
    replay = ReplayBuffer(Storage(12, 1), UniformSampler(), SamplePlan(0.5, n_step=3))
    replay.add(batch.exclude("state", "feedback"))
    sample = replay.gather(torch.arange(5).numpy())
    assert sample["weight"].flatten().tolist() == [1, 1, 1, 1, 0]
    assert sample["next", "discount"].flatten().tolist()[:4] == [0.125, 0.125, 0.25, 0.5]


class Only(RslRl):
    made = 0
    seed = None

    def __init__(self):
        Only.made += 1
        assert Only.made == 1, "There can be only one"
        super().__init__(6, limit=7)


def test_one_simulator_serves_training_evaluation_and_later_calls(engine, monkeypatch):
    class Heavier(Callback):
        def on_start(self, run):
            run.envs.set_attr("gravity", 20.0)

        def on_evaluation(self, run, results):
            assert run.envs.get_attr("gravity") == [20.0]

    used, move = [], Only.move
    monkeypatch.setattr(Only, "made", 0)
    monkeypatch.setattr(Only, "move", lambda self, action: used.append(self.gravity) or move(self, action))
    algorithm, witness = small(PPO, rollout_steps=10), Witness()
    trainer = engine(180, eval_every=60, eval_episodes=9, callbacks=[witness, Heavier()])
    trainer.fit(algorithm, Only)
    assert Only.made == 1 and used.count(10.0) == 3 * 15 and used[0] == 20
    assert {each.length for each in witness.episodes} == {7} and witness.rollouts[1]["is_init"][:, 0].all()
    assert [(each["episodes"], each["length_mean"]) for _, each in witness.evaluations] == [(9, 7)] * 3
    with pytest.warns(UserWarning, match="the earlier one is used"):
        assert trainer.evaluate(algorithm, Only)["length_mean"] == 7


@pytest.mark.parametrize(
    ("method", "dialect", "settings", "run"),
    [
        (PPO, RslRl, {"core": "lstm", "desired_kl": 0.01}, {"eval_every": 128, "eval_episodes": 2}),
        (SAC, IsaacLab, {"n_step": 2, "updates_per_frame": 0.1, "action_bound": 2}, {}),
        (TD3, TorchRL, {"updates_per_frame": 0.1, "frame_stack": 2}, {}),
        (IMPALA, NextStep, {}, {"workers": 2, "asynchronous": False}),
    ],
)
def test_it_resumes_exactly(engine, method, dialect, settings, run):
    whole, stopped, env = engine(320, num_envs=4, **run), engine(320, num_envs=4, **run), Env(dialect, limit=11)
    whole.fit(small(method, **settings), env)
    stopped.replace(callbacks=[StopAt(128)]).fit(small(method, **settings), env)
    stopped.fit(small(method, **settings), env, resume="auto")
    assert same_weights(*(checkpoint_of(each.out)["state_dict"] for each in (whole, stopped)))
    assert load_policy(whole.out).spaces.actions.bounded == (method is not PPO)


def test_ppo_solves_it_without_final_observations(engine):
    algorithm = PPO(gamma=0.9, lr=2e-3, rollout_steps=16, batch_size=1024, epochs=6)
    trainer = engine(200_000, num_envs=256, eval_episodes=64)
    trainer.fit(algorithm, RslRl)
    assert trainer.evaluate(algorithm, RslRl)["return_mean"] > -300  # random play gets -1,200


@pytest.mark.parametrize("algorithm", [small(DQN, exploration="epsilon_z"), CEM(population=4)])
def test_gymnasiums_own_conversion_to_torch(engine, algorithm):
    def make(num_envs):
        return ToTorch(gym.make_vec("CartPole-v1", num_envs, "sync"))

    summary = engine(200, eval_every=200, eval_episodes=2).fit(algorithm, make)
    assert algorithm.spaces.on_device and summary["evaluation"]["length_mean"] == summary["evaluation"]["return_mean"]


class ToTorch(gym.vector.VectorWrapper):
    def reset(self, **given):
        return torch.tensor(self.env.reset(**given)[0]), {}

    def step(self, actions):
        return *map(torch.tensor, self.env.step(actions.numpy())[:4]), {}


def test_a_nan_is_named(engine):
    class Breaking(SameStep):
        def move(self, action):
            self.spin[2] /= self.episode_length_buf[2] < 3
            self.spin[2] *= self.spin[2].isfinite()
            return super().move(action)

    with pytest.raises(RunError, match=r"\(environment 2\) gave a NaN or infinite observation at its step 4"):
        engine(200).fit(small(PPO), Breaking)


@pytest.mark.parametrize("dialect", [RslRl, NextStep])
def test_check_understands_them(dialect):
    report = diagnose(Env(dialect, limit=5))
    assert not report.problems and set(report.lengths) == {5} and report.spaces.on_device


def test_torchrl_rolls_a_policy_out_as_act_does():
    policy, env = collector_for(small(PPO, core="lstm"), "Pendulum-v1", 1, 1).policy, TorchRL(2)
    env.set_seed(0)
    rollout = TransformedEnv(env, InitTracker()).rollout(5, PolicyModule(policy))[1]
    rewards = [0.0, *rollout["next", "reward"].flatten().tolist()]
    actions = [
        policy.act(seen.numpy(), reward).item() for seen, reward in zip(rollout["observation"], rewards, strict=False)
    ]
    assert rollout["action"].flatten().tolist() == pytest.approx(actions, abs=1e-6)
