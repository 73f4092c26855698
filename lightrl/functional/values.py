"""Reading [B, T, actions] tables of values."""

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape


def value_of(q: Tensor, action: Tensor) -> Tensor:
    """[B, T], the values of these [B, T] actions."""
    if q.shape[:-1] != action.shape:
        same_shape(q=q[..., 0], action=action)
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def greedy_value(q: Tensor, chooser: Tensor, mask: Tensor | None = None) -> Tensor:
    """[B, T], what `q` gives the allowed action that `chooser` rates highest.

    With `q` as its own chooser this is Q-learning's maximum, and with another network's values double Q-learning's
    (van Hasselt et al. 2016). A mask that allows nothing, as an episode's last may, counts as none.
    """
    same_shape(q=q, chooser=chooser)
    if mask is None and chooser is q:
        return q.detach().amax(-1)
    return value_of(q, greedy_action(chooser, mask)).detach()


def greedy_action(q: Tensor, mask: Tensor | None = None) -> Tensor:
    """[B, T], the allowed action of the highest value. A mask that allows nothing counts as none."""
    return (q if mask is None else q.where(mask | ~mask.any(-1, keepdim=True), -torch.inf)).argmax(-1)
