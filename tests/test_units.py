"""With default settings, the units of rewards and observations change nothing."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, Witness, is_continuous, small

from lightrl import Env, UsageError
from lightrl.algorithms import C51, DQN, DRQN, PPO, SAC, TD3
from lightrl.envs import probes
from lightrl.exploration import RND
from lightrl.networks.normalizers import RunningMoments
from lightrl.rewards.scalers import RewardRMS


class Drift(gym.Env):
    """Steer a point to 0. The second feature is ten thousand times as small as the first."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, reward=1.0, scale=1.0, shift=0.0, continuous=False):
        self.reward, self.scale, self.shift, self.continuous = reward, scale, shift, continuous
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3)

    def observe(self):
        return np.float32(self.scale * np.array([self.place, 1e-4 * self.goal]) + self.shift)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action):
        self.place += 0.3 * (float(action[0]) if self.continuous else action - 1)
        self.time += 1
        return self.observe(), -self.reward * abs(self.place - self.goal), False, self.time == 8, {}


def weights_after(engine, algorithm, **units):
    engine(96, num_envs=2, workers=0).fit(algorithm, Env(Drift, continuous=is_continuous(type(algorithm)), **units))
    return torch.nn.utils.parameters_to_vector(algorithm.parameters())


def with_own_range(method, **settings):
    return small(method, **({"v_min": None, "v_max": None} if issubclass(method, C51) else {}) | settings)


@pytest.mark.parametrize("method", SMALL)
@pytest.mark.parametrize("exploration", [{}, {"exploration": RND(0.5)}], ids=["plain", "rnd"])
def test_the_units_of_rewards_change_no_weight(engine, method, exploration):
    if exploration and "exploration" not in small(method).settings:
        pytest.skip("it has novelty of its own")
    settings = exploration | ({"core": None} if method is DRQN else {})
    plain, *others = (
        weights_after(engine, with_own_range(method, **settings), reward=reward) for reward in (1, 1024, 1 / 1024)
    )
    for other in others:
        torch.testing.assert_close(other, plain, atol=1e-5, rtol=0)
    assert not torch.equal(plain, weights_after(engine, with_own_range(method, **settings), reward=-1))


@pytest.mark.parametrize("method", [SAC, TD3])
def test_the_scale_of_observations_changes_no_weight_after_a_random_start(engine, method):
    plain, *others = (weights_after(engine, small(method), scale=scale) for scale in (1, 1024, 1 / 1024))
    for other in others:
        torch.testing.assert_close(other, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("units", [{}, {"reward": 1e3, "scale": 1e3, "shift": 1e3}, {"reward": 1e-3, "scale": 1e-3}])
def test_ppo_learns_from_a_tiny_feature_in_any_units(engine, units):
    trainer, env = engine(6000, num_envs=8), Env(Drift, **units)
    trainer.fit(algorithm := PPO(rollout_steps=32, epochs=4, lr=3e-3), env)
    assert trainer.evaluate(algorithm, env, episodes=100)["return_mean"] / units.get("reward", 1) > -2  # blind is -4


@pytest.mark.parametrize("method", [PPO, DRQN])
def test_a_core_reads_rewards_alike_in_any_units(engine, method):
    seen = []
    for reward in (1.0, 1e3, 1e-3):
        trainer = engine(64, num_envs=2, callbacks=[witness := Witness()])
        trainer.fit(algorithm := small(method, core="lstm", lr=0.0), Env(Drift, reward=reward))
        rollout = witness.rollouts[0]
        seen.append(algorithm.policy.trunk.scaler.scale_feedback(rollout["next", "feedback"])[:, 0, -1])
        largest = max(each["next", "reward"].abs().max() for each in witness.rollouts)
        torch.testing.assert_close(seen[-1], (rollout["next", "reward"][:, 0] / largest).asinh())


def test_the_unit_of_rewards_is_the_root_mean_square_of_those_that_pay():
    size = RewardRMS()
    assert size.unit == 1
    size.add(torch.tensor([0.0, 30.0, 0.0, -40.0, 999.0]), torch.tensor([True, True, True, True, False]))
    assert size.rescale(torch.tensor(5000.0)).item() == pytest.approx(5000 / 1250**0.5)


def test_a_constant_feature_is_not_magnified_from_its_rounding():
    moments = RunningMoments((3,))
    for count in (7, 13, 100):
        moments.update(torch.tensor([0.0, 1000.1, 1e-4]).expand(count, 3))
    assert moments.standardize(torch.tensor([0.0, 1000.1, 1e-4])).abs().max() < 0.3


@pytest.mark.parametrize(
    ("settings", "ends"), [({}, (-1e4, 1e4)), ({"v_min": 0}, (0, 1e4)), ({"gamma": 0.9}, (-1e3, 1e3))]
)
def test_c51s_atoms_reach_the_return_in_the_tasks_units(engine, settings, ends):
    env = Env(lambda: gym.wrappers.TransformReward(probes.TimeLimited(), lambda _: 100.0))
    engine(128, num_envs=2).fit(algorithm := C51(hidden=(8,), warmup_frames=32, batch_size=8, **settings), env)
    for head in algorithm.policy.head, algorithm.target_network.head:
        assert (head.support[[0, -1]] * algorithm.reward_pipeline.unit).tolist() == pytest.approx(ends, rel=1e-4)


def test_a_given_range_of_atoms_stays_in_the_tasks_units(engine):
    engine(128, num_envs=2).fit(algorithm := small(C51, v_min=-9000, v_max=500), Env(Drift, reward=1000))
    ends = algorithm.policy.head.support[[0, -1]] * algorithm.reward_pipeline.unit
    assert ends.tolist() == pytest.approx([-9000, 500], rel=1e-4) and algorithm.reward_pipeline.unit > 100


def test_the_rewards_of_demonstrations_count_towards_the_unit(engine, tmp_path):
    flags = np.zeros(4, bool)
    seen, actions = np.zeros((4, 2), "f"), np.zeros((4, 1), "f")
    logs = dict(observations=seen, next_observations=seen, actions=actions, terminals=~flags, timeouts=flags)  # noqa: C408
    np.savez(tmp_path / "logs.npz", **logs, rewards=[0, 500, 0, 500])
    algorithm = small(SAC, demonstrations=tmp_path / "logs.npz")
    engine(8).fit(algorithm, Env(Drift, reward=0.0, continuous=True))
    assert algorithm.reward_pipeline.unit == 500


def test_a_resumed_run_cannot_change_what_rewards_are_divided_by(engine):
    (first := engine(64)).fit(small(DQN), Drift)
    with pytest.raises(UsageError, match="normalize_rewards cannot change"):
        engine(128, out=first.out).fit(small(DQN, normalize_rewards=True), Drift, resume=first.out)
