"""A simulator that gives tensors, as a torchrl environment.

The conventions are those of Gymnasium, Isaac Lab, mjlab, ManiSkill, MuJoCo Playground, Brax, legged_gym and rsl_rl.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from lightrl.aliases import StateDict
from lightrl.config.setting_types import parameter_names
from lightrl.envs import masks
from lightrl.envs.actions import MASK_KEY, nest, walk
from lightrl.envs.info import InfoMapping
from lightrl.envs.layers import all_layers_of, is_maniskill
from lightrl.envs.simulators import Stated, counts_steps, find, find_setting
from lightrl.envs.spaces import Spaces, Tree, follow_path, map_leaves
from lightrl.envs.step import Observation, where_rows
from lightrl.envs.tensor_env import (
    Report,
    TensorEnv,
    as_array,
    first_tensor,
    fitted,
    numbers_in,
    read_report,
    torch_dtype,
)
from lightrl.errors import UsageError
from lightrl.runtime import notes

POLICY, CRITIC = "policy", "critic"


class SimulatorAdapter(EnvBase):
    """Its keys are torchrl's usual ones, and any `action_mask`. It copies whatever the simulator gives.

    Privileged observations that come beside a lone tensor are passed on as `info["observations"]["critic"]`.

    Args:
        start: what a reset of the simulator has just given, if it has been reset.

    Attributes:
        mode: what the simulator's step does about the episodes that end.
        report: of the latest step. It says where the last observation of an episode was lost.
        midway: true for the rows that the latest reset could not bring to the start of an episode.
        mask_method: the simulator's `action_masks`, if it is in use.
        critic_space: of privileged observations that come beside a lone tensor.
    """

    report: Report
    make_tensordict: Callable[..., TensorDictBase] = TensorDict  # `fastest_form` gives it a faster way
    info_keys: Sequence[str] = ()
    mask_method: Callable[[], object] | None = None
    critic_space: gym.Space | None = None
    shows_critic = has_stepped = False
    _seed: int | None = None

    def __init__(self, simulator: Any, seed: int, start: Tree = None) -> None:
        layers = all_layers_of(simulator)
        super().__init__(batch_size=[int(find(layers, "num_envs"))])
        self.simulator, self.mode = simulator, _autoreset_mode(layers)
        self._is_maniskill = is_maniskill(layers)
        self._accepts_empty_mask = (find(layers, "metadata") or {}).get("accepts_empty_reset_mask")
        self._observes_tuples = isinstance(find(layers, "single_observation_space"), gym.spaces.Tuple)
        observation, info = self._call_reset(seed) if start is None else self._started(start)
        if (tensor := first_tensor(observation)) is None:
            name = type(simulator).__name__
            raise UsageError(f"{name} has num_envs, but gives no tensors. Derive it from gymnasium.vector.VectorEnv.")
        self._nowhere = self.resetting = torch.zeros(self.batch_size, dtype=torch.bool, device=tensor.device)
        self._no_end = self._nowhere[:, None]
        if isinstance(observation, Tensor) and isinstance(_privileged_in(info), Tensor):
            self.critic_space = _space_of(_privileged_in(info))
        self.set_spaces(Spaces(*_spaces_of(layers, observation), masked=MASK_KEY in info, on_device=True))

    def set_spaces(self, spaces: Spaces) -> None:
        if spaces.observations.padded:
            raise UsageError("A simulator's observations must be tensors of one size. Pad its sequences and graphs.")
        self.spaces, rows, device = spaces, self.batch_size, self._nowhere.device

        def unbounded(space: gym.Space) -> TensorSpec:
            return Unbounded((*rows, *(space.shape or ())), device, torch_dtype(space.dtype))

        leaves = map_leaves(unbounded, spaces.observations.leaves)
        observation = {"observation": leaves[""] if "" in leaves else Composite(leaves, shape=rows)}
        if spaces.masked:
            observation[MASK_KEY] = Categorical(2, (*rows, spaces.actions.options), device, torch.bool)
        actions = {
            ("action", *map(str, path)): _action_spec(space, rows, device) for path, space in walk(spaces.action)
        }
        self.action_paths = dict(zip(actions, dict(walk(spaces.action)), strict=True))
        self.observation_spec = Composite(observation, shape=rows)
        self.full_action_spec = Composite(actions, shape=rows)
        self.reward_spec, self.done_spec = Unbounded((*rows, 1), device), Categorical(2, (*rows, 1), device, torch.bool)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """torchrl's own reads `done` on the host, which is needless for a simulator that resets itself."""
        return tensordict.set("next", self._step(tensordict)), self._restart(self.report.done)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if tensordict is not None and "_reset" in tensordict:
            return self._restart(tensordict.get("_reset").reshape(self.batch_size))
        self.midway = self.resetting = self._nowhere
        observation, info = self._call_reset(self._seed)
        self._seed = None
        return self.carrier_of(self._fitted(observation, info))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = nest(self.spaces.action, map(tensordict.get, self.action_paths))
        observation, reward, terminated, done, info = self._call_step(action)
        observation = final = self._fitted(observation, info)
        valid = has_final = None
        last = info.get("final_obs", info.get("final_observation"))
        if self.mode is AutoresetMode.NEXT_STEP and last is not None:
            self.mode = AutoresetMode.SAME_STEP
        if self.mode is AutoresetMode.NEXT_STEP:  # a step spent resetting is an episode of its own
            valid = ~self.resetting
            self.resetting = done & valid
            reward, terminated, done = reward.where(valid, 0.0), terminated | ~valid, done | ~valid
        elif self.mode is AutoresetMode.SAME_STEP and (last is None or self.shows_critic):
            has_final = ~done
        elif self.mode is AutoresetMode.SAME_STEP:
            final = where_rows(done, self._fitted(last, info.get("final_info", {})), final)
        report = read_report(info, self.info_keys, done, valid, has_final)
        self.__dict__.update(report=report, _observation=observation, has_stepped=True)  # a module's setattr is slow
        return self._tensordict(final, reward=reward[:, None], done=done[:, None], terminated=terminated[:, None])

    def _restart(self, done: Tensor) -> TensorDictBase:
        """What to act on next. Only a simulator that waits to be reset has anything left to do."""
        if self.mode is not AutoresetMode.DISABLED or not (self._accepts_empty_mask or done.any()):
            return self.carrier_of(self._observation)
        if "env_ids" in parameter_names(self.simulator.reset):
            start = self.simulator.reset(env_ids=done.nonzero()[:, 0])
        else:
            options = {"env_idx": done.nonzero()[:, 0]} if self._is_maniskill else {"reset_mask": done}
            start = self.simulator.reset(options=options)
        observation, info = self._started(start)
        self.report.log.update(numbers_in(info.get("log")))
        return self.carrier_of(where_rows(done, self._fitted(observation, info), self._observation))

    def carrier_of(self, observation: Observation) -> TensorDictBase:
        return self._tensordict(observation, done=self._no_end, terminated=self._no_end)

    def _tensordict(self, observation: Observation, **columns: Tensor) -> TensorDictBase:
        mask = {} if observation.mask is None else {MASK_KEY: observation.mask}
        return self.make_tensordict({"observation": observation.values, **mask, **columns}, self._nowhere.shape)

    def _fitted(self, observation: Tree, info: InfoMapping) -> Observation:
        if self.shows_critic:
            observation = {POLICY: observation, CRITIC: _privileged_in(info)}
        mask = (observation if self.spaces.mask_in_observation else info).get(MASK_KEY)
        return fitted(self.spaces, observation, mask, self._nowhere.shape, self._nowhere.device, copy=True)

    def _call_reset(self, seed: int | None) -> tuple[Tree, InfoMapping]:
        simulator, can_reset = self.simulator, hasattr(self.simulator, "reset")
        if can_reset and {"seed", "**"}.intersection(parameter_names(simulator.reset)):
            return self._started(simulator.reset(seed=seed))
        if seed is not None and callable(getattr(simulator, "seed", None)):
            simulator.seed(seed)
        if can_reset or not self.has_stepped:
            start = simulator.reset() if can_reset else None
            if start is None or "get_observations" in dir(simulator):  # as in rsl_rl, it has the last word
                start = simulator.get_observations()
            return self._started(start)
        # rsl_rl's protocol has no reset, but lets a trainer move each episode to its time limit.
        layers, actions, device = all_layers_of(simulator), self.spaces.actions, self._nowhere.device
        if counts_steps(layers):
            find(layers, "episode_length_buf")[:] = find(layers, "max_episode_length")
        no_action = actions.on_tensors(device)(torch.zeros(*self.batch_size, *actions.shape, device=device))
        observation, _, _, done, info = self._call_step(no_action)
        self.midway = ~done
        return observation, info

    def _started(self, start: Tree) -> tuple[Tree, InfoMapping]:
        """The observation and the info, from what a reset gave."""
        is_pair = isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)
        observation, info = self._unpacked(start if is_pair else [start])
        if _privileged_in(info) is None and hasattr(self.simulator, "get_privileged_observations"):
            observation, info = self._unpacked([observation, self.simulator.get_privileged_observations(), info])
        return observation, self._with_mask(info)

    def _unpacked(self, values: Sequence[Tree]) -> tuple[Tree, InfoMapping]:
        """Takes an observation, and then any privileged observations and any info. The first may be such a tuple."""
        observation, *others = values
        if isinstance(observation, tuple) and not self._observes_tuples:
            return self._unpacked([*observation, *others])
        info = next((each for each in reversed(others) if isinstance(each, Mapping)), {})
        if others and isinstance(others[0], Tensor):
            info = {**info, "observations": {CRITIC: others[0]}}
        return observation, info

    def _with_mask(self, info: InfoMapping) -> InfoMapping:
        return info if self.mask_method is None else {MASK_KEY: self.mask_method(), **info}

    def _call_step(self, action: Tree) -> tuple[Tree, Tensor, Tensor, Tensor, InfoMapping]:
        """The observation, [N] copies of the reward, `terminated` and `done`, and the info."""
        seen, reward, flags, extras = self._parts_of(self.simulator.step(action))
        observation, info = self._unpacked([*seen, extras])
        if len(flags) == 2:
            terminated = self._one_each("flags", flags[0], torch.bool)
            done = terminated | self._one_each("flags", flags[1], torch.bool)
        else:
            done, cut = self._one_each("done", flags[0], torch.bool), info.get("time_outs", info.get("truncation"))
            terminated = done if cut is None else done & ~self._one_each("time_outs", cut, torch.bool)
            info = {"log": info["episode"], **info} if "episode" in info else info  # its name in legged_gym
        return observation, self._one_each("reward", reward, torch.float32), terminated, done, self._with_mask(info)

    def _parts_of(self, result: Sequence[Tree]) -> tuple[Sequence[Tree], Tree, Sequence[Tree], InfoMapping]:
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

    def _is_reward(self, second: object, third: object) -> bool:
        """Of a step's five values, the second is Gymnasium's reward or legged_gym's privileged observations."""
        if second is None or isinstance(second, Mapping):
            return False
        second, third = torch.as_tensor(second), torch.as_tensor(third)
        return not (third.is_floating_point() and (second.ndim > third.ndim or second.numel() != len(self._nowhere)))

    def _one_each(self, name: str, given: object, dtype: torch.dtype) -> Tensor:
        values, count = torch.as_tensor(given), self._nowhere.numel()
        if values.numel() != count:
            raise UsageError(f"The {name} of {count} environments has the shape {tuple(values.shape)}.")
        return values.detach().to(self._nowhere.device, dtype, copy=True).reshape(count)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


