"""Distributions of returns, as probabilities of fixed atoms or as quantiles."""

import torch
from torch import Tensor


@torch.no_grad()
def categorical_projection(returns: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """[..., atoms], the distribution that puts `probs` on `returns`, moved onto an evenly spaced `support`.

    Each return, clipped to the support, shares its mass between its two nearest atoms (Bellemare et al. 2017, eq. 7).
    """
    last = len(support) - 1
    place = ((returns - support[0]) * (last / (support[-1] - support[0]))).nan_to_num().clamp(0, last)
    lower = place.floor().clamp(max=last - 1)
    upper_share = probs * (place - lower) + 0 * returns  # a NaN must reach the loss
    projected = probs.new_zeros(*probs.shape[:-1], len(support)).scatter_add(-1, lower.long(), probs - upper_share)
    return projected.scatter_add(-1, lower.long() + 1, upper_share)


def quantile_loss(quantiles: Tensor, targets: Tensor, *, delta: float | None = 1.0) -> Tensor:
    """[..., N], each quantile's mean loss against [..., M] samples of its distribution (Dabney et al. 2018, eq. 10).

    Args:
        quantiles: [..., N], at the middles of N equal shares of probability.
        delta: the error within which the loss is quadratic. With None its minimum is the exact quantile.
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5).unsqueeze(-1) / count
    error = targets.detach().unsqueeze(-2) - quantiles.unsqueeze(-1)
    with torch.no_grad():
        # The loss is linear in the error given these, so the backward pass has one large product and not five.
        weight = torch.where(error < 0, 1 - levels, levels)
        clipped = error.sign() if delta is None else (error / delta).clamp(-1, 1)
        slope = weight * clipped
        offset = 0.0 if delta is None else (slope * clipped).mean(-1) * (delta / 2)
    return (slope * error).mean(-1) - offset
