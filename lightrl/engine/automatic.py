"""The choices of `compile="auto"` and `threads="auto"`.

They follow from the settings, never from the clock or a cache, so that a seed repeats and a resume is exact.
"""

from types import UnionType

import torch
from torch import nn

from lightrl.algorithms.base import Algorithm
from lightrl.collect.source import Setup
from lightrl.fast import switch
from lightrl.networks.cores import Core
from lightrl.networks.sets import SetEncoder
from lightrl.runtime import machine

_LARGE_PRODUCT = 2**23  # multiplications
_MOST_THREADS = 4
# The time that compiling takes, over the time that it saves in one update.
_UPDATES_THAT_REPAY = {"small": 50_000, "large": 25_000}


def _size(algorithm: Algorithm, setup: Setup) -> str:
    rows = getattr(algorithm, "batch_size", None) or setup.num_envs * getattr(algorithm, "rollout_steps", 0)
    weights = max((each.numel() for each in algorithm.parameters()), default=0)
    is_large = isinstance(rows, int) and rows > 0 and (rows * weights >= _LARGE_PRODUCT or _has(algorithm, nn.Conv2d))
    return "large" if is_large else "small"


def _has(algorithm: Algorithm, kind: type | UnionType) -> bool:
    return any(isinstance(each, kind) for each in algorithm.modules())


def repays_compiling(algorithm: Algorithm, setup: Setup, features: set[str], device: torch.device) -> bool:
    if device.type != "cpu" or not setup.fast_paths or switch.missing_name() or features & {"learners", "precision"}:
        return False
    # A core is unrolled into a very large graph, convolutions gain nothing, and a graph cannot skip padding.
    if algorithm.capabilities.why_not_run("", features | {"compile"}) or _has(algorithm, Core | nn.Conv2d | SetEncoder):
        return False
    return algorithm.expected_updates(setup) >= _UPDATES_THAT_REPAY[_size(algorithm, setup)]


def count_threads(algorithm: Algorithm, setup: Setup, device: torch.device, others: int, allowed: int) -> int:
    """`others` counts each learner's other processes on this machine, and `allowed` is torch's own number."""
    is_stepwise = _has(algorithm, Core) and not _has(algorithm, nn.Conv2d)  # its products are a step's, and so small
    if device.type != "cpu" or is_stepwise or _size(algorithm, setup) == "small":
        return 1
    return max(min(machine.cores() // setup.learners - others, allowed, _MOST_THREADS), 1)
