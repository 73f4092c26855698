"""What `optimize`, `record` and `now` do while an update is traced: the same, on tensors alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from lightrl.aliases import Settings
from lightrl.config.schedules import Rate
from lightrl.errors import Untraceable
from lightrl.fast.graphs import unrecorded
from lightrl.fast.traces import Trace
from lightrl.fast.updates import NEGLIGIBLE, is_hooked
from lightrl.optim.loss import Loss
from lightrl.optim.updater import CheckedStep, Learner, record_step

_ADAMS = ("exp_avg", "exp_avg_sq")
_MOMENTS: dict[type, Sequence[str]] = {Adam: _ADAMS, AdamW: _ADAMS, RMSprop: ("square_avg",)}


class Tracer:
    """Stands in for an algorithm's `updater`, `_records` and `now`.

    Attributes:
        scalars: inputs of the graph, each with the function that gives its value.
        stepped: the optimisers that took a step, by index.
        findings: for each step, what the graph writes of it. That keeps the first that is not finite.
        names, totals: what was recorded, and the [len(names), 2] sums and counts that the graph adds to.
    """

    graphs = None  # so a `run_update` within the step joins its graph

    def __init__(self, trace: Trace, optimizers: Sequence[Optimizer], now: Callable[[Rate], float]) -> None:
        self.device, self._zeros, self._reads = trace.device, trace.zeros, trace.reads
        self._optimizers, self._now = optimizers, now
        self.scalars: dict[object, tuple[Tensor, Callable[[], float]]] = {}
        self.stepped: dict[int, Optimizer] = {}
        self.findings: list[CheckedStep] = []
        self.names: list[str] = []
        self._sums: list[Tensor] = []

    def now(self, rate: Rate) -> Tensor | float:
        """A schedule's value is a copy, which the caller may write to."""
        return self._scalar(id(rate), lambda: self._now(rate)).clone() if callable(rate) else rate

    def _scalar(self, key: object, value: Callable[[], float]) -> Tensor:
        if key not in self.scalars:
            with unrecorded():
                self.scalars[key] = torch.tensor(float(value()), device=self.device), value
        return self.scalars[key][0]

    def add(self, name: str, values: Tensor | float, weight: Tensor | None = None) -> None:
        """In place of a `MetricAccumulator`'s."""
        values = values.detach() if isinstance(values, Tensor) else torch.full((), values, device=self.device)
        values = values.flatten().float()
        counted = torch.ones_like(values) if weight is None else (weight.flatten() > 0).float()
        self.names.append(name)
        self._sums += (values * counted).sum(), counted.sum()

    def finish(self) -> None:
        self.totals = self._zeros(len(self.names), 2, dtype=torch.float64)
        if self._sums:
            self.totals.add_(torch.stack(self._sums).view(-1, 2))

    def step(
        self,
        algorithm: Learner,
        loss: Loss,
        weight: Tensor | None,
        index: int,
        max_grad_norm: float | None,
        lr_scale: Tensor | None = None,
    ) -> None:
        if index in self.stepped:
            raise Untraceable("it steps one optimiser twice")
        optimizer = self.stepped[index] = self._optimizers[index]
        total = loss.total(weight)
        members = [(each, group) for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        found = torch.autograd.grad(total, [each for each, _ in members], allow_unused=True)
        moved = [(*member, grad) for member, grad in zip(members, found, strict=True) if grad is not None]
        with unrecorded():
            for parameter, group, _ in moved:
                _prepare_state(optimizer, group, parameter)
            self._reads.add_optimizer(optimizer, [each for each, *_ in moved])
        with torch.no_grad():
            squares = [grad.square().sum() for *_, grad in moved]
            norm = sum(squares, torch.zeros_like(total)).sqrt()
            is_finite = (total + norm).isfinite()
            self._keep_first_failure(loss, [each for each, *_ in moved], total + norm, squares)
            scale = 1.0 if max_grad_norm is None else (max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
            for parameter, group, grad in moved:
                for tensor, value in self._new_values(optimizer, group, parameter, grad * scale, lr_scale):
                    tensor.copy_(value.where(is_finite, tensor))
        record_step(algorithm, loss, weight, None if max_grad_norm is None else norm)

    def _keep_first_failure(self, loss: Loss, parameters: list[Tensor], checked: Tensor, squares: list[Tensor]) -> None:
        now = torch.stack([checked, *(term.sum() for term in loss.terms.values()), *squares]).float()
        kept = self._zeros(len(now), dtype=now.dtype)
        with unrecorded():
            terms = dict(zip(loss.terms, kept[1:], strict=False))
            self.findings.append(CheckedStep(kept[0], terms, parameters, kept[1 + len(terms) :]))
        kept.copy_(now.where(kept[0].isfinite(), kept))

    def _new_values(
        self, optimizer: Optimizer, group: Settings, parameter: Tensor, grad: Tensor, lr_scale: Tensor | None
    ) -> list[tuple[Tensor, Tensor]]:
        """The parameter and each tensor of its state, with what a step of torch's optimiser makes of it."""
        state = optimizer.state[parameter]
        rate, count, weights = self._scalar(("lr", id(group)), lambda: group["lr"]), state["step"], parameter
        rate = rate if lr_scale is None else rate * lr_scale
        if group["weight_decay"] and group.get("decoupled_weight_decay"):
            weights = parameter * (1 - rate * group["weight_decay"])
        elif group["weight_decay"]:
            grad = grad + group["weight_decay"] * parameter
        counted = [(count, count + 1)] if count.device == grad.device else []
        if type(optimizer) is RMSprop:
            square = _decayed(state["square_avg"], grad * grad, group["alpha"])
            weights = weights - rate * grad / (square.sqrt() + group["eps"])
            return [(parameter, weights), (state["square_avg"], square), *counted]
        if not counted:
            raise Untraceable("its Adam counts steps on the host; make it with fused=True")
        first, second = group["betas"]
        step_size, correction = rate * _correction(first, count), _correction(second, count)
        mean, square = _decayed(state["exp_avg"], grad, first), _decayed(state["exp_avg_sq"], grad * grad, second)
        weights = weights - step_size * mean / ((square * correction).sqrt() + group["eps"])
        return [(parameter, weights), (state["exp_avg"], mean), (state["exp_avg_sq"], square), *counted]


def _correction(decay: float, count: Tensor) -> Tensor:
    """Adam's, for a moment that began at zero."""
    return (1 / (1 - decay ** (count.double() + 1))).float()


def _prepare_state(optimizer: Optimizer, group: Settings, parameter: Tensor) -> None:
    """Refuses an optimiser that is not restated here. Makes the state that torch would make on its first step."""
    is_unusual = any(group.get(name) for name in ("amsgrad", "maximize", "centered", "momentum"))
    if type(optimizer) not in _MOMENTS or is_unusual or is_hooked(optimizer):
        raise Untraceable("only torch's plain Adam, AdamW and RMSprop, without hooks, are compiled")
    if not (state := optimizer.state[parameter]):
        state["step"] = torch.zeros((), device=parameter.device if group.get("fused") or group["capturable"] else "cpu")
        state.update({name: torch.zeros_like(parameter) for name in _MOMENTS[type(optimizer)]})


def _decayed(average: Tensor, value: Tensor, decay: float) -> Tensor:
    """An idle unit's moments would decay into denormal numbers, which are slow."""
    average = decay * average + (1 - decay) * value
    return average.where(average.abs() > NEGLIGIBLE, 0.0)
