"""Proximal policy optimisation: Schulman et al. (2017), https://arxiv.org/abs/1707.06347."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.on_policy import OnPolicy
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.distributed import collectives
from lightrl.envs.spaces import MASK_KEY
from lightrl.errors import UsageError
from lightrl.functional import clipped_policy_loss, td_target, value_loss, weighted_mean
from lightrl.networks.distributions import Gaussian, Hybrid
from lightrl.optim.loss import Loss, require_loss

_LEAST_GAP = 0.01  # between the discount and 1; below it the exact shift would be mostly noise
_UNMOVED = 1e-7  # a KL that is only rounding, as on a rollout's first minibatch


@has_settings
class PPO(OnPolicy):
    """Several epochs of minibatches on each rollout, with the probability ratio clipped.

    The loss is the mean over steps of `policy_loss + value_cost * value_loss - entropy_cost * entropy`, with a
    term `bounds` for continuous actions.
    Before the epochs, `add_targets` gives each step its `state_value` V, GAE's `advantage` A, and the `value_target`
    V + A. A is the sum over later steps of (gamma * gae_lambda)^k (r + gamma V(s') - V(s)), and is then standardised
    over the rollout. Override `add_targets` to change them.

    Args:
        epochs: passes over each rollout.
        batch_size: frames in a minibatch.
        clip: how far from 1 the ratio may move and still gain.
        value_clip: how far the value may move and still gain, or None for no limit.
        target_kl: stop a rollout's updates at the first minibatch whose KL from the acting policy exceeds this.
        desired_kl: adapt the rate before each minibatch, as rsl_rl does, to keep that KL within a factor of two of
            this. `lr` is then where it starts, and it stays from 1e-5 to 1e-2.
        sequence_length: with a recurrent `core`, the steps that gradients flow through. It must divide `rollout_steps`;
            None takes the whole rollout.
        center_values: before each rollout's advantages, move the critic's last bias until its mean one-step error is
            0. Gradient steps alone take long to reach values far from 0, and meanwhile bias the advantages.
            This is skipped if all steps that do not terminate have the same reward.
        bounds_cost: the weight of the squared distance by which the mean of continuous actions lies beyond their
            bounds. Out there all samples are clipped to one action, and the agent stops exploring.
    """

    _critic_gain = 0.05  # a larger one starts with more noise than the values of a long task differ by
    _stays_on_or_off = {"desired_kl"}
    default_settings = {
        "lr": 1e-3,
        "gae_lambda": 0.93,
        "initial_std": "auto",
        "rollout_steps": 128,
        "value_lambda": None,
        "activation": "tanh",
        "normalize_rewards": True,
        "normalize_advantages": True,
    }

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        """-min(r A, clip(r, 1 - clip, 1 + clip) A), for the advantage A and the ratio r of new to old probability."""
        return clipped_policy_loss(log_prob, batch["action_log_prob"], batch["advantage"], clip=self.now(self.clip))

    def value_loss(self, batch: TensorDict, value: Tensor) -> Tensor:
        """The squared error, or with `value_clip` the larger of that and the clipped value's."""
        clip = None if self.value_clip is None else self.now(self.value_clip)
        return value_loss(value, batch["value_target"], old_value=batch["state_value"], clip=clip)

    def loss(self, batch: TensorDict) -> Loss:
        loss = super().loss(batch)
        if self.bounds_cost and self._has_bounds:
            policy = self.policy.distribution(loss.outputs["logits"], batch.get(MASK_KEY, None))
            floats = policy.gaussian if isinstance(policy, Hybrid) else policy
            if type(floats) is Gaussian:  # a user's own may squash its samples
                beyond = floats.mean - floats.mean.detach().clamp(-1, 1)
                loss.terms["bounds"] = self.now(self.bounds_cost) * beyond.square().sum(-1)
        return loss

    def learn(self, batch: TensorDict) -> None:
        if self.now(self.lr if self.critic_lr is None else self.critic_lr):
            self._before_epochs(self._estimate_advantages, batch)
        else:
            self._estimate_advantages(batch, is_learning=False)
        self.run_update(self._gradient_step, iter(self.minibatches(batch)))

    @torch.no_grad()
    def _estimate_advantages(self, rollout: TensorDict, *, is_learning: bool = True) -> None:
        features = self.features(rollout)
        value = self.critic(features).squeeze(-1)
        if self.center_values and is_learning:
            value = value + self._center(rollout, value)
        self.add_targets(rollout, value)
        if self.desired_kl is not None:
            rollout["behaviour"] = self.policy.behaviour(self.policy.head(features))  # the old distribution

    epochs: int = setting(10, checks.whole)
    batch_size: int = setting(256, checks.whole)
    clip: Rate = setting(0.2, check_rate)
    value_clip: Rate | None = setting(None, check_rate)
    target_kl: float | None = setting(None, checks.positive)
    desired_kl: float | None = setting(None, checks.positive)
    sequence_length: int | None = setting(None, checks.whole)
    center_values: bool = setting(True, checks.flag)
    bounds_cost: Rate = setting(0.1, check_rate)

    def _set_up(self) -> None:
        self.sequence_length = self._fit_sequences(self.sequence_length or self.rollout_steps)
        if self.desired_kl is not None:
            if callable(self.lr) or not self.lr:
                raise UsageError("desired_kl adapts the rate itself. Give lr a number above 0, not a schedule.")
            self.register_buffer("lr_scale", torch.ones(()))

    def _center(self, batch: TensorDict, value: Tensor) -> Tensor | float:
        """Shifts the critic's bias, and returns the shift. A shift of c lowers an error by c (1 - discount)."""
        bias, after, weight = self._critic_bias(), batch["next"], batch["weight"]
        if bias is None or not bias.requires_grad:
            return 0.0
        discount = self.gamma * ~after["terminated"]
        error = td_target(self.scale_rewards(after["reward"]), discount, self.bootstrap_values(batch, value)) - value
        # While all rewards are equal, as until a goal is found, values that are too high drive exploration.
        reward, goes_on = after["reward"], (weight > 0) & ~after["terminated"]
        highest = torch.where(goes_on, reward, -torch.inf).max()
        lowest = torch.where(goes_on, reward, torch.inf).min()
        mean_error, gap = weighted_mean(error, weight).where(highest > lowest, 0), weighted_mean(1 - discount, weight)
        collectives.average([mean_error, gap])
        shift = (mean_error / gap.clamp(min=_LEAST_GAP)).nan_to_num(0, 0, 0)  # a NaN is reported later, by the loss
        bias.add_(shift)
        return shift

    @property
    def _has_bounds(self) -> bool:
        actions = self.policy.spaces.actions
        return bool(actions.floats) and actions.bounded

    def _critic_bias(self) -> Tensor | None:
        last = self.critic[-1] if isinstance(self.critic, nn.Sequential) else self.critic
        return last.bias if isinstance(last, nn.Linear) else None

    def _gradient_step(self, batch: TensorDict) -> bool | None:
        """Returns True, and takes no step, if the policy has moved too far."""
        loss = require_loss(self.loss(batch))
        kl = self._record_drift(batch, loss.outputs["log_prob"].detach())
        if self.target_kl is not None:
            mean_kl = weighted_mean(kl, batch["weight"])
            collectives.average([mean_kl])
            if mean_kl > self.target_kl:
                return True
        if self.desired_kl is None:
            self.optimize(loss, batch, max_grad_norm=self.max_grad_norm)
        else:
            scale = self._adapt_rate(batch, loss.outputs["logits"], self.desired_kl)
            self.optimize(loss, batch, max_grad_norm=self.max_grad_norm, lr_scale=scale)
        return None

    @torch.no_grad()
    def _adapt_rate(self, batch: TensorDict, logits: Tensor, desired: float) -> Tensor:
        mask, scale, lr = batch.get(MASK_KEY, None), self.lr_scale, self.now(self.lr)
        before = self.policy.recorded_distribution(batch["behaviour"], mask)
        kl = weighted_mean(before.kl(self.policy.distribution(logits, mask)), batch["weight"])
        collectives.average([kl])
        lower, higher = (scale / 1.5).clamp(min=1e-5 / lr), (scale * 1.5).clamp(max=1e-2 / lr)
        is_too_fast, is_too_slow = kl > 2 * desired, (kl > _UNMOVED) & (kl < desired / 2)
        scale.copy_(torch.where(is_too_fast, lower, torch.where(is_too_slow, higher, scale)))
        self.record("lr", lr * scale)
        return scale

    def minibatches(self, rollout: TensorDict) -> Iterator[TensorDict]:
        """Shuffled sequences, each of which starts from the recurrent state that the actor had there."""
        return self.shuffled(rollout, self.batch_size, self.sequence_length or 1, self.epochs)

    def rollout_plan(self) -> RolloutPlan:
        return replace(super().rollout_plan(), sequence_length=self.sequence_length, staggers=True)

    def expected_updates(self, setup: Setup) -> float:
        return self.epochs * max(self.clock.budget / self.batch_size, super().expected_updates(setup))

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if self._critic_bias() is None:
            unused["center_values"] = "unless the critic ends in a Linear layer"
        if not self.core:
            unused["sequence_length"] = "without a core"
        if not self._has_bounds or self.squash_mean:
            unused["bounds_cost"] = "unless the mean of continuous actions can leave their bounds"
        return unused

    def _record_drift(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        log_ratio, weight = log_prob - batch["action_log_prob"], batch["weight"]
        change = log_ratio.expm1()
        kl = change - log_ratio  # an estimate that is unbiased and never negative (Schulman 2020)
        self.record("kl", kl, weight)
        self.record("clip_fraction", change.abs() > self.now(self.clip), weight)
        return kl
