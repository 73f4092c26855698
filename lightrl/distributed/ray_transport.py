"""Workers as Ray actors. One that collects is the only actor of a torchrl `RayCollector`, to be replaced alone."""

import atexit
import os
import shutil
import site
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from torchrl.collectors import BaseCollector, Collector
from torchrl.collectors.distributed import RayCollector

from lightrl.config import origins
from lightrl.distributed import processes, protocol
from lightrl.distributed.protocol import Answer, Assignment, JobRunner
from lightrl.errors import UsageError
from lightrl.runtime import scopes
from lightrl.runtime.fork_server import variables
from lightrl.runtime.seeding import seed_everything

_QUIET = {"logging_level": "error"}
_SIMULATORS_VARIABLES = ("ALE_", "EGL_", "MUJOCO_", "PYOPENGL_", "SDL_")


class Inherited(NamedTuple):
    """What Ray's processes take from this one."""

    path: list[str]
    environ: dict[str, str]
    sources: dict[str, bytes]


class RayActors:
    """`devices` has one for each worker."""

    def __init__(self, address: str | None, devices: Sequence[torch.device]) -> None:
        self._address, self._devices = address, devices
        self._actors: dict[int, ray.actor.ActorHandle] = {}
        self._collectors: dict[int, RayCollector] = {}
        self._pending: dict[int, ray.ObjectRef] = {}
        self._inherited: Inherited | None = None
        self._cleanup = ExitStack()

    def start(self, assignments: dict[int, Assignment]) -> None:
        self._inherited = self._inherited or connect(self._address, len(self._devices), self._cleanup)
        for index, assignment in assignments.items():
            given = {"job": assignment.job, "seed": assignment.seed, "inherited": self._inherited}
            resources = {"num_cpus": 1, "num_gpus": self._gpu_share(assignment.device)}
            if assignment.collection is None:
                self._actors[index] = ray.remote(**resources)(_ActorCollector).remote(**given)
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The policy is not an nn.Module")  # weights travel with the requests
                self._collectors[index] = RayCollector(
                    [assignment.collection.make_envs],
                    policy_factory=assignment.collection.make_policy,
                    frames_per_batch=assignment.collection.frames_per_batch,
                    collector_class=_ActorCollector,
                    collector_kwargs=[given],
                    remote_configs=[resources],
                    weight_sync_schemes={},
                )
            self._actors[index] = self._collectors[index].remote_collectors[0]

    def _gpu_share(self, device: torch.device) -> float:
        """Actors that were given the same device share one of the cluster's GPUs. Ray counts ten-thousandths."""
        return 10_000 // self._devices.count(device) / 10_000 if device.type == "cuda" else 0

    def send(self, index: int, request: object) -> None:
        self._pending[index] = self._actors[index].serve_pickled.remote(request)

    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        watched = {self._pending[index]: index for index in indices}
        ray.wait(list(watched), timeout=seconds)
        return [watched[each] for each in ray.wait(list(watched), num_returns=len(watched), timeout=0)[0]]

    def receive(self, index: int) -> Answer:
        try:
            return protocol.from_bytes(ray.get(self._pending.pop(index)))
        except ray.exceptions.RayError as error:
            raise processes.WorkerLost(f"was lost by Ray ({type(error).__name__})", str(error)) from None

    def broadcast(self, request: object) -> object:
        return ray.put(request)

    def kill(self, index: int, patience: float = 0.0) -> None:
        self._pending.pop(index, None)
        actor = self._actors.pop(index)
        with suppress(ray.exceptions.RayError):
            if index in self._collectors:
                self._collectors.pop(index).shutdown()
            else:
                ray.kill(actor)

    def close(self) -> None:
        if closing := [actor.shutdown.remote() for actor in self._actors.values()]:
            ray.wait(closing, num_returns=len(closing), timeout=2.0)
        for index in list(self._actors):
            self.kill(index)
        self._cleanup.close()


def connect(address: str | None, cpus: int | None, cleanup: ExitStack) -> Inherited:
    """Uses a Ray that is running here, joins `address` or starts one. Returns what its processes `inherit`."""
    environ = {name: value for name, value in os.environ.items() if name.startswith(_SIMULATORS_VARIABLES)}
    inherited = Inherited([os.path.abspath(entry) for entry in sys.path], environ, _own_sources())
    if ray.is_initialized():
        return inherited
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        environ["HOME"] = str(Path.home())
        start_private_ray(Path(_private_home().name), cpus)
    else:
        try:
            with variables(RAY_USAGE_STATS_ENABLED="0"):
                ray.init(address=address, **_QUIET)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"Cannot join a Ray cluster at {address!r} ({error}). Check the address.") from error
    cleanup.callback(ray.shutdown)
    return inherited


def inherit(inherited: Inherited) -> None:
    os.environ.update(inherited.environ)
    sys.path.extend(entry for entry in inherited.path if entry not in sys.path)  # a recipe's sibling files
    # Last on the path, so that they serve only where this machine lacks the files themselves.
    folder = tempfile.mkdtemp(prefix="lightrl-")
    sys.path.append(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, source in inherited.sources.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(source)


def _own_sources() -> dict[str, bytes]:
    """The user's own modules that have been imported, by their paths from the top of their packages."""
    sources = {}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_imported_source = file.suffix == ".py" and module.__spec__ and name != "__main__"
        if is_imported_source and origins.is_own_module(name) and file.is_file():
            sources[name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")] = file.read_bytes()
    return sources


@cache
def _private_home() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, which reads Ray's token only once, and starts with the user's own token."""
    home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    atexit.register(home.cleanup)
    if (token := Path.home() / ".ray" / "auth_token").is_file():
        Path(home.name, ".ray").mkdir(mode=0o700)
        shutil.copy(token, Path(home.name, ".ray"))
    return home


def start_private_ray(home: Path, cpus: int | None) -> None:
    """A Ray on loopback that reports nothing.

    Even with reporting off, Ray asks the cloud providers' metadata services where it is, unless it finds this file.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
    constants = ray._private.ray_constants  # which read the second of those as Ray was imported
    settings |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    with scopes.attribute(constants, "ENABLE_RAY_CLUSTER", False), variables(**settings):
        ray.init(address="local", _node_ip_address="127.0.0.1", num_cpus=cpus, include_dashboard=False, **_QUIET)


class _ActorCollector(Collector):
    """lightrl's own loop in the place of `Collector`'s. One that only scores candidates is given no factories."""

    policy = None

    def __init__(self, create_env_fn: processes.Packed | None = None, **given: Any) -> None:
        BaseCollector.__init__(self)
        inherit(given["inherited"])
        if create_env_fn is None:
            self._runner = JobRunner(given["job"], None)
        else:
            collection = protocol.Collection(create_env_fn, given["policy_factory"], given["frames_per_batch"])
            self._runner = JobRunner(given["job"], None, collection)
        self._seed: int | None = given["seed"]

    def serve_pickled(self, request: object) -> bytes:
        """As bytes, or Ray would make the arrays read-only."""
        if self._seed is not None:  # here, since Ray makes an actor on one thread and calls it on another
            processes.tune_worker()
            seed_everything(self._seed)
            self._seed = None
        return protocol.to_bytes(self._runner.answer(request))

    def shutdown(self, *_: object, **__: object) -> None:
        self._runner.close()

    def __repr__(self) -> str:
        return "lightrl worker"
