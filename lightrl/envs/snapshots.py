"""Pickling environments mid-episode. Gymnasium's `EzPickle` keeps only a constructor's arguments, and says nothing."""

import hashlib
import io
import os
import pickle
import pickletools
import sys
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from lightrl.config import origins

_LARGE = 2**18  # bytes
_FOREIGN = ("Box2D", "multi_agent_ale_py", "pymunk")


def dumps(envs: Any) -> bytes | None:
    """None if some part's state cannot be captured."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(envs)
    except Exception:  # handles, locks and extension types each fail in their own way
        return None
    return file.getvalue()


def paths_in(snapshot: bytes) -> list[str]:
    """The files and folders that it names and that exist now, such as a scratch folder. Code does not count."""
    texts = {text for _, text, _ in pickletools.genops(snapshot) if isinstance(text, str) and os.sep in text[:-1]}
    paths = (text for text in texts if len(text) < 4096 and not text.endswith(".py") and os.path.exists(text))
    return sorted(path for path in paths if origins.is_own_file(Path(path)))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._large_arrays: dict[Any, np.ndarray] = {}

    def reducer_override(self, part: Any) -> Any:
        if type(part) is np.ndarray and part.nbytes >= _LARGE and part.flags.c_contiguous and not part.dtype.hasobject:
            # A table that every environment has loaded is written once.
            content = part.dtype, part.shape, hashlib.sha256(part.reshape(-1).view(np.uint8).data).digest()
            first = self._large_arrays.setdefault(content, part)
            return NotImplemented if first is part else (np.copy, (first,))
        if type(part) is type(Path()):  # whole, so that `paths_in` finds it
            return Path, (str(part),)
        if not isinstance(part, gym.utils.EzPickle) or type(part).__getstate__ is not gym.utils.EzPickle.__getstate__:
            return super().reducer_override(part)
        made = (type(part), part._ezpickle_args, part._ezpickle_kwargs)
        state = dict(vars(part))
        if _is(part, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
            del state["mujoco_renderer"]
            return _construct, made, state, None, None, _restore_mujoco
        if _is(part, "ale_py.env", "AtariEnv"):
            state["ale"] = state["ale"].cloneState(include_rng=True)
            return _construct, made, state, None, None, _restore_ale
        if _is(part, "pettingzoo", "AECEnv") or _is(part, "pettingzoo", "ParallelEnv"):
            if any(type(each).__module__.startswith(_FOREIGN) for each in state.values()):
                raise pickle.PicklingError(f"{type(part).__name__} keeps its state in another library")
            # What it draws on is made anew.
            kept = {name: each for name, each in state.items() if not type(each).__module__.startswith("pygame")}
            return _construct, made, kept, None, None, _restore_attributes
        raise pickle.PicklingError(f"{type(part).__name__} would lose its state")


def _is(env: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))


def _construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kind(*args, **kwargs)


def _restore_mujoco(env: Any, state: dict[str, Any]) -> None:
    """All of `data`, since positions and velocities alone leave out the solver's warm start."""
    vars(env).update(state)
    env.mujoco_renderer.model, env.mujoco_renderer.data = env.model, env.data


def _restore_attributes(env: Any, state: dict[str, Any]) -> None:
    vars(env).update(state)


def _restore_ale(env: Any, state: dict[str, Any]) -> None:
    env.ale.restoreState(state.pop("ale"))
    vars(env).update(state)
