"""Running moments. The learner updates them from every worker's data, and they travel with the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from lightrl.distributed import collectives
from lightrl.envs.padding import Padded
from lightrl.envs.spaces import Tree, named_leaves
from lightrl.runtime.tracing import is_free_to_read

CLIP = 10.0
EPSILON = 1e-20  # added to the variance; any larger, and it would hide what is measured in large units
_ROUNDING = 1e-6  # a deviation below this share of the mean is float32's own


class RunningMoments(nn.Module):
    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))

    @torch.no_grad()
    def update(self, samples: Tensor, counted: Tensor | None = None) -> None:
        """Merges in [N, *shape] samples (Chan et al. 1979), where `counted`, and those of any other learners."""
        if counted is not None and is_free_to_read(samples):
            samples, counted = samples[counted], None
        found = _moments(samples.float()) if counted is None else _masked_moments(samples.float(), counted)
        gathered = [collectives.gather_tensor(each.to(self.mean.device)) for each in found]
        for part in zip(*gathered, strict=True):
            self.merge(*part)

    def merge(self, count: Tensor, mean: Tensor, var: Tensor) -> None:
        share, shift = count / (self.count + count).clamp(min=1), mean - self.mean
        merged = self.var.lerp(var, share) + share * (1 - share) * shift.square()
        self.mean.add_(share * shift)
        self.var.copy_(merged.maximum((_ROUNDING * self.mean).square()))
        self.count.add_(count)

    def standardize(self, x: Tensor) -> Tensor:
        return self.rescale(x - self.mean)

    def rescale(self, x: Tensor) -> Tensor:
        return (x * (self.var + EPSILON).rsqrt()).clamp(-CLIP, CLIP)


class RunningMax(nn.Module):
    """The largest size that any learner has seen. `unit` is that, or 1 while all has been 0."""

    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    @property
    def unit(self) -> Tensor:
        return self.largest.where(self.largest > 0, 1.0)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        for largest in collectives.gather_tensor(values.abs().max().to(self.largest)):
            self.largest.clamp_(min=largest)


def _moments(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = torch.full((), len(samples), device=samples.device)
    if not len(samples):
        return count, samples.sum(0), samples.sum(0)
    mean = samples.mean(0)
    return count, mean, (samples - mean).square().mean(0)


def _masked_moments(samples: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Selecting the samples would wait for the device."""
    count, mask = counted.sum(), counted.view(-1, *[1] * (samples.ndim - 1))
    mean = (samples * mask).sum(0) / count.clamp(min=1)
    return count, mean, ((samples - mean) * mask).square().sum(0) / count.clamp(min=1)


class ObservationScaler(nn.Module):
    """Makes every Box leaf a float: 8-bit images run from 0 to 1, and the rest is standardised if `normalize`.

    All the rows of a set or a graph share their moments, in which padding has no part.

    Attributes:
        largest_reward: for a core that reads the previous reward, which is then measured against it.
    """

    def __init__(
        self, leaves: Mapping[str, Space], images: set[str], normalize: bool, padded: Sequence[Padded] = ()
    ) -> None:
        super().__init__()
        in_sets = {name for each in padded for name in each.leaves}
        boxes = {name: space for name, space in leaves.items() if isinstance(space, Box) and name not in in_sets}
        self.rows = [rows for each in padded for rows in each.rows if rows.width and normalize]
        self.row_moments: Any = nn.ModuleList(RunningMoments((rows.width,)) for rows in self.rows) if self.rows else ()
        self.pixel_range = {n: float(boxes[n].high.max()) or 1.0 for n in images if boxes[n].dtype == np.uint8}
        self.bytes = {name for name, space in boxes.items() if space.dtype == np.uint8}
        self.tracked = [name for name in boxes if normalize and name not in self.pixel_range]
        self.moments = nn.ModuleList(RunningMoments(boxes[name].shape) for name in self.tracked)
        self.largest_reward: RunningMax | None = None

    def forward(self, observation: Tree) -> Tree:
        if isinstance(observation, Tensor) and not (self.bytes or self.tracked):
            return observation
        leaves = named_leaves(observation)
        for name in self.bytes:
            leaves[name] = leaves[name].to(torch.float32, copy=True).div_(self.pixel_range.get(name, 1.0))
        for name, moments in self._named_moments():
            leaves[name] = moments.standardize(leaves[name])
        for rows, moments in zip(self.rows, self.row_moments, strict=True):
            leaves[rows.name] = moments.standardize(leaves[rows.name]) * leaves[rows.valid].unsqueeze(-1)
        return leaves.get("", leaves)

    def scale_feedback(self, feedback: Tensor) -> Tensor:
        """Its last column is the inverse hyperbolic sine of the reward, in the task's own units."""
        if self.largest_reward is None:
            return feedback
        reward = feedback[..., -1:].sinh() / self.largest_reward.unit
        return torch.cat([feedback[..., :-1], reward.asinh()], -1)

    def track(self, rollout: Any) -> None:
        if not (self.tracked or self.rows or self.largest_reward):
            return
        leaves, counted = named_leaves(rollout["observation"]), rollout["weight"] > 0
        for name, moments in self._named_moments():
            moments.update(leaves[name].flatten(0, 1), counted.flatten())
        for rows, moments in zip(self.rows, self.row_moments, strict=True):
            is_real = (leaves[rows.valid].flatten(2) > 0) & counted.unsqueeze(-1)
            moments.update(leaves[rows.name].flatten(0, -2), is_real.flatten())
        if self.largest_reward is not None:
            self.largest_reward.update(rollout["next", "reward"].where(counted, 0.0))

    def stop_standardizing(self) -> None:
        self.tracked, self.rows, self.moments, self.row_moments = [], [], nn.ModuleList(), ()

    def _named_moments(self) -> list[tuple[str, RunningMoments]]:
        return list(zip(self.tracked, self.moments, strict=True)) if self.tracked else []  # type: ignore[arg-type]
