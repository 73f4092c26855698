"""A user's own cores, optimisers, heads, policies and replay parts, given as code or by name."""

import inspect
import pydoc
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, Counting, StopAt, Witness, built, checkpoint_of, collector_for, same_weights, small, task_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightrl import Linear, UsageError, load_policy
from lightrl.algorithms import A2C, A3C, CEM, DDPG, DQN, IMPALA, METHODS, PPO, SAC, TD3, Algorithm, Capabilities
from lightrl.algorithms import settings as part_settings
from lightrl.algorithms.gradient_method import GradientMethod
from lightrl.cli import main
from lightrl.experiments import export
from lightrl.networks import GRU, Core, mlp
from lightrl.policies import DeterministicPolicy, StochasticPolicy
from lightrl.replay import PrioritizedSampler, ReplayBuffer, SamplePlan, Sampler, Storage, UniformSampler


def varied(method, **members):
    return type(f"Own{method.__name__}", (method,), members)(**{"hidden": (8,), **SMALL.get(method, {})})


@pytest.mark.parametrize("method", METHODS.values())
def test_a_method_is_shallow_and_explains_and_types_every_setting(method):
    bases = [each for each in method.__mro__[1:] if issubclass(each, Algorithm) and each not in METHODS.values()]
    bases = [each for each in bases if each is not GradientMethod]  # which only holds what two families share
    assert len(bases) <= 3 + method.capabilities.is_offline and all(
        each.__name__ in __import__("lightrl").algorithms.__all__ for each in bases
    )
    shown, settings = pydoc.render_doc(method).partition("Method resolution order")[0], inspect.signature(method)
    assert [name for name in settings.parameters if f"    {name} (" not in shown] == []
    classes = [each for each in method.__mro__ if issubclass(each, Algorithm)]
    typed = "".join(inspect.getsource(each) for each in classes if "@has_settings" in inspect.getsource(each))
    typed += inspect.getsource(part_settings)
    assert [name for name in settings.parameters if f"    {name}: " not in re.sub(r'(?s)""".*?"""', "", typed)] == []


def test_a_setting_that_a_subclass_misspells_on_its_way_up_is_named():
    class Mine(PPO):
        def __init__(self, **settings):
            super().__init__(gama=0.5, **settings)

    with pytest.raises(UsageError, match=r"no setting 'gama'.*gamma"):
        Mine()


def test_default_settings_change_defaults_and_fix_nothing():
    class Mine(PPO):
        default_settings = {"gamma": 0.5, "hidden": (3,), "epochs": 2}

    class Older(Mine):
        def __init__(self, epochs=4, **more):
            super().__init__(epochs=epochs, lr=0.25, **more)

    mine = Mine(gamma=0.7).replace(hidden=5)
    assert (mine.gamma, mine.hidden, mine.epochs, mine.lr, Mine().settings["gamma"]) == (0.7, (5,), 2, 1e-3, 0.5)
    assert (Older().epochs, Older().lr, Older().gamma) == (4, 0.25, 0.5)
    with pytest.raises(UsageError, match=r"no setting 'gama'.*gamma"):
        type("Typo", (PPO,), {"default_settings": {"gama": 1}})
    with pytest.raises(UsageError, match="no setting 'gae_lambda'"):
        IMPALA(gae_lambda=0.9)


def test_what_a_method_refuses_is_declared_once(engine):
    refuses = {("workers", "precision"): "{name} cannot."}
    with pytest.raises(UsageError, match="OwnPPO cannot"):
        engine(64, workers=1, precision="bf16-mixed").fit(
            varied(PPO, capabilities=Capabilities(refuses=refuses)), "CartPole-v1"
        )
    with pytest.raises(UsageError, match="OwnPPO needs Discrete"):
        engine(64).fit(varied(PPO, capabilities=Capabilities("discrete")), "Pendulum-v1")


