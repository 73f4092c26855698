"""From a loss to new weights: the rates, the backward pass, clipping, the check for NaN, and the step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.config.schedules import Rate
from lightrl.errors import NotFinite
from lightrl.fast import updates
from lightrl.optim.loss import Loss
from lightrl.optim.metrics import MetricAccumulator
from lightrl.optim.optimizers import Optimization, optimizers_in
from lightrl.optim.schedulers import Schedulers, schedulers_in
from lightrl.rewards.pipeline import predictors_in
from lightrl.runtime.clock import Clock

NOVELTY_OPTIMIZER = -1  # its index


class Learner(Protocol):
    """What an update needs of an algorithm, which is also a LightningModule."""

    clock: Clock
    updater: "Updater"
    _records: MetricAccumulator

    def now(self, rate: Rate) -> float: ...
    def record(self, name: str, values: Tensor | float, weight: Tensor | None = None) -> None: ...


class CheckedStep(NamedTuple):
    """What is needed to name the cause if a step turns out not to have been finite."""

    checked: Tensor  # the loss plus the gradient's norm
    terms: dict[str, Tensor]
    parameters: list[Tensor]
    gradient_norms: Tensor


class Updater:
    """It reads nothing back from a device. A step that is not finite is cancelled there, and reported by `check`.

    Attributes:
        trainer: the Lightning Trainer that has the optimisers, during a run.
        graphs: the compiled updates, in a run that has any.
        cycles: those joined with the graphs of a rollout, if they are.
        compiled_steps: those of the graphs, which write to them and keep the first that is not finite.
        through_lightning: whether a strategy, a precision or a hook has a part in each step.
    """

    def __init__(self) -> None:
        self.trainer: Trainer | None = None
        self.through_lightning = True
        self.graphs: Any = None
        self.cycles: Any = None
        self.schedulers = Schedulers()
        self._own_optimizers: list[Optimizer] = []
        self._of_novelty: list[Optimizer] | None = None
        self._unchecked: list[CheckedStep] = []
        self.compiled_steps: list[CheckedStep] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Updater, ()  # a worker's copy of an algorithm makes optimisers of its own

    def optimizers(self, algorithm: LightningModule) -> Sequence[Optimizer]:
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

    def set_rates(self, algorithm: Learner, optimizer: Optimizer) -> None:
        self.schedulers.before_update(optimizer)
        for group in optimizer.param_groups:
            if "rate" in group and "initial_lr" not in group:  # which a scheduler leaves
                group["lr"] = algorithm.now(getattr(algorithm, group["rate"]))

    def step(
        self,
        algorithm: Learner,
        loss: Loss,
        weight: Tensor | None,
        index: int,
        max_grad_norm: float | None,
        lr_scale: Tensor | None = None,
    ) -> None:
        total, module = loss.total(weight), cast(LightningModule, algorithm)
        optimizer = self.optimizers(module)[index]
        backward: Callable[..., None] = Tensor.backward
        stepper = optimizer
        if self.through_lightning and module._trainer is not None:
            backward, stepper = module.manual_backward, _wrapped(module, index) or optimizer
        self.set_rates(algorithm, optimizer)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for parameter in parameters:  # also one that has just been frozen, or its last gradient would go on moving it
            parameter.grad = None
        backward(total, inputs=[each for each in parameters if each.requires_grad])
        parameters = [each for each in parameters if each.grad is not None]
        gradients = [each.grad for each in parameters]
        norm, is_finite = self._norm(algorithm, loss, total, parameters, gradients)
        if max_grad_norm is not None:
            updates.clip_(parameters, max_grad_norm, norm)
        rates = [] if lr_scale is None else [(group, group["lr"], lr_scale) for group in optimizer.param_groups]
        for group, rate, scale in rates:
            group["lr"] = rate * (scale.item() if scale.is_cpu else scale)
        try:
            if is_finite is None:
                updates.step_on_host(stepper)
            else:
                _step_if(is_finite, optimizer, stepper, gradients)
        finally:
            for group, rate, _ in rates:
                group["lr"] = rate
        if is_finite is None and index == 0 and algorithm.clock.updates % updates.SWEEP_EVERY == 0:
            updates.sweep_moments(self.optimizers(module))
        record_step(algorithm, loss, weight, None if max_grad_norm is None else norm)
        algorithm.clock.updates += index == 0

    def _norm(
        self, algorithm: Learner, loss: Loss, total: Tensor, parameters: list[Tensor], gradients: list[Tensor]
    ) -> tuple[Tensor | float, Tensor | None]:
        """The gradient's norm, and whether the step is finite. That is None where the host has seen that it is."""
        on_host = updates.norm_on_host(gradients)
        if on_host is not None and math.isfinite(total.item() + on_host):
            return on_host, None
        dense = (each.coalesce().values() if each.is_sparse else each for each in gradients)
        norms = torch.stack([torch.linalg.vector_norm(each).to(total) for each in dense] or [total.new_zeros(())])
        norm = torch.linalg.vector_norm(norms)
        checked, terms = total.detach() + norm, {name: term.detach() for name, term in loss.terms.items()}
        self._unchecked.append(CheckedStep(checked, terms, parameters, norms))
        if on_host is not None or self.trainer is None:  # outside a run, no batch will end
            self.check(algorithm)
        return norm, checked.isfinite()

    def check(self, algorithm: Learner) -> None:
        """Raises if any step since the last call was not finite. This is one read from the device."""
        steps, self._unchecked = self._unchecked + self.compiled_steps, []
        checked = [step.checked for step in steps]
        values = torch.stack(checked).tolist() if checked and not checked[0].is_cpu else map(Tensor.item, checked)
        for step, value in zip(steps, values, strict=True):
            if not math.isfinite(value):
                raise _not_finite(step, algorithm)


