"""The ways in which simulators that give tensors are reset and stepped, as one: Gymnasium's, in a known autoreset mode.

The conventions are those of Isaac Lab, mjlab, ManiSkill, MuJoCo Playground, Brax, legged_gym and rsl_rl.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from lightrl.envs.actions import MASK_KEY
from lightrl.envs.layers import all_layers_of, is_maniskill
from lightrl.envs.simulators import Stated
from lightrl.errors import UsageError
from lightrl.runtime import notes

POLICY, CRITIC = "policy", "critic"
Info = Mapping[str, Any]
_MISSING = object()


def first_tensor(tree: Any) -> Tensor | None:
    if isinstance(tree, Tensor):
        return tree
    parts = tree.values() if hasattr(tree, "keys") else tree if isinstance(tree, tuple) else ()
    return next((each for each in map(first_tensor, parts) if each is not None), None)


class Dialect:
    """Privileged observations that come beside a lone tensor are passed on as `info["observations"]["critic"]`.

    Attributes:
        mode: what a step does about the episodes that end.
        mask_method: the simulator's `action_masks`, if it is in use.
    """

    stated = Stated()
    mask_method: Callable[[], Any] | None = None

    def __init__(self, env: Any, stated: Stated) -> None:
        self.env, self.stated = env, stated
        self.num_envs, self.mode, self._has_stepped = int(self.find("num_envs")), self._find_mode(), False
        if stated.stagger_episodes and not self.counts_steps:
            raise UsageError("stagger_episodes needs a simulator with an episode_length_buf and a max_episode_length.")

    def find(self, name: str, default: Any = None) -> Any:
        """The attribute of the outermost layer that has it."""
        found = (getattr(layer, name, _MISSING) for layer in all_layers_of(self.env))
        return next((each for each in found if each is not _MISSING), default)

    def _setting(self, name: str) -> Any:
        cfg = self.find("cfg")
        return self.find(name, cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None))

    def _find_mode(self) -> AutoresetMode:
        if (resets := self._setting("auto_reset")) is not None:
            return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
        if declared := self.find("autoreset_mode") or self._metadata.get("autoreset_mode"):
            return AutoresetMode(declared)
        if self._is_maniskill:  # without its vector wrapper
            return AutoresetMode.DISABLED
        if isinstance(self.env, gym.vector.VectorEnv) and self.find("max_episode_length") is None:
            notes.warn(
                "autoreset",
                "The environment does not say when it resets, so Gymnasium's default is assumed: on the step after "
                'an episode\'s last. Set its metadata["autoreset_mode"].',
            )
            return AutoresetMode.NEXT_STEP
        return AutoresetMode.SAME_STEP

    @cached_property
    def _metadata(self) -> Info:
        return self.find("metadata") or {}

    @cached_property
    def _is_maniskill(self) -> bool:
        return is_maniskill(all_layers_of(self.env))

    @cached_property
    def _is_finite_horizon(self) -> bool:
        return bool(self._setting("is_finite_horizon"))

    @cached_property
    def _observes_tuples(self) -> bool:
        return isinstance(self.find("single_observation_space"), gym.spaces.Tuple)

    @property
    def counts_steps(self) -> bool:
        """As Isaac Lab, mjlab and legged_gym do, for a trainer to read and to change."""
        return isinstance(self.find("episode_length_buf"), Tensor) and self.find("max_episode_length") is not None

    @property
    def staggers(self) -> bool:
        return self.counts_steps and self.stated.stagger_episodes is not False

    @property
    def is_single(self) -> bool:
        """Isaac Lab and Isaac Gym allow one in a process, and an attempt at a second can end the process."""
        return self.counts_steps if self.stated.single_instance is None else self.stated.single_instance

    def reset(self, seed: int, no_action: Any = None) -> tuple[Any, Info, Tensor | None]:
        """The observation, the info, and the rows that could not be brought to the start of an episode, if any."""
        env = self.env
        if hasattr(env, "reset") and _takes(env.reset, "seed"):
            return *self.started(env.reset(seed=seed)), None
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        if hasattr(env, "reset") or not self._has_stepped:
            start = env.reset() if hasattr(env, "reset") else None
            if start is None or "get_observations" in dir(env):  # as in rsl_rl, it has the last word
                start = env.get_observations()
            return *self.started(start), None
        # rsl_rl's protocol has no reset, but lets a trainer move each episode to its time limit.
        if self.counts_steps:
            self.find("episode_length_buf")[:] = self.find("max_episode_length")
        observation, _, terminated, truncated, info = self.step(no_action)
        return observation, info, ~(terminated | truncated)

    def started(self, start: Any) -> tuple[Any, Info]:
        """The observation and the info, from what a reset gave."""
        is_pair = isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)
        observation, info = self._unpacked(start if is_pair else [start])
        if privileged_in(info) is None and hasattr(self.env, "get_privileged_observations"):
            observation, info = self._unpacked([observation, self.env.get_privileged_observations(), info])
        return observation, self._with_mask(info)

    def _unpacked(self, values: Sequence[Any]) -> tuple[Any, Info]:
        """Takes an observation, and then any privileged observations and any info. The first may be such a tuple."""
        observation, *others = values
        if isinstance(observation, tuple) and not self._observes_tuples:
            return self._unpacked([*observation, *others])
        info = next((each for each in reversed(others) if isinstance(each, Mapping)), {})
        if others and isinstance(others[0], Tensor):
            info = {**info, "observations": {CRITIC: others[0]}}
        return observation, info

    def _with_mask(self, info: Info) -> Info:
        return info if self.mask_method is None else {MASK_KEY: self.mask_method(), **info}

    def stagger(self, seed: int) -> Tensor:
        """Moves each row's count of steps to a random point before its time limit. Returns the rows that moved."""
        steps = self.find("episode_length_buf")
        shares = torch.rand(self.num_envs, generator=torch.Generator().manual_seed(seed)).to(steps.device)
        steps.copy_((shares * self.find("max_episode_length")).floor().view_as(steps))
        return steps.flatten() > 0

    def reset_rows(self, done: Tensor) -> tuple[Any, Info] | None:
        """None if nothing was reset."""
        if not (self._metadata.get("accepts_empty_reset_mask") or done.any()):
            return None
        if _takes(self.env.reset, "env_ids", by_name=True):
            return self.started(self.env.reset(env_ids=done.nonzero()[:, 0]))
        options = {"env_idx": done.nonzero()[:, 0]} if self._is_maniskill else {"reset_mask": done}
        return self.started(self.env.reset(options=options))

    def step(self, action: Any) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
        """The reward and the flags are [N] copies. If both flags are set, termination wins."""
        self._has_stepped = True
        seen, reward, flags, extras = self._parts_of(self.env.step(action))
        observation, info = self._unpacked([*seen, extras])
        reward = self._one_each("reward", reward, torch.float32)
        if len(flags) == 2:
            terminated, truncated = (self._one_each("flags", each, torch.bool).to(reward.device) for each in flags)
        else:
            done, cut = self._one_each("done", flags[0], torch.bool), info.get("time_outs", info.get("truncation"))
            truncated = torch.zeros_like(done) if cut is None else done & self._one_each("time_outs", cut, torch.bool)
            terminated = done & ~truncated
            info = {"log": info["episode"], **info} if "episode" in info else info  # its name in legged_gym
        if self._is_finite_horizon:
            terminated = terminated | truncated
        if self.mode is AutoresetMode.NEXT_STEP and final_observation(info) is not None:
            self.mode = AutoresetMode.SAME_STEP
        return observation, reward, terminated, truncated & ~terminated, self._with_mask(info)

    def _parts_of(self, result: Sequence[Any]) -> tuple[Sequence[Any], Any, Sequence[Any], Info]:
        """The observations, the reward, one or two flags, and the info. Forks of legged_gym add more on both sides."""
        places = [place for place, each in enumerate(result) if place >= 3 and isinstance(each, Mapping)]
        if not places:
            raise UsageError(
                f"The simulator's step gave {len(result)} values, without a dict of extras after its flags. It must "
                "give (observations, rewards, dones, extras), with any privileged observations second, or Gymnasium's "
                "five values."
            )
        values, info = result[: places[0]], result[places[0]]
        flags = 2 if len(values) == 4 and self._is_reward(values[1], values[2]) else 1
        return values[: -flags - 1], values[-flags - 1], values[-flags:], info

    def _is_reward(self, second: Any, third: Any) -> bool:
        """Of a step's five values, the second is Gymnasium's reward or legged_gym's privileged observations."""
        if second is None or isinstance(second, Mapping):
            return False
        second, third = torch.as_tensor(second), torch.as_tensor(third)
        return not (third.is_floating_point() and (second.ndim > third.ndim or second.numel() != self.num_envs))

    def _one_each(self, name: str, values: Any, dtype: torch.dtype) -> Tensor:
        if (values := torch.as_tensor(values)).numel() != self.num_envs:
            raise UsageError(f"The {name} of {self.num_envs} environments has the shape {tuple(values.shape)}.")
        return values.detach().to(dtype, copy=True).reshape(self.num_envs)

    def spaces(self, observation: Any) -> tuple[gym.Space, gym.Space]:
        """Those of one environment. Where it has none of Gymnasium's, they follow from what it gives."""
        seen, action = (self.find(f"single_{name}_space") for name in ("observation", "action"))
        if not isinstance(seen, gym.Space) or hasattr(self.env, "get_observations"):
            seen = space_of(observation)
        if isinstance(action, gym.Space):
            return seen, action
        if action is not None:
            low, high = (np.full(action.shape, bound, np.float32) for bound in (action.low, action.high))
            return seen, gym.spaces.Box(low, high)
        if (size := self.find("num_actions", self.find("action_size"))) is None:
            raise UsageError(
                f"{type(self.env).__name__} has neither a single_action_space nor num_actions. Give it one."
            )
        return seen, gym.spaces.Box(-np.inf, np.inf, (int(size),))

    def is_only_a_clip(self, actions: gym.Space) -> bool:
        """Wrappers for rsl_rl write their `clip_actions` into the space, though actions are meant to be near 1."""
        clip = self.find("clip_actions", self.find("_clip_actions"))
        if not isinstance(actions, gym.spaces.Box) or isinstance(clip, bool) or not isinstance(clip, int | float):
            return False
        return bool(clip != 1 and np.isfinite(clip) and np.allclose([-actions.low, actions.high], clip))


def final_observation(info: Info) -> Any:
    return info.get("final_obs", info.get("final_observation"))


def privileged_in(info: Info) -> Tensor | None:
    groups = info.get("observations")
    return groups.get(CRITIC) if isinstance(groups, Mapping) else info.get("privileged_obs")


def _takes(function: Any, name: str, *, by_name: bool = False) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or (not by_name and any(each.kind is each.VAR_KEYWORD for each in parameters.values()))


def space_of(value: Any) -> gym.Space:
    """A group that is None, as privileged observations often are, is left out."""
    if hasattr(value, "keys"):
        return gym.spaces.Dict({key: space_of(part) for key, part in value.items() if part is not None})
    shape = tuple(value.shape[1:])
    return (
        gym.spaces.Box(0, 255, shape, np.uint8)
        if value.dtype == torch.uint8
        else gym.spaces.Box(-np.inf, np.inf, shape)
    )
