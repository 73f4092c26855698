"""Seeds for each part of a run, and the state of its generators: its own, and those of Python, NumPy and torch."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from lightrl.aliases import StateDict
from lightrl.runtime import noise


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    """A seed unrelated to that of any other run, purpose or index. Adding an environment's index keeps it in int32."""
    return int(np.random.SeedSequence(seed, spawn_key=(*purpose.encode(), *indices)).generate_state(1)[0] >> 2)


def seed_everything(seed: int) -> None:
    """The global generators, for the user's code, and lightrl's own."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    noise.seed(derive_seed(seed, "noise"))


def global_state() -> StateDict:
    """Tensors and plain values only, so that a checkpoint can hold it."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    shared = {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state(), "cuda": cuda}
    return shared | {"own": noise.state_dict()}


def restore_globals(state: StateDict) -> None:
    if "own" in state:  # format 1 had none
        noise.load_state_dict(state["own"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for device, cuda_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(cuda_state.cpu(), device)


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seeds every generator for a while. They, and the working directory, are then left as they were found."""
    state, directory = global_state(), None
    with suppress(OSError):
        directory = os.getcwd()
    seed_everything(seed)
    try:
        yield
    finally:
        restore_globals(state)
        if directory is not None:  # simulators move to their own folders, and delete them
            with suppress(OSError):
                os.chdir(directory)