@pytest.mark.parametrize("core", [GRU, nn.RNNCell, nn.LSTMCell, nn.GRU, nn.LSTM, lambda sizes: GRU(sizes)])
def test_a_core_given_as_code_acts_as_it_learns(core):
    algorithm = small(PPO, core=core)
    batch = collector_for(algorithm, "CartPole-v1", 3, 40).rollout()
    assert batch["state"].abs().sum() > 0 and batch["is_init"][:, 1:].any()
    assert_close(algorithm.evaluate_actions(batch)[1]["log_prob"], batch["action_log_prob"])


class Misshapen(Core):
    def __init__(self, sizes):
        super().__init__()
        self.widths = [3]

    def cell(self, x, parts):
        return x, [x]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PPO(core=nn.GRUCell(2, 2)), "not an instance of GRUCell"),
        (lambda: PPO(core=nn.Linear), "core must take one argument, a CoreSizes"),
        (lambda: PPO(core=nn.Identity), "must give a lightrl.networks.Core"),
        (lambda: PPO(core=Misshapen), r"by its widths, \(2, 3\)"),
        (lambda: PPO(core="nowhere.py:Core"), "There is no file"),
        (lambda: PPO(optimizer=list), "must make a torch optimiser"),
        (lambda: varied(PPO, make_critic=lambda self, features: nn.Linear(features, 2)), r"to \(2, 3, 1\), and gave"),
        (lambda: varied(DQN, make_replay=lambda self, storage: storage), "must return a lightrl.replay.ReplayBuffer"),
    ],
)
def test_a_part_that_does_not_fit_is_named_before_anything_is_written(engine, make, message):
    trainer = engine(64)
    with pytest.raises(UsageError, match=message):
        trainer.fit(make(), "CartPole-v1")
    assert not trainer.out.exists()


@pytest.mark.parametrize(("method", "workers"), [(A2C, 0), (A3C, 1)])
def test_an_optimiser_from_a_factory_follows_the_schedule(engine, capsys, method, workers):
    rate = Linear(0.1, 0.01)
    own = small(method, optimizer=partial(torch.optim.SGD, lr=7.0, momentum=0.5), lr=rate)
    engine(128, workers=workers, num_envs=2, console=True).fit(own, "CartPole-v1")
    assert "own lr of 7.0 has no effect" in capsys.readouterr().out

    class ByHand(method):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0, momentum=0.5)

        def learn(self, batch):
            self.updater.optimizers(self)[0].param_groups[0]["lr"] = self.now(rate)
            super().learn(batch)

    engine(128, workers=workers, num_envs=2).fit(by_hand := ByHand(hidden=32, **SMALL[method]), "CartPole-v1")
    assert same_weights(own, by_hand)


def test_on_resuming_an_optimisers_new_arguments_count_and_another_class_is_refused(engine, tmp_path):
    def fit(frames, optimizer):
        engine(frames, out=tmp_path, num_envs=2).fit(small(A2C, optimizer=optimizer), "CartPole-v1", resume="auto")
        return checkpoint_of(tmp_path)["optimizer_states"][0]["param_groups"][0]["weight_decay"]

    assert fit(32, partial(torch.optim.AdamW, weight_decay=0.1)) == 0.1
    assert fit(64, partial(torch.optim.AdamW, weight_decay=0.3)) == 0.3
    with pytest.raises(UsageError, match="the run's is AdamW"):
        fit(96, partial(torch.optim.SGD))


class Marked(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, outputs))


@pytest.mark.parametrize("method", [PPO, IMPALA, DQN, DDPG, TD3, SAC])
def test_a_head_or_a_critic_is_replaced_alone_and_trained(engine, method):
    for name, make in (("make_head", Marked), ("make_critic", lambda inputs: Marked(inputs, 1))):
        if hasattr(method, name):
            algorithm = varied(method, **{name: staticmethod(make)})
            engine(192, workers=0, num_envs=4).fit(algorithm, task_for(method))
            own = {key: each for key, each in algorithm.named_modules() if isinstance(each, Marked)}
            assert own and all(("head" in key) == (name == "make_head") for key in own)
            assert all((each[1].weight != 1).any() for each in own.values())


