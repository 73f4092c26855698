"""The option-critic of LESSON (Kim et al. 2023)."""

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape
from lightrl.functional.statistics import weighted_mean
from lightrl.functional.values import value_of


def option_probabilities(values: Tensor, inverse_temperature: float) -> Tensor:
    """[..., options]: a softmax of the values, scaled down where they pass 1, and kept away from 0 and 1."""
    scaled = values / values.amax(-1, keepdim=True).clamp(min=1)
    clipped = (inverse_temperature * scaled).softmax(-1).clamp(0.05, 0.95)
    return clipped / clipped.sum(-1, keepdim=True)


def end_probability(logits: Tensor) -> Tensor:
    return logits.sigmoid().clamp(0.1, 0.9)


def value_on_arrival(next_values: Tensor, next_end_logits: Tensor, option: Tensor) -> Tensor:
    """[B, T]: the option's own value if it goes on, and the best one's if it ends. The inputs are [B, T, options]."""
    ends = end_probability(value_of(next_end_logits, option))
    return value_of(next_values, option).lerp(next_values.amax(-1), ends).detach()


def termination_loss(ends: Tensor, advantage: Tensor, goes_on: Tensor, counted: Tensor) -> Tensor:
    """Makes an option likelier to end where it falls further below the best one than is usual in the batch.

    Args:
        ends: [B, T], the unclipped chance that the option ends.
        advantage: [B, T], its value less the best option's.
        goes_on: [B, T] booleans, false where the episode terminated.
        counted: [B, T] booleans, false for padding.
    """
    same_shape(ends=ends, advantage=advantage, goes_on=goes_on, counted=counted)
    with torch.no_grad():
        centred = advantage - weighted_mean(advantage, counted.float())
    return goes_on * ends * centred
