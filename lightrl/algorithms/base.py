"""What the Engine asks of every method, and the bookkeeping that they all share."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightrl._compat import OldNames
from lightrl.algorithms.hooks import Hooks
from lightrl.collect.source import Setup, Source
from lightrl.config import serialization, trust
from lightrl.config.configurable import Configurable
from lightrl.config.schedules import Rate, schedules_in, value_at
from lightrl.envs.factory import Env
from lightrl.envs.layers import statistics_notices
from lightrl.envs.spaces import Spaces
from lightrl.errors import NotFinite, UsageError
from lightrl.functional import weighted_mean
from lightrl.networks.modes import FrozenParts
from lightrl.optim.metrics import MetricAccumulator
from lightrl.optim.schedulers import Schedulers, schedulers_in
from lightrl.optim.stepping import SWEEP_EVERY, gradient_norm, optimizers_in, sweep_moments, take_step
from lightrl.runtime import notes
from lightrl.runtime.clock import Clock
from lightrl.runtime.seeding import borrowed_globals
from lightrl.storage import checkpoint as stored
from lightrl.storage import layout
from lightrl.storage.replay_files import SavedInParts


@dataclass
class Loss:
    """Attributes:
    terms: summed and minimised, and each logged as `loss/<name>`. A term is a scalar, or a [B, T] tensor that is
        averaged over the steps that count.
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


