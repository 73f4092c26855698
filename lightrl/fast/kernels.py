"""The sums of a dense layer on the CPU, without autograd, in two forms: NumPy for small ones and torch for large."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HEAVY_PRODUCT = 2**22  # multiplications

# torch sends products to MKL, which uses the widest instructions on Intel's processors alone. oneDNN does on all.
MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in torch.cpu.get_capabilities()["cpu_name"]
)


class OnArrays:
    """A call costs a fraction of torch's, and has one thread."""

    take: Any = staticmethod(Tensor.numpy)
    give: Any = staticmethod(torch.from_numpy)

    @staticmethod
    def product(left: Any, right: Any, bias: Any = None) -> Any:
        product = left.dot(right)
        if bias is not None:
            product += bias
        return product

    @staticmethod
    def activate(x: Any, activation: str) -> None:
        np.tanh(x, out=x) if activation == "tanh" else np.maximum(x, 0, out=x)

    @staticmethod
    def pass_back(grad: Any, output: Any, activation: str) -> None:
        """Turns the gradient at an activation's output into that at its input."""
        grad *= 1 - output * output if activation == "tanh" else output > 0

    @staticmethod
    def sum_rows(grad: Any) -> Any:
        return np.ones(len(grad), np.float32).dot(grad)  # several times faster than `sum`


class OnTensors(OnArrays):
    """Uses every thread, and also takes [networks, rows, columns] operands."""

    take = give = staticmethod(Tensor.detach)

    @staticmethod
    def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if prefers_onednn(left, right):
            return _by_onednn(left, right, bias)
        if right.shape[-1] == 1 and not left.is_contiguous() and bias is None:  # MKL is slow down the columns
            return (right.mT @ left.mT).mT
        product = left.mm(right) if right.ndim == 2 else left.bmm(right)
        return product if bias is None else product.add_(bias)

    @staticmethod
    def activate(x: Tensor, activation: str) -> None:
        OnArrays.activate(x.numpy(), activation) if activation == "tanh" else x.relu_()

    @staticmethod
    def pass_back(grad: Tensor, output: Tensor, activation: str) -> None:
        if activation == "tanh":
            torch.ops.aten.tanh_backward.grad_input(grad, output, grad_input=grad)
        else:
            torch.ops.aten.threshold_backward.grad_input(grad, output, 0, grad_input=grad)

    @staticmethod
    def sum_rows(grad: Tensor) -> Tensor:
        return grad.sum(-2, keepdim=grad.ndim == 3)


def kernels_for(rows: int, weights: Sequence[Tensor]) -> type[OnArrays]:
    is_large = weights[0].ndim == 3 or rows * max(map(Tensor.numel, weights)) >= _HEAVY_PRODUCT
    return OnTensors if is_large else OnArrays


def prefers_onednn(left: Tensor, right: Tensor) -> bool:
    """It would copy a transposed `left`, which only a wide product repays."""
    if not MKL_IS_SLOW:
        return False
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    return rows * inner * columns >= _HEAVY_PRODUCT and (left.is_contiguous() or min(rows, columns) >= 128)


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if right.ndim == 2:
        return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")
    biases = [None] * len(right) if bias is None else bias.squeeze(1)
    return torch.stack([_by_onednn(*each) for each in zip(left, right, biases, strict=True)])
