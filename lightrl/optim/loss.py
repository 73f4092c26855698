"""What a method minimises."""

from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from lightrl.errors import UsageError
from lightrl.functional import weighted_mean


@dataclass
class Loss:
    """What `loss` returns and `optimize` takes.

    Attributes:
        terms: summed and minimised, and each logged as `loss/<name>`. A term is a scalar, or a [B, T] tensor that
            is averaged over the steps that count.
        outputs: tensors from the forward pass, for a subclass's own terms.
    """

    terms: dict[str, Tensor]
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def total(self, weight: Tensor | None) -> Tensor:
        """The scalar that is minimised, given the batch's [B, T] `weight` if it has one."""
        scalars, steps = [], []
        for name, term in self.terms.items():
            if not isinstance(term, Tensor):
                raise UsageError(f"The loss term {name!r} must be a tensor, got a {type(term).__name__}.")
            if term.ndim == 0 or weight is None:
                scalars.append(term.mean() if term.ndim else term)
            elif term.shape == weight.shape:
                steps.append(term)
            else:
                shapes = f"a scalar or {tuple(weight.shape)}, one value a step, not {tuple(term.shape)}"
                raise UsageError(f"The loss term {name!r} must be {shapes}. Sum or average its other dimensions.")
        if steps and weight is not None:
            scalars.append(weighted_mean(reduce(torch.add, steps), weight))
        return reduce(torch.add, scalars)


def require_loss(found: object) -> Loss:
    if not isinstance(found, Loss):
        what = "nothing" if found is None else f"a {type(found).__name__}"
        raise UsageError(f'A loss method returned {what}. Return a Loss, as in Loss({{"name": term}}).')
    return found
