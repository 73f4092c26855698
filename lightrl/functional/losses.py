"""Losses for each step, signed for minimising. Only the first argument of each is given a gradient."""

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The surrogate whose gradient is the policy gradient (Williams 1992). All [B, T]."""
    same_shape(log_prob=log_prob, advantage=advantage)
    return -log_prob * advantage.detach()


def clipped_policy_loss(log_prob: Tensor, behaviour_log_prob: Tensor, advantage: Tensor, *, clip: float) -> Tensor:
    """PPO's pessimistic surrogate (Schulman et al. 2017, eq. 7).

    Args:
        log_prob: [B, T], of the taken actions under the current policy.
        behaviour_log_prob: [B, T], of the same actions under the policy that took them.
        advantage: [B, T].
        clip: how far from 1 the probability ratio may move and still gain.
    """
    same_shape(log_prob=log_prob, behaviour_log_prob=behaviour_log_prob, advantage=advantage)
    ratio, advantage = (log_prob - behaviour_log_prob.detach()).exp(), advantage.detach()
    clipped, cost = ratio.detach().clamp(1 - clip, 1 + clip), -advantage
    return ratio.where((ratio.detach() - clipped) * cost >= 0, clipped) * cost  # the worse of the two


def value_loss(value: Tensor, target: Tensor, *, old_value: Tensor | None = None, clip: float | None = None) -> Tensor:
    """The squared error. With `clip`, moving further than that from `old_value` gains nothing. All [B, T]."""
    same_shape(value=value, target=target, old_value=value if old_value is None else old_value)
    error = (value - target.detach()).square()
    if clip is None:
        return error
    if old_value is None:
        raise ValueError("Clipping the value loss needs old_value")
    clipped = old_value.detach() + (value - old_value.detach()).clamp(-clip, clip)
    return torch.maximum(error, (clipped - target.detach()).square())


def huber_loss(value: Tensor, target: Tensor, *, delta: float) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond. All [B, T]."""
    same_shape(value=value, target=target)
    return torch.nn.functional.huber_loss(value, target.detach(), reduction="none", delta=delta)