class AdaptedSimulator(TensorEnv):
    env: SimulatorAdapter

    def __init__(self, env: SimulatorAdapter, stated: Stated) -> None:
        super().__init__(env, env.spaces, env.resetting.device, stated)
        env.set_spaces(self.spaces)

    def layers(self) -> list[object]:
        return all_layers_of(self.env.simulator)

    def read_like(self, spaces: Spaces | None) -> Self:
        if spaces is not None:
            self.show_critic(isinstance(spaces.observation, gym.spaces.Dict))
        return super().read_like(spaces)

    def show_critic(self, shown: bool) -> None:
        if self.env.critic_space is not None and shown != self.env.shows_critic:
            now: Tree = self.spaces.observation
            space = gym.spaces.Dict({POLICY: now, CRITIC: self.env.critic_space}) if shown else now[POLICY]
            self.spaces, self.env.shows_critic = replace(self.spaces, observation=space), shown
            self.env.set_spaces(self.spaces)

    def _has_mask_method(self) -> bool:
        return masks.method_of_all(self.layers()) is not None

    def _use_mask_method(self) -> None:
        self.env.mask_method = masks.method_of_all(self.layers())
        self.env.set_spaces(self.spaces)

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.env.critic_space is not None and not self.env.shows_critic:
            notices.append(f"Set privileged_keys={CRITIC!r} to show the critic the privileged observations.")
        return notices

    def begin(self, carrier: TensorDictBase) -> None:
        super().begin(carrier)
        self.midway = as_array(self.env.midway)

    def observe(self, tensordict: TensorDictBase) -> Observation:
        values = tensordict.get("observation")
        mask = tensordict.get(MASK_KEY) if self.spaces.masked else None
        return Observation(values if isinstance(values, Tensor) else dict(values.items()), mask)

    def set_action(self, tensordict: TensorDictBase, action: Tree) -> None:
        if self.env.info_keys is not self.info_keys:
            self.env.info_keys = self.info_keys
        for key, path in self.env.action_paths.items():
            tensordict.set(key, torch.as_tensor(follow_path(action, path), device=self.device))

    def report(self, tensordict: TensorDictBase) -> Report:
        return self.env.report

    def _take_over(self, saved: StateDict) -> None:
        env, old = self.env, saved["dialect"]
        env.simulator, env.mode, env.has_stepped, env.resetting = old.env, old.mode, old._has_stepped, saved["_idle"]
        self.carrier = env.carrier_of(saved["_seen"])


