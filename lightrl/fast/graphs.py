"""Recording torch's operations as a graph of its own, whose inputs are all the tensors that it found lying about."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from lightrl.aliases import Settings
from lightrl.runtime import tracing

_READ = "Python reads the value of a tensor or of a schedule in it"
# No operation shows these.
_READS = {"__array__", "__dlpack__", "__format__", "__repr__", "data_ptr", "numpy", "tolist"}
_GRADS = (vars(torch._C.TensorBase)["grad"].__get__, Tensor.backward, torch.autograd.backward)  # a graph leaves none
_REBINDS = (vars(torch._C.TensorBase)["data"].__set__, Tensor.set_)  # a graph has no record of these


class Untraceable(Exception):
    """Its text follows the word "because"."""


class _RefusingReads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Settings | None = None
    ) -> object:
        if getattr(func, "__name__", None) in _READS:
            raise Untraceable(_READ)
        if func in _REBINDS:
            raise Untraceable("it replaces the data of a tensor")
        if func in _GRADS:
            raise Untraceable("it uses a tensor's grad")
        return func(*args, **kwargs or {})


@contextmanager
def unrecorded() -> Iterator[None]:
    """Tensors that are made here become inputs of the graph."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), tracing.traced_by(None):
        yield


class _Recorder(TorchDispatchMode):
    """torch's `make_fx` would also infer each result's shape, which takes most of its time."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.inputs, self._nodes = fx.Graph(), list[Tensor](), WeakTensorKeyDictionary()

    def node_of(self, value: object) -> Any:
        if isinstance(value, torch.Generator):
            raise Untraceable("it uses a Generator")
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            with self.graph.inserting_before():
                self._nodes[value] = self.graph.placeholder(f"input_{len(self.inputs)}")
            self.inputs.insert(0, value)
        return self._nodes[value]

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: Settings | None = None
    ) -> object:
        if torch.Tag.data_dependent_output in func.tags:
            raise Untraceable(_READ)
        if _shape_depends_on_values(func, args):
            raise Untraceable(f"the shape of a tensor in it depends on values, through {func}")
        if func is torch.ops.aten.lift_fresh.default:  # a tensor made from numbers, which the update may write to
            func = torch.ops.aten.lift_fresh_copy.default
        node = self.graph.call_function(func, *tree_map(self.node_of, (args, kwargs or {})))
        result = func(*args, **kwargs or {})
        self._name(result, node)
        return result

    def _name(self, result: object, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self._name(each, self.graph.call_function(getitem, (node, index)))


def record(function: Callable[[], list[Tensor]]) -> tuple[fx.GraphModule, list[Tensor]]:
    """Runs the function for real. Returns its graph, and the tensors that the graph takes and may write to."""
    with _Recorder() as recorder, _RefusingReads():
        outputs = function()
    recorder.graph.output([recorder.node_of(each) for each in outputs])
    return fx.GraphModule(torch.nn.Module(), recorder.graph), recorder.inputs


def _shape_depends_on_values(func: OpOverload, args: Sequence[Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def leaves_of(batch: TensorDict) -> tuple[list[str], list[object]]:
    """Its keys and values, much faster than TensorDict's own way. A nested batch is among the values too."""
    keys, leaves = list(batch._tensordict), list(batch._tensordict.values())
    for each in leaves:  # which grows
        if type(each) is TensorDict:
            keys += each._tensordict
            leaves += each._tensordict.values()
    return keys, leaves
