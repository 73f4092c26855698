"""What all reinforcement-learning methods share: rollouts, rewards and an optimiser."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightrl.algorithms.acting import Acting
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.rollouts import rollout_source
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.config.schedules import Rate, check_rate
from lightrl.errors import UsageError
from lightrl.networks.normalizers import RunningMoments
from lightrl.optim.stepping import Adam


class Agent(Acting):
    """Args:
    lr: the learning rate. Like every `Rate`, a number or a schedule: a function of progress from 0 to 1.
    critic_lr: the critic's, if it should differ.
    gamma: the discount.
    rollout_steps: steps of each environment in a rollout.
    normalize_rewards: divide rewards by the deviation of the running discounted return. Reported returns stay raw.
    optimizer: "adam" or "rmsprop".
    betas: Adam's decay rates for its two moments. RMSprop uses the second.
    optimizer_eps: what either adds to the denominator of a step.
    max_grad_norm: the limit on the gradient's norm, or None.
    **settings: those of `Acting`.
    """

    _lagging = False

    def __init__(
        self,
        *,
        lr: Rate = 3e-4,
        critic_lr: Rate | None = None,
        gamma: float = 0.99,
        rollout_steps: int = 16,
        normalize_rewards: bool = False,
        optimizer: str = "adam",
        betas: Sequence[float] = (0.9, 0.999),
        optimizer_eps: float = 1e-8,
        max_grad_norm: float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.lr = check_rate("lr", lr)
        self.critic_lr = None if critic_lr is None else check_rate("critic_lr", critic_lr)
        self.gamma = checks.fraction("gamma", gamma)
        self.rollout_steps = checks.whole("rollout_steps", rollout_steps)
        self.reward_moments = RunningMoments() if checks.flag("normalize_rewards", normalize_rewards) else None
        self.optimizer_name = checks.one_of("optimizer", optimizer, ("adam", "rmsprop"))
        self.betas = tuple(checks.number("Each of betas", beta, 0, 0.999999) for beta in checks.several(betas))
        if len(self.betas) != 2:
            raise UsageError(f"betas must be two numbers, such as (0.9, 0.999), got {betas!r}.")
        self.optimizer_eps = checks.positive("optimizer_eps", optimizer_eps)
        self.max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        names = ("optimizer", "optimizer_eps", "initial_std", "temperature", "learn_temperature")
        return {name: settings.get(name) for name in names} | {
            "betas": checks.several(settings.get("betas")),
            "Whether there is a critic_lr": settings.get("critic_lr") is not None,
        }

    def begin_run(self, setup: Setup) -> list[str]:
        self._lagging = setup.asynchronous
        steps = max(setup.num_envs * self.rollout_steps, self.settings.get("batch_size") or 0)
        remedy = "Lower num_envs, rollout_steps or batch_size."
        checks.fits_in_memory(f"A batch of {steps:,} frames", steps * (2 * self._least_step_bytes + 40), remedy)
        return super().begin_run(setup)

    def rollout_plan(self) -> RolloutPlan:
        return RolloutPlan(self.rollout_steps, None if self.reward_moments is None else self.gamma)

    def make_source(self, setup: Setup) -> Source:
        return rollout_source(self.policy, self.rollout_plan(), setup)

    def make_optimizer(self, actor: Iterable[Tensor] = (), critic: Iterable[Tensor] = ()) -> Optimizer:
        """Each group names the setting that gives its rate, which `optimize` reads at every step."""
        rates = ((list(actor), "lr"), (list(critic), "lr" if self.critic_lr is None else "critic_lr"))
        groups = [{"params": some, "rate": name, "lr": self.now(getattr(self, name))} for some, name in rates if some]
        if self.optimizer_name == "rmsprop":
            return torch.optim.RMSprop(groups, alpha=self.betas[1], eps=self.optimizer_eps, foreach=True)
        return Adam(groups, betas=self.betas, eps=self.optimizer_eps)

    def scale_rewards(self, reward: Tensor) -> Tensor:
        return reward if self.reward_moments is None else self.reward_moments.rescale(reward)

    def track_lag(self, rollout: TensorDict) -> None:
        if self._lagging:
            self.record("policy_lag", self.clock.updates - rollout["collector", "policy_version"][:, 0])

    def track_rewards(self, rollout: TensorDict) -> None:
        if self.reward_moments is not None:
            self.reward_moments.update(rollout["next", "running_return"][rollout["weight"] > 0].to(self.device))

    def track_observations(self, rollout: TensorDict) -> None:
        if self.policy.trunk.scaler.tracked:
            self.policy.trunk.scaler.update(rollout["observation"], rollout["weight"] > 0)
