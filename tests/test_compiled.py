"""A compiled update gives what the eager one does, or steps aside and says why."""

import builtins
import itertools
import random
import sys
import time
import types
from contextlib import contextmanager, nullcontext
from datetime import datetime
from functools import partial
from time import perf_counter
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import SMALL, StopAt, Strict, Witness, blobs, learning_columns, same_weights, small, task_for
from torch import nn
from torch.testing import assert_close

from lightrl import Callback, Engine, Env, Linear, RunError, UsageError
from lightrl.algorithms import A2C, A3C, CEM, DQN, IMPALA, PPO, SAC, TD3, VAE, MultiAgent
from lightrl.engine import automatic
from lightrl.engine.plan import make_plan
from lightrl.fast import compiling
from lightrl.fast.native import toolchain
from lightrl.optim.compiled import StepGraph
from lightrl.runtime import machine

FACTOR, KEPT = 1.0, []
CONFIG, GENERATOR, TICKS = types.SimpleNamespace(cost=1.0, best=0), np.random.default_rng(0), [0]


@pytest.fixture
def calls(monkeypatch):
    """One entry for each update that a graph takes."""
    made, step = [], StepGraph.step

    def counted(graph):
        made.extend([None] * graph.times * bool(graph.tracer.stepped))
        return step(graph)

    monkeypatch.setattr(StepGraph, "step", counted)
    return made


@pytest.fixture
def compare(engine, capsys):
    """Trains eagerly and compiled, and returns the second's algorithm and what it said."""

    def run(make, env="CartPole-v1", callbacks=lambda: [], frames=128, **settings):
        results = []
        for compiled in (False, True):
            own = {"workers": 0, "num_envs": 4, "console": True, "compile": compiled, **settings}
            engine(frames, callbacks=[witness := Witness(), *callbacks()], **own).fit(algorithm := make(), env)
            row = {name: float(value) for name, value in witness.rows[-1].items() if "second" not in name}
            results.append((algorithm.state_dict(), row))
        assert_close(*results, atol=1e-4, rtol=1e-3)
        return algorithm, capsys.readouterr().out

    return run


@pytest.mark.parametrize("method", SMALL)
def test_every_method_agrees_under_schedules(compare, calls, method):
    rates = {"entropy_cost": Linear(0.1), "clip": Linear(0.3, 0.01), "tau": Linear(0.9), "target_noise": Linear(0.5)}
    settings = {name: rate for name, rate in rates.items() if name in method().settings}
    make = partial(small, method, core=None, lr=Linear(3e-3), max_grad_norm=0.3, normalize_rewards=True, **settings)
    algorithm, _ = compare(make, task_for(method))
    assert len(calls) == algorithm.clock.updates > 0


@pytest.mark.parametrize(
    ("method", "settings"),
    [(PPO, {"batch_size": 24}), (PPO, {"core": "gru", "sequence_length": 4}), (DQN, {"exploration": "rnd"}), (SAC, {})],
)
def test_a_team_agrees_as_its_agents_come_and_go(compare, calls, method, settings):
    games = pytest.importorskip("games")
    team = type("Team", (MultiAgent, method), {})
    algorithm, _ = compare(
        partial(team, **{"hidden": (8,), "lr": Linear(3e-3), **SMALL[method], **settings}), games.Relay
    )
    assert len(calls) == algorithm.clock.updates > 0


class Masked(Strict):
    def __init__(self):
        super().__init__(Dict({"x": Box(-1, 1, (2,)), "action_mask": MultiBinary(3)}), Discrete(3))

    def reset(self, **given):
        return self._allowing(*super().reset(**given))

    def step(self, action):
        return self._allowing(*super().step(action))

    def _allowing(self, observation, *rest):
        observation["action_mask"][1] = 1
        return observation, *rest


SHORT = {"sequence_length": 2, "burn_in": 1, "n_step": 1}


