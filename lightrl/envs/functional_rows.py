"""What lightrl adds to the functions of a FunctionalEnv: noise, the time limit, resets, and checks of their shapes."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor

from lightrl.config import checks
from lightrl.envs.spaces import Tree
from lightrl.envs.step import Observation, map_tree, where_rows
from lightrl.errors import UsageError
from lightrl.runtime.tracing import is_free_to_read

# SplitMix64 (Steele et al. 2014), with its constants as signed numbers.
_STRIDE, _FIRST, _SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Rows(NamedTuple):
    """All that N environments are."""

    state: Tree
    age: Tensor  # [N], the steps of each one's episode
    counter: Tensor  # [N], of which each one's noise is a function


class Moved(NamedTuple):
    """Observations are as the environment gave them. `final` is from before any reset."""

    rows: Rows
    observation: Observation
    final: Observation
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: dict[str, Tree]


def check_attributes(env: Any) -> None:
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gym.Space):
            raise UsageError(f"{type(env).__name__} has no Gymnasium {space}. Set it on the class or the instance.")
    for name in ("initial", "step"):
        if getattr(getattr(env, name), "__qualname__", "") == f"FunctionalEnv.{name}":
            raise UsageError(f"{type(env).__name__} must define {name}. help(lightrl.FunctionalEnv) describes it.")
    if hasattr(env, "action_masks") and not hasattr(env, "action_mask"):
        raise UsageError(f"{type(env).__name__}.action_masks would have no effect. Name it action_mask(state).")
    checks.whole("noise_size", env.noise_size, 0)
    if env.max_steps is not None:
        checks.whole("max_steps", env.max_steps)


def start(env: Any, seeds: Tensor) -> tuple[Rows, Observation]:
    """A row's episodes follow from its own seed, whatever the others are."""
    counter, (noise,) = _noise(_scrambled(seeds), 1, env.noise_size)
    state = map_tree(Tensor.clone, _initial(env, noise))
    return Rows(state, torch.zeros_like(seeds), counter), _observe(env, state, seeds)


def move(env: Any, rows: Rows, action: Tree) -> Moved:
    counter, (noise, fresh) = _noise(rows.counter, 2, env.noise_size)
    result = _call(env, "step", counter, rows.state, action, noise)
    info = result[3] if isinstance(result, tuple) and len(result) == 4 else {}
    if not (isinstance(result, tuple) and len(result) in (3, 4) and isinstance(info, dict)):
        raise _misfit(env, "step must return the state, the reward and terminated, and may add a dict of info")
    state, age = _like(env, result[0], rows.state), rows.age + 1
    reward = _one_each(env, "reward", result[1], age).float()
    terminated = _one_each(env, "terminated", result[2], age).bool()
    truncated = torch.zeros_like(terminated) if env.max_steps is None else age >= env.max_steps
    _require_rows(env, "step's info", info, len(age))
    observation = final = _observe(env, state, age)
    done = terminated | truncated
    if not is_free_to_read(done) or done.any():
        state, age = where_rows(done, _initial(env, fresh), state), age * ~done
        observation = _observe(env, state, age)
    return Moved(Rows(state, age, counter), observation, final, reward, terminated, truncated, info)


def _noise(counter: Tensor, draws: int, size: int) -> tuple[Tensor, Tensor]:
    """The next counter, and [draws, N, size] uniform numbers."""
    offsets = _STRIDE * torch.arange(1, draws * size + 2, device=counter.device)
    bits = _scrambled(counter[:, None] + offsets[:-1].view(draws, 1, size))
    return counter + offsets[-1], _shifted(bits, 40) * 2.0**-24


def _scrambled(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _FIRST
    bits = (bits ^ _shifted(bits, 27)) * _SECOND
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (64 - places) - 1)  # as if it had no sign


def _call(env: Any, name: str, beside: Tensor, *arguments: Tree) -> Any:
    """Tensors that it makes are on the device of its arguments."""
    try:
        with nullcontext() if beside.is_cpu else beside.device:
            return getattr(env, name)(*arguments)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        error.add_note(f"{name} works on tensors for {len(beside)} environments, and noise_size is {env.noise_size}.")
        raise


def _initial(env: Any, noise: Tensor) -> Tree:
    _require_rows(env, "initial", state := _call(env, "initial", noise, noise), len(noise))
    return state


def _observe(env: Any, state: Tree, beside: Tensor) -> Observation:
    values = _call(env, "observe", beside, state)
    _require_rows(env, "observe", dict(enumerate(values)) if isinstance(values, tuple) else values, len(beside))
    if not hasattr(env, "action_mask"):
        return Observation(values)
    _require_rows(env, "action_mask", mask := _call(env, "action_mask", beside, state), len(beside))
    return Observation(values, mask)


def _require_rows(env: Any, name: str, tree: Tree, count: int) -> None:
    for key, leaf in tree.items() if isinstance(tree, dict) else ((None, tree),):
        if isinstance(leaf, dict):
            _require_rows(env, name, leaf, count)
        elif not isinstance(leaf, Tensor) or leaf.shape[:1] != (count,):
            wanted = f"a tensor, or a dict of tensors, with a row for each of the {count} environments"
            raise _misfit(
                env, f"{name} must give {wanted}, and gave {_described(leaf)}{'' if key is None else f' as {key!r}'}"
            )


def _like(env: Any, state: Tree, before: Tree) -> Tree:
    """A state keeps the layout and the precision that it starts with."""
    if isinstance(state, dict) and isinstance(before, dict) and state.keys() == before.keys():
        return {key: _like(env, state[key], each) for key, each in before.items()}
    is_alike = isinstance(state, Tensor) and isinstance(before, Tensor) and state.shape == before.shape
    if is_alike and torch.can_cast(state.dtype, before.dtype):
        return state.to(before.dtype)
    raise _misfit(
        env, f"step must keep the state as initial gives it, and made {_described(before)} {_described(state)}"
    )


def _one_each(env: Any, name: str, values: Any, beside: Tensor) -> Tensor:
    if isinstance(values, int | float):
        return torch.full(beside.shape, values, device=beside.device)
    if not isinstance(values, Tensor) or values.shape not in (beside.shape, (*beside.shape, 1)):
        raise _misfit(
            env, f"step must give {name} as a tensor of shape ({len(beside)},), and gave {_described(values)}"
        )
    return values.reshape(beside.shape)


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"a dict of {', '.join(map(str, value))}" if isinstance(value, dict) else f"a {type(value).__name__}"


def _misfit(env: Any, finding: str) -> UsageError:
    return UsageError(f"{type(env).__name__}.{finding}.")
