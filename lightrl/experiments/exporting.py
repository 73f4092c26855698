"""`lightrl export`: a policy as a file that runs without lightrl."""

import copy
import io
import logging
import os
import warnings
from contextlib import ExitStack, redirect_stdout, suppress
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl.config import checks
from lightrl.envs.spaces import MASK_KEY
from lightrl.envs.step import map_tree
from lightrl.errors import RunError
from lightrl.loading import load_policy
from lightrl.networks.arrays import blank
from lightrl.policies.base import Policy, StepInput
from lightrl.policies.team import TeamPolicy
from lightrl.storage.files import output_path, replacing

Signature = dict[str, tuple[tuple[int, ...], str]]


def export(
    policy: Policy | TeamPolicy | str | os.PathLike[str], out: str | os.PathLike[str], *, trust: bool = False
) -> dict[str, Any]:
    """Writes the greedy policy for any number of environments, with all its scaling and memory inside.

    Args:
        policy: a run folder, a checkpoint, or an algorithm's `policy`.
        out: an .onnx file, or a .pt2 file for `torch.export.load`.
        trust: as in `load_policy`.

    Returns:
        The shape and dtype of each of the `inputs` and `outputs`, by name and in their order, for one environment.
        Several agents with several policies get a file for each, such as team-red.onnx, and this by each file's path.
    """
    path = output_path(out, ".onnx", ".pt2")
    onnx = path.suffix.lower() == ".onnx"
    if onnx:
        checks.installed("ONNX", "export", "onnx", "onnxscript")
    loaded = copy.deepcopy(policy).cpu() if isinstance(policy, nn.Module) else load_policy(policy, trust=trust)
    if isinstance(loaded, TeamPolicy):
        groups = {name: Standalone(each, loaded.nests(loaded.agents[name][0])) for name, each in loaded.groups.items()}
    else:
        groups = {"": Standalone(loaded)}
    paths = [path.with_stem(f"{path.stem}-{quote(name, safe='')}") for name in groups] if len(groups) > 1 else [path]
    signatures = {}
    with ExitStack() as drafts:  # a team's files take their places together
        for target, module in zip(paths, groups.values(), strict=True):
            content, signatures[str(target)] = _exported(module, onnx)
            drafts.enter_context(replacing(target)).write_bytes(content)
    return signatures if len(groups) > 1 else signatures[str(path)]


def _exported(module: "Standalone", onnx: bool) -> tuple[bytes, dict[str, Signature]]:
    inputs, logger = module.example_inputs(), logging.getLogger("torch.onnx")
    level = logger.level
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        results = module.eval()(*inputs.values())
        outputs = dict(zip((*module.action_names, "next_state"), _leaves(results), strict=False))
        logger.setLevel(logging.ERROR)
        try:
            program, takes_any = _traced(module, tuple(inputs.values()))
            if onnx:
                model = torch.onnx.export(program, input_names=list(inputs), output_names=list(outputs), verbose=False)
        except Exception as error:  # a user's encoder can do anything
            raise RunError(f"torch cannot export this policy: {error}") from error
        finally:
            logger.setLevel(level)
        content = io.BytesIO()  # torch's writer aborts the process if a disk is full
        if onnx:
            assert model is not None
            content.write(model.model_proto.SerializeToString())
        else:
            torch.export.save(program, content)
    if not takes_any:
        warnings.warn(
            "The policy's own code fixes the size of a batch, so the file takes one row at a time.", stacklevel=3
        )
    return content.getvalue(), {"inputs": _signature(inputs), "outputs": _signature(outputs)}


def _traced(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[torch.export.ExportedProgram, bool]:
    """The program, and whether it takes any number of rows. torch takes a size of 1 to be fixed."""
    rows, several = torch.export.Dim("batch"), tuple(torch.cat([each] * 3) for each in inputs)
    for strict in (False, True):  # only the strict tracer follows a user's `len(x)`
        with suppress(Exception):  # any fault but a fixed size comes again
            shapes = (({0: rows},) * len(inputs),)
            return torch.export.export(module, several, dynamic_shapes=shapes, strict=strict), True
    return torch.export.export(module, inputs), False


def _leaves(tree: object) -> list[Tensor]:
    leaves: list[Tensor] = []
    apply_to_collection(tree, Tensor, leaves.append)
    return leaves


def _signature(tensors: dict[str, Tensor]) -> Signature:
    return {name: (tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()}


class Standalone(nn.Module):
    """`Policy.step` in the environment's own spaces, with the state's tree laid out as one flat tensor."""

    def __init__(self, policy: Policy, is_lone: bool = False) -> None:
        """`is_lone` is for an observation that is in a Dict only because a critic's state was beside it."""
        super().__init__()
        self.is_lone = is_lone
        self.policy, self.recurrent = policy, policy.trunk.core is not None
        self.blank = {key: each for key, each in policy.initial_state(1).items() if key != "exploration"}
        self.widths = [leaf.numel() for leaf in _leaves(self.blank)]
        self._convert = policy.spaces.actions.on_tensors("cpu")
        self.action_names = [f"action.{name}" for name in policy.spaces.actions.parts] or ["action"]
        self.remembers = sum(self.widths) > 0

    def example_inputs(self) -> dict[str, Tensor]:
        spaces, inputs = self.policy.spaces, {}
        for name, leaf in spaces.observations.leaves.items():
            zeros, start = blank(leaf, 1), spaces.observations.starts.get(name, 0)
            inputs[name if self.is_lone else f"observation.{name}".rstrip(".")] = zeros + zeros.new_tensor(start)
        if spaces.masked:
            inputs[MASK_KEY] = torch.ones(1, spaces.actions.options, dtype=torch.bool)
        if self.remembers:
            inputs |= {"state": torch.zeros(1, sum(self.widths)), "episode_start": torch.ones(1, dtype=torch.bool)}
        return inputs | ({"reward": torch.zeros(1)} if self.recurrent else {})

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        spaces, given = self.policy.spaces, list(inputs)
        leaves = {name: given.pop(0) for name in spaces.observations.leaves}
        for name, first in spaces.observations.starts.items():
            leaves[name] = leaves[name] - torch.tensor(np.asarray(first).tolist())
        mask = given.pop(0) if spaces.masked else None
        rows = inputs[0].shape[0]
        absent = torch.empty(rows, 0), torch.ones(rows, dtype=torch.bool), torch.zeros(rows)
        flat, start, reward = *given, *absent[len(given) :]
        parts = iter(flat.split(self.widths, 1))
        state = map_tree(lambda leaf: next(parts).reshape(rows, *leaf.shape[1:]).to(leaf.dtype), self.blank)
        action, _, state = self.policy.step(StepInput(leaves.get("", leaves), start, reward, mask), state, False)
        outputs = _leaves(self._convert(action))
        if self.remembers:
            kept = _leaves({key: state[key] for key in self.blank})
            columns = [leaf.reshape(rows, -1).float() for leaf, width in zip(kept, self.widths, strict=True) if width]
            outputs.append(torch.cat(columns, 1))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]