@pytest.mark.parametrize(
    ("method", "settings", "env"),
    [
        (PPO, {"core": "lstm", "sequence_length": 4, "value_clip": Linear(0.1, 0.05), "optimizer": "rmsprop"}, Masked),
        (A2C, {"core": "episodic", "rollout_steps": 4, "optimizer": "adamw"}, Masked),
        (IMPALA, {"core": "gru", "rollout_steps": 4, "trust_region": 0.1, "policy_cloning_cost": Linear(1)}, Masked),
        (DQN, {"core": "stacked", "prioritized": True, "dueling": True, "exploration": "rnd", **SHORT}, Masked),
        (TD3, {"core": "rgu", "prioritized": True, **SHORT}, "Pendulum-v1"),
    ],
)
def test_cores_masks_and_priorities_agree(compare, calls, method, settings, env):
    algorithm, _ = compare(partial(small, method, **settings), env)
    assert len(calls) == algorithm.clock.updates > 0


def test_an_autoencoder_agrees(compare, calls):
    algorithm, _ = compare(partial(VAE, hidden=8, batch_size=8, beta=Linear(0, 1)), blobs(45), num_envs=None, frames=80)
    assert len(calls) == algorithm.clock.updates > 0


def with_term(term, **attributes):
    class Own(PPO):
        def build(self, spaces):
            super().build(spaces)
            self.extra, self.cost, self.table, self.counter = nn.Linear(4, 1), 0.5, {"cost": 0.5}, itertools.count()
            self.counts, self.tick = [0], ticker()
            self.drop, self.array, self.mean = nn.Dropout(0.5), np.ones(1), torch.zeros(())

        def loss(self, batch):
            loss = super().loss(batch)
            loss.terms["own"] = term(self, batch) * loss.outputs["value"].square()
            return loss

    return lambda: type("Own", (Own,), {"ticks": 0, **attributes})(hidden=8, rollout_steps=8, epochs=2, batch_size=16)


def running_mean(self, batch):
    self.mean.lerp_(batch["observation"].mean(), 0.5)
    return self.mean.clone()


@pytest.mark.parametrize(
    "term",
    [
        lambda self, batch: self.cost * self.extra(batch["observation"]).squeeze(-1).square(),
        lambda self, batch: self.now(self.lr) * self.table["cost"] * FACTOR,
        lambda self, batch: self.drop(batch["weight"]) * torch.rand(()),
        running_mean,
        lambda self, batch: (nn.functional.one_hot(batch["action"], 2) * batch["observation"][..., :2]).sum(-1).abs(),
        lambda self, batch: torch.distributions.Categorical(logits=batch["observation"]).entropy(),
        lambda self, batch: np.log(2) * torch.tensor([1.0, 2.0]).mul_(2).sum(),
        lambda self, batch: self.mean.data.add_(1).clone(),
    ],
)
def test_a_subclasss_term_of_tensors_is_compiled(compare, calls, term):
    algorithm, said = compare(with_term(term))
    assert len(calls) == algorithm.clock.updates and "eagerly" not in said


def counts(self, batch):
    self.cost += 1
    return self.cost


def appends(self, batch):
    self.table.setdefault("seen", []).append(1)
    return len(self.table["seen"])


def once(self, batch):
    if self.table.pop("cost", None):
        self.mean.add_(3)
    return self.mean.clone()


def rebinds(self, batch):
    self.mean.data = self.mean + 1
    return self.mean.clone()


def sets(self, batch):
    return self.mean.set_(self.mean + 1).clone()


def rounds_straight_through(self, batch):
    seen = 10 * batch["observation"][..., 0].abs()
    seen.data = seen.round()
    return seen


def counts_in_a_list(self, batch):
    self.counts[0] += 1
    return self.counts[0]


def counts_in_an_array(self, batch):
    self.array += 1
    return float(self.array[0])


def counts_on_its_class(self, batch):
    type(self).ticks += 1
    return self.ticks


def counts_in_a_closure(self, batch):
    return self.tick()


def ticker():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def keeps_a_tensor(self, batch):
    self.latest = batch["weight"].mean()
    return 1.0


def counts_and_then_reads(self, batch):
    self.counts[0] += 1
    self.mean.add_(1)
    return self.counts[0] * self.mean.item()


def imports_time(self, batch):
    import time

    return 1.0 if time.time() > 0 else 0.0


def catches_the_refusal(self, batch):
    try:
        return self.clock.progress
    except Exception:
        return 0.0


