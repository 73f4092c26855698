"""Finding devices, and the CPU's threads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from tensordict import TensorDict
from threadpoolctl import ThreadpoolController

from lightrl.errors import UsageError

CPU = torch.device("cpu")


def find(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if name != "cpu" else 0)]
    if present and not torch.cuda.is_available():  # the count includes GPUs whose driver is too old
        present = []
    if torch.backends.mps.is_available():
        present.append("mps:0")
    matching = [device for device in present if name in ("auto", "gpu", device, device.partition(":")[0])]
    if matching:
        return torch.device(matching[0])
    if name in ("cpu", "auto"):
        return CPU
    found = f"only {', '.join(present)}" if present else f"no GPU (torch {torch.__version__})"
    raise UsageError(f"The device {name!r} was asked for, but torch finds {found}. Use 'cpu' or 'auto'.")


def find_near(name: str, learner: torch.device) -> torch.device:
    """A GPU without a number is the learner's own, if it has one."""
    return learner if name in ("auto", "gpu", "cuda") and learner.type == "cuda" else find(name)


def find_several(name: str, count: int) -> tuple[torch.device, ...]:
    """The CPU for each, or consecutive GPUs from the one named."""
    first = find(name)
    if first.type == "mps" and count > 1:
        raise UsageError("Several learners need CUDA or the CPU, not mps. Set learners to 1, or accelerator to 'cpu'.")
    return tuple(find(f"cuda:{first.index + step}") if first.type == "cuda" else first for step in range(count))


def elsewhere(name: str) -> torch.device:
    """A device of another machine, which is taken on trust. "auto" cannot look there, and means the CPU."""
    return CPU if name in ("cpu", "auto") else torch.device("cuda:0" if name in ("gpu", "cuda") else name)


def batch_to(batch: TensorDict, device: torch.device) -> TensorDict:
    """A copy from the host to a GPU is pinned, and overlaps with the work queued there."""
    if batch.device is not None and batch.device.type != "cpu":  # a simulator's
        return batch.to(device)
    if device.type == "cuda":
        return batch.apply(lambda leaf: leaf.contiguous().pin_memory()).to(device, non_blocking=True)
    return batch if device.type == "cpu" else batch.to(device)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with one_numpy_thread():
            yield
    finally:
        torch.set_num_threads(before)


def one_numpy_thread() -> AbstractContextManager[object]:
    """Holds from the call. NumPy's products here are small, and its idle threads would spin on torch's cores."""
    return _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")
