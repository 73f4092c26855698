"""Whether shortcuts may be taken: in this thread, with this torch, and with whatever is watching."""

import itertools
import threading
from contextlib import AbstractContextManager
from operator import attrgetter, itemgetter
from types import MethodType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules
from torch.optim import optimizer as _optimizers

from lightrl.runtime import scopes

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOKS_IN = itemgetter(*HOOKS)


class _Switch(threading.local):
    """While `seal` is a pair and stays the same, only lightrl's own code has run, so no graph can be out of date.

    Its first number moves after a hook, and its second after an environment or an eager step.
    """

    is_on = False
    seal: tuple[int, int] | None = None


state, _seals = _Switch(), itertools.count()


def missing_name() -> str | None:
    """One of the private names that the shortcuts use, if the installed torch no longer has it."""
    of_torch = (
        *("_C._are_functorch_transforms_active", "_C._is_torch_function_mode_enabled", "_C._len_torch_dispatch_stack"),
        *("_foreach_add_", "_foreach_copy_", "_foreach_lerp_", "_foreach_mul_", "_fused_adam_"),
    )
    needed: tuple[tuple[object, tuple[str, ...]], ...] = (
        (torch, of_torch),
        (nn.Module(), ("_call_impl", "_compiled_call_impl", "_modules", "_parameters", *HOOKS)),
        (_modules, tuple(f"_global{name}" for name in HOOKS)),
        (_optimizers, ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")),
        (forward_ad, ("_current_level",)),
    )
    for owner, names in needed:
        for name in names:
            try:
                attrgetter(name)(owner)
            except AttributeError:
                return name
    return None


def fast_paths(on: bool) -> AbstractContextManager[None]:
    """They are off outside a run or an evaluation."""
    return scopes.attribute(state, "is_on", on and missing_name() is None)


def seal_anew(is_sealed: bool) -> None:
    state.seal = (next(_seals), 0) if is_sealed and state.is_on and nothing_watches_all() else None


def break_seal() -> None:
    """Call it when code has run that may have changed a value, but would hardly replace a function or a layer."""
    if state.seal is not None:
        state.seal = state.seal[0], state.seal[1] + 1


def is_shipped(owner: object, *names: str) -> bool:
    """Whether lightrl's own code is behind each of these methods that it has."""
    found = (getattr(owner, name) for name in names if hasattr(type(owner), name))
    return all(type(each) is MethodType and each.__module__.startswith("lightrl.") for each in found)


def is_on() -> bool:
    return state.is_on


def _has_no_mode() -> bool:
    """A mode, such as a FLOP counter, must see each of torch's operations."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
    )


def is_unobserved() -> bool:
    return state.is_on and _has_no_mode()


def nothing_watches_all() -> bool:
    """Whether no mode, no hook on all modules, no transform and no change of precision is in force."""
    return _has_no_mode() and not (
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
    )


def may_skip_modules() -> bool:
    return state.is_on and nothing_watches_all()


def is_watched(module: nn.Module) -> bool:
    """Whether a hook, or a `forward` put on the instance, must see its calls."""
    own = module.__dict__
    return any(_HOOKS_IN(own)) or "forward" in own


def is_stock(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not is_watched(module)


def is_cpu_float(x: object) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.float32 and x.layout is torch.strided and x.numel() > 0
