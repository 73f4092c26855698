"""`torch.compile` on an algorithm's networks, for the length of a run. Losses stay eager, so any subclass works."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.networks.values import QEnsemble

_VARIANTS = 128  # networks share their code, and each is compiled for each shape, with and without gradients


@contextmanager
def compiled_networks(algorithm: nn.Module, *, cuda_graphs: bool) -> Iterator[None]:
    """Copies, such as those that workers get, and checkpoints are unaffected."""
    if name := switch.missing_name():
        raise UsageError(f"compile needs torch's {name}, which torch {torch.__version__} lacks. Leave compile out.")
    networks = list(dict.fromkeys(_networks_in(algorithm)))
    try:
        with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
            for network in networks:
                call = torch.compile(network._call_impl, mode="reduce-overhead" if cuda_graphs else None)
                network._compiled_call_impl = _with_lasting_outputs(call) if cuda_graphs else call
            yield
    finally:
        for network in networks:
            network._compiled_call_impl = None


def _networks_in(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, nn.Sequential | QEnsemble):
        for child in module.children():
            yield from _networks_in(child)
    elif any(True for _ in module.parameters()):
        yield module


def _with_lasting_outputs(call: Callable[..., Any]) -> Callable[..., Any]:
    """A graph's next replay overwrites its outputs."""
    return lambda *args, **kwargs: apply_to_collection(call(*args, **kwargs), Tensor, torch.clone)
