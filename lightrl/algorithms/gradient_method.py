"""What on-policy and off-policy methods share: rewards, novelty, and observations that only critics see."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.settings import PartSettings
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.rollouts import rollout_source
from lightrl.collect.source import Setup, Source
from lightrl.config import checks, serialization
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.exploration.strategies import RND, Exploration, beside_sampling, over_values
from lightrl.fast import switch
from lightrl.networks.architecture import Architecture
from lightrl.networks.layers import FirstFeatures
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.optim.loss import Loss
from lightrl.optim.optimizers import Optimization
from lightrl.optim.updater import NOVELTY_OPTIMIZER
from lightrl.rewards.novelty import Novelty
from lightrl.rewards.pipeline import RewardPipeline

_SMALL_ROLLOUT = 2**16  # numbers in its observations


@has_settings
class GradientMethod(Algorithm, PartSettings):
    """Trains a policy by gradient steps on its rollouts.

    Args:
        lr: the learning rate. Like every `Rate`, a number or a schedule: a function of progress from 0 to 1.
        critic_lr: the critic's, if it should differ.
        gamma: the discount.
        rollout_steps: steps of each environment in a rollout.
        normalize_rewards: what rewards are divided by for learning. "rms" is the root mean square of those that are
            not 0, True the deviation of the running discounted return, and False nothing. Reported returns stay raw.
        max_grad_norm: the limit on the gradient's norm, or None.
        info_keys: entries of `info` that batches carry, as `batch["next", "info", key]`. They are 0 where missing.
        exploration: `RND()` adds a bonus for novel observations, and `CorrelatedNoise()` makes the noise of continuous
            actions drift. Both are in `lightrl.exploration`, and "rnd" and "correlated_noise" name their defaults.
    """

    _parts = {"architecture": Architecture, "_optimization": Optimization}
    _instance_settings: ClassVar[tuple[str, ...]] = ("exploration",)
    _acts_on_values = False  # so that `exploration` is its whole strategy
    _has_small_rollouts = False

    lr: Rate = setting(3e-4, check_rate)
    critic_lr: Rate | None = setting(None, check_rate)
    gamma: float = setting(0.99, checks.fraction)
    rollout_steps: int = setting(8, checks.whole)
    normalize_rewards: bool | Literal["rms"] = setting("rms", fixed=True)
    max_grad_norm: float | None = setting(None, checks.positive)
    info_keys: Sequence[str] = setting((), checks.names)
    exploration: Exploration | str | None = setting(None)

    def _set_up(self) -> None:
        self.hidden, self.core = self.architecture.hidden, self.architecture.core
        self.reward_pipeline = RewardPipeline(self.normalize_rewards)
        self._rnd, self._correlated_noise = None, None
        if self._acts_on_values:
            self.exploration = over_values(self.exploration)
            self._rnd = self.exploration if isinstance(self.exploration, RND) else None
        elif self.exploration is not None:
            self._rnd, self._correlated_noise = beside_sampling(self.exploration, type(self).__name__)
        self._novelty_lr = None if self._rnd is None else self._rnd.lr  # with one, rollouts get `next.novelty`

    def scale_rewards(self, reward: Tensor) -> Tensor:
        """As `normalize_rewards` asks."""
        return self.reward_pipeline.rescale(reward)

    def optimize(
        self,
        loss: Loss,
        batch: TensorDict,
        optimizer: int = 0,
        *,
        max_grad_norm: float | None = None,
        lr_scale: Tensor | None = None,
    ) -> None:
        super().optimize(loss, batch, optimizer, max_grad_norm=max_grad_norm, lr_scale=lr_scale)
        if optimizer == 0 and self._novelty_lr is not None and (novelty := self.reward_pipeline.novelty) is not None:
            error = novelty.error(PolicyInput.of(batch["next"]))
            self.updater.step(self, Loss({"rnd": error}), batch.get("weight", None), NOVELTY_OPTIMIZER, None)

    def _around_updates(self, step: Callable[[TensorDict], None], batch: TensorDict) -> None:
        """`step(batch)`, as a graph if the batch is small enough for Python to be most of its cost."""
        graphs = self.updater.graphs
        is_worth_it = graphs is not None and self._has_small_rollouts
        if is_worth_it and (graph := graphs.find(step, batch, is_update=False)) is not None:
            graph.step()
        else:
            switch.break_seal()
            step(batch)

    def track_observations(self, rollout: TensorDict) -> None:
        """Moves the moments of `normalize_observations`."""
        self.policy.trunk.scaler.track(rollout)
        if self.privileged_keys:
            self.privileged_trunk.scaler.track(rollout)

    def add_privileged_trunk(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> tuple[nn.Module, int]:
        """Returns the head for the policy, and the number of features that critics get.

        With `privileged_keys` their features follow the policy's, and the head is made blind to them.
        """
        if not spaces.privileged:
            return head, trunk.size
        self.privileged_trunk = Trunk(spaces, self.architecture, privileged=True)
        return FirstFeatures(head, trunk.size), trunk.size + self.privileged_trunk.size

    def with_privileged(self, features: Tensor, steps: TensorDict | PolicyInput) -> Tensor:
        """The policy's [B, T, _] features of these steps, followed by those of their privileged keys."""
        if not self.privileged_keys:
            return features
        return self.privileged_trunk.join(features, steps if isinstance(steps, PolicyInput) else PolicyInput.of(steps))

    # Exploration.

    def _build(self, spaces: Spaces) -> None:
        self.build(spaces)
        if self._correlated_noise is not None:
            if not self.policy.spaces.actions.floats:
                raise UsageError(f"CorrelatedNoise needs continuous actions, and these are {spaces.action}.")
            self.policy.noise_correlation = self._correlated_noise.correlation
        if self._novelty_lr is not None:
            self.reward_pipeline.novelty = Novelty(self.policy.spaces, self.architecture)
            self.reward_pipeline.novelty.trunk.scaler = self.policy.trunk.scaler

    @property
    def _explores_little(self) -> bool:
        """A strategy's default schedule starts with random actions, which trained weights are spared."""
        if not self.starts_trained or "exploration" not in self.settings:
            return self.starts_trained
        is_unset = "exploration" not in self._first_given and serialization.is_default(self, "exploration")
        return is_unset or isinstance(self.settings["exploration"], str)

    @property
    def _exploring_progress(self) -> float:
        return 1.0 if self._explores_little else self.clock.progress

    @property
    def _bonus(self) -> float | None:
        """The present weight of novelty, beside what `scale_rewards` gives."""
        return None if self._rnd is None else self.now(self._rnd.scale)

    # What the Engine asks.

    def rollout_plan(self) -> RolloutPlan:
        raise NotImplementedError

    def begin_run(self, setup: Setup) -> list[str]:
        self.reward_pipeline.begin_run(setup.num_envs)
        size = self.architecture.observation_size(self.policy.spaces)
        self._has_small_rollouts = setup.num_envs * self.rollout_steps * size <= _SMALL_ROLLOUT
        return super().begin_run(setup)

    def make_source(self, setup: Setup) -> Source:
        return rollout_source(self.policy, self.rollout_plan(), setup)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        rates = {} if self._rnd is None else self._rnd.schedules()
        return super().schedules() | {name: each for name, each in rates.items() if name.startswith("rnd_")}
