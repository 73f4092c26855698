"""From the graph of an update to something fast to call: machine code on a CPU, and a CUDA graph on a GPU."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, fx

from lightrl.fast import kernels
from lightrl.fast.graphs import Untraceable

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
COMPILER = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
_BUILDER = Path(__file__).with_name("building.py")


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", COMPILER)) is not None


def compile_graph(
    graph: fx.GraphModule, inputs: list[Tensor], fresh: Sequence[int], device: torch.device, say: Callable[[str], None]
) -> Compiled:
    """It may write to the `inputs`. `fresh` has the places of those that are other tensors at each call."""
    if device.type == "cpu":
        return _machine_code(graph, inputs, say)
    return _cuda_graph(graph, inputs, fresh) if device.type == "cuda" else interpreted(graph)


def interpreted(graph: fx.GraphModule) -> Compiled:
    return torch.no_grad()(lambda tensors: graph(*tensors))


def _machine_code(graph: fx.GraphModule, inputs: list[Tensor], say: Callable[[str], None]) -> Compiled:
    """Another process builds it, so that this one neither imports the compiler nor keeps its memory."""
    request = json.dumps(
        {
            "code": graph.code,
            "inputs": [(each.shape, each.stride(), str(each.dtype).removeprefix("torch.")) for each in inputs],
            "threads": torch.get_num_threads(),
            "onednn": kernels.MKL_IS_SLOW,
            "for": [torch.__version__, sys.platform, repr(torch.cpu.get_capabilities()), _BUILDER.read_text("utf-8")],
        }
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightrl", "updates")
    path = cache / f"{hashlib.sha256(request.encode()).hexdigest()[:32]}.pt2"
    if not path.is_file():
        say("Compiling the update. This takes a while, and later runs with the same settings are spared it.")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = os.path.join(scratch, "update.pt2")
            command = [sys.executable, "-P", str(_BUILDER), draft]
            ended = subprocess.run(command, input=request, capture_output=True, text=True, start_new_session=True)
            if ended.returncode:
                errors = [line for line in ended.stderr.splitlines() if "error" in line.lower()]
                raise Untraceable(f"compiling it failed ({errors[-1][:200] if errors else ended.returncode})")
            os.replace(draft, path)
    try:
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).run
    except RuntimeError:
        path.unlink(missing_ok=True)  # so that the next run builds it again
        raise


def _cuda_graph(graph: fx.GraphModule, inputs: list[Tensor], fresh: Sequence[int]) -> Compiled:
    run, captured = interpreted(graph), torch.cuda.CUDAGraph()
    with torch.cuda.device(next(each.device for each in inputs if each.is_cuda)):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        try:
            # A capture that fails stays in its stream, and leaving this context puts that right.
            with torch.cuda.stream(side):
                run(inputs)  # libraries choose their kernels and workspaces on a first call
                with torch.cuda.graph(captured, stream=side):  # torch's own is on whichever GPU came first
                    outputs = run(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(side)
    fixed = [inputs[place] for place in fresh]

    def replay(tensors: list[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(fixed, [tensors[place] for place in fresh])
        captured.replay()
        return [each.clone() for each in outputs]

    return replay
