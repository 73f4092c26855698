"""The choices of `compile="auto"` and `threads="auto"`.

They follow from the settings, never from the clock or a cache, so that a seed repeats and a resume is exact.
"""

from dataclasses import replace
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
# The time that compiling takes, over the time that it saves in one update or in one step of a FunctionalEnv.
_UPDATES_THAT_REPAY, _STEPS_THAT_REPAY = {"small": 3000, "large": 1500}, 4000
_UPDATES_WHILE_BUILDING = {"small": 500, "large": 150}


def _size(algorithm: Algorithm, setup: Setup) -> str:
    rows = getattr(algorithm, "batch_size", None) or setup.num_envs * getattr(algorithm, "rollout_steps", 0)
    weights = max((each.numel() for each in algorithm.parameters()), default=0)
    is_large = isinstance(rows, int) and rows > 0 and (rows * weights >= _LARGE_PRODUCT or _has(algorithm, nn.Conv2d))
    return "large" if is_large else "small"


def _has(algorithm: Algorithm, kind: type | UnionType) -> bool:
    return any(isinstance(each, kind) for each in algorithm.modules())


def with_compiling(algorithm: Algorithm, setup: Setup, features: set[str]) -> Setup:
    """The setup, with whatever it repays to compile."""
    if setup.learner_device.type != "cpu" or not setup.fast_paths or switch.missing_name():
        return setup
    budget, size = algorithm.clock.budget, _size(algorithm, setup)
    setup = replace(setup, compiled_rollouts=budget / setup.num_envs >= _STEPS_THAT_REPAY)
    if features & {"learners", "precision"} or algorithm.capabilities.why_not_run("", features | {"compile"}):
        return setup
    # A core is unrolled into a very large graph, convolutions gain nothing, and a graph cannot skip padding.
    updates = algorithm.expected_updates(setup)
    if updates < _UPDATES_THAT_REPAY[size] or _has(algorithm, Core | nn.Conv2d | SetEncoder):
        return setup
    first = getattr(algorithm, "warmup_frames", None) or 0
    start = first + round(_UPDATES_WHILE_BUILDING[size] * (budget - first) / updates)
    return replace(setup, compiled=True, compiled_from=start)


def count_threads(algorithm: Algorithm, setup: Setup, device: torch.device, others: int, allowed: int) -> int:
    """`others` counts each learner's other processes on this machine, and `allowed` is torch's own number."""
    is_stepwise = _has(algorithm, Core) and not _has(algorithm, nn.Conv2d)  # its products are a step's, and so small
    if device.type != "cpu" or is_stepwise or _size(algorithm, setup) == "small":
        return 1
    return max(min(machine.cores() // setup.learners - others, allowed, _MOST_THREADS), 1)
