"""What the Engine asks of every method, and the bookkeeping that they all share."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from textwrap import shorten
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightrl.algorithms.capabilities import Capabilities, methods_that_fit
from lightrl.algorithms.hooks import Hooks
from lightrl.algorithms.problems import Problem
from lightrl.algorithms.stored_weights import restore
from lightrl.aliases import Results, Settings
from lightrl.collect.episodes import Episode
from lightrl.collect.evaluation import evaluate_policy
from lightrl.collect.source import Setup, Source
from lightrl.config import serialization, trust, user_code
from lightrl.config.configurable import Configurable, ShortHelp
from lightrl.config.schedules import Rate, schedules_in, value_at
from lightrl.envs import simulators
from lightrl.envs.actions import walk
from lightrl.envs.spaces import MASK_KEY, Spaces, is_under
from lightrl.errors import UsageError, suggest
from lightrl.fast import switch
from lightrl.fast.batches import Minibatches
from lightrl.networks.architecture import Architecture
from lightrl.networks.autoencoders import FrozenCodes
from lightrl.networks.memory import TensorBudget
from lightrl.networks.modes import FrozenParts
from lightrl.networks.trunk import PolicyInput
from lightrl.optim.loss import Loss, require_loss
from lightrl.optim.metrics import MetricAccumulator
from lightrl.optim.optimizers import Optimization
from lightrl.optim.updater import Updater
from lightrl.policies.base import Policy
from lightrl.rewards.pipeline import predictors_in
from lightrl.runtime.clock import Clock
from lightrl.runtime.devices import batch_to
from lightrl.storage import checkpoint as stored
from lightrl.storage import layout
from lightrl.storage.replay_files import SavedInParts

_SET_OFTEN = ("_current_fx_name", "_frames_learned", "_was_trained")
_HOW_TO_TRAIN = "Engine(frames=...).fit(algorithm, env) builds and trains it."


class Algorithm(Configurable, Hooks, LightningModule, metaclass=ShortHelp):
    """A LightningModule fed by a stream of TensorDict batches."""

    capabilities: ClassVar[Capabilities] = Capabilities()
    # What an Engine uses where it is not told otherwise.
    default_frames: ClassVar[int] = 100_000
    default_num_envs: ClassVar[int] = 8
    default_workers: ClassVar[int] = 0
    default_asynchronous: ClassVar[bool] = False  # given that there are workers

    _instance_settings: ClassVar[tuple[str, ...]] = ()  # those that take an object, or the name of its class
    _fixed_at_start: ClassVar[set[str]] = set()  # the class's own settings that are `fixed`
    _stays_on_or_off: ClassVar[set[str]] = set()  # these may change on resuming, but not to or from None

    # A method that acts has these two.
    architecture: Architecture
    policy: Policy
    # One with a critic may have this.
    privileged_keys: Sequence[str] = ()
    starts_trained = False  # whether the run took its first weights from another

    __repr__ = LightningModule.__repr__  # the networks, not the settings

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.clock = Clock()
        self.spaces: Spaces | None = None
        self.frozen_as_built = FrozenParts()
        self.updater = Updater()
        self._first_given = list(self._given)  # a resumed run may be given every setting
        self._optimization = Optimization()
        self._records = MetricAccumulator()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if vars(self).get("spaces") is None and name in ("policy", "critic", "critics"):
                raise AttributeError(f"{type(self).__name__} has no {name} yet. {_HOW_TO_TRAIN}") from None
            raise error from None

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *type.__dir__(type(self))})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SET_OFTEN:  # a module's own checks are slow
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    # What a method defines.

    def build(self, spaces: Spaces) -> None:
        """Makes the networks. Called once, before any checkpoint is restored."""
        raise NotImplementedError

    def make_source(self, setup: Setup) -> Source:
        raise NotImplementedError

    def update(self, batch: TensorDict) -> None:
        """Learns from one batch."""
        raise NotImplementedError

    def evaluate(self, env: Any, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
        return evaluate_policy(self.policy, env, episodes, seed, greedy=greedy, max_steps=max_steps)

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        """What a recording keeps of these [B, T] steps, such as `value` and `probs`, from the policy's features."""
        return self.policy.probabilities(features, inputs.mask)

    # What a method calls.

    def now(self, rate: Rate) -> float:
        """The present value of a number or a schedule. In a compiled update a schedule's is a tensor."""
        return value_at(rate, self.clock.progress)

    def record(self, name: str, values: Tensor | float, weight: Tensor | None = None) -> None:
        """Logs the mean of `values` over each logging interval, leaving out steps whose `weight` is 0.

        It is cheaper than `self.log`, and works in workers.
        """
        self._records.add(name, values, weight)

    def make_optimizer(self, actor: Iterable[Tensor] = (), critic: Iterable[Tensor] = ()) -> Optimizer:
        """The kind that the settings name, which follows `lr` for the `actor`'s parameters and any `critic_lr`."""
        rates = (list(actor), "lr"), (list(critic), "lr" if getattr(self, "critic_lr", None) is None else "critic_lr")
        predictors, groups = set(predictors_in(self)), []
        for parameters, name in rates:
            if some := [each for each in parameters if each not in predictors]:
                groups.append({"params": some, "rate": name, "lr": self.now(getattr(self, name))})
        return self._optimization.make(groups)

    def optimize(
        self,
        loss: Loss,
        batch: TensorDict,
        optimizer: int = 0,
        *,
        max_grad_norm: float | None = None,
        lr_scale: Tensor | None = None,
    ) -> None:
        """One step of the optimiser with this index, on the sum of the terms. Only its own parameters get gradients.

        `lr_scale` is a tensor of one number, by which this step's rates are multiplied.
        """
        self.updater.step(self, require_loss(loss), batch.get("weight", None), optimizer, max_grad_norm, lr_scale)

    def run_update(self, step: Callable[[TensorDict], Any], batch: TensorDict | Iterator[TensorDict]) -> Any:
        """Returns `step(batch)`, which a run that compiles takes as one graph.

        `step` is a method of this algorithm that calls `optimize`, and returns a tensor or None. Given an iterator of
        batches, it is called for each, until it returns True.
        """
        if self.spaces is None:
            raise UsageError(f"{type(self).__name__} has no networks yet. {_HOW_TO_TRAIN}")
        graphs = self.updater.graphs
        if not hasattr(batch, "__next__"):
            if graphs is not None and (graph := graphs.find(step, batch)) is not None:
                return graph.step()
            switch.break_seal()
            return step(batch)
        if graphs is not None and type(batch) is Minibatches and not batch.begun:
            return graphs.run_tables(step, batch)
        for each in batch:
            if self.run_update(step, each) is True:
                break
        return None

    # What the Engine asks.

    def expected_updates(self, setup: Setup) -> float:
        """About how many the whole run takes, by which `compile="auto"` decides."""
        return 0

    def _take_cycles(self, source: Source, frames: float) -> list[Episode]:
        """Collects and learns from up to so many frames by itself, if that is faster. Returns the episodes."""
        return []

    @property
    def problem(self) -> Problem:
        return Problem(self)

    @property
    def _acts(self) -> bool:
        return isinstance(vars(self).get("architecture"), Architecture)

    def _as_read(self, spaces: Spaces, *, whole: bool = False) -> Spaces:
        """With the settings that bear on them."""
        keys = () if whole else tuple(self.privileged_keys)
        paths = [".".join(map(str, path)) for path, _ in walk(spaces.observation)]
        for key in keys:
            if not any(is_under(path, (key,)) for path in paths):
                known = suggest(key, paths) if any(paths) else "Make the observation a Dict."
                raise UsageError(f"privileged_keys names {key!r}, which the observation does not have. {known}")
        if keys and all(is_under(path, (*keys, MASK_KEY)) for path in paths):
            raise UsageError("privileged_keys leaves the policy nothing to see. Name fewer.")
        return replace(spaces, limits=self.architecture.limits, privileged_keys=keys)

    def ensure_built(self, spaces: Spaces) -> None:
        """Builds for these spaces, or keeps the weights if it already was."""
        name = type(self).__name__
        if self._acts:
            spaces = self._as_read(spaces)
            if reason := self.capabilities.why_not_spaces(spaces):
                fitting = ", ".join(methods_that_fit(spaces))
                raise UsageError(f"{name} {reason} These fit the environment as it is: {fitting}.")
            self.architecture.require_memory(spaces)
            self.architecture.settle_activation(spaces)
        if self.spaces is None:
            with TensorBudget(f"The networks of {shorten(Configurable.__repr__(self), 200)}"):
                self._build(spaces)
            self.spaces, self.frozen_as_built = spaces, FrozenParts.of(self)
        elif difference := self.spaces.difference(spaces):
            raise UsageError(f"This {name} was built for other spaces: {difference}. Make a new {name}.")

    def _build(self, spaces: Spaces) -> None:
        """The networks, with any that a family adds to each of its methods."""
        self.build(spaces)

    def begin_run(self, setup: Setup) -> list[str]:
        """Readies whatever lasts for one run, or refuses the setup. Returns anything the user should be told."""
        notices = self.architecture.notices(self.policy.spaces, is_atari=setup.env.is_atari) if self._acts else []
        if (there := simulators.device_in_use()) is not None and there != setup.learner_device:
            notices.append(
                f"The simulator is on {there}, and the learner is not. Set accelerator to keep batches there."
            )
        return notices + self._optimization.try_out()

    def unused_settings(self) -> dict[str, str]:
        """Those that have no effect, given the others and the spaces. Each reason follows the words "has no effect"."""
        return self.architecture.unused_settings(self.spaces) if self._acts and self.spaces else {}

    def schedules(self) -> dict[str, Callable[[float], float]]:
        """The settings that are annotated as a `Rate` and that are schedules."""
        return schedules_in(self, self.settings)

    def saved_replay(self) -> SavedInParts | None:
        """State too large for a checkpoint. It is saved beside it, and read only to resume."""
        return None

    def take_records(self) -> dict[str, tuple[float, int]]:
        """The sum and count of each recorded value since the last call."""
        if self.updater.graphs is not None:
            self.updater.graphs.flush_records()
        return self._records.take()

    # Lightning's side.

    def on_train_start(self) -> None:
        if any(isinstance(each, FrozenCodes) and not each.trained for each in self.modules()):
            raise UsageError(
                "The encoder's VAE is untrained. Fit it or load it before as_encoder(), or add the callback "
                "lightrl.experiments.TrainEncoder."
            )

    def training_step(self, batch: TensorDict, batch_idx: int) -> None:
        self.update(batch)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return batch_to(batch, self.device)

    # Loading.

    @classmethod
    def _load_named(cls, settings: Settings) -> Settings:
        makers = ("core", "encoder", "optimizer", "activation") if "architecture" in cls._parts else ()
        return user_code.load_parts(settings, makers, cls._instance_settings)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], map_location: object = None, **changes: Any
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
            if isinstance(kind, type) and issubclass(kind, Algorithm):
                settings = cls._load_named(kind._load_named(settings))
        if isinstance(kind, serialization.Missing):
            kind()
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise UsageError(f"{checkpoint_path} names {qualified}, which is not an algorithm.")
        if not issubclass(kind, cls) and not issubclass(cls, kind):
            raise UsageError(
                f"{checkpoint_path} holds a {name}, not a {cls.__name__}. Use {name}.load_from_checkpoint."
            )
        algorithm: Any = (kind if issubclass(kind, cls) else cls)(**settings | changes)
        restore(algorithm, checkpoint)
        return algorithm.to(map_location) if isinstance(map_location, str | torch.device) else algorithm
