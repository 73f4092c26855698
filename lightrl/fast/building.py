"""A program that builds machine code for the graph on its standard input. It imports nothing of lightrl's."""

import json
import math
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_HEAVY_PRODUCT = 2**19  # multiplications


def _product(onednn: bool, left: Tensor, right: Tensor) -> Tensor:
    """A product with a vector becomes a loop, which joins its neighbours. A large one may go to oneDNN."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if min(rows, inner, columns) == 1:
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    repays = inner >= 128 and (left.stride(-1) == 1 or min(rows, columns) >= 128)  # it would copy a transposed `left`
    if not (onednn and repays and rows * inner * columns >= _HEAVY_PRODUCT):
        return NotImplemented
    if left.ndim == 3:
        return torch.stack([_product(onednn, *pair) for pair in zip(left, right, strict=True)])
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


def _with_bias(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor:
    """The bias is then added in the loop that applies the activation."""
    return NotImplemented if scales else (left.mm(right) if left.ndim == 2 else left.bmm(right)) + bias


def _lower_onednn(x: Any, weight: Any, *_: object) -> object:
    """Inductor's own lowering of this product takes only weights that never change."""
    from torch._inductor import ir
    from torch._inductor.mkldnn_ir import LinearUnary

    x, weight = LinearUnary.require_contiguous(LinearUnary.realize_input(x)), LinearUnary.realize_input(weight)
    layout = ir.FixedLayout(x.get_device_or_error(), x.get_dtype(), [x.get_size()[0], weight.get_size()[0]])
    product = LinearUnary(layout, [x, weight], [None, "none", [-1], ""])
    product.layout = ir.MultiOutputLayout(device=layout.device)
    product.outputs = [output := ir.MultiOutput(layout, product, [])]
    return ir.TensorBox.create(output)


def build(request: dict[str, Any], path: str) -> None:
    from torch._inductor import aot_compile, lowering
    from torch._inductor.package import package_aoti
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.set_num_threads(request["threads"])
    scope: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
    exec(request["code"], scope)
    inputs = [torch.empty_strided(*layout, dtype=getattr(torch, dtype)) for *layout, dtype in request["inputs"]]
    products: dict[Any, Any] = dict.fromkeys((aten.mm.default, aten.bmm.default), partial(_product, request["onednn"]))
    products |= dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _with_bias)
    if request["onednn"]:
        lowering.lowerings[torch.ops.mkldnn._linear_pointwise.default] = _lower_onednn
    with torch.no_grad():
        trace = make_fx(lambda *given: scope["forward"](None, *given), products, "fake")
        options = {"aot_inductor.package": True, "fallback_random": True, "cpp.min_chunk_size": 2**14}
        files: Any = aot_compile(trace(*inputs), tuple(inputs), options=options)
    package_aoti(path, files)


if __name__ == "__main__":
    build(json.load(sys.stdin), sys.argv[1])
