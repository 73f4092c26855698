"""Vanilla policy gradient: REINFORCE (Williams 1992) with a learned baseline and GAE (Schulman et al. 2016)."""

from lightrl.algorithms.a2c import A2C


class VPG(A2C):
    """A2C's loss on long rollouts, with observations, rewards and advantages standardised.

    The baseline gets only one step a rollout, so it has a higher rate than the policy.
    """

    default_num_envs = 8
    default_settings = {
        "lr": 1e-3,
        "critic_lr": 1e-2,
        "rollout_steps": 128,
        "gae_lambda": 0.97,
        "normalize_rewards": True,
        "normalize_advantages": True,
    }
