"""What on-policy and off-policy methods share: rewards, novelty, and observations that only critics see."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, Unpack

from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.settings import PartSettings
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.rollouts import rollout_source
from lightrl.collect.source import Setup, Source
from lightrl.config import checks, serialization
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.exploration.strategies import RND, CorrelatedNoise, Exploration, beside_sampling
from lightrl.networks.architecture import Architecture
from lightrl.networks.layers import FirstFeatures
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.optim.loss import Loss
from lightrl.optim.optimizers import Optimization
from lightrl.optim.updater import NOVELTY_OPTIMIZER
from lightrl.rewards.novelty import Novelty
from lightrl.rewards.pipeline import RewardPipeline


class GradientMethod(Algorithm):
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

    _parts = (Architecture, Optimization)
    _instance_settings: ClassVar[tuple[str, ...]] = ("exploration",)
    _fixed_at_start = {"normalize_observations", "normalize_rewards", "privileged_keys"}

    privileged_trunk: Trunk
    _novelty_lr: Rate | None = None  # with one, rollouts get `next.novelty`
    _rnd: RND | None = None  # whose bonus joins the rewards
    _correlated_noise: CorrelatedNoise | None = None

    def __init__(
        self,
        *,
        lr: Rate = 3e-4,
        critic_lr: Rate | None = None,
        gamma: float = 0.99,
        rollout_steps: int = 8,
        normalize_rewards: bool | Literal["rms"] = "rms",
        max_grad_norm: float | None = None,
        info_keys: Sequence[str] = (),
        exploration: Exploration | str | None = None,
        **settings: Unpack[PartSettings],
    ) -> None:
        super().__init__()
        if exploration is not None:
            self._rnd, self._correlated_noise = beside_sampling(exploration, type(self).__name__)
            self._novelty_lr = None if self._rnd is None else self._rnd.lr
        self.architecture, self._optimization = self._make_parts(settings)
        self.hidden, self.core = self.architecture.hidden, self.architecture.core
        self.lr = check_rate("lr", lr)
        self.critic_lr = None if critic_lr is None else check_rate("critic_lr", critic_lr)
        self.gamma, self.rollout_steps = checks.fraction("gamma", gamma), checks.whole("rollout_steps", rollout_steps)
        self.reward_pipeline = RewardPipeline(normalize_rewards)
        self.max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)
        self.info_keys = checks.names("info_keys", info_keys)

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
    def _bonus(self) -> float | None:
        """The present weight of novelty, beside what `scale_rewards` gives."""
        return None if self._rnd is None else self.now(self._rnd.scale)

    # What the Engine asks.

    def rollout_plan(self) -> RolloutPlan:
        raise NotImplementedError

    def make_source(self, setup: Setup) -> Source:
        return rollout_source(self.policy, self.rollout_plan(), setup)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        rates = {} if self._rnd is None else self._rnd.schedules()
        return super().schedules() | {name: each for name, each in rates.items() if name.startswith("rnd_")}
