"""Two workers with a simulator each, on the learner's device.

As a program, `python workers_on_device.py FOLDER CASE...` runs on the stand-in device, and prints its findings as JSON.
"""

import io
import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
from helpers import StopAt, Witness, checkpoint_of, small
from simulators import SameStep

from lightrl import Callback, Engine, Env
from lightrl.algorithms import IMPALA, PPO, SAC
from lightrl.distributed import processes
from lightrl.distributed.torchrl_transport import LocalWorkers

STEPS, FRAMES = 8, 320


METHODS = {
    "PPO": lambda device: small(PPO, rollout_steps=STEPS),
    # Three trajectories a batch leave some in the queue.
    "IMPALA": lambda device: IMPALA(hidden=(32,), rollout_steps=STEPS, batch_size=3 * STEPS),
    "SAC": lambda device: small(SAC, rollout_steps=STEPS, updates_per_frame=0.05),
}


class Crashing(SameStep):
    """One of them ends its process in its third rollout."""

    def __init__(self, marker, num_envs=4, device="cpu", limit=200):
        super().__init__(num_envs, device, limit)
        self.marker, self.steps = marker, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 2 * STEPS + 1:
            try:
                Path(self.marker).touch(exist_ok=False)
                os._exit(9)
            except FileExistsError:
                pass
        return super().step(action)


def engine_for(folder, device, **settings):
    quiet = {"console": False, "eval_every": None, "checkpoint_every": None, "log_every": FRAMES, "fast_paths": False}
    settings = {"accelerator": device, "worker_devices": device, "asynchronous": False, **quiet, **settings}
    return Engine(out=folder, frames=FRAMES, workers=2, num_envs=4, **settings)


def train(method, folder, device, *, crash=False, callbacks=(), **settings):
    """Returns the rollouts that reached the learner."""
    env = Env(Crashing, marker=f"{folder}.crashed", limit=11) if crash else Env(SameStep, limit=11)
    witness = Witness()
    engine = engine_for(folder, device, callbacks=[witness, *callbacks], max_restarts=int(crash), **settings)
    assert engine.fit(METHODS[method](device), env)["status"] == "finished"
    return witness.rollouts


def count_breaks(rollouts):
    """Steps that do not start where the one before ended, as when a buffer is read too early or too late."""
    rows = [row for batch in rollouts for row in batch.cpu().unbind(0)]
    breaks = 0
    for env in {int(row["collector", "traj_ids"][0]) for row in rows}:  # an asynchronous worker may come too late
        steps = torch.cat([row for row in rows if row["collector", "traj_ids"][0] == env])
        assert torch.allclose(steps["observation"][:, :2].norm(dim=1), torch.tensor(1.0))
        goes_on = (steps["observation"][1:] == steps["next", "observation"][:-1]).all(1)
        breaks += int((~goes_on & ~steps["next", "done"][:-1]).sum())
    return breaks


def difference(folder, other):
    ours, theirs = (checkpoint_of(each)["state_dict"] for each in (folder, other))
    return max((ours[key].double() - theirs[key].double()).abs().max().item() for key in theirs)


def log_reads_of_rollouts(log):
    """Writes a line whenever this process brings a rollout's observations to the host."""
    import stand_in_device

    def note(tensors):
        if any(tensor.shape[1:] == (STEPS, 3) and len(tensor) for tensor in tensors):
            with open(log, "a") as file:
                print(os.getpid(), file=file)

    stand_in_device.READ_HOOKS[:] = [note]


class CountReads(Callback):
    """Up to the last rollout's arrival, since the checkpoint after it reads whatever is stored."""

    def __init__(self, path):
        self.path = path

    def on_rollout(self, run, batch):
        self.reads = len(self.path.read_text().split())


def forbid_early_release():
    """A worker that is told to continue overwrites its buffer, so the learner's copy must be done by then."""
    import stand_in_device

    def free_buffer(self, index):
        assert not stand_in_device.QUEUED, "the learner's copy is only queued"
        original(self, index)

    original, LocalWorkers._free_buffer = LocalWorkers._free_buffer, free_buffer


def refuse(*_):
    raise RuntimeError("invalid device context")


def start_worker(log, case, *surroundings):
    import stand_in_device

    stand_in_device.pose_as_the_gpu()
    stand_in_device.Creating().__enter__()
    log_reads_of_rollouts(log)
    if "unlent" in case:
        ForkingPickler.register(stand_in_device.Remote, refuse)
    if "unborrowed" in case:
        ForkingPickler.register(stand_in_device.Remote, lambda tensor: (refuse, ()))
    return processes.Surroundings(*surroundings)


def try_out(case, folder, spawning):
    """A case is a method and any of: asynchronous, crash, resume, spawned, mixed, unlent, unborrowed."""
    import stand_in_device

    folder.mkdir()
    method, log = case.split("-")[0], folder / "reads"
    log.touch()
    log_reads_of_rollouts(log)
    ForkingPickler.register(processes.Surroundings, lambda each: (start_worker, (log, case, *each)))
    processes.spawning = spawning if "spawned" in case else lambda devices: spawning([])  # forking is quicker
    settings = {"asynchronous": "asynchronous" in case, "worker_devices": ("gpu", "cpu") if "mixed" in case else "gpu"}
    with stand_in_device.Creating(), redirect_stdout(io.StringIO()) as said:
        counter = CountReads(log)
        rollouts = train(
            method, folder / "device", "gpu", crash="crash" in case, callbacks=[counter], console=True, **settings
        )
        found = {
            "reads": counter.reads,
            "warned": "pass through the host" in " ".join(said.getvalue().split()),
            "devices": sorted({leaf.device.type for batch in rollouts for leaf in batch.values(True, True)}),
            "breaks": count_breaks(rollouts),
        }
        if "resume" in case:
            engine = engine_for(folder / "resumed", "gpu")
            engine.replace(callbacks=[StopAt(64)]).fit(METHODS[method]("gpu"), Env(SameStep))
            found["updates"] = engine.fit(METHODS[method]("gpu"), Env(SameStep), resume="auto")["updates"]
    if "asynchronous" not in case and "crash" not in case:
        on_cpu = folder.with_name(f"{method} on the CPU")
        if not on_cpu.exists():
            train(method, on_cpu, "cpu")
        found["difference"] = difference(folder / "device", on_cpu)
    return found


if __name__ == "__main__":
    import stand_in_device
    import workers_on_device  # so that workers can import what they are sent

    stand_in_device.pose_as_the_gpu()
    forbid_early_release()
    findings, spawning = {}, processes.spawning
    for name in sys.argv[2:]:
        try:
            findings[name] = workers_on_device.try_out(name, Path(sys.argv[1], name), spawning)
        except Exception:
            findings[name] = {"error": traceback.format_exc()}
    print(json.dumps(findings))
