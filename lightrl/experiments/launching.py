"""Running whole recipes side by side, each in a process of its own or as a Ray task."""

import errno
import itertools
import signal
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lightrl.distributed import processes
from lightrl.distributed.pipe_transport import PipeTransport
from lightrl.distributed.pool import WorkerPool
from lightrl.distributed.protocol import Assignment, Job, Reply
from lightrl.recipe import Recipe
from lightrl.runtime import devices, machine
from lightrl.runtime.streams import forgiving_output

if TYPE_CHECKING:
    from lightrl.distributed.ray_transport import Inherited


def cores_for(recipe: Recipe) -> int:
    engine = recipe.engine
    workers = recipe.algorithm.default_workers if engine.workers is None else engine.workers
    threads = 1 if engine.threads == "auto" else engine.threads  # a sweep's cores go to more runs
    return engine.learners * (max(workers, threads) if engine.backend == "local" else threads)


def gpus_for(recipe: Recipe, available: int) -> int:
    """How many GPUs it must see, where a machine has at most `available`."""
    engine = recipe.engine
    others = (*engine.evaluator_devices, recipe.algorithm.settings.get("replay_device", "cpu"))
    others += tuple(engine.worker_devices) if engine.backend == "local" else ()
    counts = [0]
    for name, wanted in ((engine.accelerator, engine.learners), *zip(others, itertools.repeat(1))):
        if name == "auto":
            counts.append(min(wanted, available))
        elif name.startswith(("gpu", "cuda")):
            counts.append(int(name.partition(":")[2] or 0) + wanted)
    return max(counts)


class LocalRuns:
    """Runs that want any GPU get the least busy one."""

    def __init__(self) -> None:
        self._transport = PipeTransport(patience=30.0)
        self._pool = WorkerPool(self._transport)
        self._running: dict[int, Recipe] = {}

    def free_cores(self) -> int:
        return machine.cores() - sum(map(cores_for, self._running.values()))

    def start(self, key: int, recipe: Recipe, log: Path) -> None:
        takes_any = recipe.engine.accelerator in ("auto", "gpu", "cuda") and recipe.engine.learners == 1
        if takes_any and (gpus := [f"cuda:{index}" for index in range(torch.cuda.device_count())]):
            in_use = [other.engine.accelerator for other in self._running.values()]
            recipe = recipe.override({"engine.accelerator": min(gpus, key=in_use.count)})
        job = processes.pack(recipe)
        self._pool.start({key: Assignment.of(_Fitting, 0, devices.find(recipe.engine.accelerator))})
        self._pool.send(key, (job, log))
        self._running[key] = recipe

    def ended(self, seconds: float) -> dict[int, str | None]:
        """The runs that have ended, within a wait of that long, each with its error if it failed."""
        found: dict[int, str | None] = {}
        while self._running and (replied := self._pool.poll(0.0 if found else seconds)):
            key, (_, info) = replied
            del self._running[key]
            found[key] = f"It {info}." if isinstance(info, Exception) else info
            self._pool.kill(key, patience=10.0)
        return found

    def stop(self, key: int) -> None:
        """It saves, and then ends."""
        if key in self._running:
            self._transport.processes[key].terminate()

    def close(self) -> None:
        for key in self._running:
            self.stop(key)
        self._pool.close()


class RayRuns:
    """Each reserves its cores and its GPUs. Every machine must see the folder."""

    def __init__(self, address: str | None) -> None:
        from lightrl.distributed import ray_transport

        self.ray, self._cleanup = ray_transport.ray, ExitStack()
        self._inherited = ray_transport.connect(address, None, self._cleanup)
        self._running: dict[int, tuple[object, int]] = {}  # each task, and its cores

    def free_cores(self) -> int:
        return sum(self._on_each_node("CPU")) - sum(cores for _, cores in self._running.values())

    def start(self, key: int, recipe: Recipe, log: Path) -> None:
        cores = min(cores_for(recipe), max(self._on_each_node("CPU")) or cores_for(recipe))  # a task has one node
        gpus = gpus_for(recipe, max(self._on_each_node("GPU")))
        task = self.ray.remote(num_cpus=cores, num_gpus=gpus, max_calls=1, max_retries=2)(_run_on_ray)
        self._running[key] = task.remote(processes.pack(recipe), log, self._inherited), cores

    def _on_each_node(self, resource: str) -> list[int]:
        return [int(node["Resources"].get(resource, 0)) for node in self.ray.nodes() if node["Alive"]]

    def ended(self, seconds: float) -> dict[int, str | None]:
        keys = {task: key for key, (task, _) in self._running.items()}
        found: dict[int, str | None] = {}
        for task in self.ray.wait(list(keys), timeout=seconds)[0]:
            del self._running[keys[task]]
            try:
                found[keys[task]] = self.ray.get(task)
            except self.ray.exceptions.RayError as error:
                found[keys[task]] = f"Ray lost it ({type(error).__name__})."
        return found

    def stop(self, key: int) -> None:
        self.ray.cancel(self._running[key][0], force=True)  # it keeps its last checkpoint

    def close(self) -> None:
        for key in self._running:
            self.stop(key)
        self._cleanup.close()


class _Fitting(Job):
    """A job whose one request is the packed recipe and the file to log to."""

    def __init__(self, _heartbeat: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # by which the sweep stops it

    def work(self, request: tuple[bytes, Path]) -> Reply:
        return None, _fit(*request)


def _run_on_ray(job: bytes, log: Path, inherited: "Inherited") -> str | None:
    from lightrl.distributed.ray_transport import inherit

    inherit(inherited)
    return _fit(job, log)


def _fit(job: bytes, log: Path) -> str | None:
    """What the run prints goes to `log`. Returns the first line of its error, if any."""
    with log.open("a", encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file), forgiving_output():
        try:
            processes.unpack(job).fit(resume="auto")
        except (SystemExit, KeyboardInterrupt):
            return "It was stopped."
        except Exception as error:
            cause = error.__cause__
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return f"Cannot write in {log.parent}: {cause.strerror}. Make room, then give the same command again."
            failure = processes.fatal(processes.describe_failure(error), "It")
            print(failure)
            return str(failure).partition("\n")[0]
    return None
