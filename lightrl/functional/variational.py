"""The terms of a variational autoencoder's bounds, in nats for each example."""

import math

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape

LIKELIHOODS = ("bernoulli", "gaussian")


def prior_kl(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL(N(mean, exp(log_var)) || N(0, I)), summed over the last dimension."""
    same_shape(mean=mean, log_var=log_var)
    return 0.5 * (mean.square() + log_var.expm1() - log_var).sum(-1)


def reconstruction_loss(output: Tensor, example: Tensor, likelihood: str) -> Tensor:
    """[N] negative log-likelihoods. `output` is logits, or the mean of a Gaussian of variance 1/2: squared error."""
    same_shape(output=output, example=example)
    if likelihood == "gaussian":
        return ((output - example).square() + 0.5 * math.log(math.pi)).flatten(1).sum(1)
    return torch.nn.functional.binary_cross_entropy_with_logits(output, example, reduction="none").flatten(1).sum(1)


def log_importance(code: Tensor, mean: Tensor, log_var: Tensor) -> Tensor:
    """log N(code; 0, I) - log N(code; mean, exp(log_var)), summed over the last dimension."""
    return 0.5 * ((code - mean).square() / log_var.exp() + log_var - code.square()).sum(-1)
