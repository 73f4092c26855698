"""What the Engine asks of every method, and the bookkeeping that they all share."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from textwrap import shorten
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.algorithms.capabilities import Capabilities, methods_that_fit
from lightrl.algorithms.hooks import Hooks
from lightrl.algorithms.stored_weights import match_modules
from lightrl.collect.evaluation import evaluate_policy
from lightrl.collect.source import Setup, Source
from lightrl.config import serialization, trust, user_code
from lightrl.config.configurable import Configurable
from lightrl.config.schedules import Rate, schedules_in, value_at
from lightrl.envs import simulators
from lightrl.envs.actions import walk
from lightrl.envs.factory import Env
from lightrl.envs.layers import statistics_notices
from lightrl.envs.spaces import MASK_KEY, Spaces, is_under
from lightrl.errors import UsageError, suggest
from lightrl.exploration.strategies import RND, CorrelatedNoise, beside_sampling
from lightrl.networks.architecture import Architecture
from lightrl.networks.autoencoders import FrozenCodes
from lightrl.networks.layers import FirstFeatures
from lightrl.networks.memory import TensorBudget
from lightrl.networks.modes import FrozenParts
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.optim.loss import Loss
from lightrl.optim.metrics import MetricAccumulator
from lightrl.optim.optimizers import Optimization
from lightrl.optim.updater import NOVELTY_OPTIMIZER, Updater
from lightrl.policies.base import Policy
from lightrl.rewards.novelty import Novelty
from lightrl.rewards.pipeline import RewardPipeline, predictors_in
from lightrl.runtime import notes, tracing
from lightrl.runtime.clock import Clock
from lightrl.runtime.seeding import fork_rng
from lightrl.storage import checkpoint as stored
from lightrl.storage import layout
from lightrl.storage.replay_files import SavedInParts

_HOW_TO_TRAIN = "Engine(frames=...).fit(algorithm, env) builds and trains it."


class Algorithm(Configurable, Hooks, LightningModule):
    """A LightningModule fed by a stream of TensorDict batches. One Trainer step is one batch and all its updates."""

    capabilities: ClassVar[Capabilities] = Capabilities()
    # What an Engine uses where it is not told otherwise.
    default_frames: ClassVar[int] = 100_000
    default_num_envs: ClassVar[int] = 8
    default_workers: ClassVar[int] = 0
    default_asynchronous: ClassVar[bool] = False  # given that there are workers

    _instance_settings: ClassVar[tuple[str, ...]] = ()  # those that take an object, or the name of its class

    # A method that acts has these two.
    architecture: Architecture
    policy: Policy
    # One with a critic may have these.
    privileged_keys: tuple[str, ...] = ()
    privileged_trunk: Trunk
    # One that learns from rewards by gradients has these.
    reward_pipeline: RewardPipeline
    _novelty_lr: Rate | None = None  # with one, rollouts get `next.novelty`
    _rnd: RND | None = None  # whose bonus joins the rewards
    _correlated_noise: CorrelatedNoise | None = None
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it around every hook, and a module's own checks are slow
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

    def evaluate(self, env: Any, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> dict[str, Any]:
        return evaluate_policy(self.policy, env, episodes, seed, greedy=greedy, max_steps=max_steps)

    def score(self, results: dict[str, Any]) -> float:
        """The number by which the best evaluation is chosen: the higher, the better."""
        return results["return_mean"]

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        """What a recording keeps of these [B, T] steps, such as `value` and `probs`, from the policy's features."""
        return self.policy.probabilities(features, inputs.mask)

    # What a method calls.

    def now(self, rate: Rate) -> float:
        """The present value of a number or a schedule. In a compiled update a schedule's is a tensor."""
        if (tracer := tracing.current.tracer) and callable(rate):
            return tracer.scalar(rate, lambda: value_at(rate, self.clock.progress))  # type: ignore[return-value]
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
        weight = batch.get("weight", None)
        self.updater.step(self, loss, weight, optimizer, max_grad_norm, lr_scale)
        if optimizer == 0 and self._novelty_lr is not None and (novelty := self.reward_pipeline.novelty) is not None:
            error = novelty.error(PolicyInput.of(batch["next"]))
            self.updater.step(self, Loss({"rnd": error}), weight, NOVELTY_OPTIMIZER, None)

    def add_privileged_trunk(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> tuple[nn.Module, int]:
        """Returns the head for the policy, and the number of features that critics get.

        With `privileged_keys` their features follow the policy's, and the head is made blind to them.
        """
        if not spaces.privileged:
            return head, trunk.size
        self.privileged_trunk = Trunk(spaces, self.architecture, privileged=True)
        return FirstFeatures(head, trunk.size), trunk.size + self.privileged_trunk.size

    def with_privileged(self, features: Tensor, steps: Any) -> Tensor:
        """The policy's [B, T, _] features of a batch or a `PolicyInput`, followed by those of its privileged keys."""
        if not self.privileged_keys:
            return features
        return self.privileged_trunk.join(features, steps if isinstance(steps, PolicyInput) else PolicyInput.of(steps))

    def track_observations(self, rollout: TensorDict) -> None:
        """Moves the moments of `normalize_observations`."""
        self.policy.trunk.scaler.track(rollout)
        if self.privileged_keys:
            self.privileged_trunk.scaler.track(rollout)

    def run_update(self, step: Callable[[TensorDict], Any], batch: TensorDict) -> Any:
        """Returns `step(batch)`, which a run that compiles takes as one graph.

        `step` is a method of this algorithm that calls `optimize`, and returns a tensor or None.
        """
        if self.spaces is None:
            raise UsageError(f"{type(self).__name__} has no networks yet. {_HOW_TO_TRAIN}")
        return step(batch) if self.updater.graphs is None else self.updater.graphs.run(step, batch)

    def _explore_by(self, exploration: Any) -> None:
        if exploration is not None:
            self._rnd, self._correlated_noise = beside_sampling(exploration, type(self).__name__)
            self._novelty_lr = None if self._rnd is None else self._rnd.lr

    @property
    def _explores_little(self) -> bool:
        """A strategy's default schedule starts with random actions, which trained weights are spared."""
        if not self.starts_trained or "exploration" not in self.settings:
            return self.starts_trained
        is_unset = "exploration" not in self._first_given and serialization.is_default(self, "exploration")
        return is_unset or isinstance(self.settings["exploration"], str)

    @property
    def _bonus(self) -> float | None:
        """The present weight of novelty, beside what `scale_rewards` gives."""
        return None if self._rnd is None else self.now(self._rnd.scale)

    # What the Engine asks.

    def expected_updates(self, setup: Setup) -> float:
        """About how many the whole run takes, by which `compile="auto"` decides."""
        return 0

    def task(self, env: Any) -> Any:
        """The `Task` that the Engine's `env` argument names."""
        return Env.of(env)

    def infer_spaces(self, env: Any) -> tuple[Any, int | None]:
        """What `build` is to be given, and the number of environments if `env` makes that many whatever it is asked."""
        with fork_rng(0), closing(env.probe(self.spaces)) as envs:
            envs.read_like(self._as_read(envs.spaces, whole=True) if self._acts else None).reset(0)
            for notice in statistics_notices(envs.layers()):
                notes.warn(notice, notice)
            return envs.spaces, envs.num_envs if envs.size_is_fixed else None

    def will_evaluate_on(self, env: Any) -> None:
        """Before `infer_spaces`, it is told the run's `eval_env` as a task, or None."""

    def choose_budget(self, frames: int | None, *, resuming: bool) -> int:
        """From the Engine's `frames`."""
        return frames or (self.clock.budget if resuming else self.default_frames)

    def spaces_from_plain(self, plain: dict[str, Any]) -> Any:
        """The inverse of their `to_plain`."""
        return Spaces.from_plain(plain)

    def describe_spaces(self) -> str:
        return str(self.spaces)

    @classmethod
    def unsupported_reason(cls, spaces: Spaces) -> str | None:
        """Why this method cannot act in these spaces, if it cannot."""
        return cls.capabilities.why_not_spaces(spaces)

    @property
    def _acts(self) -> bool:
        return isinstance(vars(self).get("architecture"), Architecture)

    def _as_read(self, spaces: Spaces, *, whole: bool = False) -> Spaces:
        """With the settings that bear on them."""
        keys, paths = (
            () if whole else self.privileged_keys,
            [".".join(map(str, p)) for p, _ in walk(spaces.observation)],
        )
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
            if reason := self.unsupported_reason(spaces):
                fitting = ", ".join(methods_that_fit(spaces))
                raise UsageError(f"{name} {reason} These fit the environment as it is: {fitting}.")
            self.architecture.require_memory(spaces)
        if self.spaces is None:
            with TensorBudget(f"The networks of {shorten(Configurable.__repr__(self), 200)}"):
                self.build(spaces)
                self._build_exploration()
            self.spaces, self.frozen_as_built = spaces, FrozenParts.of(self)
        elif difference := self.spaces.difference(spaces):
            raise UsageError(f"This {name} was built for other spaces: {difference}. Make a new {name}.")

    def _build_exploration(self) -> None:
        if self._correlated_noise is not None:
            if not (spaces := self.policy.spaces).actions.floats:
                raise UsageError(f"CorrelatedNoise needs continuous actions, and these are {spaces.action}.")
            self.policy.noise_correlation = self._correlated_noise.correlation
        if self._novelty_lr is not None:
            self.reward_pipeline.novelty = Novelty(self.policy.spaces, self.architecture)
            self.reward_pipeline.novelty.trunk.scaler = self.policy.trunk.scaler

    def begin_run(self, setup: Setup) -> list[str]:
        """Readies whatever lasts for one run, or refuses the setup. Returns anything the user should be told."""
        notices = self.architecture.notices(self.policy.spaces, is_atari=setup.env.is_atari) if self._acts else []
        if (there := simulators.device_in_use()) is not None and there != setup.learner_device:
            notices.append(
                f"The simulator is on {there}, and the learner is not. Set accelerator to keep batches there."
            )
        return notices + self._optimization.try_out()

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of these settings whose effect a checkpoint would overwrite, and so cannot change on resuming."""
        normalizers = {name: settings.get(name) for name in ("normalize_observations", "normalize_rewards")}
        return Optimization.fixed_at_start(settings) | normalizers

    def unused_settings(self) -> dict[str, str]:
        """Those that have no effect, given the others and the spaces. Each reason follows the words "has no effect"."""
        return self.architecture.unused_settings(self.spaces) if self._acts and self.spaces else {}

    def schedules(self) -> dict[str, Callable[[float], float]]:
        """The settings that are annotated as a `Rate` and that are schedules."""
        rates = {} if self._rnd is None else self._rnd.schedules()
        return schedules_in(self, self.settings) | {
            name: each for name, each in rates.items() if name.startswith("rnd_")
        }

    def saved_replay(self) -> SavedInParts | None:
        """State too large for a checkpoint. It is saved beside it, and read only to resume."""
        return None

    def all_optimizers(self) -> Sequence[Optimizer]:
        return self.updater.optimizers(self)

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

    def training_step(self, batch: TensorDict, batch_idx: int) -> Any:
        self.update(batch)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return self.to_learner(batch)

    def to_learner(self, batch: TensorDict) -> TensorDict:
        """To this module's device. A copy to a GPU is pinned, and overlaps with the work queued there."""
        if batch.device is not None and batch.device.type != "cpu":  # a simulator's
            return batch.to(self.device)
        if self.device.type == "cuda":
            return batch.apply(lambda leaf: leaf.contiguous().pin_memory()).to(self.device, non_blocking=True)
        return batch if self.device.type == "cpu" else batch.to(self.device)

    # Loading.

    @classmethod
    def _load_named(cls, settings: dict[str, Any]) -> dict[str, Any]:
        makers = ("core", "encoder", "optimizer", "activation") if Architecture in cls._parts else ()
        return user_code.load_parts(settings, makers, cls._instance_settings)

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
        algorithm.restore(checkpoint)
        return algorithm.to(map_location) if isinstance(map_location, str | torch.device) else algorithm

    def restore(self, checkpoint: stored.Checkpoint) -> None:
        """Takes the stored weights and clock. If need be it builds first, and freezes what was frozen."""
        is_new = self.spaces is None
        self.take_weights(self.spaces_from_plain(checkpoint.spaces), checkpoint.weights)
        if is_new and checkpoint.frozen:
            self.frozen_as_built.changed(checkpoint.frozen["now"]).apply(self)
        self.clock = Clock(**checkpoint.clock)
        self._first_given = checkpoint.first_given
        self.on_load_checkpoint(checkpoint.lightning)

    def take_weights(self, spaces: Spaces, state_dict: dict[str, Any]) -> None:
        with fork_rng(0):  # loading a policy in the middle of a run must not change the run
            self.ensure_built(spaces)
        match_modules(self, state_dict, self.settings)
        try:
            self.load_state_dict(state_dict)
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip()[:200]
            raise UsageError(
                f"The stored weights do not fit these settings; keep the run's own network. {detail}"
            ) from error