def logs(self, batch):
    self.log("own", batch["weight"].mean())
    return 1.0


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (counts, "it changes cost"),
        (appends, "it changes table"),
        (once, "it changes table"),
        (rebinds, "it replaces the data of a tensor"),
        (sets, "it changes the data of a tensor"),
        (rounds_straight_through, "it replaces the data of a tensor"),
        (counts_in_a_list, "it changes counts"),
        (counts_on_its_class, "it changes ticks"),
        (counts_in_a_closure, "it changes a variable of a closure"),
        (keeps_a_tensor, "it changes latest"),
        (counts_and_then_reads, "Python reads the value"),
        (imports_time, "calls time"),
        (catches_the_refusal, "reads clock"),
        (lambda self, batch: 1.0 if self.clock.updates < 5 else 3.0, "reads clock"),
        (lambda self, batch: 1.0 if np.random.rand() < 0.9 else 3.0, "NumPy's random numbers"),
        (lambda self, batch: 1.0 if GENERATOR.random() < 1 else 3.0, "GENERATOR"),
        (lambda self, batch: 1.0 if perf_counter() > 0 else 3.0, "perf_counter"),
        (lambda self, batch: 1.0 if datetime.now().year > 2000 else 3.0, "datetime"),
        (lambda self, batch: 1 + 1e-9 * np.random.default_rng().random(), "two traces of it differ"),
        (lambda self, batch: torch.tensor(np.random.default_rng().random()) * 0 + 1, "two traces of it differ"),
        (lambda self, batch: 1.0 if self.critic[0].weight.grad is None else 3.0, "grad"),
        (lambda self, batch: print("an update") or 1.0, "calls print"),
        (lambda self, batch: self.trainer.optimizers[0].param_groups[0]["lr"], "the trainer"),
        (logs, "calls log of lightning"),
        (lambda self, batch: self.clock.progress, "reads clock"),
        (lambda self, batch: self.global_step * 0 + 1, "global_step"),
        (lambda self, batch: next(self.counter), "counter"),
        (lambda self, batch: random.random(), "calls random"),
        (lambda self, batch: np.random.rand(), "rand"),
        (counts_in_an_array, "it changes array"),
        (lambda self, batch: min(time.time(), 1), "calls time"),
        (lambda self, batch: 2.0 if batch["observation"].sum() > 0 else 1.0, "Python reads the value"),
        (lambda self, batch: float(batch["observation"].numpy()[0, 0, 0] > 0), "Python reads the value"),
        (lambda self, batch: batch["observation"][batch["action"] == 1].abs().sum(), "depends on values"),
    ],
)
def test_python_that_a_graph_would_freeze_runs_eagerly_with_the_reason(compare, calls, term, reason):
    _, said = compare(with_term(term))
    assert not calls and "runs eagerly, because" in said and reason in said.partition("runs eagerly")[2]


CHANGES = {
    "cost": lambda algorithm: setattr(algorithm, "cost", 3.0),
    "table": lambda algorithm: algorithm.table.update(cost=3.0),
    "FACTOR": lambda algorithm: globals().update(FACTOR=3.0),
    "array": lambda algorithm: algorithm.array.fill(3.0),
    "shared": lambda algorithm: setattr(type(algorithm), "shared", 3.0),
    "clip": lambda algorithm: setattr(algorithm, "clip", 1e-4),
    "p": lambda algorithm: setattr(algorithm.drop, "p", 0.1),
    "training": lambda algorithm: algorithm.drop.eval(),
    "mean": lambda algorithm: setattr(algorithm, "mean", torch.ones(())),
    "the data of a tensor": lambda algorithm: setattr(algorithm.mean, "data", torch.ones(1)),
    "which parameters take gradients": lambda algorithm: algorithm.critic[0].requires_grad_(False),
    "a hook": lambda algorithm: algorithm.critic.register_forward_hook(lambda *given: 2 * given[2]),
    "a module or a tensor": lambda algorithm: algorithm.critic.__setitem__(1, nn.ReLU()),
    "an optimiser": lambda algorithm: algorithm.trainer.strategy.setup_optimizers(algorithm.trainer),
    "value_loss": lambda algorithm: setattr(type(algorithm), "value_loss", lambda self, batch, value: value.abs()),
    "betas": lambda algorithm: algorithm.updater.optimizers(algorithm)[0].param_groups[0].update(betas=(0.1, 0.5)),
    "state": lambda algorithm: algorithm.updater.optimizers(algorithm)[0].state.clear(),
}


