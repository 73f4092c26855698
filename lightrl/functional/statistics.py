"""Averages over the steps that count. A weight of 0 marks padding or a step spent resetting."""

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    """The sum of values * weight over the number of steps that count, so importance weights keep their scale."""
    same_shape(values=values, weight=weight)
    return (values * (weight / weight.count_nonzero().clamp(min=1))).sum()


def standardize(values: Tensor, weight: Tensor) -> Tensor:
    """Shifts and scales to mean 0 and deviation 1. A lone sample has no spread, and is left as it is."""
    centred = values - weighted_mean(values, weight)
    scaled = centred / (weighted_mean(centred.square(), weight).sqrt() + 1e-8)
    return scaled.where(weight.count_nonzero() > 1, values)


def explained_variance(prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """1 - var(target - prediction) / var(target): 1 is perfect, 0 no better than a constant. 0 if the target is one."""
    same_shape(prediction=prediction, target=target)
    error, spread = (
        weighted_mean((x - weighted_mean(x, weight)).square(), weight) for x in (target - prediction, target)
    )
    return (1 - error / spread).where(spread > 1e-12, 0.0)


def centered_ranks(values: Tensor) -> Tensor:
    """[N] ranks spread from -0.5 for the smallest to 0.5. Equal values share their mean rank."""
    ordered = values.sort().values
    ranks = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True) - 1
    return ranks.to(values.dtype) / (2 * max(len(values) - 1, 1)) - 0.5
