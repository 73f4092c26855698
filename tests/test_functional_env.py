"""Environments that are functions of tensors: their rules, their forms, and their compiled rollouts."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.utils.env_checker import check_env
from helpers import SMALL, StopAt, Witness, is_continuous, learning_columns, same_weights, small
from torch.testing import assert_close

from lightrl import Callback, Engine, Env, FunctionalEnv, RunError, UsageError
from lightrl.algorithms import A2C, A3C, CEM, DQN, IMPALA, LESSON, PPO, PQN, SAC, TD3, cycles
from lightrl.envs.checker import check
from lightrl.policies import StochasticPolicy


class Drift(FunctionalEnv):
    observation_space, action_space, max_steps, noise_size = Box(-2, 2, (1,)), Discrete(2), 11, 1

    def __init__(self, push=0.3):
        self.push = push

    def initial(self, noise):
        return 2 * noise - 1

    def step(self, state, action, noise):
        state = state + self.push * (2 * action[:, None] - 1) + 0.05 * (noise - 0.5)
        return state, -state[:, 0].abs(), state[:, 0].abs() > 1.5


class Steered(Drift):
    action_space = Box(-3, 5, (1,))

    def step(self, state, action, noise):
        return super().step(state, (action[:, 0] + 3) / 8, noise)


class Corridor(FunctionalEnv):
    """It has a Dict, a mask and an info, and writes to its state. A forbidden action pays NaN."""

    observation_space = Dict(place=Discrete(5, start=1), secret=Box(0, 1, (2,)))
    action_space, max_steps, noise_size = Discrete(3, start=-1), 7, 2

    def initial(self, noise):
        return {"place": 1 + (4 * noise[:, 0]).long(), "secret": noise}

    def action_mask(self, state):
        return torch.stack([state["place"] > 1, state["place"] > 0, state["place"] < 5], 1)

    def step(self, state, action, noise):
        is_allowed = self.action_mask(state).gather(1, action[:, None] + 1)[:, 0]
        state["place"] += action
        has_arrived = state["place"] == 5
        info = {"success": has_arrived, "cost": noise, "metrics": {"place": state["place"]}}
        return state, (has_arrived + noise[:, 0]).where(is_allowed, torch.nan), has_arrived, info


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0"])
def test_each_step_is_gymnasiums(name):
    theirs, ours = gym.make(name).unwrapped, gym.make(f"lightrl/{name}").unwrapped.functional
    assert (ours.action_space, ours.max_steps) == (theirs.action_space, gym.spec(name).max_episode_steps)
    assert ours.observation_space == theirs.observation_space
    theirs.action_space.seed(0)
    starts, rows = [], []
    reach = {"Cart": [2.5, 3, 0.22, 3], "Acro": [np.pi, np.pi, 6, 12], "Pend": [9, 8], "Moun": [0.9, 0.07]}[name[:4]]
    for seed in range(2000):
        theirs.reset(seed=seed)
        starts.append(np.array(theirs.state))
        theirs.state = state = theirs.np_random.uniform(-1, 1, len(reach)) * reach - ([0.3, 0] if "Moun" in name else 0)
        rows.append((state, action := theirs.action_space.sample(), *theirs.step(action)[:3]))
    state, action, *expected = (torch.tensor(np.array(each)) for each in zip(*rows, strict=True))
    state, reward, terminated = ours.step(state.float(), action, None)
    found = ours.observe(state), reward + torch.zeros(2000), terminated | torch.zeros(2000, dtype=torch.bool)
    assert_close(found, tuple(expected), atol=2e-4, rtol=1e-4, check_dtype=False)
    assert expected[2].any() != (name == "Pendulum-v1")
    extremes = ours.initial(torch.tensor([[0.0], [1.0]]).expand(2, ours.noise_size))
    assert_close(extremes, torch.tensor(np.array([np.min(starts, 0), np.max(starts, 0)])).float(), atol=1e-4, rtol=0.01)


@pytest.mark.parametrize("env", [Drift, Corridor, "lightrl/Acrobot-v1", "lightrl/Pendulum-v1"])
def test_it_passes_both_checkers(env):
    assert not check(Env(env)).problems
    if env is not Corridor:  # whose mask that checker ignores
        check_env(Env(env).make_one().unwrapped, skip_render_check=True)


def test_a_row_of_a_batch_plays_as_a_single_environment_with_its_seed():
    batch, single = Env(Corridor).make(3), Corridor().to_gymnasium()
    seen, (observation, info), endings = batch.reset(5), single.reset(seed=7), set()
    for time in range(60):
        assert single.observation_space.contains(observation) and (seen.mask[2] == info["action_mask"]).all()
        assert (
            seen.values["place"][2] + 1 == observation["place"]
            and (seen.values["secret"][2] == observation["secret"]).all()
        )
        step = batch.step(np.full(3, int(time < 30)))
        observation, reward, *ends, info = single.step(int(time < 30))
        assert [reward, *ends] == [step.reward[2], step.terminated[2], step.truncated[2]]
        if any(ends):
            assert step.metrics[2] == {"place": observation["place"], "success": ends[0]}
            assert step.final_observation.values["place"][2] + 1 == observation["place"]
            observation, info = single.reset()
        seen, endings = step.observation, endings | {tuple(ends)}
    assert endings >= {(True, False), (False, True)}


def test_noise_is_uniform_and_unrelated_between_rows_columns_and_steps():
    class Noise(FunctionalEnv):
        observation_space, action_space, max_steps, noise_size = Box(0, 1, (3,)), Discrete(2), 1, 3
        initial, step = staticmethod(lambda noise: noise), staticmethod(lambda state, action, noise: (noise, 0, False))

    batch = Env(Noise).make(20_000)
    first, one, two = batch.reset(0), *(batch.step(np.zeros(20_000, int)) for _ in range(2))
    drawn = np.hstack([each.values for each in (first, *one[:2], *two[:2])])
    assert drawn.min() >= 0 and drawn.max() < 1 and abs(np.histogram(drawn, 10)[0] / drawn.size - 0.1).max() < 0.003
    assert abs(np.corrcoef(np.hstack([drawn[1:], drawn[:-1]]).T) - np.eye(30)).max() < 0.03


def test_every_way_to_name_it_gives_the_same_run(engine, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Drift-v0", gym.envs.registration.EnvSpec("Drift-v0", Drift, kwargs={"push": 0.2})
    )
    instance, trained = Drift(0.2), []
    for env in (Env(Drift, push=0.2), instance, "Drift-v0", lambda: Drift(0.2), instance.to_gymnasium):
        engine(64, num_envs=2).fit(algorithm := small(A2C), env)
        trained.append(algorithm)
    engine(64, num_envs=2).fit(algorithm := small(A2C), Env(instance).wrap(gym.Wrapper))
    assert all(same_weights(algorithm, each) for each in trained) and vars(instance) == {"push": 0.2}


def test_what_a_constructor_draws_is_the_same_in_training_and_evaluation():
    class Drawn(Drift):
        def __init__(self):
            self.push = torch.rand(()) + np.random.rand()

    assert Env(Drawn).make(1, 0).env.push == Env(Drawn).make(2, 5).env.push


def test_the_check_has_several_rows_and_advises_noise():
    broadcasts = type("Own", (Drift,), {"step": lambda self, state, action, _: (state, state - action, False)})
    draws = type("Own", (Drift,), {"initial": lambda self, noise: torch.rand_like(noise)})
    assert "reward as a tensor" in str(check(Env(broadcasts)).problems)
    assert "from `noise`" in check(Env(draws)).problems["seed"]


def test_a_time_limit_that_is_given_replaces_its_own():
    env = Env("lightrl/Pendulum-v1", max_episode_steps=230, g=3)
    assert (made := env.make(2).env).max_steps == 230 and made.g == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action_space": 2}, "no Gymnasium action_space"),
        ({"action_masks": lambda self, state: None}, "Name it action_mask"),
        ({"max_steps": 0}, "max_steps"),
        ({"step": FunctionalEnv.step}, "must define step"),
        ({"initial": lambda self, noise: torch.zeros(1)}, "initial must give .* each of the 3 environments"),
        ({"observe": lambda self, state: state.numpy()}, "observe must give .* gave a ndarray"),
        ({"observe": lambda self, state: state.repeat(1, 2)}, "does not fit its space"),
        ({"step": lambda self, state, *_: (state, 0)}, "must return the state, the reward and terminated"),
        ({"step": lambda self, state, *_: (state, 0, False, state[:, 0] > 0)}, "may add a dict of info"),
        ({"step": lambda self, state, action, _: (state + action, 0, False)}, r"shape \(3, 1\) a .* \(3, 3\)"),
        ({"step": lambda self, state, *_: (state, state.sum(), False)}, r"reward as a tensor of shape \(3,\)"),
        ({"initial": lambda self, noise: noise.long()}, "made a int64 tensor .* a float32"),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mistake_is_named(engine, change, message, compiled):
    with pytest.raises(UsageError, match=message):
        engine(64, num_envs=3, compile=compiled).fit(small(A2C), type("Own", (Drift,), change))


@pytest.mark.parametrize(
    ("method", "settings"),
    [*((method, {}) for method in SMALL), (CEM, {}), (PPO, {"workers": 2, "compile": True}), (A3C, {"workers": 1})],
)
def test_it_trains_and_evaluates_with_every_method(engine, method, settings):
    algorithm = CEM(population=4) if method is CEM else small(method)
    settings = {"workers": 0, "eval_every": 128, "eval_episodes": 3, **settings}
    summary = engine(256, **settings).fit(algorithm, Steered if is_continuous(method) else Corridor)
    assert summary["updates"] and summary["evaluation"]["episodes"] == 3


class Regularised(DQN):
    def loss(self, batch):
        loss = super().loss(batch)
        loss.terms["size"] = 0.1 * loss.outputs["values"].square().mean(-1) * batch["next", "info", "cost"][..., 0]
        return loss


CORE = {"sequence_length": 2, "burn_in": 1}


@pytest.mark.parametrize(
    ("make", "env"),
    [
        (partial(small, PPO, core="lstm", sequence_length=4, privileged_keys="secret"), Corridor),
        (partial(small, PPO, frame_stack=2, time_aware=True, exploration="correlated_noise"), Steered),
        (partial(small, A2C, core="transformer", rollout_steps=4), Drift),
        (partial(small, PQN, exploration="epsilon_z"), Corridor),
        (partial(small, IMPALA), Drift),
        (partial(Regularised, **SMALL[DQN], hidden=16, info_keys="cost", frame_stack=2), Corridor),
        (partial(small, DQN, core="gru", **CORE), Corridor),
        (partial(small, LESSON), Drift),
        (partial(small, TD3, n_step=3), Steered),
        (partial(small, SAC), Corridor),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_compiled_run_agrees_with_an_eager_one(engine, capsys, make, env, device):
    results = []
    for compiled in (False, True):
        run = engine(160, num_envs=4, workers=0, compile=compiled, console=True, accelerator=device)
        run.fit(algorithm := make(), env)
        results.append((algorithm.state_dict(), learning_columns(run.out)))
    assert_close(*results, atol=2e-4, rtol=1e-3)
    assert "eagerly" not in capsys.readouterr().out


@pytest.mark.parametrize("env", [Corridor, Env(Corridor).wrap(gym.Wrapper)])
def test_hooks_get_the_same_rollouts_and_episodes(engine, env):
    witnesses = Witness(), Witness()
    for compiled, witness in zip((False, True), witnesses, strict=True):
        witness.on_rollout = lambda run, batch, kept=witness.rollouts: kept.append(batch)  # not a copy
        engine(96, num_envs=3, compile=compiled, callbacks=[witness]).fit(small(DQN, core="gru", **CORE), env)
    assert_close(*([each.to_dict() for each in witness.rollouts] for witness in witnesses), atol=1e-4, rtol=1e-4)
    assert witnesses[0].episodes == witnesses[1].episodes and "success" in witnesses[0].episodes[0].metrics


def frequent_updates():
    return DQN(hidden=16, batch_size=8, warmup_frames=20, rollout_steps=2, buffer_size=300, n_step=3, target_every=20)


@pytest.mark.parametrize("num_envs", [2, 4])
def test_cycles_in_one_call_change_no_bit(engine, monkeypatch, num_envs):
    counts, run = [], cycles._Cycles.run
    monkeypatch.setattr(cycles._Cycles, "run", lambda self, count: counts.append(count) or run(self, count))
    joined, apart = (engine(1000, num_envs=num_envs, compile=True, log_every=200) for _ in range(2))
    joined.fit(one := frequent_updates(), Corridor)
    assert sum(counts) * 2 * num_envs > 700
    counts.clear()
    apart.replace(callbacks=[Witness()]).fit(other := frequent_updates(), Corridor)
    assert not counts and same_weights(one, other) and learning_columns(joined.out) == learning_columns(apart.out)


class Harder(Callback):
    def on_metrics(self, run, row):
        if run.clock.frames == 3200:
            run.envs.set_attr("push", 0.1)


@pytest.mark.parametrize(
    ("make", "stop"),
    [(partial(small, PPO, core="gru", sequence_length=4), 1600), (frequent_updates, 3200), (frequent_updates, 4000)],
)
def test_a_compiled_run_resumes_exactly_around_a_change_of_its_environment(engine, make, stop):
    whole, stopped = (engine(6400, num_envs=2, compile=True, log_every=800, callbacks=[Harder()]) for _ in range(2))
    whole.fit(one := make(), Drift)
    stopped.replace(callbacks=[Harder(), StopAt(stop)]).fit(make(), Drift)
    stopped.fit(other := make(), Drift, resume="auto")
    assert same_weights(one, other) and learning_columns(whole.out) == learning_columns(stopped.out)


def test_a_change_reaches_compiled_rollouts_and_no_evaluation(engine):
    class Still(Witness):
        def on_rollout(self, run, batch):
            super().on_rollout(run, batch)
            run.envs.set_attr("push", 0.0)

    engine(2400, num_envs=2, compile=True, callbacks=[witness := Still()]).fit(small(A2C), env := Drift())
    moves = [(each["next", "observation"] - each["observation"]).abs().max() for each in witness.rollouts]
    assert moves[0] > 0.2 and max(moves[1:]) < 0.03 and env.push == 0.3


class Branching(Drift):
    def observe(self, state):
        return state if state.abs().max() < 9 else 0 * state


class Counting(A2C):
    def make_policy(self, spaces, trunk, head):
        class Policy(StochasticPolicy):
            steps = 0

            def choose(self, *given):
                self.steps += 1
                return super().choose(*given)

        return Policy(spaces, trunk, head)


@pytest.mark.parametrize(
    ("make", "env", "reason"), [(A2C, Branching, "Python reads the value"), (Counting, Drift, "it changes steps")]
)
def test_rollouts_that_cannot_be_compiled_are_eager_and_say_why(engine, capsys, make, env, reason):
    trained = make(hidden=8), make(hidden=8)
    for compiled, algorithm in zip((False, True), trained, strict=True):
        engine(128, num_envs=2, compile=compiled, console=True).fit(algorithm, env)
    assert_close(*(each.state_dict() for each in trained), atol=1e-5, rtol=1e-4)
    said = capsys.readouterr().out
    assert f"Rollouts run eagerly, because {reason}" in said and (
        env is Drift or "test_functional_env.py, line" in said
    )


@pytest.mark.parametrize("make", [partial(small, PPO), frequent_updates])
def test_a_compiled_rollout_is_checked_as_any_other(engine, capsys, make):
    class Failing(Drift):
        observation_space = Box(-1, 1, (1,))

        def step(self, state, action, noise):
            state, reward, terminated = super().step(state, action, noise)
            return state, reward.where(noise[:, 0] > 0.002, torch.nan), terminated

    messages = []
    for compiled in (False, True):
        with pytest.raises(RunError, match="NaN or infinite reward at its step") as caught:
            engine(9000, num_envs=2, compile=compiled, console=True).fit(algorithm := make(), Failing)
        assert "outside its space" in capsys.readouterr().out
        messages.append((str(caught.value), algorithm.clock.frames))
    assert messages[0] == messages[1]


def test_actions_of_several_parts_arrive_as_tensors_in_their_own_units(engine):
    class Parts(Drift):
        action_space = Dict(choice=MultiDiscrete([2, 3], start=[5, 5]), force=Box(10, 20, (1,)))

        def step(self, state, action, noise):
            fits = (action["choice"] >= 5).all(1) & (action["force"][:, 0] >= 10)
            return state, fits.float(), False

    for compiled in (False, True):
        assert engine(128, num_envs=2, compile=compiled).fit(small(A2C), Parts)["train_return"] == 11


def test_a_policy_from_our_acrobot_solves_gymnasiums(engine):
    engine(80_000).fit(algorithm := PPO(), "lightrl/Acrobot-v1")
    assert Engine(console=False).evaluate(algorithm, "Acrobot-v1", episodes=10)["return_mean"] > -110