def uses_everything(self, batch):
    return (
        self.cost * self.table["cost"] * self.array.item() * FACTOR * self.shared * self.drop(batch["weight"])
        + self.mean
    )


class Change(Callback):
    def __init__(self, change):
        self.change = change

    def on_start(self, run):
        globals().update(FACTOR=1.0)

    def on_rollout(self, run, batch):
        if run.clock.frames == 96:
            self.change(run.algorithm)


@pytest.mark.parametrize("name", CHANGES)
def test_a_value_that_changes_between_updates_is_noticed(compare, calls, name):
    make = with_term(uses_everything, shared=1.0, value_loss=PPO.value_loss)
    _, said = compare(make, callbacks=lambda: [Change(CHANGES[name])])
    assert len(calls) == 8 and f"because {name} has changed" in said


def test_a_rate_or_a_tensor_that_is_changed_in_place_stays_compiled(compare, calls):
    def change(algorithm):
        algorithm.lr, algorithm.gamma = 0.05, 0.5  # which only the advantages read
        algorithm.mean.fill_(2.0)

    compare(with_term(uses_everything, shared=1.0), callbacks=lambda: [Change(change)])
    assert len(calls) == 16


def test_a_value_that_learn_changes_within_a_batch_is_noticed(compare, calls):
    class Annealing(DQN):
        def learn(self, batch):
            self.reward_scale = 1.0 if self.clock.updates < 3 else 5.0
            super().learn(batch)

    _, said = compare(partial(Annealing, **SMALL[DQN]))
    assert len(calls) == 3 and "reward_scale has changed" in said


class Defaults:
    cost = 1.0


def scaled_by(box):
    return lambda: box["cost"]


HELPERS = types.ModuleType("helpers_of_a_user")
exec("COST = 1.0\ndef cost():\n    return COST", vars(HELPERS))


class Changing(DQN):
    """`learn` makes its change before the fourth update, which is not the first of a batch."""

    change = None

    def build(self, spaces):
        super().build(spaces)
        self.costs, self.defaults, self.box = [1.0], Defaults(), {"cost": 1.0}
        self.scaled = scaled_by(self.box)
        self.register_buffer("level", torch.ones(()))
        CONFIG.cost = Defaults.cost = HELPERS.COST = 1.0

    def loss(self, batch):
        loss = super().loss(batch)
        cost = self.costs[0] * self.scaled() * CONFIG.cost * self.defaults.cost * HELPERS.cost() * self.level
        loss.terms["q"] = cost * getattr(self, "bonus", 1.0) * loss.terms["q"]
        return loss

    def learn(self, batch):
        if self.clock.updates == 3:
            type(self).change(self)
        super().learn(batch)


def changing(change):
    return partial(type("Own", (Changing,), {"change": change}), **SMALL[DQN])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda self: self.costs.insert(0, 5.0), "costs"),
        (lambda self: self.box.update(cost=5.0), "a variable of a closure"),
        (lambda self: setattr(CONFIG, "cost", 5.0), "cost"),
        (lambda self: setattr(Defaults, "cost", 5.0), "cost"),
        (lambda self: setattr(HELPERS, "COST", 5.0), "COST"),
        (lambda self: setattr(self, "level", self.level.clone()), "a module or a tensor"),
        (lambda self: self.policy.head.register_forward_hook(lambda *given: 2 * given[2]), "a hook"),
        (lambda self: self.policy.head[0].requires_grad_(False), "which parameters take gradients"),
        (lambda self: self.updater.optimizers(self)[0].state.clear(), "state"),
    ],
)
def test_whatever_learn_changes_is_noticed_before_the_next_update(compare, calls, change, name):
    _, said = compare(changing(change))
    assert len(calls) == 3 and f"because {name} has changed" in said


def test_data_that_learn_assigns_is_used_at_once(compare, calls):
    _, said = compare(changing(lambda self: setattr(self.level, "data", 5 * self.level)))
    assert "the data of a tensor has changed" in said


@pytest.mark.parametrize(
    "change", [lambda self: setattr(self, "bonus", 5.0), lambda self: setattr(self.defaults, "cost", 5.0)]
)
def test_an_attribute_that_was_absent_is_compiled_in(compare, calls, change):
    algorithm, said = compare(changing(change))
    assert len(calls) == algorithm.clock.updates and "eagerly" not in said


