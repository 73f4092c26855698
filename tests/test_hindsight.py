import gymnasium as gym
import numpy as np
import pytest
import torch
from goals import BitFlipping
from helpers import StopAt, same_weights, small

from lightrl import Env, UsageError
from lightrl.algorithms import DQN, SAC, Rainbow


class OneAtATime(BitFlipping):
    def compute_reward(self, achieved, desired, info):
        return -float(not np.array_equal(achieved, desired))


class Told(BitFlipping):
    def compute_terminated(self, achieved, desired, info):
        return self.ends and bool((achieved == desired).all())


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize(("task", "stack"), [(BitFlipping, 1), (OneAtATime, 2), (Told, 1)])
def test_relabelled_samples_are_what_the_task_would_have_given(engine, task, stack, ends):
    agent = small(DQN, hindsight=True, n_step=3, frame_stack=stack, buffer_size=200, warmup_frames=10**4)
    engine(400, num_envs=2).fit(agent, Env(task, bits=4, ends=ends))
    sample, storage = agent.replay.sample(2000), agent.replay.storage
    real, after, slots = agent.replay.gather(sample["slot"].numpy()), sample["next"], sample["slot"].numpy()

    def goals(batch, key):
        return batch["observation", key].reshape(2000, stack, 4)[:, -1]

    assert torch.equal(goals(sample, "desired_goal"), goals(after, "desired_goal"))
    new = (goals(sample, "desired_goal") != goals(real, "desired_goal")).any(1)
    hit = (goals(after, "achieved_goal") == goals(sample, "desired_goal")).all(1)
    assert 0.6 < new.float().mean() < 0.8 and 0.2 < hit[new].float().mean() < 0.9
    assert torch.equal(after["reward"][new, 0], hit[new].float() - 1)
    assert torch.equal(after["discount"][new, 0], agent.gamma * ~(hit[new] & ends))
    assert ((goals(after, "observation") != goals(sample, "observation")).sum(1)[new] == 1).all()  # one step on
    for row in new.nonzero()[:100, 0].tolist():
        later = storage.later(slots[[row]], np.arange(storage.episode_span(slots[[row]])[1][0] + 1))
        reached = storage.read(("next", "observation", "achieved_goal"), later).reshape(-1, stack, 4)[:, -1]
        assert goals(sample, "desired_goal")[row].tolist() in reached.tolist()
    scaler = agent.policy.trunk.scaler
    means = dict(zip(scaler.tracked, scaler.moments, strict=True))
    assert stack > 1 or torch.allclose(means["achieved_goal"].mean, means["desired_goal"].mean, atol=1e-5)


def test_it_solves_what_is_otherwise_out_of_reach(engine):
    def success(hindsight):
        agent = DQN(hindsight=hindsight, hidden=(128,), updates_per_frame=0.125)
        return engine(9000, eval_every=9000).fit(agent, Env(BitFlipping, bits=10))["evaluation"]["success"]

    assert success(True) > 0.8 and success(False) < 0.3


@pytest.mark.parametrize("method", [Rainbow, SAC])
def test_it_resumes_exactly(engine, method):
    def fit(**more):
        (trainer := engine(160, num_envs=2, **more)).fit(
            agent := small(method, hindsight=True), Env(BitFlipping, bits=3, ends=False), resume=more.get("out")
        )
        return agent, trainer.out

    assert same_weights(fit()[0], fit(out=fit(callbacks=[StopAt(96)])[1])[0])


def test_what_is_unsound_is_refused_or_warned_of(engine):
    with pytest.raises(UsageError, match="cannot go with a core"):
        DQN(hindsight=True, core="gru")
    with pytest.raises(UsageError, match="needs a Dict observation"):
        engine(64).fit(DQN(hindsight=True), "CartPole-v1")
    with pytest.warns(UserWarning, match="gives -1 for a step that paid -2"):
        engine(64).fit(DQN(hindsight=True), Env(BitFlipping).wrap(gym.wrappers.TransformReward, func=lambda r: 2 * r))
