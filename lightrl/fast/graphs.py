"""Recording torch's operations as a graph of its own, whose inputs are all the tensors that it found lying about."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDict
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from lightrl.aliases import Settings
from lightrl.errors import Untraceable
from lightrl.fast.native.decompositions import DECOMPOSITIONS
from lightrl.fast.native.views import Buffer, View
from lightrl.runtime import scopes, tracing

_READ = "Python reads the value of a tensor or of a schedule in it"
# No operation shows these.
_READS = {"__array__", "__dlpack__", "__format__", "__repr__", "data_ptr", "numpy", "tolist"}
_GRADS = (vars(torch._C.TensorBase)["grad"].__get__, Tensor.backward, torch.autograd.backward)  # a graph leaves none
_REBINDS = (vars(torch._C.TensorBase)["data"].__set__, Tensor.set_)  # a graph has no record of these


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
        if func is torch.nn.functional.one_hot:
            func = _one_hot
        return func(*args, **kwargs or {})


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the indices to check them."""
    if num_classes < 0:
        raise Untraceable("one_hot has no num_classes, and so reads its indices")
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Tensors that are made here become inputs of the graph."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), tracing.traced_by(None):
        yield


class _Recorder(TorchDispatchMode):
    """torch's `make_fx` would also infer each result's shape, which takes most of its time.

    For a CPU it breaks operations into simpler ones, and a node's `meta` says where its arguments and results lie.
    """

    def __init__(self, is_for_cpu: bool) -> None:
        super().__init__()
        self._is_for_cpu, self._buffers = is_for_cpu, WeakKeyDictionary[torch.UntypedStorage, Buffer]()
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
        kwargs = kwargs or {}
        if self._is_for_cpu and (result := self._in_parts(func, args, kwargs)) is not NotImplemented:
            return result
        nodes = _mapped(self.node_of, args), _mapped(self.node_of, kwargs)
        node = self.graph.call_function(func, *nodes, name=f"node_{len(self.graph.nodes)}")
        if self._is_for_cpu:
            node.meta |= {"arguments": _mapped(self.view_of, (args, kwargs)), "with_grad": torch.is_grad_enabled()}
        result = func(*args, **kwargs)
        self._name(result, node)
        if self._is_for_cpu:
            results = [result] if isinstance(result, Tensor) else [] if result is None else tree_leaves(result)
            node.meta["results"] = [self.view_of(each, True) if isinstance(each, Tensor) else None for each in results]
        return result

    def _in_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: Settings) -> object:
        with self:
            if func.overloadpacket is torch.ops.aten.arange:
                with unrecorded():
                    constant = func(*args, **kwargs)
                return constant.clone()
            return DECOMPOSITIONS.get(func, func.decompose)(*args, **kwargs)

    def view_of(self, value: Any, is_result: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu or value.layout is not torch.strided or value.is_complex() or value._is_zerotensor():
            raise Untraceable("a tensor in it is sparse, complex or on another device")
        storage = value.untyped_storage()
        if (buffer := self._buffers.get(storage)) is None:
            buffer = self._buffers[storage] = Buffer(storage=None if is_result else storage)
        buffer.size = max(buffer.size, storage.nbytes())
        return View(buffer, value.dtype, int(value.storage_offset()), tuple(value.shape), value.stride())

    def _name(self, result: object, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self._name(each, self.graph.call_function(getitem, (node, index)))


def call_later(function: Callable[[], None], tensors: list[Tensor]) -> None:
    """Has each run of a CPU's graph call it at this point. It may read and write these tensors, and no others."""
    recorder = _get_current_dispatch_mode()
    assert isinstance(recorder, _Recorder)
    with unrecorded():
        node = recorder.graph.call_function(function, tuple(map(recorder.node_of, tensors)))
        node.meta["shared"] = list(map(recorder.view_of, tensors))


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Several times as fast as `tree_map`."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_mapped(function, each) for each in tree)
    return {key: _mapped(function, each) for key, each in tree.items()} if isinstance(tree, dict) else function(tree)


def record(function: Callable[[], list[Tensor]], device: torch.device) -> tuple[fx.Graph, list[Tensor]]:
    """Runs the function for real. Returns its graph, and the tensors that the graph takes and may write to."""
    unchecked = scopes.attribute(torch.distributions.Distribution, "_validate_args", False)  # which reads them
    with unchecked, _Recorder(device.type == "cpu") as recorder, _RefusingReads():
        outputs = function()
    last = recorder.graph.output([recorder.node_of(each) for each in outputs])
    last.meta["results"] = list(map(recorder.view_of, outputs)) if device.type == "cpu" else []
    return recorder.graph, recorder.inputs


def outline(graph: fx.Graph) -> list[str]:
    """What is the same for two graphs of the same operations."""
    return [repr((node.target, node.args, node.kwargs)) for node in graph.nodes]


def versions(tensors: Mapping[int, Tensor]) -> dict[int, int]:
    """Each grows whenever its tensor is written to."""
    return {place: each._version for place, each in tensors.items()}


def _shape_depends_on_values(func: OpOverload, args: Sequence[Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def leaves_of(batch: TensorDict) -> tuple[list[str], list[Any]]:
    """Its keys and values, much faster than TensorDict's own way. A nested batch is among the values too."""
    keys, leaves = list(batch._tensordict), list(batch._tensordict.values())
    for each in leaves:  # which grows
        if type(each) is TensorDict:
            keys += each._tensordict
            leaves += each._tensordict.values()
    return keys, leaves
