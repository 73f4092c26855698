"""Running whole recipes side by side, each in a process of its own or as a Ray task."""

import os
import pickle
import signal
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from lightrl.distributed import processes
from lightrl.recipe import Recipe
from lightrl.runtime import devices


def cores_for(recipe: Recipe) -> int:
    engine = recipe.engine
    workers = recipe.algorithm.default_workers if engine.workers is None else engine.workers
    return engine.learners * max(workers * (engine.backend == "local"), engine.threads)


def _wants_a_gpu(recipe: Recipe) -> bool:
    return recipe.engine.accelerator in ("auto", "gpu", "cuda") and recipe.engine.learners == 1


class _LocalRun(NamedTuple):
    process: Any
    pipe: Any
    cores: int
    device: str


class LocalRuns:
    """As many at once as the cores allow, or `parallel`. Runs that want any GPU get the least busy one."""

    def __init__(self, parallel: int | None) -> None:
        self.parallel = parallel
        self.cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1
        self._running: dict[Any, _LocalRun] = {}

    def has_room_for(self, recipe: Recipe) -> bool:
        if self.parallel is not None or not self._running:
            return len(self._running) < (self.parallel or 1)
        return sum(run.cores for run in self._running.values()) + cores_for(recipe) <= self.cores

    def start(self, key: Any, recipe: Recipe, log: Path) -> None:
        if _wants_a_gpu(recipe) and (gpus := [f"cuda:{index}" for index in range(torch.cuda.device_count())]):
            in_use = [run.device for run in self._running.values()]
            recipe = recipe.override({"engine.accelerator": min(gpus, key=in_use.count)})
        job, device = processes.pack(recipe), recipe.engine.accelerator
        with processes.spawning([devices.find(device)]) as context:
            ours, theirs = context.Pipe()
            (process := context.Process(target=_run_here, args=(theirs, job, log, dict(os.environ)))).start()
            theirs.close()
        self._running[key] = _LocalRun(process, ours, cores_for(recipe), device)

    def ended(self, seconds: float) -> dict[Any, str | None]:
        """The runs that have ended, within a wait of that long, each with its error if it failed."""
        ready = wait([part for run in self._running.values() for part in (run.pipe, run.process.sentinel)], seconds)
        found = {}
        for key, (process, pipe, *_) in list(self._running.items()):
            if pipe in ready or process.sentinel in ready:
                try:
                    found[key] = pipe.recv() if pipe.poll() else f"It {processes.death_of(process)}."
                except (EOFError, OSError):
                    found[key] = f"It {processes.death_of(process)}."
                processes.end_processes([process], patience=10.0)
                self._running.pop(key).pipe.close()
        return found

    def stop(self, key: Any) -> None:
        """It saves, and then ends."""
        self._running[key].process.terminate()

    def close(self) -> None:
        for key in self._running:
            self.stop(key)
        processes.end_processes([run.process for run in self._running.values()], patience=30.0)


class RayRuns:
    """Each reserves its cores, and a GPU if it wants one and the cluster has any. Every machine must see the folder."""

    def __init__(self, parallel: int | None, address: str | None) -> None:
        from lightrl.distributed import ray_transport

        self.ray, self.parallel, self._cleanup = ray_transport.ray, parallel, ExitStack()
        self._inherited = ray_transport.connect(address, None, self._cleanup)
        self._running: dict[Any, tuple[Any, int]] = {}

    def has_room_for(self, recipe: Recipe) -> bool:
        if self.parallel is not None or not self._running:
            return len(self._running) < (self.parallel or 1)
        return sum(cores for _, cores in self._running.values()) + cores_for(recipe) <= self._has("CPU")

    def start(self, key: Any, recipe: Recipe, log: Path) -> None:
        cores, gpus = min(cores_for(recipe), self._has("CPU")), int(_wants_a_gpu(recipe) and self._has("GPU") > 0)
        task = self.ray.remote(num_cpus=cores, num_gpus=gpus, max_calls=1, max_retries=2)(_run_on_ray)
        self._running[key] = task.remote(processes.pack(recipe), log, self._inherited), cores

    def _has(self, resource: str) -> int:
        return int(self.ray.cluster_resources().get(resource, 0))

    def ended(self, seconds: float) -> dict[Any, str | None]:
        keys, found = {task: key for key, (task, _) in self._running.items()}, {}
        for task in self.ray.wait(list(keys), timeout=seconds)[0]:
            del self._running[keys[task]]
            try:
                found[keys[task]] = self.ray.get(task)
            except self.ray.exceptions.RayError as error:
                found[keys[task]] = f"Ray lost it ({type(error).__name__})."
        return found

    def stop(self, key: Any) -> None:
        self.ray.cancel(self._running[key][0], force=True)  # it keeps its last checkpoint

    def close(self) -> None:
        for key in self._running:
            self.stop(key)
        self._cleanup.close()


def _run_here(pipe: Connection, job: bytes, log: Path, environ: dict[str, str]) -> None:
    processes.become_worker(0, environ)
    if hasattr(signal, "pthread_sigmask"):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
    with suppress(OSError):
        pipe.send(_fit(job, log))


def _run_on_ray(job: bytes, log: Path, inherited: dict[str, Any]) -> str | None:
    from lightrl.distributed.ray_transport import inherit

    inherit(inherited)
    return _fit(job, log)


def _fit(job: bytes, log: Path) -> str | None:
    """What the run prints goes to `log`. Returns the first line of its error, if any."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        try:
            pickle.loads(job).fit(resume="auto")
        except (SystemExit, KeyboardInterrupt):
            return "It was stopped."
        except Exception as error:
            failure = processes.fatal(processes.describe_failure(error), "It")
            print(failure)
            return str(failure).partition("\n")[0]
    return None
