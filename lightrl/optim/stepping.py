"""The parts of an update, in as few calls as they can take. On small networks the calls are the cost."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

SWEEP_EVERY = 128  # updates, in which a decay of 0.9 takes nothing from `_NEGLIGIBLE` to a denormal
_NEGLIGIBLE = 1e-30
_ONE = torch.ones(())  # on the CPU, a plain number is converted anew for each parameter


class Adam(torch.optim.Adam):
    """torch's fused Adam, going straight to its kernel."""

    def __init__(self, groups: Any, **settings: Any) -> None:
        super().__init__(groups, fused=True, **settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.descend()
        return loss

    def descend(self) -> None:
        for group in self.param_groups:
            parameters = [each for each in group["params"] if each.grad is not None]
            if not parameters:
                continue
            states = [self.state[each] for each in parameters]
            if not all(states):
                self._init_group(group, [], [], [], [], [], [])
            steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
            with torch.no_grad():
                torch._foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
                torch._fused_adam_(
                    *(parameters, [each.grad for each in parameters], means, squares, [], steps),
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )


def take_step(optimizer: Any) -> None:
    """Skips the wrapper that torch puts round `step`, unless a hook or a scheduler is watching."""
    if type(optimizer) is Adam and "step" not in vars(optimizer):
        own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if not (own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks):
            optimizer.descend()
            return
    optimizer.step()


def sweep_moments(optimizers: Iterable[Optimizer]) -> None:
    """An idle unit's moments decay into denormal numbers and stay there, which makes a step ten times slower."""
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for name in state.keys() & {"exp_avg", "exp_avg_sq", "square_avg"}:
                if (moment := state[name]).is_cpu:
                    torch.ops.aten.hardshrink.out(moment, _NEGLIGIBLE, out=moment)


def gradient_norm(gradients: list[Tensor]) -> float:
    """On a GPU, this waits for the work that is queued."""
    if all(each.is_cpu and each.dtype is torch.float32 and not each.is_sparse for each in gradients):
        arrays = [each.numpy() for each in gradients]
        return math.sqrt(sum(float(np.vdot(array, array)) for array in arrays))
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))).item()


def split_batch(batch: TensorDict, size: int, order: Tensor | None = None) -> list[TensorDict]:
    """`batch[order].split(size)`, without TensorDict's checks on each leaf of each piece."""
    rows, *rest = batch.shape
    sizes = [min(size, rows - start) for start in range(0, rows, size)]
    leaves = {
        key: split_batch(leaf, size, order)
        if isinstance(leaf, TensorDict)
        else (leaf if order is None else _rows(leaf, order)).split_with_sizes(sizes)
        for key, leaf in batch.items()
    }
    return [
        TensorDict._new_unsafe(dict(zip(leaves, parts, strict=True)), torch.Size([count, *rest]))
        for count, *parts in zip(sizes, *leaves.values(), strict=True)
    ]


def _rows(leaf: Tensor, order: Tensor) -> Tensor:
    if leaf.is_cpu and not leaf.requires_grad and leaf.dtype is not torch.bfloat16:
        return torch.from_numpy(leaf.numpy().take(order.numpy(), 0))  # several times faster on short rows
    return leaf.index_select(0, order)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Gradients pass through it, and none is computed for its own parameters."""
    trained = [each for each in module.parameters() if each.requires_grad]
    for each in trained:
        each.requires_grad = False
    try:
        yield
    finally:
        for each in trained:
            each.requires_grad = True


def optimizers_in(configured: Any) -> list[Optimizer]:
    """The optimisers in any of the forms that Lightning lets `configure_optimizers` return."""
    if isinstance(configured, Optimizer):
        return [configured]
    if isinstance(configured, dict):
        return optimizers_in(configured.get("optimizer"))
    if isinstance(configured, list | tuple):
        return [optimizer for part in configured for optimizer in optimizers_in(part)]
    return []
