import gymnasium as gym
import numpy as np
import pytest
import torch
from goals import BitFlipping, Walk
from helpers import StopAt, same_weights, small

from lightrl import Callback, Env, UsageError
from lightrl.algorithms import DQN, SAC, Rainbow


class OneAtATime(BitFlipping):
    def compute_reward(self, achieved, desired, info):
        return -float(not np.array_equal(achieved, desired))


class PaysDouble(BitFlipping):
    def step(self, action):
        seen, reward, *others = super().step(action)
        return seen, 2 * reward, *others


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
        engine(128).fit(waiting(rollout_steps=8), PaysDouble)
    with pytest.raises(UsageError, match="reads 'costs' from info"):
        engine(64).fit(DQN(hindsight=True), Env(Walk, form="rows"))


def waiting(**settings):
    """Only collects."""
    return small(DQN, hindsight=True, warmup_frames=10**4, **settings)


def distances(sample):
    return (sample["next", "observation", "achieved_goal"] - sample["observation", "desired_goal"]).abs().sum(-1)


def relabelled(sample):
    return sample[sample["observation", "desired_goal"][:, 0, 0] != Walk.goal[0]]


@pytest.mark.parametrize("form", ["rows", "dicts", "arrays", "tensors"])
def test_compute_reward_gets_the_form_that_it_takes_with_nested_info(engine, form):
    engine(96).fit(agent := waiting(info_keys=("costs.effort",)), Env(Walk, form=form))
    sample = relabelled(agent.replay.sample(400))
    assert len(sample) > 200 and 0.1 < (distances(sample) > 0.5).float().mean() < 0.9
    assert torch.equal(sample["next", "reward"], -(distances(sample) > 0.5).float() - 0.25 * sample["action"])


def test_wrappers_of_the_reward_apply_to_relabelled_steps(engine):
    env = Env(Walk).wrap(gym.wrappers.TransformReward, func=lambda reward: 1000 * reward + 5)
    engine(96).fit(agent := waiting(), env)
    sample = relabelled(agent.replay.sample(400))
    assert torch.equal(sample["next", "reward"], torch.where(distances(sample) > 0.5, -995.0, 5.0))


class Change(Callback):
    def __init__(self, change):
        self.change = change

    def on_rollout(self, run, batch):
        if run.clock.frames == 48:
            self.change(run.envs)


@pytest.mark.filterwarnings("error:compute_reward")
@pytest.mark.parametrize(
    ("workers", "change"),
    [
        (0, lambda envs: envs.call("widen")),
        (1, lambda envs: envs.set_attr("tolerance", 1.5)),
        (1, lambda envs: envs.call("set_tolerance", 1.5)),
    ],
)
def test_relabelling_follows_a_curriculum_also_after_a_resume(engine, workers, change):
    first = engine(96, num_envs=2, workers=workers, callbacks=[Change(change)])
    first.fit(before := waiting(), Walk)
    engine(128, num_envs=2, workers=workers, out=first.out).fit(after := waiting(), Walk, resume=first.out)
    for agent in (before, after):
        sample = relabelled(agent.replay.sample(400))
        assert (distances(sample) == 1).any()
        assert torch.equal(sample["next", "reward"], -(distances(sample) > 1.5).float())
        assert torch.equal(sample["next", "terminated"], distances(sample) <= 1.5)


@pytest.mark.parametrize("n_step", [1, 3])
def test_demonstrations_are_relabelled_with_zeros_for_their_info(engine, tmp_path, n_step):
    place = np.float32([[100 + step, 0] for step in range(7)])
    seen = {"achieved_goal": place, "desired_goal": np.tile(Walk.goal, (7, 1)), "observation": place}
    arrays = {f"observations/{key}": each[:-1] for key, each in seen.items()}
    arrays |= {f"next_observations/{key}": each[1:] for key, each in seen.items()}
    np.savez(tmp_path / "shown.npz", actions=[1] * 6, rewards=[-1.0] * 6, terminals=[False] * 6, **arrays)
    batches = []

    class Watched(DQN):
        def learn(self, batch):
            batches.append(batch)

    settings = {"hindsight": True, "demonstrations": tmp_path / "shown.npz", "info_keys": ("costs.effort",)}
    engine(128).fit(Watched(**small(DQN, n_step=n_step, **settings)._given), Env(Walk, form="rows"))
    sample = relabelled(torch.cat(batches))
    shown = sample[sample["slot"] < 0]
    assert 0.4 < len(shown) / len(sample) < 0.6 and (shown["observation", "achieved_goal"][..., 0] >= 100).all()
    assert torch.equal(shown["next", "reward"], -(distances(shown) > 0.5).float())


@pytest.mark.parametrize(("share", "batch_size"), [(0.5, 4), (0.1, 8), (1.0, 8)])
def test_demonstrations_have_their_share_on_average_in_batches_of_few_sequences(engine, tmp_path, share, batch_size):
    columns = {"observations": np.zeros((9, 4)), "actions": [0] * 9, "rewards": [7.0] * 9}
    np.savez(tmp_path / "shown.npz", terminals=np.arange(9) == 8, **columns)
    rewards = []

    class Watched(DQN):
        def learn(self, batch):
            rewards.extend(batch["next", "reward"][:, 0].tolist())
            self.prioritize(batch, batch["weight"])

    settings = {"core": "gru", "sequence_length": 4, "n_step": 1, "warmup_frames": 8, "updates_per_frame": 4}
    shown = {"demonstrations": tmp_path / "shown.npz", "demonstration_share": share, "prioritized": True}
    engine(128).fit(Watched(hidden=(8,), batch_size=batch_size, **settings, **shown), "CartPole-v1")
    assert np.mean(np.equal(rewards, 7)) == pytest.approx(share, abs=0.06)
