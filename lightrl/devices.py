"""Checking the names of devices, finding them, and the CPU's floating-point mode."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightrl import checks
from lightrl.errors import UsageError

_CPU = torch.device("cpu")


def check_name(setting: str, name: Any) -> str:
    """Only the spelling: a recipe for a GPU must still load where there is none."""
    name = str(name)
    return (
        name if re.fullmatch(r"cuda:\d+", name) else checks.one_of(setting, name, ("cpu", "auto", "gpu", "cuda", "mps"))
    )


def check_names(setting: str, names: Any) -> tuple[str, ...]:
    return tuple(check_name(setting, name) for name in checks.several(names))


def place(
    accelerator: str, worker_devices: Sequence[str], workers: int, why_cpu_only: str | None
) -> tuple[torch.device, tuple[torch.device, ...]]:
    """The learner's device, and those that collectors take in turn."""
    if why_cpu_only:
        if {accelerator, *worker_devices} - {"cpu", "auto"}:
            raise UsageError(why_cpu_only)
        return _CPU, (_CPU,)
    learner = find(accelerator)
    return learner, tuple(map(find, worker_devices)) or (_CPU if workers else learner,)


def find(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if name != "cpu" else 0)]
    present += ["mps:0"] * torch.backends.mps.is_available()
    matching = [device for device in present if name in ("auto", "gpu", device, device.partition(":")[0])]
    if matching:
        return torch.device(matching[0])
    if name in ("cpu", "auto"):
        return _CPU
    found = f"only {', '.join(present)}" if present else f"no GPU (torch {torch.__version__})"
    raise UsageError(f"The device {name!r} was asked for, but torch finds {found}. Use 'cpu' or 'auto'.")


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Kept brief, since the mode also reaches NumPy's and Python's floats in this thread."""
    was_on = sys.float_info.min / 2 == 0  # torch has no getter
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_on)
