"""Pure tensor maths. Functions take [B, T] tensors, refuse to broadcast, and leave averaging to the caller."""

from lightrl.functional.distributional import categorical_projection, quantile_loss
from lightrl.functional.losses import clipped_policy_loss, huber_loss, policy_gradient_loss, value_loss
from lightrl.functional.returns import generalized_advantages, td_target, vtrace
from lightrl.functional.statistics import explained_variance, standardize, weighted_mean
from lightrl.functional.values import greedy_action, greedy_value, value_of

__all__ = [
    "categorical_projection",
    "clipped_policy_loss",
    "explained_variance",
    "generalized_advantages",
    "greedy_action",
    "greedy_value",
    "huber_loss",
    "policy_gradient_loss",
    "quantile_loss",
    "standardize",
    "td_target",
    "value_loss",
    "value_of",
    "vtrace",
    "weighted_mean",
]
