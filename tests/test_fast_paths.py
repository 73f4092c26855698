"""Shortcuts step aside for whatever watches, and watching changes nothing but rounding."""

import copy
import re

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ROOT, SMALL, Strict, Witness, built, checkpoint_of, collector_for, small, task_for
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lightrl import Callback, Env, RunError
from lightrl.algorithms import A2C, CEM, DQN, PPO, SAC, Loss
from lightrl.fast import onednn, switch
from lightrl.fast.networks import with_fast_paths

PICTURES = Env(Strict, observation_space=Box(0, 255, (8, 8, 3), "uint8"), action_space=Discrete(2))
HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:For backward hooks")


@pytest.mark.parametrize("core", [None, "lstm"])
@pytest.mark.parametrize("method", SMALL)
def test_the_plain_route_takes_the_same_actions(engine, method, core):
    seen = [Witness(), Witness()]
    for fast, witness in enumerate(seen):
        trainer = engine(160, num_envs=4, workers=0, fast_paths=fast, callbacks=[witness])
        trainer.fit(small(method, core=core, frame_stack=2), task_for(method))
    for plain, fast in zip(*(each.rollouts for each in seen), strict=True):
        assert_close(plain.to_dict(), fast.to_dict(), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("method", "settings", "env"),
    [(PPO, {"core": "lstm"}, "CartPole-v1"), (SAC, {}, "Pendulum-v1"), (DQN, {"dueling": True}, PICTURES)],
)
def test_a_hook_on_any_module_fires(engine, method, settings, env, hook):
    algorithm, called = built(small(method, **settings), env), set()
    is_used = {
        name: module
        for name, module in algorithm.named_modules()
        if name.startswith(("policy", "critic")) and not isinstance(module, nn.ModuleList)
        if "moments" not in name and "largest_reward" not in name
    }
    if "backward" in hook:  # no gradient passes through the others
        is_used = {name: each for name, each in is_used.items() if name != "policy" and list(each.parameters())}
    for name, module in is_used.items():
        getattr(module, f"register_{hook}")(lambda *_, name=name: called.add(name))
    engine(96, num_envs=2).fit(algorithm, env)
    assert called == is_used.keys()


@pytest.mark.parametrize("name", ["policy.trunk.encoder.parts.0", "policy.trunk.core.rnn", "policy.head.0", "policy"])
def test_a_lone_hook_sees_every_step_of_acting(name):
    algorithm, calls = built(small(A2C, core="lstm"), "CartPole-v1"), []
    algorithm.get_submodule(name).register_forward_pre_hook(lambda *_: calls.append(name))
    with switch.fast_paths(True), with_fast_paths(algorithm):
        collector_for(algorithm, "CartPole-v1", 2, 5).rollout()
    assert len(calls) == 5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_global_hooks_flop_counters_and_transforms_see_a_sped_up_network(monkeypatch):
    monkeypatch.setattr(onednn, "MKL_IS_SLOW", True)
    monkeypatch.setattr(onednn, "_HEAVY_PRODUCT", 1)
    algorithm, x, kinds = built(small(PPO), "CartPole-v1"), torch.randn(6, 1, 4), set()
    critic, plain = algorithm.critic, nn.Sequential(*copy.deepcopy(algorithm.critic))
    with switch.fast_paths(True), with_fast_paths(algorithm):
        assert "Product" in str(critic[0](x[:, 0]).grad_fn.next_functions)
        with modules.register_module_forward_hook(lambda module, *_: kinds.add(type(module))):
            critic(x)
        with FlopCounterMode(display=False) as counter:
            critic(x)
        with forward_ad.dual_level():
            slope = forward_ad.unpack_dual(critic(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
        assert_close(torch.func.jacrev(critic)(x), torch.func.jacrev(plain)(x))
        assert "Addmm" in copy.deepcopy(critic)[0](x[:, 0]).grad_fn.name()
    assert kinds >= {nn.Linear, nn.Tanh} and counter.get_total_flops() == 2 * 6 * (4 * 32 + 32)
    assert_close(slope, torch.func.jvp(plain, (x,), (torch.ones_like(x),))[1])


class Reporting(Strict):
    def step(self, action):
        return *super().step(action)[:1], float(switch.is_on()), False, self.time == 6, {}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("make", [lambda: small(PPO), lambda: CEM(population=2)])
def test_the_switch_reaches_workers_and_evaluators(engine, make, fast):
    env = Env(Reporting, observation_space=Box(0, 1, (2,)), action_space=Discrete(2))
    summary = engine(64, workers=1, evaluators=1, eval_every=64, fast_paths=fast).fit(make(), env)
    assert summary["train_return"] == summary["best_return"] == 6 * fast and not switch.is_on()


def test_a_run_steps_aside_if_torch_renames_something(engine, monkeypatch, capsys):
    engine(64, fast_paths=False).fit(plain := small(A2C), "CartPole-v1")
    monkeypatch.delattr(torch, "_fused_adam_")
    engine(64, console=True).fit(renamed := small(A2C), "CartPole-v1")
    assert "fast paths are off" in capsys.readouterr().out
    assert_close(plain.state_dict(), renamed.state_dict())


def test_torchs_private_names_are_used_in_one_package():
    hooks = r"(?!post_step_mdp)\w+_hooks"  # that one is torchrl's
    private = re.compile(rf"torch(\.\w+)*\._[a-zA-Z]|\._(modules|parameters|call_impl|new_unsafe|{hooks})\b")
    files = [each for each in (ROOT / "lightrl").rglob("*.py") if "fast" not in each.relative_to(ROOT).parts]
    assert len(files) > 100 and [each.name for each in files if private.search(each.read_text("utf-8"))] == []


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_on_the_plain_route_a_step_reads_nothing_back(engine, optimizer):
    reads = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "_local_scalar_dense" in str(func) and args[0].requires_grad + (args[0] is not counts.get(id(args[0]))):
                reads.append(func)
            return func(*args, **kwargs or {})

    class Watched(PPO):
        def optimize(self, *arguments, **more):
            counts.update({id(each["step"]): each["step"] for each in self.updater.optimizers(self)[0].state.values()})
            with Counting():
                super().optimize(*arguments, **more)
            if self.clock.updates == 1:  # torch makes and reads its count of steps, which it keeps on the host
                reads.clear()

    counts = {}
    summary = engine(256, fast_paths=False).fit(Watched(**SMALL[PPO], optimizer=optimizer), "CartPole-v1")
    assert summary["updates"] == 8 and not reads


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
@pytest.mark.parametrize("fast", [False, True])
def test_a_step_that_is_not_finite_is_cancelled_and_named(engine, optimizer, fast):
    class Diverging(PPO):
        def loss(self, batch):
            loss = super().loss(batch)
            return Loss(loss.terms | {"odd": loss.outputs["value"] / (self.clock.frames < 200)}, loss.outputs)

    class Keep(Callback):
        def on_rollout(self, run, batch):
            self.weights = copy.deepcopy(list(run.algorithm.parameters()))

    trainer = engine(512, fast_paths=fast, checkpoint_every=128, callbacks=[keep := Keep()])
    with pytest.raises(RunError, match="term 'odd' became NaN or infinite at frame 256"):
        trainer.fit(algorithm := Diverging(**SMALL[PPO], optimizer=optimizer), "CartPole-v1")
    assert_close(list(algorithm.parameters()), keep.weights, atol=0, rtol=0)
    assert checkpoint_of(trainer.out)["lightrl"]["clock"]["frames"] == 128
