"""`lightrl export`: a policy as a file that runs without lightrl."""

import copy
import io
import logging
import math
import os
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from lightrl.envs.spaces import MASK_KEY
from lightrl.errors import RunError, UsageError
from lightrl.loading import load_policy
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy
from lightrl.storage.files import replacing

Signature = dict[str, tuple[tuple[int, ...], str]]


def export(
    policy: Policy | str | os.PathLike[str], out: str | os.PathLike[str], *, trust: bool = False
) -> dict[str, Signature]:
    """Writes the greedy policy for one environment at a time, with all its scaling and memory inside.

    Args:
        policy: a run folder, a checkpoint, or an algorithm's `policy`.
        out: an .onnx file, or a .pt2 file for `torch.export.load`.
        trust: as in `load_policy`.

    Returns:
        The shape and dtype of each of the `inputs` and `outputs`, by name and in their order.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise UsageError(f"Cannot tell the format of {path}. End it with .onnx, or with .pt2 for torch.export.")
    if (onnx := path.suffix.lower() == ".onnx") and not find_spec("onnxscript"):
        raise UsageError("ONNX needs lightrl's export extra. Install it with: pip install onnx onnxscript")
    if not path.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to write {path.name} in.")
    module = Standalone(copy.deepcopy(policy).cpu() if isinstance(policy, Policy) else load_policy(policy, trust=trust))
    inputs, logger = module.example_inputs(), logging.getLogger("torch.onnx")
    level = logger.level
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        results = module.eval()(*inputs.values())
        outputs = dict(zip(("action", "next_state"), results if module.remembers else [results], strict=False))
        logger.setLevel(logging.ERROR)
        try:
            program: Any = torch.export.export(module, tuple(inputs.values()))
            if onnx:
                program = torch.onnx.export(
                    program, input_names=list(inputs), output_names=list(outputs), verbose=False
                )
        except Exception as error:  # a user's encoder can do anything
            raise RunError(f"torch cannot export this policy: {error}") from error
        finally:
            logger.setLevel(level)
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(program.model_proto.SerializeToString()) if onnx else torch.export.save(program, file)
    return {"inputs": _signature(inputs), "outputs": _signature(outputs)}


def _signature(tensors: dict[str, Tensor]) -> Signature:
    return {name: (tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()}


class Standalone(nn.Module):
    """What `Policy.act` does, in tensors alone. `state` joins the core's state, the last action and the last view."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, trunk, actions = policy, policy.trunk, policy.spaces.actions
        self.history, self.recurrent = trunk.history, trunk.core is not None
        self.kept = {name: space.shape or () for name, space in trunk.history.leaves.items()}
        self.kept = {name: shape for name, shape in self.kept.items() if trunk.history.depths.get(name, 2) > 1}
        self.widths = [policy.state_size, actions.size * self.recurrent, *map(math.prod, self.kept.values())]
        self.remembers = sum(self.widths) > 0

    def example_inputs(self) -> dict[str, Tensor]:
        spaces, inputs = self.policy.spaces, {}
        for name, leaf in spaces.observations.leaves.items():
            first = np.zeros((1, *(leaf.shape or ())), leaf.dtype) + spaces.observations.starts.get(name, 0)
            inputs[f"observation.{name}".rstrip(".")] = torch.from_numpy(first.astype(leaf.dtype))
        if spaces.masked:
            inputs[MASK_KEY] = torch.ones(1, spaces.actions.size, dtype=torch.bool)
        if self.remembers:
            inputs |= {"state": torch.zeros(1, sum(self.widths)), "episode_start": torch.ones(1, dtype=torch.bool)}
        return inputs | ({"reward": torch.zeros(1)} if self.recurrent else {})

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        spaces, given = self.policy.spaces, list(inputs)
        leaves = {name: given.pop(0) for name in spaces.observations.leaves}
        mask = given.pop(0)[None] if spaces.masked else None
        state, start, reward = [*given, None, None, None][:3]
        core, last_action, *earlier = [torch.empty(1, 0)] * 2 if state is None else state.split(self.widths, 1)
        view = self._view(leaves, dict(zip(self.kept, earlier, strict=True)), start)
        feedback = self._feedback(last_action, reward, start) if self.recurrent else None
        observation = {name: leaf[None] for name, leaf in view.items()}
        percept = PolicyInput(observation.get("", observation), None if start is None else start[None], feedback, mask)
        action, _, core = self.policy(percept, core, greedy=True)
        if not self.remembers:
            return self._to_env(action[0])
        parts = [core, self._action_features(action[0])] if self.recurrent else []
        return self._to_env(action[0]), torch.cat(
            [*parts, *(view[name].reshape(1, -1).float() for name in self.kept)], 1
        )

    def _view(self, leaves: dict[str, Tensor], earlier: dict[str, Tensor], start: Any) -> dict[str, Tensor]:
        history, view = self.history, {}
        for name, leaf in leaves.items():
            if (first := self.policy.spaces.observations.starts.get(name)) is not None:
                leaf = leaf - torch.tensor(np.asarray(first).tolist())
            key, layout = name or history.lone_name, history.layouts.get(name)
            frame = leaf.permute(0, 3, 1, 2) if layout == "hwc" else leaf
            frame = frame[:, None] if layout == "hw" or (layout is None and history.frame_stack > 1) else frame
            if history.frame_stack > 1:
                newest, older = frame.float(), earlier[key].reshape(1, *self.kept[key])[:, frame.shape[1] :]
                older = torch.where(start, torch.cat([newest] * (history.frame_stack - 1), 1), older)
                frame = torch.cat([older, newest], 1).to(frame.dtype)
            view[key] = frame
        if history.time_aware:
            view[history.time_key] = (earlier[history.time_key] + 1) * ~start
        return view

    def _feedback(self, last_action: Tensor, reward: Any, start: Any) -> Tensor:
        parts = {"action": last_action, "reward": reward.asinh()[None]}
        used = [part for name, part in parts.items() if name in self.policy.trunk.core_inputs]
        return (torch.cat(used, 1) * ~start)[None] if used else last_action[None, :, :0]

    def _action_features(self, action: Tensor) -> Tensor:
        actions = self.policy.spaces.actions
        if actions.continuous:
            limit = torch.tensor(actions.unit_limit.tolist())
            return action.clamp(-limit, limit)
        parts = zip(action.reshape(-1, 1, 1), actions.choices, strict=True)
        return torch.cat([(chosen == torch.arange(count)).float() for chosen, count in parts], 1)

    def _to_env(self, action: Tensor) -> Tensor:
        actions, space = self.policy.spaces.actions, self.policy.spaces.action
        if actions.continuous:
            middle, half_range, low, high = (torch.tensor(each.astype(np.float32).tolist()) for each in actions.scaling)
            action = middle + half_range * action
            action = (action if np.issubdtype(space.dtype, np.floating) else action.round()).clamp(low, high)
        elif isinstance(space, Discrete | MultiDiscrete):
            action = action + torch.tensor(np.ravel(space.start).tolist())
        return action.reshape(1, *(space.shape or ())).to(torch.from_numpy(np.zeros(0, space.dtype)).dtype)
