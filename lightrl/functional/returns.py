"""Targets for value functions, and advantages. None of them carries a gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape

REWARD_CLIPS: dict[str, Callable[[Tensor], Tensor]] = {
    "sign": torch.sign,
    "clamp": lambda reward: reward.clamp(-1, 1),
    "soft_asymmetric": lambda reward: (reward / 5).tanh() * torch.where(reward < 0, 1.5, 5.0),
}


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


@torch.no_grad()
def vtrace(
    log_ratio: Tensor,
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    *,
    rho_max: float = 1.0,
    trace_max: float = 1.0,
    trusted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018, eq. 1), with each sum stopped at its episode's end.

    Args:
        log_ratio: [B, T], of the taken action's probability now to that when it was taken.
        reward, discount, value, next_value, done: [B, T], as in `generalized_advantages`.
        rho_max: the limit on the ratio that weighs a step's own error.
        trace_max: the limit on the ratio that passes later errors back.
        trusted: [B, T] booleans. A step that is not keeps its value, has no advantage and passes nothing back.

    Returns:
        The [B, T] value targets, and the [B, T] advantages for the policy gradient, weighted by the ratio.
    """
    same_shape(log_ratio=log_ratio, reward=reward, value=value, done=done, trusted=done if trusted is None else trusted)
    ratio = log_ratio.exp() if trusted is None else log_ratio.exp().where(trusted, 0.0)
    rho, onward = ratio.clamp(max=rho_max), discount * ~done
    error = td_target(reward, discount, next_value) - value
    surplus = _sum_backwards(rho * error, onward * ratio.clamp(max=trace_max))
    error[:, :-1] += onward[:, :-1] * surplus[:, 1:]
    return value + surplus, rho * error


def running_returns(reward: Tensor, is_init: Tensor, counted: Tensor, before: Tensor, *, gamma: float) -> Tensor:
    """[B, T], each episode's rewards so far, of which the earlier ones are discounted more.

    Args:
        reward: [B, T].
        is_init: [B, T] booleans, true on an episode's first step.
        counted: [B, T] booleans. A step that does not count leaves the return as it is.
        before: [B], the returns before the first step.
    """
    same_shape(reward=reward, is_init=is_init, counted=counted)
    term, carry = reward.where(counted, 0.0), torch.where(counted, torch.where(is_init, 0.0, gamma), 1.0)
    term[:, 0] += carry[:, 0] * before
    return _sum_backwards(term.flip(1), carry.flip(1)).flip(1)


def _sum_backwards(term: Tensor, carry: Tensor) -> Tensor:
    """Solves total[t] = term[t] + carry[t] * total[t + 1] in log2(T) passes, by doubling the span summed."""
    total, carry, span = term.clone(), carry.clone(), 1
    while span < term.shape[1]:
        total[:, :-span] += carry[:, :-span] * total[:, span:]
        carry[:, :-span] = carry[:, :-span] * carry[:, span:]
        span *= 2
    return total
