"""Targets for value functions, and advantages. None of them carries a gradient."""

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """reward + discount * next_value.

    Args:
        reward: [B, T], of one step or the discounted sum of several.
        discount: [B, T], gamma to the power of those steps, or 0 on termination. A time limit keeps it.
        next_value: [B, T], of the true next observation, never of the one after a reset.
    """
    same_shape(reward=reward, discount=discount, next_value=next_value)
    return torch.addcmul(reward, discount, next_value).detach()


def generalized_advantages(
    reward: Tensor, discount: Tensor, value: Tensor, next_value: Tensor, done: Tensor, *, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al. 2016, eq. 16), with each sum stopped at its episode's end.

    Args:
        reward, discount, next_value: [B, T], as in `td_target`.
        value: [B, T].
        done: [B, T] booleans, true on an episode's last step, whether terminated or truncated.
        gae_lambda: from 0, the one-step error, to 1, the whole return less the value.

    Returns:
        [B, T].
    """
    same_shape(reward=reward, value=value, done=done)
    error = td_target(reward, discount, next_value) - value.detach()
    return _sum_backwards(error, discount * gae_lambda * ~done)


def _sum_backwards(term: Tensor, carry: Tensor) -> Tensor:
    """Solves total[t] = term[t] + carry[t] * total[t + 1] in log2(T) passes, by doubling the span summed."""
    total, carry, span = term.clone(), carry.clone(), 1
    while span < term.shape[1]:
        total[:, :-span] += carry[:, :-span] * total[:, span:]
        carry[:, :-span] = carry[:, :-span] * carry[:, span:]
        span *= 2
    return total
