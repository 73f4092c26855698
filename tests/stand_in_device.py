"""A CPU posing as an accelerator, with real numbers. It refuses to mix devices, and counts what the host reads.

Registering a device lasts for the process, so this is a program: `python stand_in_device.py FOLDER CASE...` trains,
evaluates, saves and resumes each case on the device and on the CPU, and prints what it found as JSON.
"""

import json
import sys
import traceback
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest.mock import patch

import lightning
import numpy as np
import torch
from helpers import SMALL, StopAt, built, checkpoint_of, small, task_for
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from simulators import IsaacLab, NextStep, RslRl, SameStep, TorchRL
from test_functional_env import Corridor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from lightrl import Callback, Data, Engine, Env
from lightrl.algorithms import BC, CEM, CMAES, DQN, IQL, PPO, SAC, TD3, TD3BC, VAE, OpenAIES, Rainbow
from lightrl.collect.actor import Actor
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.source import WorkerSpec
from lightrl.collect.tensor_collector import open_collector
from lightrl.envs import simulators
from lightrl.fast import graphs, switch
from lightrl.fast.traces import Trace
from lightrl.optim.compiled import StepGraph
from lightrl.optim.updater import Updater
from lightrl.runtime import devices

torch.utils.backend_registration._setup_privateuseone_for_python_backend("remote")
DEVICE, READS = torch.device("remote", 0), []
LENT, QUEUED, READ_HOOKS = [], [], []
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_borrowed = False

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Remote(parts["host"])

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device's tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __reduce_ex__(self, protocol):  # as loading with map_location="cpu" would give it
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


def lend(tensor):
    """As CUDA's IPC: the other process gets the memory itself, but sees a write only after `synchronize`."""
    memory = tensor.host.clone().share_memory_()
    LENT.append((tensor, memory))
    return borrow, (memory,)


def borrow(memory):
    tensor = Remote(memory)
    tensor.is_borrowed = True
    return tensor


def synchronize(*_):
    for tensor, memory in LENT:
        memory.copy_(tensor.host)
    while QUEUED:
        copy, borrowed = QUEUED.pop()
        copy.host.copy_(borrowed.host)


ForkingPickler.register(Remote, lend)


