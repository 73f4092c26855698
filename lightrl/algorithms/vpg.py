"""Vanilla policy gradient: REINFORCE (Williams 1992) with a learned baseline and GAE (Schulman et al. 2016)."""

from typing import Any

from lightrl.algorithms.a2c import A2C
from lightrl.config.schedules import Rate


class VPG(A2C):
    """A2C's loss on long rollouts, with observations, rewards and advantages standardised.

    The baseline gets only one step a rollout, so it has a higher rate than the policy.
    """

    default_num_envs = 8

    def __init__(
        self,
        *,
        lr: Rate = 1e-3,
        critic_lr: Rate | None = 1e-2,
        rollout_steps: int = 128,
        gae_lambda: float = 0.97,
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
        normalize_advantages: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(
            lr=lr,
            critic_lr=critic_lr,
            rollout_steps=rollout_steps,
            gae_lambda=gae_lambda,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            normalize_advantages=normalize_advantages,
            **settings,
        )