def test_values_that_the_update_never_reads_may_change(compare, calls):
    seen = []

    class Busy(Changing):
        history, steps = [], 0

        def learn(self, batch):
            self.steps += 1
            self.reward_scale = float(str(self.reward_scale))  # equal, and another object
            self.history.append(GENERATOR.random())
            seen.append(time.time())
            TICKS[0] += 1
            CONFIG.best += 1
            DQN.learn(self, batch)

    algorithm, said = compare(partial(Busy, **SMALL[DQN]))
    assert len(calls) == algorithm.clock.updates > 3 and "eagerly" not in said


def test_an_object_that_keeps_gaining_attributes_is_not_traced_for_ever(compare, calls):
    class Hoarding(DQN):
        def learn(self, batch):
            setattr(self, f"note_{self.clock.updates}", None)
            super().learn(batch)

    _, said = compare(partial(Hoarding, **SMALL[DQN]))
    assert len(calls) == 10 and "keep gaining attributes" in said


@pytest.mark.parametrize("term", [uses_everything, counts_and_then_reads])
def test_tracing_leaves_python_as_it_was_and_a_profiler_running(engine, calls, term):
    algorithm, profiled = with_term(term, shared=1.0)(), set()
    spaces = [vars(builtins), globals(), *map(vars, type(algorithm).__mro__[:4])]
    before = [dict(each) for each in spaces]
    change = Callback()
    change.on_rollout = lambda *_: sys.setprofile(lambda frame, *_: profiled.add(frame.f_code.co_name))
    try:
        engine(32, num_envs=4, compile=True, callbacks=[change]).fit(algorithm, "CartPole-v1")
    finally:
        sys.setprofile(None)
    assert all(each[name] is value for each, old in zip(spaces, before, strict=True) for name, value in old.items())
    assert {type(key) for each in (*spaces, *map(vars, algorithm.modules())) for key in each} == {str}
    assert term.__name__ in profiled and "now" not in vars(algorithm)


@pytest.mark.parametrize("method", [PPO, TD3])
def test_a_compiled_run_resumes_exactly(engine, calls, method):
    whole, stopped = (engine(192, num_envs=4, compile=True, log_every=64) for _ in range(2))
    whole.fit(one := small(method), task_for(method))
    stopped.replace(callbacks=[StopAt(128)]).fit(small(method), task_for(method))
    stopped.fit(other := small(method), task_for(method), resume="auto")
    assert same_weights(one, other) and learning_columns(whole.out) == learning_columns(stopped.out)
    assert len(calls) == 2 * one.clock.updates


@pytest.mark.parametrize("stop", [128, 384])
@pytest.mark.parametrize("method", [PPO, DQN])
def test_auto_switches_at_a_fixed_frame_and_resumes_exactly_on_either_side(engine, calls, monkeypatch, method, stop):
    monkeypatch.setitem(automatic._UPDATES_THAT_REPAY, "small", 1)
    monkeypatch.setitem(automatic._UPDATES_WHILE_BUILDING, "small", 8 if method is PPO else 96)
    monkeypatch.setattr(automatic, "_STEPS_THAT_REPAY", 1)
    env = Env("Acrobot-v1", max_episode_steps=30)
    whole, stopped = (engine(512, num_envs=4, log_every=128, eval_every=128, checkpoint_every=128) for _ in range(2))
    whole.fit(one := small(method), env)
    assert len(calls) == (10 if method is PPO else 144) and all(each.grad is None for each in one.parameters())
    stopped.replace(callbacks=[StopAt(stop)]).fit(small(method), env)
    stopped.fit(other := small(method), env, resume="auto")
    assert same_weights(one, other) and learning_columns(whole.out) == learning_columns(stopped.out)


def test_a_value_that_an_environment_changes_is_noticed(engine, calls, capsys):
    class Meddling(gym.Wrapper):
        def step(self, action):
            CONFIG.cost = 5.0 if self.get_wrapper_attr("_elapsed_steps") > 24 else 1.0
            return super().step(action)

    class Own(Changing):
        learn = DQN.learn

    engine(160, num_envs=4, compile=True, console=True).fit(Own(**SMALL[DQN]), Env("Acrobot-v1").wrap(Meddling))
    assert len(calls) == 16 and "cost has changed" in capsys.readouterr().out


