"""The part of an agent that acts. Workers, evaluation and `load_policy` get this, never the LightningModule."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lightrl.aliases import PolicyState
from lightrl.envs.spaces import MASK_KEY, Misfit, Spaces, Tree
from lightrl.envs.step import map_tree
from lightrl.errors import UsageError
from lightrl.networks.arrays import blank
from lightrl.networks.modes import eval_mode
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.policies.preprocessor import Preprocessor
from lightrl.runtime import noise

State: TypeAlias = PolicyState
Extras: TypeAlias = dict[str, Tensor]
LOG_PROB = "action_log_prob"


class StepInput(NamedTuple):
    """What N environments give a policy at one step, as [N, ...] tensors.

    Attributes:
        observation: floats as float32 and indices from 0; a flat dict with dotted keys for Dict and Tuple spaces.
        is_init: true where an episode starts.
        reward: what the previous action earned.
        mask: the allowed actions, if the environment says.
    """

    observation: Tree
    is_init: Tensor
    reward: Tensor
    mask: Tensor | None = None


class Policy(nn.Module):
    """Maps inputs and a state to an action, extras and the next state. A subclass defines `choose`.

    The state is a dict of [N, ...] tensors: the `core`'s state, the previous `action` if there is a core, the stacked
    `frames` if any, and what `exploration` remembers. A subclass that adds to it overrides `initial_state` and
    `forward`, and clears its own entries where `is_init` is true.

    Args:
        spaces: what `build` is given.
        trunk: from inputs to features.
        head: from features to whatever `choose` needs.
    """

    noise_correlation = 0.0  # as `CorrelatedNoise` sets it

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> None:
        super().__init__()
        self.spaces, self.trunk, self.head = spaces, trunk, head
        self.preprocessor = Preprocessor(trunk, spaces)
        self._action_shape = spaces.actions.shape
        self._state: State | None = None  # of `act`
        self._starting = True

    @property
    def state_size(self) -> int:
        """Of the state's `core`."""
        return self.trunk.state_size

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def initial_state(self, rows: int) -> State:
        """The state of this many environments before their first step."""
        frames = {name: blank(leaf, rows).to(self.device) for name, leaf in self.preprocessor.kept.items()}
        core = torch.zeros(rows, self.state_size, device=self.device)
        action = torch.zeros(rows, self.spaces.actions.size, device=self.device)
        state: State = {"core": core, **self.preprocessor.memory(frames, action)}
        if self.noise_correlation:
            state["exploration"] = {"noise": torch.zeros(rows, 1, self.spaces.actions.floats, device=self.device)}
        return state

    def step(self, inputs: StepInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        """One step of N environments: [N, ...] actions, extras that become keys of a rollout, and the next state.

        Actions are indices from 0, or floats with the bounds at -1 and 1. A shipped policy makes the same draws at each
        step, and with those from `noise.given` it passes `make_fx` and `torch.vmap`.
        """
        preprocessor, (observation, is_init, reward, mask) = self.preprocessor, inputs
        seen = preprocessor.begin(observation, mask, is_init)
        if preprocessor.is_recurrent or preprocessor.kept:
            later = preprocessor.advance(observation, mask, is_init, state.get("frames"), state.get("action"), reward)
            seen = preprocessor.restart(seen, later)
        action, extras, state = self(seen.map(lambda leaf: leaf[:, None]), state, explore)
        action, extras = self.without_time(action, extras, is_init.shape[0])
        encoded = preprocessor.encode(action) if preprocessor.is_recurrent else None
        memory = preprocessor.memory(seen.observation, encoded)
        return action, extras, state | memory

    def forward(self, inputs: PolicyInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        """The networks' part of `step`. Inputs, actions and extras are [N, 1, ...], as in a batch of one step."""
        features, core = self.trunk(inputs, state["core"])
        if not (explore and self.noise_correlation):
            return *self.choose(features, inputs.mask, explore), state | {"core": core}
        last, kept = state["exploration"]["noise"].to(features.device), self.noise_correlation
        fresh = noise.normal_like(last)
        draw = fresh.where(inputs.is_init.unsqueeze(-1), kept * last + (1 - kept**2) ** 0.5 * fresh)
        with noise.normals_given(draw):
            return *self.choose(features, inputs.mask, explore), state | {"core": core, "exploration": {"noise": draw}}

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        """[N, 1, ...] actions and extras, from the trunk's [N, 1, size] features. `explore` is false in evaluation."""
        raise NotImplementedError

    def without_time(self, action: Tensor, extras: Extras, rows: int) -> tuple[Tensor, Extras]:
        """What `forward` gave, as [N, ...]. Any other shape may come from broadcasting, and is refused."""
        if action.shape != (wanted := (rows, 1, *self._action_shape)):
            raise UsageError(f"The policy's actions must have the shape {wanted}, got {tuple(action.shape)}.")
        for name, values in extras.items():
            if not isinstance(values, Tensor) or values.shape[:2] != (rows, 1):
                got = tuple(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
                raise UsageError(f"The policy's extra {name!r} must be a tensor of [{rows}, 1, ...], got {got}.")
        return action[:, 0], {name: values[:, 0] for name, values in extras.items()}

    def acting(self) -> AbstractContextManager[None]:
        """No dropout and no batch statistics. Gradients stay on, since an environment may take some of its own."""
        return eval_mode(self)

    def _follow_schedules(self) -> None:
        """Brings up to date any buffers that hold the values of Python functions, which a graph cannot call."""

    def require_fit(self, spaces: Spaces, env: str) -> None:
        if differs := self.spaces.difference(spaces.read_like(self.spaces)):
            raise UsageError(f"The policy was made for other spaces than those of {env}: {differs}.")

    def reset(self) -> None:
        """Call at the start of each episode. An episodic core keeps its memory of earlier episodes."""
        self._starting = True

    @property
    def state(self) -> np.ndarray:
        """A copy of the core's [N, state_size] state after the last `act` or `act_batch`. It can also be set."""
        return (self._state or self.initial_state(1))["core"].numpy(force=True).copy()

    @state.setter
    def state(self, state: ArrayLike | Tensor) -> None:
        core = torch.atleast_2d(torch.as_tensor(state)).to(self.device, torch.float32, copy=True)
        if core.shape[1:] != (self.state_size,):
            raise UsageError(f"This policy's state is [N, {self.state_size}], got {tuple(core.shape)}.")
        fits = self._state is not None and len(self._state["core"]) == len(core)
        self._state = (self._state if fits and self._state else self.initial_state(len(core))) | {"core": core}
        self._starting = False

    def act(
        self, observation: object, reward: float | None = None, *, action_mask: object = None, greedy: bool = True
    ) -> Any:
        """The action for one observation, both in the environment's own spaces.

        Args:
            observation: as the environment gave it.
            reward: the one that came with it. A core that reads rewards needs it, but for an episode's first step.
            action_mask: `info["action_mask"]`, for an environment that gives its masks there.
            greedy: take the likeliest action; otherwise sample as in training.
        """
        try:
            return self._act([observation], reward, None, None if action_mask is None else [action_mask], greedy)[0]
        except Misfit as error:
            raise UsageError(
                f"{error.finding} act takes one observation, not a batch, of the environment as it was trained on."
            ) from None

    def act_batch(
        self,
        observations: object,
        reward: ArrayLike | None = None,
        episode_start: ArrayLike | None = None,
        action_mask: object = None,
        greedy: bool = True,
    ) -> Any:
        """The actions for N observations, each with a state of its own, as a vector environment takes them.

        Args:
            observations: as a vector environment gives them, or a list of single ones.
            reward: the [N] that came with them.
            episode_start: [N], true where an episode starts. All do at first, and after `reset`.
            action_mask: [N, options], for an environment that gives its masks in `info`.
            greedy: as in `act`.
        """
        try:
            actions = self._act(observations, reward, episode_start, action_mask, greedy)
        except Misfit as error:
            raise UsageError(f"{error.finding} act_batch takes [N, ...] observations, or a list.") from None
        return self.spaces.actions.batched(actions)

    def _act(
        self, observations: Any, reward: ArrayLike | None, episode_start: ArrayLike | None, masks: object, greedy: bool
    ) -> np.ndarray:
        spaces, listed, device = self.spaces, isinstance(observations, list), self.device
        count = len(observations) if listed else spaces.observations.count(observations)
        seen = spaces.observations.batch(observations, count, listed=listed, strict=True)
        if masks is None and spaces.mask_in_observation:
            masks = [each[MASK_KEY] for each in observations] if listed else observations[MASK_KEY]
        if masks is None and spaces.masked:
            raise UsageError('This policy was trained with action masks. Pass action_mask=info["action_mask"].')
        mask = None if masks is None else spaces.actions.mask(masks, count, listed=isinstance(masks, list))
        starts = _one_each("episode_start", episode_start, count) != 0
        if self._state is None or self._state["core"].device != device or len(self._state["core"]) != count:
            remembers = self.state_size or self.preprocessor.kept
            if self._state is not None and remembers and not (self._starting or starts.all()):
                held = len(self._state["core"])
                raise UsageError(f"The policy has the states of {held} episodes, not of {count}. Call reset() first.")
            self._state, self._starting = self.initial_state(count), True
        starts = starts | self._starting
        reads_rewards = self.trunk.core is not None and "reward" in self.trunk.core_inputs
        if reward is None and reads_rewards and not starts.all():
            raise UsageError(
                "This policy's core reads the previous reward. Pass the one that came with the observation, as "
                "reward=, or call reset() if an episode starts."
            )
        inputs = step_input(seen, starts, _one_each("reward", reward, count), mask, device)
        with self.acting(), torch.inference_mode():
            action, _, self._state = self.step(inputs, self._state, not greedy)
        self._starting = False
        return spaces.actions.to_env(action.numpy(force=True))

    def probabilities(self, features: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """For a recording: `probs`, the [B, T, options] chances of discrete actions, if it has such."""
        return {}


def _one_each(name: str, values: ArrayLike | None, count: int) -> np.ndarray:
    array = np.zeros(count) if values is None else np.asarray(values, float).ravel()
    if len(array) not in (1, count):
        raise UsageError(f"{name} must have one value for each of the {count} observations, and has {len(array)}.")
    return np.broadcast_to(array, count)


def step_input(
    observation: Tree, is_init: np.ndarray, reward: np.ndarray, mask: np.ndarray | None, device: torch.device
) -> StepInput:
    return on_device(StepInput(observation, is_init, reward.astype(np.float32), mask), device)  # type: ignore[arg-type]


def on_device(arrays: Tree, device: torch.device) -> Tree:
    return map_tree(lambda array: torch.from_numpy(array).to(device), arrays)
