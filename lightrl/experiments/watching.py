"""What a recording keeps of a step: the observation and the action as the task has them, and the agent's insides."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.envs.actions import MASK_KEY, ActionCodec
from lightrl.envs.spaces import Spaces, named_leaves
from lightrl.envs.step import Observation, Step
from lightrl.envs.tensor_env import first_tensor
from lightrl.errors import UsageError, suggest
from lightrl.rewards.scalers import RewardRMS

Arrays = dict[str, np.ndarray]
_IN_REWARD_UNITS = {"value", "q", "quantiles", "atoms"}


class Watcher:
    """Keeps the first output of each watched module in a step."""

    def __init__(self, algorithm: Algorithm, layers: Sequence[str], stack: ExitStack) -> None:
        self.layers, self.outputs = layers, dict[str, Tensor]()
        self.scaler = getattr(getattr(algorithm, "reward_pipeline", None), "scaler", None)
        known: dict[str, nn.Module] = {}
        for owner in (algorithm, algorithm.policy.trunk, algorithm.policy):
            known |= {name: module for name, module in owner.named_modules() if name}
        for name in set(layers) - known.keys():
            raise UsageError(f"The agent has no layer {name!r}. {suggest(name, known)}")
        for name in ("trunk", *layers):
            stack.enter_context(known[name].register_forward_hook(partial(self._keep, name)))

    def _keep(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        if name not in self.outputs and (tensor := first_tensor(output)) is not None:
            self.outputs[name] = tensor.detach().clone()  # a later layer may work in place

    def take(self, inside: dict[str, Tensor], rows: int) -> Arrays:
        """Ends a step. Gives the layers, and the [rows, 1, ...] results of `inspect` in the task's units of reward."""
        outputs, self.outputs = self.outputs, {}
        found = {key: each[:, 0] for key, each in inside.items()}
        if isinstance(self.scaler, RewardRMS):
            found |= {key: found[key] * self.scaler.unit for key in found.keys() & _IN_REWARD_UNITS}
        for name in self.layers:
            if (output := outputs.get(name)) is None or rows not in output.shape[:2]:
                raise UsageError(f"The layer {name!r} gives no tensor for each step as the agent acts. Name another.")
            is_ensemble = name.startswith("critics") and output.ndim == 3
            output = output.transpose(0, 1) if is_ensemble or len(output) != rows else output
            found[f"layer/{name}"] = output[:, 0] if output.ndim == 3 and output.shape[1] == 1 else output
        return {key: each.numpy(force=True).copy() for key, each in found.items()}


def step_arrays(
    spaces: Spaces, actions: ActionCodec, before: Observation, action: np.ndarray, step: Step[np.ndarray]
) -> Arrays:
    """`spaces` are the environment's, and `actions` the policy's."""
    parts = zip(actions.parts, actions.split(action), strict=True)
    arrays = {f"action/{key}": part.to_env(own) for key, (part, own) in parts} or {"action": actions.to_env(action)}
    starts = spaces.observations.starts
    for prefix, (values, mask) in (("", before), ("next_", step.final_observation)):
        for name, leaf in named_leaves(values).items():
            arrays[f"{prefix}observation/{name}".rstrip("/")] = leaf + starts[name] if name in starts else leaf
        if mask is not None:
            arrays[prefix + MASK_KEY] = mask
    arrays["valid"] = np.ones(len(action), bool)
    return arrays | {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated.copy()}


def padded(episodes: Sequence[Arrays], longest: int) -> Arrays:
    """[episodes, steps, ...], with zeros after each one's end, and for an array that it lacks."""
    arrays: Arrays = {}
    for number, episode in enumerate(episodes):
        for name, values in episode.items():
            if name not in arrays:
                arrays[name] = np.zeros((len(episodes), longest, *values.shape[1:]), values.dtype)
            arrays[name][number, : len(values)] = values
    return arrays