def record_step(algorithm: Learner, loss: Loss, weight: Tensor | None, norm: Tensor | float | None) -> None:
    for name, term in loss.terms.items():
        algorithm.record(f"loss/{name}", term, weight if term.ndim else None)
    if norm is not None:
        algorithm.record("grad_norm", norm)


def _wrapped(module: LightningModule, index: int) -> Any:
    """Lightning's wrapper of an optimiser. RND's has none."""
    wrapped = None if index == NOVELTY_OPTIMIZER else module.optimizers()
    return wrapped[index] if isinstance(wrapped, list) else wrapped


def _step_if(is_finite: Tensor, optimizer: Optimizer, stepper: Optimizer, gradients: list[Tensor]) -> None:
    """torch's fused optimisers can skip a step on the device. Any other is given a gradient of zero."""
    if optimizer.defaults.get("fused"):
        vars(optimizer)["found_inf"] = (~is_finite).float()
        try:
            stepper.step()
        finally:
            del vars(optimizer)["found_inf"]
        return
    for gradient in gradients:
        if not gradient.is_sparse:
            gradient.masked_fill_(~is_finite, 0)
    stepper.step()


def _not_finite(step: CheckedStep, algorithm: Learner) -> NotFinite:
    when = f"became NaN or infinite at frame {algorithm.clock.frames:,}"
    names = ", ".join(repr(name) for name, term in step.terms.items() if not term.isfinite().all())
    if names or step.gradient_norms.norm().isfinite():
        return NotFinite(
            f"The loss term {names or 'sum'} {when}; nothing was learned from it. "
            "Try a lower lr, or normalize_observations and normalize_rewards."
        )
    worst = step.parameters[int(step.gradient_norms.nan_to_num(math.inf, math.inf).argmax())]
    name = next((name for name, each in cast(nn.Module, algorithm).named_parameters() if each is worst), "a parameter")
    return NotFinite(
        f"The gradient of {name} {when}, though the loss is finite; nothing was learned from it. "
        "Look for a square root, logarithm or norm at 0."
    )
