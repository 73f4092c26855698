"""From a loss to new weights: the rates, the backward pass, clipping, the check for NaN, and the step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.errors import NotFinite
from lightrl.fast import updates
from lightrl.optim.loss import Loss
from lightrl.optim.optimizers import Optimization, optimizers_in
from lightrl.optim.schedulers import Schedulers, schedulers_in
from lightrl.rewards.pipeline import predictors_in
from lightrl.runtime import tracing

NOVELTY_OPTIMIZER = -1  # its index


class CheckedStep(NamedTuple):
    """What is needed to name the cause if a step turns out not to have been finite."""

    is_finite: Tensor
    terms: dict[str, Tensor]
    parameters: list[Any]
    gradient_norms: Tensor


class Updater:
    """It reads nothing back from a device. A step that is not finite is cancelled there, and reported by `check`.

    Attributes:
        trainer: the Lightning Trainer that has the optimisers, during a run.
        graphs: the compiled updates, in a run that has any.
        through_lightning: whether a strategy, a precision or a hook has a part in each step.
    """

    def __init__(self) -> None:
        self.trainer: Any = None
        self.through_lightning = True
        self.graphs: Any = None
        self.schedulers = Schedulers()
        self._own_optimizers: list[Optimizer] = []
        self._of_novelty: list[Optimizer] | None = None
        self._unchecked: list[CheckedStep] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Updater, ()  # a worker's copy of an algorithm makes optimisers of its own

    def optimizers(self, algorithm: Any) -> Sequence[Optimizer]:
        """The Trainer's, or in a worker or a plain loop those that `configure_optimizers` makes. RND's comes last."""
        if algorithm._trainer is not None:
            return [*algorithm.trainer.optimizers, *self.of_novelty(algorithm.trainer.lightning_module)]
        if not self._own_optimizers:
            configured = algorithm.configure_optimizers()
            self._own_optimizers, self.schedulers = optimizers_in(configured), Schedulers(schedulers_in(configured))
        return [*self._own_optimizers, *self.of_novelty(algorithm)]

    def of_novelty(self, algorithm: nn.Module) -> list[Optimizer]:
        """One, or none without RND. Lightning is not told of it, so a user's `configure_optimizers` need not be."""
        if self._of_novelty is None:
            group = {"params": predictors_in(algorithm), "rate": "_novelty_lr"}
            self._of_novelty = [Optimization().make([group])] if group["params"] else []
        return self._of_novelty

    def set_rates(self, algorithm: Any, optimizer: Optimizer) -> None:
        self.schedulers.before_update(optimizer)
        for group in optimizer.param_groups:
            if "rate" in group and "initial_lr" not in group:  # which a scheduler leaves
                group["lr"] = algorithm.now(getattr(algorithm, group["rate"]))

    def step(
        self,
        algorithm: Any,
        loss: Loss,
        weight: Tensor | None,
        index: int,
        max_grad_norm: float | None,
        lr_scale: Tensor | None = None,
    ) -> None:
        tracer: Any = tracing.current.tracer
        norm = (tracer.step if tracer else self._step)(
            algorithm, loss, loss.total(weight), index, max_grad_norm, lr_scale
        )
        for name, term in loss.terms.items():
            algorithm.record(f"loss/{name}", term, weight if term.ndim else None)
        if max_grad_norm is not None:
            algorithm.record("grad_norm", norm)
        algorithm.clock.updates += index == 0

    def _step(
        self,
        algorithm: Any,
        loss: Loss,
        total: Tensor,
        index: int,
        max_grad_norm: float | None,
        lr_scale: Tensor | None,
    ) -> Any:
        """Returns the norm of the gradient before clipping."""
        optimizer = self.optimizers(algorithm)[index]
        self.set_rates(algorithm, optimizer)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for parameter in parameters:  # also one that has just been frozen, or its last gradient would go on moving it
            parameter.grad = None
        parameters = [each for each in parameters if each.requires_grad]

        stepper = optimizer
        if algorithm._trainer is not None and self.through_lightning:
            algorithm.manual_backward(total, inputs=parameters)
            if index != NOVELTY_OPTIMIZER:
                wrapped = algorithm.optimizers()
                stepper = wrapped[index] if isinstance(wrapped, list) else wrapped
        else:
            total.backward(inputs=parameters)

        rates = [] if lr_scale is None else [(group, group["lr"], lr_scale) for group in optimizer.param_groups]
        for group, rate, scale in rates:
            group["lr"] = rate * (scale.item() if scale.is_cpu else scale)
        try:
            return self.move(algorithm, loss, total, index, stepper, parameters, max_grad_norm)
        finally:
            for group, rate, _ in rates:
                group["lr"] = rate

    def move(
        self,
        algorithm: Any,
        loss: Loss,
        total: Tensor,
        index: int,
        stepper: Any,
        parameters: list[Any],
        max_grad_norm: float | None,
    ) -> Any:
        """The part of a step that follows the backward pass."""
        optimizer = self.optimizers(algorithm)[index]
        parameters = [each for each in parameters if each.grad is not None]
        gradients = [each.grad for each in parameters]
        norm: Any = updates.norm_on_host(gradients)
        if norm is not None and math.isfinite(total.item() + norm):
            if max_grad_norm is not None and norm > max_grad_norm:
                updates.scale_(gradients, max_grad_norm / (norm + 1e-6))
            updates.step_on_host(stepper)
            if index == 0 and algorithm.clock.updates % updates.SWEEP_EVERY == 0:
                updates.sweep_moments(self.optimizers(algorithm))
        else:
            is_known_to_fail = norm is not None
            norm = self._clip_and_check(loss, total.detach(), parameters, max_grad_norm)
            is_finite = self._unchecked[-1].is_finite
            if is_known_to_fail or self.trainer is None:  # outside a run, no batch will end
                self.check(algorithm)
            _step_if(is_finite, optimizer, stepper, gradients)
        return norm

    def _clip_and_check(self, loss: Loss, total: Tensor, parameters: list[Any], limit: float | None) -> Tensor:
        dense = (each.grad.coalesce().values() if each.grad.is_sparse else each.grad for each in parameters)
        norms = torch.stack([torch.linalg.vector_norm(each).to(total) for each in dense] or [torch.zeros_like(total)])
        norm = torch.linalg.vector_norm(norms)
        terms = {name: term.detach() for name, term in loss.terms.items()}
        self._unchecked.append(CheckedStep((total + norm).isfinite(), terms, parameters, norms))
        if limit is not None:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm

    def check(self, algorithm: Any) -> None:
        """Raises if any step since the last call was not finite. This is one read from the device."""
        steps, self._unchecked = self._unchecked, []
        steps += [] if self.graphs is None else self.graphs.steps_to_check()
        if steps and not all(flags := torch.stack([step.is_finite for step in steps]).tolist()):
            raise _not_finite(steps[flags.index(False)], algorithm)