def dispatch(func, args, kwargs):
    name, wanted = func.__name__.partition(".")[0], kwargs.get("device")
    if name == "clone" and getattr(args[0], "is_borrowed", False):  # it is only queued
        QUEUED.append((Remote(torch.zeros_like(args[0].host)), args[0]))
        return QUEUED[-1][0]
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    is_there = any(isinstance(each, Remote) for each in tensors)
    stays = is_there if wanted is None else wanted.type == DEVICE.type
    stays = isinstance(args[0], Remote) if name == "copy_" else stays
    if not (is_there or stays):
        return func(*args, **kwargs)
    may_mix = name in ("copy_", "_to_copy") or (name in INDEXING and isinstance(args[0], Remote))
    if is_there and not may_mix and any(each.ndim and not isinstance(each, Remote) for each in tensors):
        raise RuntimeError(f"{func} was given tensors on two devices")
    by_mask = name in INDEXING and any(each is not None and each.dtype == torch.bool for each in args[1])
    if not stays or name in WAITING or by_mask:
        READS.append(name)
        for hook in READ_HOOKS:
            hook(tensors)

    def on_host(each):
        return (
            each.host if isinstance(each, Remote) else torch.device("cpu") if isinstance(each, torch.device) else each
        )

    plain_args, plain_kwargs = tree_map(on_host, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if not stays or result is None:
        return result
    result = tree_map(lambda each: Remote(each) if isinstance(each, torch.Tensor) else each, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if isinstance(args[0], Remote) else result


class Creating(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def pose_as_the_gpu():
    find, make_trainer, tensor = devices.find, lightning.Trainer.__init__, torch.tensor

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    def on_device(self, **settings):
        if settings["accelerator"] == DEVICE.type:
            settings |= {"accelerator": Accelerator(), "devices": 1, "strategy": SingleDeviceStrategy(DEVICE)}
        make_trainer(self, **settings)

    def from_python(make):  # these go past a dispatch mode
        return lambda *given, device=None, **more: make(*given, **more).to(device) if device else make(*given, **more)

    devices.find = lambda name: DEVICE if name == "gpu" else find(name)
    lightning.Trainer.__init__, torch.remote.synchronize = on_device, synchronize
    torch.tensor, torch.as_tensor = from_python(tensor), from_python(torch.as_tensor)
    torch.inference_mode, Actor._act = torch.no_grad, torch.no_grad()(Actor._act.__wrapped__)  # subclasses lack it
    # A real device has fused kernels for these.
    torch._VF.lstm, torch._VF.gru_cell = decomposition_table[torch.ops.aten.lstm.input], gru_cell


def gru_cell(x, hidden, weight_ih, weight_hh, bias_ih, bias_hh):
    linear = torch.nn.functional.linear
    ours, theirs = linear(x, weight_ih, bias_ih).chunk(3, -1), linear(hidden, weight_hh, bias_hh).chunk(3, -1)
    new = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
    return new + (ours[1] + theirs[1]).sigmoid() * (hidden - new)


class CountReads(Callback):
    """Those within `learn`, and those from a batch's arrival to the check that ends it."""

    def __init__(self):
        self.in_updates, self.in_a_batch = 0, 0

    def on_start(self, run):
        run_update = run.algorithm.run_update

        def counting(step, batch):
            before = len(READS)
            try:
                return run_update(step, batch)
            finally:
                self.in_updates += len(READS) - before

        def check(algorithm):
            Updater.check(algorithm.updater, algorithm)
            self.in_a_batch = max(self.in_a_batch, len(READS))

        run.algorithm.run_update, run.algorithm.updater.check = counting, check

    def on_rollout(self, run, batch):
        READS.clear()

    def on_train_batch_start(self, *_):
        READS.clear()


SHORT, FEW = Env("CartPole-v1", max_episode_steps=9), {"warmup_frames": 32, "updates_per_frame": 0.125}
CASES = {
    **{
        method.__name__: (lambda method=method: small(method, **FEW if "n_step" in method().settings else {}))
        for method in SMALL
    },
    "Rainbow": lambda: small(Rainbow, rollout_steps=2, **FEW),  # on a device, priorities change once a rollout
    "PPO-lstm": lambda: small(PPO, core="lstm", rollout_steps=8),
    "DQN-episodic": lambda: small(DQN, core="episodic", prioritized=True, exploration="rnd", rollout_steps=2, **FEW),
    "SAC-replay": lambda: small(SAC, core="gru", replay_device="gpu", frame_stack=2, normalize_rewards=True, **FEW),
    **{method.__name__: (lambda method=method: method(population=4)) for method in (CEM, CMAES, OpenAIES)},
    "PPO-simulator": lambda: small(PPO, core="gru", desired_kl=0.01, info_keys="cost", rollout_steps=8),
    "SAC-simulator": lambda: small(SAC, frame_stack=2, n_step=2, **FEW),
    "TD3-simulator": lambda: small(TD3, **FEW),
    **{method.__name__: (lambda method=method: method(hidden=8, batch_size=16)) for method in (BC, IQL, TD3BC)},
    "PPO-functional": lambda: small(PPO, core="gru", rollout_steps=8, info_keys="cost"),
    "DQN-functional": lambda: small(DQN, **FEW),
    "VAE": lambda: VAE(hidden=4, latent_size=2, batch_size=16),
}


SIMULATORS = {PPO: RslRl, SAC: IsaacLab, TD3: TorchRL}


def reads_in_collection(dialect, steps):
    with Creating():
        algorithm, env = small(PPO, core="gru"), Env(dialect, device=DEVICE, limit=3)
        policy, plan = built(algorithm, env).policy, RolloutPlan(steps, info_keys=("cost",))
        collector = open_collector(policy, plan, WorkerSpec(env, 0, 4, 0, 0, DEVICE))
        READS.clear()
        assert collector.rollout()["observation"].device == DEVICE
    simulators.close_all()
    return len(READS)


def try_simulator(make, folder):
    """A resumed run starts new episodes on a device, so the comparison is of unbroken runs."""
    counter, dialect = CountReads(), SIMULATORS[type(make())]
    engine = Engine(frames=128, num_envs=4, eval_every=128, eval_episodes=1, checkpoint_every=None, console=False)
    engine.replace(out=folder / "cpu", fast_paths=False).fit(make(), Env(dialect, limit=9))
    with Creating():
        engine = engine.replace(out=folder / "device", accelerator="gpu")
        engine.replace(callbacks=[counter]).fit(algorithm := make(), Env(dialect, limit=9))
        assert not hasattr(algorithm, "replay") or algorithm.replay.storage.allocator.device == DEVICE
        found = compare(folder, counter)
        status = engine.replace(frames=160).fit(make(), Env(dialect, limit=9), resume="auto")["status"]
    self_resetting = {RslRl: [RslRl, SameStep, NextStep], IsaacLab: [IsaacLab], TorchRL: []}[dialect]
    extra = [reads_in_collection(each, 8) - reads_in_collection(each, 4) for each in self_resetting]
    return found | {"status": status, "reads_in_steps": sum(extra)}


@contextmanager
def allowing_graphs():
    """The mode that makes the device's tensors would keep a run eager. Its graphs are interpreted."""

    @contextmanager
    def all_modes_but_that():
        with _disable_current_modes(), Creating():
            yield

    def compiled_uncounted(kind, *arguments, compiled=Trace.compiled.__func__):
        before = len(READS)
        try:
            return compiled(kind, *arguments)
        finally:
            del READS[before:]  # two traces are compared, once

    with (
        patch.object(Trace, "compiled", classmethod(compiled_uncounted)),
        patch.object(switch, "nothing_watches_all", lambda: True),
        patch.object(graphs, "_disable_current_modes", all_modes_but_that),
        Creating(),
    ):
        yield


def try_functional(make, folder):
    """The host reads the episodes that a rollout has ended, and no more of a longer one."""
    engine = Engine(frames=128, num_envs=4, eval_every=128, eval_episodes=1, checkpoint_every=None, console=False)
    engine.replace(out=folder / "cpu", fast_paths=False).fit(make(), Corridor)
    with allowing_graphs(), patch.object(StepGraph, "step", autospec=True, side_effect=StepGraph.step) as step:
        engine = engine.replace(out=folder / "device", accelerator="gpu", compile=True)
        engine.replace(callbacks=[StopAt(64)]).fit(make(), Corridor)
        status = engine.replace(callbacks=[counter := CountReads()]).fit(make(), Corridor, resume="auto")["status"]
        assert any(call.args[0].tracer.stepped for call in step.call_args_list)
        policy, counts = built(make(), Corridor).policy.to(DEVICE), []
        for steps in (8, 16):
            placement = WorkerSpec(Env(Corridor), 0, 4, 0, 0, DEVICE, compiled=True)
            collector = open_collector(policy, RolloutPlan(steps), placement)
            collector.rollout()
            READS.clear()
            assert collector.rollout()["action"].device == DEVICE and collector.graphs
            counts.append(len(READS))
    return compare(folder, counter) | {"status": status, "reads_in_steps": counts[1] - counts[0]}


def try_out(make, folder):
    method, counter = type(make()), CountReads()
    env = Data("lightrl/Catch-v0", frames=40) if method is VAE else SHORT
    env = env if task_for(method) == "CartPole-v1" else Env("Pendulum-v1", max_episode_steps=9)
    if method.capabilities.is_offline:
        folder.mkdir()
        steps, env = np.random.default_rng(0).uniform(-1, 1, (40, 3)), str(folder / "log.npz")
        ends = {"terminals": np.arange(40) % 5 == 4, "timeouts": np.zeros(40, bool)}
        np.savez(env, observations=steps, actions=steps[:, :1], rewards=steps[:, 0], **ends)
    settings = {"frames": 128, "workers": 0, "eval_every": 128, "eval_episodes": 1, "checkpoint_every": None}
    settings |= {"console": False, "num_envs": 4 if method in SMALL else None}
    on_cpu = make().replace(**{"replay_device": "cpu"} if "replay_device" in make().settings else {})
    Engine(out=folder / "cpu", fast_paths=False, **settings).fit(on_cpu, env)
    with Creating():
        engine = Engine(out=folder / "device", accelerator="gpu", **settings)
        engine.replace(callbacks=[StopAt(64)]).fit(make(), env)
        summary = engine.replace(callbacks=[counter]).fit(make(), env, resume="auto")
    return compare(folder, counter) | {"status": summary["status"]}


def compare(folder, counter):
    ours, theirs = (checkpoint_of(folder / name)["state_dict"] for name in ("device", "cpu"))
    return {
        "difference": max((ours[key].double() - theirs[key].double()).abs().max().item() for key in theirs),
        "reads_in_updates": counter.in_updates,
        "reads_in_a_batch": counter.in_a_batch,
    }


if __name__ == "__main__":
    pose_as_the_gpu()
    found = {}
    for name in sys.argv[2:] or CASES:
        try:
            attempt = {"simulator": try_simulator, "functional": try_functional}.get(name.partition("-")[2], try_out)
            found[name] = attempt(CASES[name], Path(sys.argv[1], name))
        except Exception:
            found[name] = {"status": traceback.format_exc()}
    print(json.dumps(found))
