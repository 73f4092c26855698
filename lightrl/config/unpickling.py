"""Reads pickles that earlier releases stored, which name classes by the modules that they were in then."""

import io
import pickle
from typing import Any

# A class that a run may pickle adds a row here when it moves.
_MOVED_MODULES = {
    "lightrl.algorithms.q_learning": "lightrl.algorithms.dqn",
    "lightrl.envs.classic": "lightrl.fast.classic",
    "lightrl.hooks": "lightrl.algorithms.hooks",
    "lightrl.replay.sampling": "lightrl.replay.trajectories.sampling",
    "lightrl.schedules": "lightrl.config.schedules",
    "lightrl.settings": "lightrl.config.configurable",
}
_RENAMED_CLASSES = {
    ("lightrl.envs.dialects", "Dialect"): ("types", "SimpleNamespace"),
    ("lightrl.envs.games", "Game"): ("lightrl.envs.games", "PettingZooAdapter"),
    ("lightrl.envs.games", "Sighting"): ("lightrl.envs.games", "AgentStep"),
    ("lightrl.envs.tensor_env", "Seen"): ("lightrl.envs.step", "Observation"),
    ("lightrl.envs.torchrl_env", "_OnTensors"): ("types", "SimpleNamespace"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        module, name = _RENAMED_CLASSES.get((module, name), (module, name))
        return super().find_class(_MOVED_MODULES.get(module, module), name)


def loads(stored: Any) -> Any:
    """Takes bytes, or an array of them. It executes what they say, as `pickle.loads` does."""
    return _Unpickler(io.BytesIO(stored)).load()