def test_evolution_takes_a_head_too(engine):
    algorithm = varied(CEM, make_head=lambda self, features, outputs: mlp(features, (3, 3), outputs))
    engine(64).fit(algorithm, "CartPole-v1")
    assert len(algorithm.mean) == 15 + 12 + 8


class Summing(StochasticPolicy):
    """Its action depends on a state of its own."""

    def initial_state(self, rows):
        return super().initial_state(rows) | {"own": {"steps": torch.zeros(rows, 1, dtype=torch.int64)}}

    def forward(self, inputs, state, explore):
        _, extras, state = super().forward(inputs, state, explore)
        steps = state["own"]["steps"] * ~inputs.is_init + 1
        return (steps % 3 == 0).long(), extras | {"steps": steps}, state | {"own": {"steps": steps}}


class Stepping(Summing):
    def step(self, inputs, state, explore):
        action, extras, state = super().step(inputs, state, explore)
        return action, extras | {"newest": state["frames"][""][:, -1]}, state


@pytest.mark.parametrize(("policy", "workers"), [(Summing, 0), (Stepping, 0), (Stepping, 1)])
def test_a_policys_own_state_and_extras_reach_rollouts_resumes_and_exports(engine, tmp_path, policy, workers):
    def make():
        return varied(A2C, make_policy=lambda self, *parts: policy(*parts)).replace(frame_stack=2, core="gru")

    env, settings = partial(Counting, (13,)), {"out": tmp_path / "run", "num_envs": 1, "workers": workers}
    engine(32, callbacks=[StopAt(8), seen := Witness()], **settings).fit(make(), env)
    engine(32, callbacks=[seen], **settings).fit(algorithm := make(), env, resume="auto")
    rollouts = torch.cat(seen.rollouts, 1)
    assert rollouts["steps"][0].tolist() == [step % 13 + 1 for step in range(32)]
    assert policy is Summing or torch.equal(rollouts["newest"], rollouts["observation"][:, :, -1])

    shapes = export(algorithm.policy, tmp_path / "policy.pt2")["inputs"]
    exported, state, actions = torch.export.load(tmp_path / "policy.pt2").module(), torch.zeros(shapes["state"][0]), []
    for step in range(6):
        action, state = exported(torch.zeros(1, 1), state, torch.tensor([step == 0]), torch.zeros(1))
        actions.append(action.item())
    assert actions == [0, 0, 1, 0, 0, 1] == [algorithm.policy.act(np.zeros(1), 0) for _ in range(6)]


@pytest.mark.parametrize(
    ("extras", "message"),
    [({"weight": (2, 1)}, "already a key"), ({}, "needs the extra"), ({"x": (2, 5)}, r"\[2, 1, ...\]")],
)
def test_an_extra_that_would_be_lost_is_refused(extras, message):
    class Odd(StochasticPolicy):
        def choose(self, *arguments):
            return super().choose(*arguments)[0], {name: torch.zeros(shape) for name, shape in extras.items()}

    with pytest.raises(UsageError, match=message):
        collector_for(
            varied(A2C, make_policy=lambda self, *parts: Odd(*parts)), "CartPole-v1", 2, 2, needs_log_prob=True
        ).rollout()


