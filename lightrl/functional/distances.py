"""How far apart two sets of features are."""

import torch
from torch import Tensor

from lightrl.functional.shapes import same_shape

DISTANCES = ("norm", "cosine", "kl")


def feature_distance(present: Tensor, reference: Tensor, kind: str, *, p: float = 2.0) -> Tensor:
    """[B] distances between [B, T, F] features, which are 0 for equal ones.

    Args:
        kind: the p-"norm" of the difference; 1 less the "cosine" of the flattened two; or the sum over time of the
            "kl" divergence from the softmax of `reference` to that of `present`.
    """
    same_shape(present=present, reference=reference)
    if kind == "kl":
        log_present = present.log_softmax(-1)
        return (log_present.exp() * (log_present - reference.log_softmax(-1))).sum((1, 2))
    present, reference = present.flatten(1), reference.flatten(1)
    if kind == "cosine":
        return (1 - torch.cosine_similarity(present, reference)) * (present != reference).any(1)  # zeros have no angle
    return torch.linalg.vector_norm(present - reference, p, dim=1)
