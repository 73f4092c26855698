"""Recording torch's operations as a graph of its own, whose inputs are all the tensors that it found lying about."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from lightrl.runtime import tracing

_READS = {"__array__", "__bool__", "__float__", "__index__", "__int__", "data_ptr", "item", "numpy", "tolist"}
_REBINDS = (vars(torch._C.TensorBase)["data"].__set__, Tensor.set_)  # a graph has no record of these


class Untraceable(Exception):
    """Its text follows the word "because"."""


class _RefusingReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _READS:
            raise Untraceable("Python reads the value of a tensor or of a schedule in it")
        if func in _REBINDS:
            raise Untraceable("it replaces the data of a tensor")
        return func(*args, **kwargs or {})


@contextmanager
def unrecorded() -> Iterator[None]:
    """Tensors that are made here become inputs of the graph."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), tracing.traced_by(None):
        yield


def record(function: Callable[[], list[Tensor]]) -> tuple[fx.GraphModule, list[Tensor]]:
    """Runs the function for real. Returns its graph, and the tensors that the graph takes and may write to."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def refusing_reads() -> list[Tensor]:
        with _RefusingReads():
            return function()

    traced = make_fx(refusing_reads)()
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inputs: dict[int, tuple[Tensor, fx.Node]] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        if not isinstance(tensor := getattr(traced, str(node.target)), Tensor):
            raise Untraceable(f"it uses a {type(tensor).__name__}")
        if id(tensor) not in inputs:
            inputs[id(tensor)] = tensor, graph.placeholder(f"input_{len(inputs)}")
        copies[node] = inputs[id(tensor)][1]
    for node in traced.graph.nodes:
        if _shape_depends_on_values(node):
            raise Untraceable(f"the shape of a tensor in it depends on values, through {node.target}")
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(torch.nn.Module(), graph), [tensor for tensor, _ in inputs.values()]


def _shape_depends_on_values(node: Any) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(each is not None and each.meta["val"].dtype in (torch.bool, torch.uint8) for each in node.args[1])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


def leaves_of(batch: TensorDict, keys: list[Any], leaves: list[Any]) -> None:
    """Appends to both lists, much faster than TensorDict's own way. A nested batch is among the leaves too."""
    keys += (source := batch._tensordict)
    leaves += source.values()
    for each in source.values():
        if type(each) is TensorDict:
            leaves_of(each, keys, leaves)


def describe(tensors: Sequence[Tensor]) -> list[tuple[list[int], list[int], str]]:
    """The shape, strides and dtype of each."""
    return [(list(each.shape), list(each.stride()), str(each.dtype).removeprefix("torch.")) for each in tensors]
