"""Action distributions over [..., _] parameters, without torch.distributions' cost of checking every call."""

import math
from collections.abc import Sequence
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightrl.runtime import noise

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
FORBIDDEN = -1e9  # not -inf, whose product with a probability of 0 is NaN


class Distribution(Protocol):
    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Self) -> Tensor:
        """KL(self || other)."""


class Categorical:
    """One choice among [..., options]. Options whose `mask` is false have no chance."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        self.log_probs = (logits if mask is None else logits.where(mask, FORBIDDEN)).log_softmax(-1)

    def sample(self) -> Tensor:
        return (self.log_probs + noise.gumbel_like(self.log_probs)).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def kl(self, other: Self) -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(-1)


class MultiCategorical:
    """Independent choices, whose logits and masks lie end to end."""

    def __init__(self, logits: Tensor, choices: Sequence[int], mask: Tensor | None = None) -> None:
        logits = logits if mask is None else logits.where(mask, FORBIDDEN)
        self.parts = [Categorical(part) for part in logits.split_with_sizes(choices, -1)]

    def sample(self) -> Tensor:
        return torch.stack([part.sample() for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return torch.stack([part.log_prob(a) for part, a in zip(self.parts, action.unbind(-1), strict=True)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def kl(self, other: Self) -> Tensor:
        return torch.stack([ours.kl(theirs) for ours, theirs in zip(self.parts, other.parts, strict=True)]).sum(0)


class Gaussian:
    """Diagonal. Samples are reparameterised, so they carry gradients."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.expand_as(mean)

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), noise.normal_like(self.mean))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        deviation = (action - self.mean) / self.log_std.exp()
        return (-0.5 * deviation.square() - self.log_std - HALF_LOG_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + HALF_LOG_TWO_PI).sum(-1)

    def kl(self, other: Self) -> Tensor:
        log_ratio, shift = self.log_std - other.log_std, (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * ((2 * log_ratio).expm1() + shift.square()) - log_ratio).sum(-1)

    def sample_squashed(self) -> tuple[Tensor, Tensor]:
        """tanh of a sample, and its log-probability (Haarnoja et al. 2018, appendix C) without overflow."""
        sample = self.sample()
        log_slope = 2 * (math.log(2) - sample - softplus(-2 * sample))
        return sample.tanh(), self.log_prob(sample) - log_slope.sum(-1)


class Hybrid:
    """Independent choices and a Gaussian. An action holds the indices, as floats, and then the continuous part."""

    def __init__(self, choices: MultiCategorical, gaussian: Gaussian) -> None:
        self.choices, self.gaussian = choices, gaussian

    def sample(self) -> Tensor:
        return torch.cat([self.choices.sample().to(self.gaussian.mean), self.gaussian.sample()], -1)

    def mode(self) -> Tensor:
        return torch.cat([self.choices.mode().to(self.gaussian.mean), self.gaussian.mode()], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        count = len(self.choices.parts)
        return self.choices.log_prob(action[..., :count].long()) + self.gaussian.log_prob(action[..., count:])

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.gaussian.entropy()

    def kl(self, other: Self) -> Tensor:
        return self.choices.kl(other.choices) + self.gaussian.kl(other.gaussian)
