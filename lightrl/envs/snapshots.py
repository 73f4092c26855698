"""Pickling environments mid-episode. Gymnasium's `EzPickle` keeps only a constructor's arguments, and says nothing."""

import io
import pickle
import sys
from typing import Any

import cloudpickle
import gymnasium as gym


def dumps(envs: Any) -> bytes | None:
    """None if some part's state cannot be captured."""
    try:
        _Pickler(file := io.BytesIO()).dump(envs)
    except Exception:  # handles, locks and extension types each fail in their own way
        return None
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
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
        raise pickle.PicklingError(f"{type(part).__name__} would lose its state")


def _is(env: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))


def _construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kind(*args, **kwargs)


def _restore_mujoco(env: Any, state: dict[str, Any]) -> None:
    """All of `data`, since positions and velocities alone leave out the solver's warm start."""
    vars(env).update(state)
    env.mujoco_renderer.model, env.mujoco_renderer.data = env.model, env.data


def _restore_ale(env: Any, state: dict[str, Any]) -> None:
    env.ale.restoreState(state.pop("ale"))
    vars(env).update(state)
