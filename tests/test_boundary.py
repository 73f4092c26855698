"""Spaces, and the kinds of environment that must all give the same transitions."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import Counting, Strict, Witness, built, collector_for, small
from torch.testing import assert_close

from lightrl import Env, RunError, UsageError, load_policy
from lightrl.algorithms import A2C, DDPG, PPO, SAC, TD3
from lightrl.envs.spaces import Spaces

TWO_LENGTHS = functools.partial(Counting, lengths=(3, 7))


def vector(mode, make=TWO_LENGTHS):
    return lambda num_envs: SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


def wrapped(num_envs):
    """A wrapper that cannot be asked to reset some rows, so its reset steps reach the collector."""
    return gym.wrappers.vector.RecordEpisodeStatistics(vector(AutoresetMode.NEXT_STEP)(num_envs))


def through_torchrl():
    from torchrl.envs import GymWrapper

    return GymWrapper(Counting(), categorical_action_encoding=True)


def transitions(env, steps=30):
    """For each environment, its real steps; and the episodes that were reported."""
    collector = collector_for(A2C(), env, 2, steps)
    batch = collector.rollout()
    collector.close()
    keys = ["observation", "is_init", *(("next", key) for key in ("observation", "reward", "terminated", "truncated"))]
    rows = [[tuple(step[key].item() for key in keys) for step in row.unbind(0) if step["weight"]] for row in batch]
    return rows, collector.episodes


def expected_transitions(length, count):
    return [(t % length, t % length == 0, t % length + 1, 1, False, (t + 1) % length == 0) for t in range(count)]


@pytest.mark.parametrize(
    "env",
    [
        TWO_LENGTHS,
        *map(vector, AutoresetMode),
        wrapped,
        lambda: gym.vector.AsyncVectorEnv([TWO_LENGTHS] * 2, context="fork"),
    ],
    ids=["single", *(mode.value for mode in AutoresetMode), "wrapped", "async"],
)
def test_every_autoreset_mode_gives_the_same_transitions_and_episodes(env):
    rows, episodes = transitions(env)
    assert [row[:20] for row in rows] == [expected_transitions(3, 20), expected_transitions(7, 20)]
    assert {(episode.total_reward, episode.length) for episode in episodes} == {(3, 3), (7, 7)}


@pytest.mark.parametrize("batched", [False, True])
def test_torchrl_environments_give_the_same_transitions(batched):
    from torchrl.envs import SerialEnv

    rows, _ = transitions((lambda: SerialEnv(2, through_torchrl)) if batched else through_torchrl)
    assert rows == [expected_transitions(5, 30)] * 2


def test_a_native_torchrl_environment_trains(engine):
    from torchrl.envs import PendulumEnv, StepCounter

    witness = Witness()
    engine(128, num_envs=2, callbacks=[witness]).fit(
        small(PPO), lambda: PendulumEnv().append_transform(StepCounter(10))
    )
    assert {episode.length for episode in witness.episodes} == {10}


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    "env", ["envpool:CartPole-v1", lambda: gym.make_vec("CartPole-v1", 3)], ids=["envpool", "native"]
)
def test_native_cartpoles_give_gymnasiums_transitions(env):
    if isinstance(env, str):
        pytest.importorskip("envpool")
    batch = collector_for(A2C(), env, 3, 120).rollout()
    reference = gym.make("CartPole-v1").unwrapped
    real = batch[batch["weight"] > 0]
    for step in real.unbind(0):
        reference.reset()
        reference.state = step["observation"].numpy()
        observation, reward, terminated, *_ = reference.step(step["action"].item())
        np.testing.assert_allclose(step["next", "observation"], observation, atol=1e-5)
        assert (step["next", "reward"], step["next", "terminated"]) == (reward, terminated)
    assert real["is_init"].sum() > 6 and real["observation"][real["is_init"]].abs().max() <= 0.05


def test_reset_steps_are_not_counted_or_trained_on(engine):
    witness, algorithm = Witness(), A2C(normalize_observations=True)
    summary = engine(200, num_envs=2, callbacks=[witness]).fit(algorithm, wrapped)
    real = sum(int(batch["weight"].sum()) for batch in witness.rollouts)
    assert summary["frames"] == real == algorithm.policy.trunk.scaler.moments[0].count < 32 * len(witness.rollouts)
    batch = witness.rollouts[0]
    tampered = batch.clone()
    tampered["observation"][batch["weight"] == 0] = 500.0
    assert_close(*(algorithm.loss(each).total(each["weight"]) for each in (batch, tampered)))


def test_advantages_stop_at_the_edge_of_an_episode():
    algorithm = A2C(gamma=0.9, gae_lambda=1.0)
    batch = collector_for(algorithm, Counting, 1, 12).rollout()
    value = lambda count: algorithm.critic(torch.tensor([float(count)])).item()  # noqa: E731
    algorithm.loss(batch)
    assert batch["advantage"][0, 4].item() == pytest.approx(1 + 0.9 * value(5) - value(4), abs=1e-5)
    assert batch["advantage"][0, 3].item() == pytest.approx(1.9 + 0.81 * value(5) - value(3), abs=1e-5)
    assert batch["advantage"][0, 11].item() == pytest.approx(1 + 0.9 * value(2) - value(1), abs=1e-5)


PAIR = Tuple((Box(-1, 1, (2,)), Discrete(2)))
IMAGE = Box(0, 255, (12, 10, 3), np.uint8)
SPACES = [
    (Discrete(19, start=2), Discrete(3, start=-1)),
    (PAIR, MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]])),
    (Dict(pair=PAIR, state=Dict(keys=MultiBinary((2, 3)), image=IMAGE)), MultiBinary(3)),
    (MultiDiscrete([3, 4], start=[5, -2]), Box(np.array([[0, 10.0]]), np.array([[1, 200.0]]), dtype=np.float64)),
    (Box(-5, 5, (2, 3), np.float64), Box(-np.inf, np.inf, (2,))),
    (Box(0, 9, (), np.int16), Box(-3, 3, (2,), np.int32)),
    (Box(0, 255, (5,), np.uint8), Box(0, 1, (), np.float32)),
    (Box(0, 255, (9, 9), np.uint8), Discrete(2)),
]


@pytest.mark.parametrize(
    "extras", [{}, {"core": "gru", "frame_stack": 2, "time_aware": True}], ids=["plain", "history"]
)
@pytest.mark.parametrize(("observations", "actions"), SPACES, ids=range(len(SPACES)))
def test_any_spaces_train_evaluate_and_reload(engine, observations, actions, extras):
    spaces = Spaces(observations, actions)
    restored = Spaces.from_plain(spaces.to_plain())
    assert (restored.observation, restored.action) == (observations, actions)
    for method in (PPO, SAC)[: 1 if SAC.capabilities.why_not_spaces(spaces) else 2]:
        trainer = engine(80, num_envs=2, eval_every=80, eval_episodes=2)
        summary = trainer.fit(small(method, **extras), lambda: Strict(observations, actions))
        assert summary["updates"] > 0 and summary["evaluation"]["length_mean"] == 6
        policy = load_policy(trainer.out)
        assert all(actions.contains(np.asarray(policy.act(observations.sample(), 0, greedy=False))) for _ in range(10))


def test_discrete_spaces_that_start_elsewhere_use_their_whole_range():
    policy = built(PPO(), lambda: Strict(Discrete(19, start=2), Discrete(3, start=-1))).policy
    assert {policy.act(20, greedy=False) for _ in range(100)} == {-1, 0, 1}
    indices = policy.spaces.observations.batch([2, 20], 2, listed=True)
    assert_close(policy.trunk.encoder(torch.from_numpy(indices)), torch.eye(19)[[0, 18]])


def test_continuous_actions_are_rescaled_and_clipped_for_the_environment_only():
    space = Box(np.float32([0, -np.inf, 2]), np.float32([10, np.inf, np.inf]))
    codec = Spaces(Discrete(2), space).actions
    np.testing.assert_equal(codec.to_env(np.array([[0.0, -7, 1], [3, 7, 9]])), [[5, -7, 2], [10, 7, 9]])
    batch = collector_for(PPO(initial_std=3.0), lambda: Strict(Discrete(2), Box(-1, 1, (1,))), 2, 20).rollout()
    assert batch["action"].abs().max() > 1 >= batch["next", "reward"].abs().max()


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
@pytest.mark.parametrize("method", [DDPG, TD3, SAC])
def test_unbounded_actions_are_refused_before_any_step(engine, method, bound):
    trainer = engine(100)
    with pytest.raises(
        UsageError, match=r"finite action bounds.*Box\(-1, 1\).*a2c, a3c, vpg, ppo, impala, cmaes, cem, openaies\.$"
    ):
        trainer.fit(method(), lambda: Strict(Discrete(2), Box(-bound, bound, (1,))))
    assert not trainer.out.exists()


def test_spaces_with_no_array_form_are_refused():
    with pytest.raises(UsageError, match=r"mission is a Text space.*FilterObservation"):
        Spaces(Dict(mission=Text(5)), Discrete(2))
    with pytest.raises(UsageError, match="action space is or holds a Text"):
        Spaces(Discrete(2), Text(5))


class BrightSide(gym.Env):
    """Pays for naming the half of the picture that is lit."""

    def __init__(self, channels_last):
        self.channels_last = channels_last
        self.observation_space = Box(0, 255, (64, 64, 3) if channels_last else (3, 64, 64), np.uint8)
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, picture = self.np_random.integers(2), np.zeros((3, 64, 64), np.uint8)
        picture[0, :, 32 * self.side : 32 * self.side + 32] = 255
        self.picture = picture.transpose(1, 2, 0) if self.channels_last else picture
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}


def test_both_image_layouts_learn_the_same_thing(engine, capsys):
    weights = []
    for channels_last, layout in ((False, "(3, 64, 64) as chw"), (True, "(64, 64, 3) as hwc")):
        algorithm, env = (
            A2C(frame_stack=2, rollout_steps=4, lr=3e-4, hidden=()),
            Env(BrightSide, channels_last=channels_last),
        )
        trainer = engine(640, num_envs=8, console=True)
        trainer.fit(algorithm, env)
        assert layout in capsys.readouterr().out
        assert trainer.evaluate(algorithm, env)["return_mean"] == 1
        weights.append(algorithm.state_dict())
    assert_close(*weights)


def test_the_image_layout_can_be_overridden():
    def shape(**settings):
        algorithm = built(A2C(**settings), lambda: Strict(Box(0, 255, (16, 10, 12), np.uint8), Discrete(2)))
        return algorithm.policy.trunk.history.leaves[""].shape

    assert (shape(), shape(image_layout="chw")) == ((12, 16, 10), (16, 10, 12))


def test_stacks_and_time_restart_with_the_episode_and_reach_its_true_end():
    batch = collector_for(A2C(frame_stack=3, time_aware=True), Env(Counting, lengths=(3,)), 1, 5).rollout()[0]
    assert batch["observation", "observation"][..., 0].tolist() == [
        [0, 0, 0],
        [0, 0, 1],
        [0, 1, 2],
        [0, 0, 0],
        [0, 0, 1],
    ]
    assert batch["next", "observation", "observation"][2, :, 0].tolist() == [1, 2, 3]
    assert batch["observation", "time"][:, 0].tolist() == [0, 1, 2, 0, 1]
    assert batch["next", "observation", "time"][:, 0].tolist() == [1, 2, 3, 1, 2]


class Masked(gym.Env):
    """Two of four actions are legal at each step, and the higher of them pays. An illegal one raises."""

    def __init__(self, in_info=False, stuck=False):
        self.in_info, self.stuck, self.action_space = in_info, stuck, Discrete(4)
        self.observation_space = Discrete(1) if in_info else Dict(nothing=Discrete(1), action_mask=MultiBinary(4))

    def show(self):
        self.legal = self.np_random.permutation(np.int8([0, 0, 1, 1])) * (self.time < 4 - self.stuck)
        return (0, {"action_mask": self.legal}) if self.in_info else ({"nothing": 0, "action_mask": self.legal}, {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.legal[action], "an illegal move"
        self.time += 1
        reward = float(action == np.flatnonzero(self.legal)[-1])
        observation, info = self.show()
        return observation, reward, self.time == 4, False, info


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("in_info", [False, True])
def test_masks_hold_in_collection_in_the_loss_and_after_loading(engine, in_info, mode):
    make, witness = functools.partial(Masked, in_info), Witness()
    trainer = engine(2000, callbacks=[witness], log_every=128)
    trainer.fit(small(PPO, lr=1e-2), make if mode is None else vector(mode, make))
    assert witness.rows[0]["stats/entropy"] == pytest.approx(np.log(2), abs=0.02)
    policy, env = load_policy(trainer.out), make()
    for seed in range(10):
        observation, info = env.reset(seed=seed)
        assert env.step(policy.act(observation, action_mask=info.get("action_mask")))[1] == 1
    if in_info:
        with pytest.raises(UsageError, match="Pass action_mask="):
            policy.act(0)


def test_a_mask_that_forbids_everything_is_reported(engine):
    with pytest.raises(RunError, match="forbids every action"):
        engine(100).fit(A2C(), Env(Masked, stuck=True))


def test_a_vector_environment_of_fixed_size_sets_num_envs(engine):
    witness, three = Witness(), lambda: SyncVectorEnv([Counting] * 3)
    engine(10, callbacks=[witness]).fit(A2C(), three)
    assert witness.rollouts[0].shape[0] == 3
    with pytest.raises(UsageError, match="always makes 3 environments"):
        engine(10, num_envs=8).fit(A2C(), three)


class Giving(gym.Env):
    """Gives a sound first observation, and then what it is told to."""

    action_space = Discrete(2)

    def __init__(self, space, observation, reward=0.0):
        self.observation_space, self.observation, self.reward = space, observation, reward

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation, self.reward, False, False, {}


@pytest.mark.parametrize(
    ("space", "observation", "reward", "message"),
    [
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), 0, r"expected shape \(2, 3\), got shape \(3, 2\)"),
        (Dict({"cell": Discrete(3, start=1)}), {"cell": 4}, 0, "observation cell .* an index from 1 to 3, got 4"),
        (Discrete(3), -1, 0, "an index from 0 to 2, got -1"),
        (Discrete(3), 1.5, 0, "whole numbers, got 1.5"),
        (Box(0, 255, (1,), np.uint8), np.array([256]), 0, "from 0 to 255, got 256"),
        (Box(0, 1, (1,)), np.zeros(1), np.ones(2), "reward"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_was_expected_and_what_came(engine, space, observation, reward, message):
    with pytest.raises((UsageError, RunError), match=message):
        engine(16, num_envs=2).fit(small(A2C), lambda: Giving(space, observation, reward))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [(Box(0, 1, (1,)), np.array([7.0]), "0 to 1, got 7"), (Box(0, 255, (1,), np.uint8), np.array([0.5]), "got 0.5")],
)
def test_what_can_be_used_is_warned_of_once(engine, capsys, space, observation, message):
    engine(64, num_envs=2, console=True).fit(small(A2C), lambda: Giving(space, observation))
    assert capsys.readouterr().out.count(message) == 1


def test_a_vector_environment_of_subprocesses_without_shared_memory_trains(engine):
    def make(num_envs):
        return gym.vector.AsyncVectorEnv([TWO_LENGTHS] * num_envs, shared_memory=False, context="fork")

    engine(64, num_envs=2, callbacks=[witness := Witness()]).fit(small(A2C), make)
    assert {episode.length for episode in witness.episodes} == {3, 7}