class Algorithm(Configurable, Hooks, OldNames, LightningModule):
    """A LightningModule fed by a stream of TensorDict batches. One Trainer step is one batch and all its updates."""

    # What an Engine uses where it is not told otherwise.
    default_frames: ClassVar[int] = 100_000
    default_num_envs: ClassVar[int] = 8
    default_workers: ClassVar[int] = 0
    default_asynchronous: ClassVar[bool] = False  # given that there are workers

    __repr__ = LightningModule.__repr__  # the networks, not the settings

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.clock = Clock()
        self.spaces: Spaces | None = None
        self.frozen_as_built = FrozenParts()
        self.schedulers = Schedulers()
        self._records = MetricAccumulator()
        self._steps_through_lightning = True  # the Engine clears this when nothing there would act on a step
        self._detached_optimizers: list[Optimizer] = []

    def task(self, env: Any) -> Any:
        """The `Task` that the Engine's `env` argument names."""
        return Env.of(env)

    def infer_spaces(self, env: Any) -> tuple[Any, int | None]:
        """What `build` is to be given, and the number of environments if `env` makes that many whatever it is asked."""
        with borrowed_globals(0), closing(env.make(1, like=self.spaces)) as envs:
            envs.reset(0)
            for notice in statistics_notices(envs.layers()):
                notes.warn(notice, notice)
            return envs.spaces, envs.num_envs if envs.size_is_fixed else None

    def choose_budget(self, frames: int | None, *, resuming: bool) -> int:
        """From the Engine's `frames`."""
        return frames or (self.clock.budget if resuming else self.default_frames)

    def build(self, spaces: Spaces) -> None:
        """Makes the networks. Called once, before any checkpoint is restored."""
        raise NotImplementedError

    def make_source(self, setup: Setup) -> Source:
        raise NotImplementedError

    def update(self, batch: TensorDict) -> None:
        """Learns from one batch."""
        raise NotImplementedError

    def evaluate(self, env: Any, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> dict[str, Any]:
        raise NotImplementedError

    def score(self, results: dict[str, Any]) -> float:
        """The number by which the best evaluation is chosen: the higher, the better."""
        return results["return_mean"]

    def describe_spaces(self) -> str:
        return str(self.spaces)

    def begin_run(self, setup: Setup) -> list[str]:
        """Readies whatever lasts for one run, or refuses the setup. Returns anything the user should be told."""
        return []

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of these settings whose effect a checkpoint would overwrite, and so cannot change on resuming."""
        return {}

    def why_cpu_only(self, workers: int) -> str | None:
        return None

    def why_not_mps(self) -> str | None:
        return None

    def idle_settings(self) -> dict[str, str]:
        """Those that have no effect, given the others and the spaces. Each reason follows the words "has no effect"."""
        return {}

    def saved_replay(self) -> SavedInParts | None:
        """State too large for a checkpoint. It is saved beside it, and read only to resume."""
        return None

    def now(self, rate: Rate) -> float:
        """The present value of a number or a schedule."""
        return value_at(rate, self.clock.progress)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        """The settings that are annotated as a `Rate` and that are schedules."""
        return schedules_in(self, self.settings)

    def record(self, name: str, values: Tensor | float, weight: Tensor | None = None) -> None:
        """Logs the mean of `values` over each logging interval, leaving out steps whose `weight` is 0.

        It is cheaper than `self.log`, and works in workers.
        """
        self._records.add(name, values, weight)

    def optimize(
        self, loss: Loss, batch: TensorDict, optimizer: int = 0, *, max_grad_norm: float | None = None
    ) -> None:
        """One step of the optimiser with this index, on the sum of the terms. Only its own parameters get gradients."""
        total = loss.total(weight := batch.get("weight", None))
        stepper = self.all_optimizers()[optimizer]
        self.schedulers.before_update(stepper)
        parameters = []
        for group in stepper.param_groups:
            parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
            if "rate" in group and "initial_lr" not in group:  # which a scheduler leaves
                group["lr"] = self.now(getattr(self, group["rate"]))
        for parameter in parameters:
            parameter.grad = None
        if self._trainer is not None and self._steps_through_lightning:
            self.manual_backward(total, inputs=parameters)
            stepper = self._trainer.strategy._lightning_optimizers[optimizer]  # type: ignore[assignment]
        else:
            total.backward(inputs=parameters)
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm = gradient_norm(gradients)
        if not math.isfinite(total.item() + norm):
            raise self._not_finite(loss, total, parameters)
        for name, term in loss.terms.items():
            self.record(f"loss/{name}", term, weight if term.ndim else None)
        if max_grad_norm is not None:
            self.record("grad_norm", norm)
            if norm > max_grad_norm:
                torch._foreach_mul_(gradients, max_grad_norm / (norm + 1e-6))
        take_step(stepper)
        if optimizer == 0 and self.clock.updates % SWEEP_EVERY == 0:
            sweep_moments(self.all_optimizers())
        self.clock.updates += optimizer == 0

    def _not_finite(self, loss: Loss, total: Tensor, parameters: list[Any]) -> NotFinite:
        when = f"became NaN or infinite at frame {self.clock.frames:,}"
        if not total.isfinite():
            names = ", ".join(repr(name) for name, term in loss.terms.items() if not term.isfinite().all()) or "sum"
            return NotFinite(
                f"The loss term {names} {when}; the step was not taken. "
                "Try a lower lr, or normalize_observations and normalize_rewards."
            )
        sizes = {
            each: each.grad.abs().nan_to_num(math.inf, math.inf).max() for each in parameters if each.grad is not None
        }
        worst = max(sizes, key=sizes.__getitem__)
        name = next((name for name, each in self.named_parameters() if each is worst), "a parameter")
        return NotFinite(
            f"The gradient of {name} {when}, though the loss is finite; the step was not taken. "
            "Look for a square root, logarithm or norm at 0."
        )

    def all_optimizers(self) -> Sequence[Optimizer]:
        """The Trainer's; or, in a worker or a plain loop, those that `configure_optimizers` makes on first use."""
        if self._trainer is not None:
            return self._trainer.optimizers
        if not self._detached_optimizers:
            configured = self.configure_optimizers()
            self._detached_optimizers, self.schedulers = (
                optimizers_in(configured),
                Schedulers(schedulers_in(configured)),
            )
        return self._detached_optimizers

    def take_records(self) -> dict[str, tuple[float, int]]:
        """The sum and count of each recorded value since the last call."""
        return self._records.take()

    def ensure_built(self, spaces: Spaces) -> None:
        """Builds for these spaces, or keeps the weights if it already was."""
        if self.spaces is None:
            self.build(spaces)
            self.spaces, self.frozen_as_built = spaces, FrozenParts.of(self)
        elif difference := self.spaces.difference(spaces):
            name = type(self).__name__
            raise UsageError(f"This {name} was built for other spaces: {difference}. Make a new {name}.")

    def training_step(self, batch: TensorDict, batch_idx: int) -> Any:
        self.update(batch)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return self.to_learner(batch)

    def to_learner(self, batch: TensorDict) -> TensorDict:
        """From the CPU to this module's device. A copy to a GPU is pinned, and overlaps with the work queued there."""
        if self.device.type == "cuda":
            return batch.apply(lambda leaf: leaf.contiguous().pin_memory()).to(self.device, non_blocking=True)
        return batch if self.device.type == "cpu" else batch.to(self.device)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], map_location: Any = None, **changes: Any
    ) -> Self:
        """The trained algorithm, from a checkpoint or a run folder. `changes` replace stored settings."""
        checkpoint, notices = stored.read_newest_whole(layout.find_checkpoint(checkpoint_path))
        for notice in notices:
            warnings.warn(notice, stacklevel=2)
        changes.pop("weights_only", None)  # Lightning's argument; we never load any other way
        qualified = checkpoint.algorithm["$class"]
        name = qualified.rpartition(":")[2].rpartition(".")[2]
        with trust.distrusting(layout.run_folder_of(checkpoint.path) or checkpoint.path):
            kind = cls if cls.__name__ == name else serialization.find(qualified)
            settings = serialization.decode(checkpoint.algorithm["settings"])
        if isinstance(kind, serialization.Missing):
            kind()
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise UsageError(f"{checkpoint_path} names {qualified}, which is not an algorithm.")
        if not issubclass(kind, cls) and not issubclass(cls, kind):
            raise UsageError(
                f"{checkpoint_path} holds a {name}, not a {cls.__name__}. Use {name}.load_from_checkpoint."
            )
        algorithm: Any = (kind if issubclass(kind, cls) else cls)(**settings | changes)
        algorithm.restore(checkpoint)
        return algorithm.to(map_location) if isinstance(map_location, str | torch.device) else algorithm

    def restore(self, checkpoint: stored.Checkpoint) -> None:
        """Takes the stored weights and clock. If need be it builds first, and freezes what was frozen."""
        is_new = self.spaces is None
        self.take_weights(Spaces.from_plain(checkpoint.spaces), checkpoint.weights)
        if is_new and checkpoint.frozen:
            self.frozen_as_built.changed(checkpoint.frozen["now"]).apply(self)
        self.clock = Clock(**checkpoint.clock)
        self.on_load_checkpoint(checkpoint.lightning)

    def take_weights(self, spaces: Spaces, state_dict: dict[str, Any]) -> None:
        with borrowed_globals(0):  # loading a policy in the middle of a run must not change the run
            self.ensure_built(spaces)
        try:
            self.load_state_dict(state_dict)
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip()[:200]
            raise UsageError(
                f"The stored weights do not fit these settings; keep the run's own network. {detail}"
            ) from error