def _autoreset_mode(layers: Sequence[object]) -> AutoresetMode:
    if (resets := find_setting(layers, "auto_reset")) is not None:
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
    if declared := find(layers, "autoreset_mode") or (find(layers, "metadata") or {}).get("autoreset_mode"):
        return AutoresetMode(declared)
    if is_maniskill(list(layers)):  # without its vector wrapper
        return AutoresetMode.DISABLED
    if isinstance(layers[0], gym.vector.VectorEnv) and find(layers, "max_episode_length") is None:
        notes.warn(
            "autoreset",
            "The environment does not say when it resets, so Gymnasium's default is assumed: on the step after "
            'an episode\'s last. Set its metadata["autoreset_mode"].',
        )
        return AutoresetMode.NEXT_STEP
    return AutoresetMode.SAME_STEP


def _spaces_of(layers: Sequence[object], observation: Tree) -> tuple[gym.Space, gym.Space]:
    """Those of one environment. Where it has none of Gymnasium's, they follow from what it gives."""
    seen, action = find(layers, "single_observation_space"), find(layers, "single_action_space")
    if not isinstance(seen, gym.Space) or hasattr(layers[0], "get_observations"):
        seen = _space_of(observation)
    if isinstance(action, gym.Space):
        return seen, action
    if action is not None:
        low, high = (np.full(action.shape, bound, np.float32) for bound in (action.low, action.high))
        return seen, gym.spaces.Box(low, high)
    if (size := find(layers, "num_actions", find(layers, "action_size"))) is None:
        raise UsageError(f"{type(layers[0]).__name__} has neither a single_action_space nor num_actions. Give it one.")
    return seen, gym.spaces.Box(-np.inf, np.inf, (int(size),))


def _space_of(value: Tree) -> gym.Space:
    """A group that is None, as privileged observations often are, is left out."""
    if hasattr(value, "keys"):
        return gym.spaces.Dict({key: _space_of(part) for key, part in value.items() if part is not None})
    if value.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, tuple(value.shape[1:]), np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, tuple(value.shape[1:]))


def _action_spec(space: gym.Space, rows: torch.Size, device: torch.device) -> TensorSpec:
    shape, dtype = (*rows, *(space.shape or ())), torch_dtype(space.dtype)
    if isinstance(space, gym.spaces.Box):
        if not space.is_bounded():
            return Unbounded(shape, device, dtype)
        low, high = space.low, space.high
    else:
        low = np.asarray(getattr(space, "start", 0))
        high = low + getattr(space, "nvec", space.n if isinstance(space, gym.spaces.Discrete) else 2) - 1
    bounds = (torch.as_tensor(each).to(device, dtype).expand(shape) for each in (low, high))
    return Bounded(*bounds, shape, device, dtype)


def _privileged_in(info: InfoMapping) -> Tensor | None:
    groups = info.get("observations")
    return groups.get(CRITIC) if isinstance(groups, Mapping) else info.get("privileged_obs")