@pytest.mark.parametrize("core", [None, "gru"])
def test_replay_keeps_every_key_and_sums_those_declared(engine, tmp_path, core):
    class Costly(DQN):
        summed_keys = ("cost",)

        def annotate(self, rollout):
            count = rollout["observation"]
            rollout["goal", "xy"] = count.expand(-1, -1, 2).bfloat16()
            rollout["next", "cost"], rollout["next", "seen"] = 2 * rollout["next", "reward"], count[..., 0].long() + 1
            self.keys = set(rollout.keys(True, True))
            return rollout

    for frames in (64, 96):
        algorithm = Costly(**SMALL[DQN], core=core, normalize_rewards=True)
        engine(frames, out=tmp_path, num_envs=2).fit(algorithm, Counting, resume="auto")
    sample = algorithm.replay.sample(200)
    assert algorithm.keys - set(sample.keys(True, True)) == ({("next", "state")} if core else set())
    assert torch.equal(sample["goal", "xy"][..., 1:], sample["observation"])
    assert torch.equal(sample["next", "seen"], sample["next", "observation"][..., 0].long())
    assert torch.equal(sample["next", "done"], sample["next", "seen"] == 5)
    assert_close(sample["next", "cost"], 2 * sample["next", "reward"])


@given(rollouts=st.integers(1, 9), capacity=st.sampled_from([12, 30, 300]))
def test_storage_knows_where_episodes_begin_and_end(rollouts, capacity):
    collector = collector_for(small(DQN), partial(Counting, (2, 5, 7)), 3, 4)
    replay = ReplayBuffer(storage := Storage(capacity, 3), UniformSampler(), SamplePlan(0.9))
    for _ in range(rollouts):
        replay.add(collector.rollout())
    slots = storage.held_slots()
    before, after = storage.episode_span(slots)
    count, ages = storage.read("observation", slots)[:, 0], storage.ages(slots)
    length = np.array([2, 5, 7])[slots // storage.length]
    assert np.array_equal(before, np.minimum(count, min(4 * rollouts, capacity // 3) - 1 - ages))
    assert np.array_equal(after, np.minimum(length - 1 - count, ages))
    assert np.array_equal(storage.read(("next", "observation"), storage.later(slots, after))[:, 0], count + after + 1)


class Cycling(Sampler):
    def __init__(self, stride):
        self.stride, self.place, self.worst = stride, 0, {}

    def draw(self, count):
        self.place += self.stride
        return np.resize(np.roll(self.storage.held_slots(), self.place + len(self.worst)), count)

    def on_errors(self, slots, errors):
        self.worst[int(slots[errors.argmax()])] = errors.max()


def test_a_sampler_and_a_transform_are_used_and_resume_with_no_code_for_that(engine, tmp_path):
    def fit(frames, out, stride=3, scale=2):
        def scaled(batch, storage):
            return batch.set(("next", "reward"), scale * batch["next", "reward"])

        def make_replay(self, storage):
            return ReplayBuffer(storage, Cycling(stride), self.sample_plan, [scaled])

        algorithm = varied(DQN, make_replay=make_replay)
        engine(256, out=tmp_path / out, callbacks=[StopAt(frames)], num_envs=2).fit(algorithm, Counting, resume="auto")
        return algorithm

    fit(128, "stopped")
    shutil.copytree(tmp_path / "stopped", tmp_path / "edited")
    whole = fit(256, "whole")
    assert same_weights(whole, fit(256, "stopped")) and not same_weights(whole, fit(256, "unscaled", scale=1))
    assert fit(256, "edited", stride=5).replay.sampler.stride == 5


@pytest.mark.parametrize(("slots", "message"), [([0.5, 1], "2 integers"), ([0, 20], "slot 20"), ([-1, 0], "slot -1")])
def test_a_sampler_that_draws_what_is_not_there_is_refused(slots, message):
    sampler = type("Wild", (PrioritizedSampler,), {"draw": lambda self, count: slots})()
    replay = ReplayBuffer(Storage(100, 1), sampler, SamplePlan(0.9))
    replay.add(collector_for(small(DQN), Counting, 1, 8).rollout())
    with pytest.raises(UsageError, match=message):
        replay.sample(2)


OWN = """
from lightrl import Callback
from lightrl.algorithms import DQN
from lightrl.exploration import Exploration
from lightrl.networks import GRU

class Core(GRU):
    pass

class Random(Exploration):
    def choose(self, turn):
        return turn.random()

class Greets(Callback):
    def on_start(self, run):
        run.say("hello")

class Method(DQN):
    default_settings = {"warmup_frames": 16, "batch_size": 16, "hidden": 4, "core_size": 4}

    def on_finish(self, run, summary):
        run.say("first edition")
"""


@pytest.mark.parametrize("where", ["own_parts.py", "own_parts"])
def test_named_parts_train_move_open_and_resume(tmp_path, monkeypatch, capsys, where):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path / "a")
    Path("own_parts.py").write_text(OWN)
    monkeypatch.syspath_prepend(".")
    parts = [
        f"algorithm.core={where}:Core",
        f"algorithm.exploration={where}:Random",
        f"engine.callbacks={where}:Greets",
    ]
    words = ["--algo", f"{where}:Method", "--env=CartPole-v1", "--frames=64", "--workers=1", "--set", *parts]
    assert main(["fit", *words, "engine.evaluators=1", "--out=runs/r"]) == 0
    assert "hello" in (said := capsys.readouterr().out) and not (where.endswith(".py") and "--trust" in said)
    assert main(["sweep", *words, "--seeds=1", "--out=runs/s"]) == 0

    monkeypatch.chdir((tmp_path / "a").rename(tmp_path / "b"))
    assert type(load_policy("runs/r").trunk.core).__name__ == "Core"
    assert main(["eval", "runs/r", "--episodes=1"]) == main(["report", "runs"]) == 0
    if where.endswith(".py"):
        Path(where).write_text(OWN.replace("first edition", "second edition"))
        assert main(["fit", "--resume=runs/r", "--frames=128"]) == 0
        assert "second edition" in (said := capsys.readouterr().out) and "code of algorithm" in said and "hello" in said
        Path(where).unlink()
        assert main(["eval", "runs/r", "--episodes=1"]) == 2 and "--trust" in capsys.readouterr().err
        assert main(["eval", "runs/r", "--episodes=1", "--trust"]) == 0


def test_a_part_set_over_a_recipe_is_still_there_on_resuming(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["--recipe=cartpole_ppo", "--frames=1", "--out=run", "--set", "engine.eval_every=None"]
    assert main(["fit", *words, "algorithm.optimizer=torch.optim:SGD", "algorithm.activation=torch.nn:GELU"]) == 0
    assert main(["fit", "--resume=run", "--frames=2000"]) == 0
    assert isinstance(load_policy("run").head[1], nn.GELU)
    assert "nesterov" in checkpoint_of("run")["optimizer_states"][0]["param_groups"][0]


@pytest.mark.parametrize("fast", [False, True])
def test_actions_that_have_been_broadcast_are_refused(engine, fast):
    class Offset(DeterministicPolicy):
        def explore(self, features):
            return self.best(features) + torch.zeros(len(features), 1)

    algorithm = varied(TD3, make_policy=lambda self, *parts: Offset(*parts))
    with pytest.raises(UsageError, match=r"shape \(4, 1, 1\), got \(4, 4, 1\)"):
        engine(128, num_envs=4, fast_paths=fast).fit(algorithm, "Pendulum-v1")


def test_a_deterministic_policys_target_action_is_squashed_as_its_own_is():
    clamped = type("Clamped", (DeterministicPolicy,), {"squash": lambda self, outputs: outputs.clamp(-1, 1)})
    algorithm = built(varied(DDPG, make_policy=lambda self, *parts: clamped(*parts)), "Pendulum-v1")
    assert torch.equal(algorithm.next_action(features := torch.randn(5, 1, 3)), algorithm.policy.best(features))


def test_a_layer_that_is_frozen_in_the_middle_of_a_run_stops_moving(engine):
    class Freezing(A2C):
        def on_rollout(self, run, batch):
            if run.clock.frames == 48:
                self.then = self.critic[0].requires_grad_(False).weight.clone()

    engine(128, num_envs=2).fit(algorithm := Freezing(rollout_steps=8), "CartPole-v1")
    assert torch.equal(algorithm.critic[0].weight, algorithm.then)