def _step_if(is_finite: Tensor, optimizer: Any, stepper: Any, gradients: list[Tensor]) -> None:
    """torch's fused optimisers can skip a step on the device. Any other is given a gradient of zero."""
    if optimizer.defaults.get("fused"):
        optimizer.found_inf = (~is_finite).float()
        try:
            stepper.step()
        finally:
            del optimizer.found_inf
        return
    for gradient in gradients:
        if not gradient.is_sparse:
            gradient.masked_fill_(~is_finite, 0)
    stepper.step()


def _not_finite(step: CheckedStep, algorithm: Any) -> NotFinite:
    when = f"became NaN or infinite at frame {algorithm.clock.frames:,}"
    names = ", ".join(repr(name) for name, term in step.terms.items() if not term.isfinite().all())
    if names or step.gradient_norms.norm().isfinite():
        return NotFinite(
            f"The loss term {names or 'sum'} {when}; nothing was learned from it. "
            "Try a lower lr, or normalize_observations and normalize_rewards."
        )
    worst = step.parameters[int(step.gradient_norms.nan_to_num(math.inf, math.inf).argmax())]
    name = next((name for name, each in algorithm.named_parameters() if each is worst), "a parameter")
    return NotFinite(
        f"The gradient of {name} {when}, though the loss is finite; nothing was learned from it. "
        "Look for a square root, logarithm or norm at 0."
    )
