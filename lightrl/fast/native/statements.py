"""A graph's operations as assignments to views, matrix products, and calls of torch for all the rest."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from lightrl.fast.native.views import View

C_TYPES = {
    **{torch.float32: "float", torch.float64: "double", torch.bool: "_Bool", torch.uint8: "unsigned char"},
    **{torch.int8: "signed char", torch.int16: "short", torch.int32: "int", torch.int64: "i64"},
}
# In C, by the names of torch's arguments. `T` is the type that they are all converted to.
_OF_FLOATS = {
    **{
        name: f"{name}({{self}})"
        for name in ["sqrt", "exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tan", "asin", "acos", "atan"]
    },
    **{
        name: f"{name}({{self}})"
        for name in ["sinh", "cosh", "tanh", "asinh", "atanh", "erf", "floor", "ceil", "trunc"]
    },
    "abs": "fabs({self})",
    "round": "rint({self})",
    "rsqrt": "1 / sqrt({self})",
    "reciprocal": "1 / {self}",
    "div": "{self} / {other}",
    "pow": "pow({self}, {exponent})",
    "atan2": "atan2({self}, {other})",
    "remainder": "MODULO(fmod({self}, {other}), {other})",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "{weight} < (T)0.5 ? {self} + {weight} * ({end} - {self}) : {end} - ({end} - {self}) * (1 - {weight})",
    "nan_to_num": "{self} != {self} ? {nan} : {self} == INFINITY ? {posinf} : {self} == -INFINITY ? {neginf} : {self}",
    "sigmoid": "1 / (1 + exp(-{self}))",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "silu": "{self} / (1 + exp(-{self}))",
    "silu_backward": "{grad_output} / (1 + exp(-{self})) * (1 + {self} / (1 + exp({self})))",
    "elu": "SELECT({self} > 0, {self} * {scale}, (exp({self} * {input_scale}) - 1) * ({alpha} * {scale}))",
    "elu_backward": "{grad_output} * SELECT({self_or_result} > 0, {scale}, {input_scale} * SELECT({is_result} != 0, "
    "{self_or_result} + {alpha} * {scale}, {alpha} * {scale} * exp({self_or_result} * {input_scale})))",
    "softplus": "SELECT({self} * {beta} > {threshold}, {self}, log1p(exp({self} * {beta})) / {beta})",
    "softplus_backward": "SELECT({self} * {beta} > {threshold}, 1, 1 / (1 + exp(-{self} * {beta}))) * {grad_output}",
}
_OF_INTEGERS = {
    "abs": "{self} < 0 ? -{self} : {self}",
    "bitwise_not": "(T)2 == 1 ? !{self} : ~{self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
}
_BY_A_POSITIVE_INTEGER = {  # any other might end the process
    "remainder": "MODULO({self} % {other}, {other})",
    "floor_divide": "{self} / {other} - ({self} % {other} < 0)",
    "__rshift__": "{self} >> {other}",
}
_COMPARISONS = {
    **{"eq": "{self} == {other}", "ne": "{self} != {other}", "lt": "{self} < {other}", "le": "{self} <= {other}"},
    **{"gt": "{self} > {other}", "ge": "{self} >= {other}", "isnan": "{self} != {self}"},
}
_OF_ANY_TYPE = {
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), "{self}"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
    **dict.fromkeys(("full", "full_like", "new_full"), "{fill_value}"),
    **{"copy": "{src}", "fill": "{value}", "scalar_tensor": "{s}"},
    **{"logical_and": "{self} & {other}", "logical_or": "{self} | {other}", "logical_not": "!{self}"},
    **{"maximum": "MAX({self}, {other})", "minimum": "MIN({self}, {other})"},
    **{"clamp_min": "MAX({self}, {min})", "clamp_max": "MIN({self}, {max})"},
    **dict.fromkeys(("sign", "sgn"), "({self} > 0) - ({self} < 0)"),
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "relu": "{self} < 0 ? 0 : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
}
_FLAGS = ("condition", "mask")
_OF_NO_ACCOUNT = {"self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_EMPTY = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
Operand: TypeAlias = tuple[View | float, torch.dtype]  # with the type that it is converted to


class Assignment(NamedTuple):
    """For each place of the target, an expression in C of the operands `{0}`, `{1}` and so on, which have its shape.

    Attributes:
        reduction: "sum", "amax" or "amin", over the dimensions in which the target's stride is 0.
        is_serial: whether the places must be taken in order.
    """

    target: View
    expression: str
    operands: list[Operand]
    reduction: str | None = None
    is_serial: bool = False

    def reads(self) -> list[View]:
        views = [each for each, _ in self.operands if isinstance(each, View)]
        return views + [each.lookup.index for each in (self.target, *views) if each.lookup]

    def writes(self) -> list[View]:
        return [self.target]


class Product(NamedTuple):
    target: View
    left: View
    right: View

    def reads(self) -> list[View]:
        return [self.left, self.right]

    def writes(self) -> list[View]:
        return [self.target]


class Call(NamedTuple):
    """Of one of torch's operations, some of which write to their arguments and do not say so.

    Attributes:
        results: with None for one that is not new.
        with_grad: None for a plain function instead, which finds its arguments by itself.
    """

    operation: Any
    arguments: tuple[Any, Any]
    results: list[View | None]
    with_grad: bool | None

    def reads(self) -> list[View]:
        return views_in(self.arguments)

    def writes(self) -> list[View]:
        return views_in((self.arguments, self.results))


Statement: TypeAlias = Assignment | Product | Call


def views_in(tree: object) -> list[View]:
    return [each for each in tree_leaves(tree, lambda each: isinstance(each, View)) if isinstance(each, View)]


def statements_of(graph: fx.Graph) -> Iterator[Statement]:
    for node in graph.nodes:
        if "shared" in node.meta:
            yield Call(node.target, ((node.meta["shared"],), {}), [], None)
        if not isinstance(operation := node.target, OpOverload):
            continue
        arguments, results, with_grad = node.meta["arguments"], node.meta["results"], node.meta["with_grad"]
        given, name = views_in(arguments), operation._schema.name.removeprefix("aten::")
        held = {each.buffer for each in given}
        new = [each if each and each.buffer not in held else None for each in results]
        only_looks = results and not (any(new) or operation._schema.is_mutable)
        if only_looks or torch.Tag.inplace_view in operation.tags or name in _EMPTY:
            continue
        known = None
        if len(results) == 1 and results[0] and all(each.dtype in C_TYPES for each in (*given, *results)):
            name = name if name.endswith("__") else name.removesuffix("_")
            known = [] if 0 in results[0].shape else _known(name, _by_name(operation, *arguments), results[0])
        yield from [Call(operation, arguments, new, with_grad)] if known is None else known


def _by_name(operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in operation._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _known(name: str, given: dict[str, Any], target: View) -> list[Statement] | None:
    x, dtype = given.get("self"), target.dtype
    if name == "sum" and isinstance(x, View) and not x.shape and "out" not in given:
        return [Assignment(target, "{0}", [(x, dtype)])]
    if name not in ("mm", "bmm", "sum", "amax", "amin", "cumsum", "gather", "scatter", "scatter_add"):
        return _pointwise(name, given, target)
    if not isinstance(x, View) or not x.shape or 0 in x.shape or given.keys() & {"out", "reduce"}:
        return None
    if name in ("mm", "bmm"):
        if x.shape[-1] == 1:  # it then joins the loop that reads it
            return [
                Assignment(target, "{0} * {1}", [(each.expand(target.shape), dtype) for each in (x, given["mat2"])])
            ]
        return [Product(target, x, given["mat2"])] if dtype is torch.float32 else None
    if name == "sum" and dtype is torch.bool:
        return None
    if name in ("sum", "amax", "amin"):
        dims = [dim % len(x.shape) for dim in given.get("dim") or range(len(x.shape))]
        kept = iter(stride for dim, stride in enumerate(target.strides) if not (given.get("keepdim") and dim in dims))
        strides = tuple(0 if dim in dims else next(kept) for dim in range(len(x.shape)))
        return [Assignment(target._replace(shape=x.shape, strides=strides), "{0}", [(x, dtype)], name)]
    dim = given["dim"] % len(x.shape)
    if name == "cumsum":
        earlier, later = (target.narrow(dim, start, x.shape[dim] - 1) for start in (0, 1))
        adding = Assignment(later, "{0} + {1}", [(earlier, dtype), (later, dtype)], is_serial=True)
        return [Assignment(target, "{0}", [(x, dtype)]), adding]
    if len((index := given["index"]).shape) != len(x.shape):
        return None
    if name == "gather":
        return [Assignment(target, "{0}", [(x.indexed(dim, index), dtype)])]
    places = target.indexed(dim, index)
    source = given["src"]._replace(shape=index.shape) if "src" in given else given["value"]
    if name == "scatter":
        return [Assignment(places, "{0}", [(source, dtype)], is_serial=True)]
    return [Assignment(places, "{0} + {1}", [(places, dtype), (source, dtype)], is_serial=True)]


def _pointwise(name: str, given: dict[str, Any], target: View) -> list[Statement] | None:
    dtype, tables = target.dtype, [_OF_ANY_TYPE, _COMPARISONS]
    tables.append(_OF_FLOATS if dtype.is_floating_point else _OF_INTEGERS)
    if type(given.get("other")) is int and 0 < given["other"] < 2**63 and dtype is torch.int64:
        tables.append(_BY_A_POSITIVE_INTEGER)
    if (expression := next((table[name] for table in tables if name in table), None)) is None:
        return None
    names = list(dict.fromkeys(re.findall(r"{(\w+)}", expression)))
    values: list[Any] = [given.get(each) for each in names]
    if not all(isinstance(each, View | float) or (isinstance(each, int) and abs(each) < 2**63) for each in values):
        return None
    if any(value is not None for key, value in given.items() if key not in _OF_NO_ACCOUNT and key not in names):
        return None
    if name in _COMPARISONS:
        samples = [torch.empty((1,) * len(v.shape), dtype=v.dtype) if isinstance(v, View) else v for v in values]
        dtype = torch.result_type(samples[0], samples[-1])
    operands: list[Operand] = [
        (value.expand(target.shape) if isinstance(value, View) else value, torch.bool if key in _FLAGS else dtype)
        for key, value in zip(names, values, strict=True)
    ]
    expression = expression.format(**{key: f"{{{place}}}" for place, key in enumerate(names)})
    return [Assignment(target, expression.replace("(T)", f"({C_TYPES[dtype]})"), operands)]


def without_unused(statements: list[Statement]) -> list[Statement]:
    """Leaves out those that write nothing which is read later or kept."""
    needed, used = set(), []
    for each in reversed(statements):
        if isinstance(each, Call) or (
            math.prod(each.target.shape) and (each.target.buffer in needed or each.target.buffer.storage is not None)
        ):
            needed |= {view.buffer for view in each.reads()}
            used.append(each)
    return used[::-1]
