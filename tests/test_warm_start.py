"""A run that starts from another's weights acts as that one did, or is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import StopAt, Strict, Witness, same_weights, small
from torch import nn

from lightrl import Engine, Env, Recipe, UsageError, load_policy
from lightrl.algorithms import BC, C51, CMAES, DQN, IPPO, PPO, PQN, SAC, TD3, CrossQ, Rainbow
from lightrl.cli import main
from lightrl.experiments import sweep
from lightrl.exploration import EpsilonGreedy

SEEN = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype("f")
OBSERVATION = Box(-1, 1, (3,))


def task(low=-1.0, high=1.0):
    return Env(Strict, observation_space=OBSERVATION, action_space=Box(low, high, (2,)))


def trained(engine, algorithm, env):
    """A run whose policy has been shaken, so that its actions vary with what it sees."""

    class Shake(Witness):
        def on_start(self, run):
            for each in run.algorithm.policy.head.parameters():
                each.data.add_(0.3 * torch.randn_like(each))

    (trainer := engine(64, num_envs=2, callbacks=[Shake()])).fit(algorithm, env)
    return trainer.out


def started(engine, source, algorithm, env, **settings):
    """The policy as it is before the first step, by way of a checkpoint."""
    for name, module in (("track_observations", lambda _: None), ("learn", lambda _: None)):
        vars(algorithm)[name] = module
    (trainer := engine(2, num_envs=2, init_from=source, **settings)).fit(algorithm, env)
    return load_policy(trainer.out)


@pytest.mark.parametrize("bounds", [(-1, 1), (-2, 2), (-1, 5), (-0.5, 0.25)])
@pytest.mark.parametrize(("first", "second"), [(PPO, PPO), (PPO, SAC), (SAC, PPO), (SAC, TD3), (TD3, SAC), (SAC, SAC)])
def test_actions_stay_the_same_under_other_bounds_and_another_method(engine, first, second, bounds):
    source = trained(engine, small(first, activation="elu", hidden=(8, 4)), task())
    before = load_policy(source).act_batch(SEEN)
    after = started(engine, source, second(), task(*bounds)).act_batch(SEEN)
    assert before.std() > 0.1
    np.testing.assert_allclose(after, before.clip(*bounds), atol=0.005)


@pytest.mark.parametrize("method", [PPO, SAC, TD3])
def test_a_policy_learns_to_use_wider_bounds_and_resumes_exactly(engine, method):
    source = trained(engine, small(method), task())  # Strict pays for large actions
    settings = {"num_envs": 2, "init_from": source}
    whole = engine(640, **settings)
    whole.fit(algorithm := small(method, lr=0.02), task(-4, 4))
    assert algorithm.policy.act_batch(SEEN).mean() > 2
    (cut := engine(640, **settings, callbacks=[StopAt(320)])).fit(small(method, lr=0.02), task(-4, 4))
    engine(640, out=cut.out).fit(resumed := small(method, lr=0.02), task(-4, 4), resume=cut.out)
    assert same_weights(algorithm, resumed)


def test_a_clone_with_guessed_bounds_goes_online_with_its_own_torque(engine, tmp_path):
    flags = np.zeros(50, bool)
    logs = {"observations": SEEN, "next_observations": SEEN, "actions": 0.8 * SEEN[:, :1], "rewards": np.zeros(50)}
    np.savez(tmp_path / "logs.npz", **logs, terminals=flags, timeouts=np.arange(50) % 10 == 9)
    (clone := engine(3200)).fit(BC(hidden=(8,), batch_size=32, lr=0.02), tmp_path / "logs.npz")
    after = started(engine, clone.out, SAC(), "Pendulum-v1").act_batch(SEEN)
    np.testing.assert_allclose(after, load_policy(clone.out).act_batch(SEEN), atol=0.005)
    assert np.abs(after - 0.8 * SEEN[:, :1]).mean() < 0.1


class Fixed(PPO):
    def __init__(self):
        super().__init__(activation="relu", hidden=(8,), rollout_steps=8)


def test_a_setting_that_a_subclass_fixed_is_taken_too(engine):
    source = trained(engine, Fixed(), task())
    after = started(engine, source, PPO(), task()).act_batch(SEEN)
    np.testing.assert_allclose(after, load_policy(source).act_batch(SEEN), atol=1e-6)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (PPO(activation="relu"), PPO(activation="tanh"), "activation=relu"),
        (PPO(), PPO(normalize_observations=False), "normalize_observations=True"),
        (PPO(normalize_observations=False), PPO(normalize_observations=True), "normalize_observations=False"),
        (SAC(hidden=(8,), core="gru", core_size=8), PPO(), "arranges its policy's layers otherwise"),
        (SAC(hidden=(8,)), CrossQ(), "arranges its policy's layers otherwise|None of the weights"),
        (SAC(hidden=(8,)), CMAES(), "squashes"),
    ],
)
def test_a_start_that_would_act_otherwise_is_refused(engine, first, second, named):
    source = trained(engine, first.replace(), task())
    with pytest.raises(UsageError, match=named):
        engine(8, init_from=source).fit(second.replace(), task())


def test_an_activation_may_be_given_by_its_name_or_its_class(engine):
    source = trained(engine, PPO(activation="relu"), task())
    after = started(engine, source, PPO(activation=nn.ReLU), task()).act_batch(SEEN)
    np.testing.assert_allclose(after, load_policy(source).act_batch(SEEN), atol=1e-6)


class Spaced(gym.Env):
    def __init__(self, keys="ab", actions="xy", start=0):
        self.observation_space = Dict([(key, Box(-1, 1, (1,))) for key in keys])
        self.action_space = Dict([(key, Discrete(2, start=start)) for key in actions])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


@pytest.mark.parametrize("change", [{"keys": "ba"}, {"keys": "ac"}, {"actions": "yx"}, {"start": 1}])
def test_spaces_of_the_same_size_and_another_meaning_are_refused(engine, change):
    source = trained(engine, small(PPO), Spaced)
    with pytest.raises(UsageError, match="mean something else"):
        engine(8, init_from=source).fit(small(PPO), Env(Spaced, **change))


class Costed(PPO):
    def __init__(self, *, cost=1.0, **ppo):
        super().__init__(**ppo)
        self.register_buffer("cost", torch.tensor(cost))


@pytest.mark.parametrize(
    ("method", "env", "given", "read", "value"),
    [
        (SAC, task(), {"temperature": 0.01}, lambda each: each.log_temperature.exp(), 0.01),
        (SAC, task(), {"learn_temperature": False}, lambda each: each.log_temperature.exp(), 0.2),
        (PPO, task(), {"initial_std": 0.05}, lambda each: each.policy.log_std.exp().mean(), 0.05),
        (PPO, task(), {"lr": 1e-3, "desired_kl": 0.01}, lambda each: each.lr_scale, 1),
        (Costed, task(), {"cost": 3.0}, lambda each: each.cost, 3),
        (C51, "CartPole-v1", {"v_max": 7.0, "v_min": 0.0}, lambda each: each.policy.head.support[-1], 7),
        (
            Rainbow,
            "CartPole-v1",
            {"weight_noise": 0.1},
            lambda each: each.policy.head.network.value[0].deviation.bias[0],
            0.05,
        ),
    ],
)
def test_a_given_setting_wins_over_a_stored_tensor(engine, method, env, given, read, value):
    settings = {"hidden": (4,)} | ({"warmup_frames": 16, "batch_size": 8} if method in (SAC, C51, Rainbow) else {})
    first = method(**settings, **{"desired_kl": 0.01} if "desired_kl" in given else {})
    source = trained(engine, first, env)
    started(engine, source, algorithm := method(**settings, **given), env)
    assert read(algorithm).item() == pytest.approx(value, rel=1e-4) != read(first).item()


def test_target_networks_start_as_the_weights_that_were_taken(engine):
    started(engine, trained(engine, small(SAC), task()), algorithm := TD3(), task(-2, 2))
    assert same_weights(algorithm.target_head, algorithm.policy.head)


@pytest.mark.parametrize("method", [DQN, PQN])
@pytest.mark.parametrize(
    ("given", "progress"), [({}, 1), ({"exploration": "epsilon_z"}, 1), ({"exploration": EpsilonGreedy()}, 0.125)]
)
def test_a_fine_tuned_run_explores_as_it_was_told_and_resumes_exactly(engine, method, given, progress):
    settings = {"num_envs": 2, "init_from": trained(engine, small(method), "CartPole-v1")}
    (whole := engine(1024, **settings)).fit(small(method, **given), "CartPole-v1")
    (cut := engine(1024, **settings, callbacks=[StopAt(128)])).fit(algorithm := small(method, **given), "CartPole-v1")
    assert algorithm.policy.progress == progress
    assert main(["fit", "--resume", str(cut.out), "--set", "engine.callbacks=[]"]) == 0
    assert same_weights(load_policy(whole.out), load_policy(cut.out))


def test_a_sweep_that_starts_from_a_run_can_go_on(engine, tmp_path):
    source = trained(engine, small(PPO, activation="relu"), "CartPole-v1")
    trainer = Engine(frames=16, num_envs=2, init_from=source, eval_every=16, eval_episodes=1)
    for seeds in (1, 2):
        runs = sweep(
            Recipe(PPO(rollout_steps=8), "CartPole-v1", trainer), seeds=seeds, out=tmp_path / "s", console=False
        )
        assert [run["status"] for run in runs] == ["finished"] * seeds


def test_each_agent_of_a_team_starts_from_its_own_policy(engine):
    games = pytest.importorskip("games")
    settings = {"rollout_steps": 8, "epochs": 1}
    (first := engine(32, num_envs=2)).fit(IPPO(**settings, groups="separate", activation="relu"), games.Relay)
    engine(16, num_envs=2, init_from=first.out).fit(team := IPPO(**settings, lr=0.0), games.Relay)
    for name, policy in load_policy(first.out).groups.items():
        assert same_weights(policy.head, team.policy.groups[name].head)
        assert isinstance(team.policy.groups[name].head[1], nn.ReLU)
    with pytest.raises(UsageError, match="late had another policy"):
        engine(16, init_from=first.out).fit(IPPO(groups={"b": ["late"], "a": ["early"]}), games.Relay)
