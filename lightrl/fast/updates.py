"""The parts of an update, in as few calls as they can take. On small networks the calls are the cost."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as _optimizers

from lightrl.aliases import Settings
from lightrl.fast import switch

SWEEP_EVERY = 128  # updates, in which a decay of 0.9 takes nothing from `NEGLIGIBLE` to a denormal
NEGLIGIBLE = 1e-30
_ONE = torch.ones(())  # on the CPU, a plain number is converted anew for each parameter


def norm_on_host(gradients: Sequence[Tensor]) -> float | None:
    """Their norm, if they are on the CPU, where reading it waits for nothing."""
    if not (
        switch.is_unobserved() and all(g.is_cpu and g.dtype is torch.float32 and not g.is_sparse for g in gradients)
    ):
        return None
    return math.sqrt(sum([float(np.vdot(array, array)) for array in map(Tensor.numpy, gradients)]))


def clip_(parameters: Sequence[Any], limit: float, norm: Tensor | float) -> None:
    """Scales their gradients down from this norm to the limit."""
    if isinstance(norm, Tensor):
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    elif norm > limit:
        torch._foreach_mul_([each.grad for each in parameters], limit / (norm + 1e-6))


def lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors and switch.is_unobserved():
        torch._foreach_lerp_(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


def copy_(tensors: list[Tensor], sources: list[Tensor]) -> None:
    if switch.is_on():
        torch._foreach_copy_(tensors, sources)
        return
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


def step_on_host(optimizer: Optimizer) -> None:
    """Takes a plain fused Adam straight to its kernel, with its own hooks."""
    if (work := _adams_work(optimizer)) is None:
        optimizer.step()
        return
    for hook in optimizer._optimizer_step_pre_hooks.values():
        hook(optimizer, (optimizer,), {})
    with torch.no_grad():
        for group, parameters, states in work:
            steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
            torch._foreach_add_(steps, [_ONE] * len(steps))
            torch._fused_adam_(
                *(parameters, [each.grad for each in parameters], means, squares, [], steps),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=0.0,
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, (optimizer,), {})


def _adams_work(optimizer: Optimizer) -> list[tuple[Settings, list[Any], list[dict[str, Tensor]]]] | None:
    """Each group with its parameters that have gradients, and their states. None if torch must take the step."""
    own = vars(optimizer)  # a scheduler puts its own `step` there
    if type(optimizer) is not torch.optim.Adam or "step" in own or not own.keys() >= HOOKS:
        return None
    if _optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks:
        return None
    work = []
    for group in optimizer.param_groups:
        parameters = [each for each in group["params"] if each.grad is not None]
        states = [optimizer.state[each] for each in parameters]
        if not (group["fused"] and all(states)) or group["weight_decay"] or group["amsgrad"] or group["maximize"]:
            return None
        if parameters:
            work.append((group, parameters, states))
    return work


HOOKS = {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}


def is_hooked(optimizer: Optimizer) -> bool:
    everyones = _optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks
    return bool(everyones or any(vars(optimizer)[name] for name in HOOKS))


def sweep_moments(optimizers: Iterable[Optimizer]) -> None:
    """An idle unit's moments decay into denormal numbers and stay there, which makes a step ten times slower."""
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for name in state.keys() & {"exp_avg", "exp_avg_sq", "square_avg"} if isinstance(state, dict) else ():
                if (moment := state[name]).is_cpu and moment.dtype is torch.float32:
                    torch.ops.aten.hardshrink.out(moment, NEGLIGIBLE, out=moment)
