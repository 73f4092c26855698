"""From a graph to something fast to run: machine code on a CPU, and a CUDA graph on a GPU."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, fx

from lightrl.fast.native.program import Program


class Runnable(Protocol):
    """It works on the tensors that the graph was recorded with, and may write to them."""

    @property
    def outputs(self) -> Sequence[Tensor]:
        """Those of the latest run, which the next may overwrite."""

    def run(self, times: int) -> object: ...


def compile_graph(graph: fx.Graph, inputs: list[Tensor], device: torch.device) -> Runnable:
    if device.type == "cpu":
        return Program(graph)
    return _Captured(Interpreted(graph, inputs), device) if device.type == "cuda" else Interpreted(graph, inputs)


class Interpreted:
    def __init__(self, graph: fx.Graph, inputs: list[Tensor]) -> None:
        self._module, self._inputs, self.outputs = fx.GraphModule(torch.nn.Module(), graph), inputs, list[Tensor]()

    @torch.no_grad()
    def run(self, times: int) -> None:
        for _ in range(times):
            self.outputs = self._module(*self._inputs)


class _Captured:
    """Making it runs the graph once."""

    def __init__(self, interpreted: Interpreted, device: torch.device) -> None:
        self._graph, self._interpreted = torch.cuda.CUDAGraph(), interpreted  # which keeps its tensors alive
        with torch.cuda.device(device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            try:
                # A capture that fails stays in its stream, and leaving this context puts that right.
                with torch.cuda.stream(side):
                    interpreted.run(1)  # libraries choose their kernels and workspaces on a first call
                    with torch.cuda.graph(self._graph, stream=side):  # torch's own is on whichever GPU came first
                        interpreted.run(1)
            finally:
                torch.cuda.current_stream().wait_stream(side)
        self.outputs = interpreted.outputs

    def run(self, times: int) -> None:
        for _ in range(times):
            self._graph.replay()
