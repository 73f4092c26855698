"""Large matrix products through oneDNN. torch sends them to MKL, which uses AVX-512 on Intel's processors alone."""

from typing import Any

import torch
from torch import Tensor

_HEAVY_PRODUCT = 2**22  # multiplications

MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in torch.cpu.get_capabilities()["cpu_name"]
)


def is_faster(left: Tensor, right: Tensor) -> bool:
    """It would copy a transposed `left`, which only a wide product repays."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    return rows * inner * columns >= _HEAVY_PRODUCT and (left.is_contiguous() or min(rows, columns) >= 128)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices, or of two stacks of them."""
    return _Product.apply(left, right) if is_faster(left, right) else left @ right


def _of_matrices(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _of_matrices(left, right) if left.ndim == 2 else torch.stack(list(map(_of_matrices, left, right)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (for_left, for_right) = ctx.saved_tensors, ctx.needs_input_grad
        of_left = product(grad, right.mT) if for_left else None
        if not for_right:
            return of_left, None
        # A weight's gradient is laid out as the weight is.
        return of_left, product(left.mT, grad) if right.is_contiguous() else product(grad.mT, left).mT
