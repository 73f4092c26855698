"""What `optimize`, `record`, `now` and noise do while an update is traced: the same, on tensors alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from lightrl.aliases import Settings
from lightrl.config.schedules import Rate
from lightrl.fast.graphs import Untraceable, unrecorded
from lightrl.fast.updates import NEGLIGIBLE, is_hooked
from lightrl.optim.loss import Loss
from lightrl.optim.updater import CheckedStep, Learner, record_step

_ADAMS = ("exp_avg", "exp_avg_sq")
_MOMENTS: dict[type, Sequence[str]] = {Adam: _ADAMS, AdamW: _ADAMS, RMSprop: ("square_avg",)}


class Tracer:
    """Stands in for an algorithm's `updater`, `_records` and `now`.

    Attributes:
        scalars: inputs of the graph, each with the function that gives its value.
        draws: inputs of the graph, each with the function that draws it.
        stepped: the optimisers that took a step, by index.
        findings: for each step, what the graph writes of it. That keeps the first that is not finite.
        written: the tensors that hold those, and the totals.
        names, totals: what was recorded, and the [len(names), 2] sums and counts that the graph adds to.
    """

    graphs = None  # so a `run_update` within the step joins its graph

    def __init__(
        self,
        device: torch.device,
        optimizers: Sequence[Optimizer],
        now: Callable[[Rate], float],
        before_step: Callable[[Optimizer, Sequence[Tensor]], None],
    ) -> None:
        self.device, self._optimizers, self._now, self._before_step = device, optimizers, now, before_step
        self.scalars: dict[object, tuple[Tensor, Callable[[], float]]] = {}
        self.draws: list[tuple[Tensor, Callable[[Tensor], Tensor]]] = []
        self.stepped: dict[int, Optimizer] = {}
        self.findings: list[CheckedStep] = []
        self.written: list[Tensor] = []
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

    def drawn(self, draw: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        with unrecorded():
            self.draws.append((draw(like.detach()).contiguous(), draw))
        return self.draws[-1][0]

    def add(self, name: str, values: Tensor | float, weight: Tensor | None = None) -> None:
        """In place of a `MetricAccumulator`'s."""
        values = values.detach() if isinstance(values, Tensor) else torch.full((), values, device=self.device)
        values = values.flatten().float()
        counted = torch.ones_like(values) if weight is None else (weight.flatten() > 0).float()
        self.names.append(name)
        self._sums += (values * counted).sum(), counted.sum()

    def finish(self) -> None:
        with unrecorded():
            self.totals = torch.zeros(len(self.names), 2, dtype=torch.float64, device=self.device)
        self.written.append(self.totals)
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
            self._before_step(optimizer, [each for each, *_ in moved])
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
        with unrecorded():
            kept = torch.zeros_like(now)
            terms = dict(zip(loss.terms, kept[1:], strict=False))
            self.findings.append(CheckedStep(kept[0], terms, parameters, kept[1 + len(terms) :]))
        kept.copy_(now.where(kept[0].isfinite(), kept))
        self.written.append(kept)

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
        mean, square = _decayed(state["exp_avg"], grad, first), _decayed(state["exp_avg_sq"], grad * grad, second)
        spread = (square * self._correction(second, count, id(group))).sqrt() + group["eps"]
        weights = weights - rate * self._correction(first, count, id(group)) * mean / spread
        return [(parameter, weights), (state["exp_avg"], mean), (state["exp_avg_sq"], square), *counted]

    def _correction(self, decay: float, count: Tensor, group: int) -> Tensor:
        """Adam's, for a moment that began at zero. In a CPU's graph its power would be taken anew for each weight."""
        if not count.is_cpu:
            return (1 / (1 - decay ** (count.double() + 1))).float()
        with unrecorded():
            view = count.numpy()
        return self._scalar((decay, group, float(view)), lambda: 1 / (1 - decay ** (float(view) + 1)))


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