def test_a_term_that_is_not_finite_is_named_and_changes_no_weight(engine, calls):
    def change(algorithm):
        algorithm.mean.fill_(torch.nan)
        KEPT[:] = [each.clone() for each in algorithm.parameters()]

    with pytest.raises(RunError, match="term 'own' became NaN or infinite at frame 96"):
        engine(128, num_envs=4, compile=True, callbacks=[Change(change)]).fit(
            algorithm := with_term(lambda self, batch: self.mean)(), "CartPole-v1"
        )
    assert len(calls) == 12 and all(map(torch.equal, KEPT, algorithm.parameters()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_real_thing_agrees_and_is_built_once(compare, engine, monkeypatch, tmp_path, capsys, device):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    make = partial(small, SAC, hidden=(128, 128), batch_size=128, lr=Linear(1e-4), updates_per_frame=0.125)
    _, said = compare(make, "Pendulum-v1", accelerator=device)
    assert "eagerly" not in said and any(tmp_path.rglob("*.so")) == (device == "cpu")
    toolchain._workshop.cache_clear()
    monkeypatch.setattr(toolchain, "subprocess", None)
    engine(256, seed=1, num_envs=4, compile=True, console=True, accelerator=device).fit(make(), "Pendulum-v1")
    assert "eagerly" not in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("core", [None, "lstm"])
@pytest.mark.parametrize("method", SMALL)
def test_every_method_is_captured_as_a_cuda_graph(compare, method, core):
    _, said = compare(partial(small, method, core=core), task_for(method), accelerator="gpu")
    assert "eagerly" not in said


def test_a_capture_has_a_stream_of_its_own_and_leaves_it_if_it_fails(monkeypatch):
    first, side, current = Mock(), Mock(), []

    @contextmanager
    def entered(stream):
        before, current[:] = current[:], [stream]
        try:
            yield
        finally:
            current[:] = before

    @contextmanager
    def capture(graph, stream=None):
        current[:] = [stream]
        yield
        raise RuntimeError(f"It failed, and stays in {'its own' if stream is side else 'another'} stream")

    parts = {"Stream": lambda: side, "current_stream": lambda: current[0], "stream": entered, "graph": capture}
    for name, part in (parts | {"CUDAGraph": Mock(), "device": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, part)
    with entered(first):
        with pytest.raises(RuntimeError, match="its own stream"):
            compiling._Captured(Mock(), torch.device("cuda"))
        assert current == [first]
    first.wait_stream.assert_called_once_with(side)


def test_a_compiler_that_fails_costs_only_time(compare, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (compiler := tmp_path / "compiler").write_text("#!/bin/sh\necho 'error: no room' >&2\nexit 1")
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    assert "compiling it failed (error: no room)" in compare(partial(small, PPO))[1]


def planned(algorithm, env="CartPole-v1", **settings):
    return make_plan(Engine(**settings)._freeze(), algorithm, Env(env), None)


def test_auto_goes_by_the_settings(monkeypatch):
    long = {"frames": 5_000_000}
    assert planned(PPO(), **long).setup.compiled and planned(SAC(), "Pendulum-v1", frames=100_000).setup.compiled
    assert 0 < planned(PPO()).setup.compiled_from == planned(PPO(), **long).setup.compiled_from < 20_000
    assert not planned(PPO(), frames=20_000).setup.compiled and not planned(PPO(core="lstm"), **long).setup.compiled
    assert not any(planned(PPO(), **long, **{off: False}).setup.compiled for off in ("compile", "fast_paths"))
    assert not planned(A3C(), frames=10**9).setup.compiled
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not (plan := planned(PPO(), **long)).setup.compiled and "C++ compiler" in plan.notices[0]


def test_threads_are_chosen_by_the_network_and_the_free_cores(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert planned(PPO()).threads == 1 and planned(PPO(), threads=3).threads == 3
    assert [planned(SAC(), "Pendulum-v1", workers=count).threads for count in (0, 1)] == [4, 3]


def test_options_that_could_do_nothing_are_refused(engine):
    with pytest.raises(UsageError, match="cuda_graphs needs"):
        engine(64, cuda_graphs=True).fit(PPO(), "CartPole-v1")
    for algorithm in (A3C(), CEM()):
        with pytest.raises(UsageError, match="Leave compile"):
            engine(64, compile=True).fit(algorithm, "CartPole-v1")
