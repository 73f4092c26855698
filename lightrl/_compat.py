"""Everything that serves the names of earlier releases: module paths, classes, methods, attributes and weights."""

import importlib
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED_MODULES = {
    "algorithms.records": "optim.metrics",
    "algorithms.stepping": "fast.updates",
    "checks": "config.checks",
    "clock": "runtime.clock",
    "collect.crew": "distributed.pool",
    "collect.job_collector": "distributed.job_collector",
    "collect.local_workers": "distributed.torchrl_transport",
    "collect.processes": "distributed.processes",
    "collect.ray_actors": "distributed.ray_transport",
    "collect.weights": "distributed.weights",
    "devices": "runtime.devices",
    "engine.compiling": "fast.compiling",
    "engine.console": "console.plain",
    "engine.folder": "storage.folder",
    "engine.live_console": "console.live",
    "engine.metrics": "storage.metrics_file",
    "engine.process": "runtime.signals",
    "engine.trainer": "engine.lightning_trainer",
    "envs.classic": "fast.classic",
    "exploration.policies": "policies.q",
    "hooks": "algorithms.hooks",
    "networks.actor": "collect.actor",
    "networks.fused": "fast.fused",
    "networks.heads": "policies.heads",
    "networks.kernels": "fast.kernels",
    "networks.mirror": "fast.mirror",
    "networks.policy": "policies.base",
    "networks.population": "policies.population",
    "peers": "distributed.collectives",
    "pictures": "data.pictures",
    "plain": "config.serialization",
    "randomness": "runtime.seeding",
    "reopen": "loading",
    "replay.mixture": "replay.trajectories.mixture",
    "replay.records": "replay.trajectories.records",
    "replay.sampling": "replay.trajectories.sampling",
    "replay.shelf": "replay.allocator",
    "replay.store": "replay.storage",
    "schedules": "config.schedules",
    "settings": "config.configurable",
    "shipped": "config.shipped",
    "text": "runtime.text",
    "usercode": "config.user_code",
}
_RENAMED = {
    "Calling": "FunctionScorer",
    "Crew": "WorkerPool",
    "Percept": "PolicyInput",
    "Playing": "EpisodeScorer",
    "Records": "MetricAccumulator",
    "Shelf": "Allocator",
    "Sight": "Observation",
    "Sizes": "CoreSizes",
    "StepStore": "Storage",
}
_GONE_ELSEWHERE = {
    "Dense": "torch.nn:Linear",
    "Habits": "lightrl.exploration.state:ExplorationState",
    "QEnsemble": "lightrl.networks.values:QEnsemble",
    "Tanh": "torch.nn:Tanh",
    "follow": "lightrl.optim:soft_update",
    "lagged_copy": "lightrl.optim:target_copy",
}
_RENAMED_METHODS = {
    "assess": "evaluate_actions",
    "lagged_pairs": "target_pairs",
    "move_lagged": "update_targets",
    "objection": "unsupported_reason",
    "survey": "infer_spaces",
}
_RENAMED_NETWORKS = {
    "lagged": "target_network",
    "lagged_critics": "target_critics",
    "lagged_head": "target_head",
    "lagged_novelty_q": "target_novelty_q",
    "lagged_option_net": "target_option_net",
}


class _OldModules:
    """An import hook, so that old paths work in programs, in a run's copy of its recipe, and in pickles alike."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_old = name.startswith("lightrl.") and name.removeprefix("lightrl.") in _MOVED_MODULES
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(f"lightrl.{_MOVED_MODULES[module.__name__.removeprefix('lightrl.')]}")
        vars(module)["__getattr__"] = lambda name: (
            _elsewhere(name) if name in _GONE_ELSEWHERE else getattr(moved, _RENAMED.get(name) or name)
        )


def serve_old_modules() -> None:
    sys.meta_path.append(_OldModules())


def old_name_in(module: str, name: str) -> Any:
    """The `__getattr__` of a module that has kept its place."""
    if _RENAMED.get(name, "") in vars(sys.modules[module]):
        return vars(sys.modules[module])[_RENAMED[name]]
    if name in _GONE_ELSEWHERE and module != "lightrl":
        return _elsewhere(name)
    if (module, name) == ("lightrl.replay.buffer", "Replay"):
        return _old_replay()
    if module == "lightrl" and name in _MOVED_MODULES:
        return importlib.import_module(f"lightrl.{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _elsewhere(name: str) -> Any:
    module, _, attribute = _GONE_ELSEWHERE[name].partition(":")
    return getattr(importlib.import_module(module), attribute)


@cache
def _old_replay() -> type:
    parts: Any = importlib.import_module("lightrl.replay")

    class Replay(parts.ReplayBuffer):
        """A `ReplayBuffer` that makes its own parts."""

        def __init__(
            self,
            capacity: int,
            num_envs: int,
            plan: Any,
            priority_exponent: float | None,
            seed: int,
            depths: Any = None,
            allocator: Any = None,
        ) -> None:
            is_uniform = priority_exponent is None
            sampler = parts.UniformSampler() if is_uniform else parts.PrioritizedSampler(priority_exponent)
            super().__init__(parts.Storage(capacity, num_envs, depths, allocator), sampler, plan)
            self.seed(seed)

    Replay.__module__, Replay.__qualname__ = "lightrl.replay.buffer", "Replay"
    return Replay


class OldReplayNames:
    storage: Any

    @property
    def store(self) -> Any:
        return self.storage


class OldNames:
    """Lets an algorithm's subclass read, set and override what has been renamed, and load weights of the old names."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for pair in _RENAMED_METHODS.items():
            for defined, other in (pair, pair[::-1]):
                if defined in vars(cls) and other not in vars(cls):
                    setattr(cls, other, vars(cls)[defined])

    def track_rewards(self, rollout: Any) -> None:
        if self.reward_moments is not None:
            self.reward_moments.track(rollout)

    def track_observations(self, rollout: Any) -> None:
        self.policy.trunk.scaler.track(rollout)

    def track_lag(self, rollout: Any) -> None:
        """The source of rollouts reports the lag."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(_RENAMED_NETWORKS.get(name, name))  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it around every hook, and a module's own checks are slow
            vars(self)[name] = value
            return
        super().__setattr__(_RENAMED_NETWORKS.get(name, name), value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *more: Any) -> None:
        for key in list(state_dict):
            network, dot, rest = key.removeprefix(prefix).partition(".")
            if network in _RENAMED_NETWORKS:
                state_dict[f"{prefix}{_RENAMED_NETWORKS[network]}{dot}{rest}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *more)  # type: ignore[misc]
