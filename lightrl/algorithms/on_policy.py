"""The on-policy loop: estimate advantages for a fresh rollout, learn from it, and throw it away."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.algorithms.gradient_method import GradientMethod
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.errors import UsageError
from lightrl.fast.batches import Minibatches
from lightrl.functional import explained_variance, generalized_advantages, standardize, value_loss
from lightrl.functional.sequences import STATE_PIECES, first_state
from lightrl.networks.distributions import Distribution
from lightrl.networks.layers import mlp
from lightrl.networks.memory import require_batch_fits
from lightrl.networks.trunk import PolicyInput, Trunk, checked
from lightrl.optim.loss import Loss
from lightrl.policies.heads import StochasticPolicy
from lightrl.runtime import noise
from lightrl.runtime.tracing import is_free_to_read


@has_settings
class OnPolicy(GradientMethod):
    """A stochastic actor and a state-value critic. A subclass defines `policy_loss`.

    With a core the `hidden` layers come before it, and the head and the critic are linear. Without one each has
    `hidden` layers of its own, and they share only the encoder.

    Args:
        entropy_cost: the weight of the entropy bonus.
        value_cost: the weight of the critic's squared error.
        initial_std: the first deviation of continuous actions, where 1 is half their range. "auto" is 1.3 over the
            cube root of their number, with any discrete parts, since noise in many at once hides what each does.
        squash_mean: the mean of continuous actions is the tanh of the head's output, as that of BC and IQL is.
        gae_lambda: GAE's trade between bias (0) and variance (1) in the advantages.
        value_lambda: the same for the critic's target: 1 is the discounted return, and None follows `gae_lambda`.
        normalize_advantages: standardise them over each rollout.
        privileged_keys: keys of a Dict observation that only critics see.
    """

    default_settings = {"rollout_steps": 16, "max_grad_norm": 0.5}
    _critic_gain = 1.0  # of its last layer's first weights

    entropy_cost: Rate = setting(0.01, check_rate)
    value_cost: Rate = setting(0.5, check_rate)
    initial_std: float | Literal["auto"] = setting(0.5, checks.auto_or, checks.positive, fixed=True)
    squash_mean: bool = setting(False, checks.flag, fixed=True)
    gae_lambda: float = setting(0.95, checks.fraction)
    value_lambda: float | None = setting(1.0, checks.fraction)
    normalize_advantages: bool = setting(False, checks.flag)
    privileged_keys: Sequence[str] = setting((), checks.names, fixed=True)

    def _fit_sequences(self, length: int) -> int:
        """The steps that stay together in a minibatch."""
        if self.core and self.rollout_steps % length:
            raise UsageError(f"sequence_length ({length}) must divide rollout_steps ({self.rollout_steps}).")
        return length if self.core else 1

    # The networks.

    def build(self, spaces: Spaces) -> None:
        if self.initial_std == "auto":
            self.initial_std = 1.3 / (spaces.actions.floats + len(spaces.actions.choices)) ** (1 / 3)
        trunk, outputs = Trunk(spaces, self.architecture, self.hidden, skip_core=False), spaces.actions.size
        head, features = self.add_privileged_trunk(spaces, trunk, checked(self.make_head, trunk.size, outputs))
        self.policy: StochasticPolicy = self.make_policy(spaces, trunk, head)
        self.policy.squash_mean = self.squash_mean or getattr(self.policy, "squash_mean", False)
        self.add_critic(checked(self.make_critic, features))

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From [B, T, features] to [B, T, outputs] logits, or means of continuous actions."""
        return mlp(features, self._head_widths, outputs, self.architecture.activation, 0.01)

    def make_critic(self, features: int) -> nn.Module:
        """From [B, T, features] to [B, T, 1] values."""
        widths = self.hidden if self.privileged_keys else self._head_widths
        return mlp(features, widths, 1, self.architecture.activation, self._critic_gain)

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> StochasticPolicy:
        return StochasticPolicy(spaces, trunk, head, float(self.initial_std))

    def add_critic(self, critic: nn.Module) -> None:
        self.critic = critic

    @property
    def _head_widths(self) -> Sequence[int]:
        return () if self.core else self.hidden

    def configure_optimizers(self) -> Optimizer:
        """One, for the actor and the critic."""
        critic = set(self.critic.parameters())
        if self.critic_lr is None:
            return self.make_optimizer(self.parameters())
        return self.make_optimizer((p for p in self.parameters() if p not in critic), self.critic.parameters())

    # Learning from a rollout.

    def update(self, batch: TensorDict) -> None:
        self._around_updates(self._track_rewards, batch)
        self.learn(self.reward_pipeline.finish(self.reward_pipeline.scored(batch), self._bonus))
        self._around_updates(self.track_observations, batch)  # last, so that the loss scales them as the actor did

    def _track_rewards(self, rollout: TensorDict) -> None:
        self.reward_pipeline.track(rollout, self.gamma)

    def learn(self, batch: TensorDict) -> None:
        self.run_update(self._gradient_step, batch)

    def _before_epochs(self, step: Callable[[TensorDict], None], rollout: TensorDict) -> None:
        """A graph would unroll a core over the whole rollout, where torch has one kernel for it."""
        if self.core:
            step(rollout)
        else:
            self._around_updates(step, rollout)

    def _gradient_step(self, batch: TensorDict) -> Any:
        self.optimize(self.loss(batch), batch, max_grad_norm=self.max_grad_norm)

    def loss(self, batch: TensorDict) -> Loss:
        """Terms `policy`, `value` and `entropy`, and the outputs of `evaluate_actions`."""
        _, outputs = self.evaluate_actions(batch)
        log_prob, value = outputs["log_prob"], outputs["value"]
        if "advantage" not in batch:
            self.add_targets(batch, value.detach())
        terms = {
            "policy": self.policy_loss(batch, log_prob),
            "value": self.now(self.value_cost) * self.value_loss(batch, value),
        }
        if self.entropy_cost:
            terms["entropy"] = -self.now(self.entropy_cost) * outputs["entropy"]
        return Loss(terms, outputs)

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        """[B, T], from the log-probabilities of the taken actions and `batch["advantage"]`."""
        raise NotImplementedError

    def value_loss(self, batch: TensorDict, value: Tensor) -> Tensor:
        """[B, T], the cost of each value's distance from `batch["value_target"]`."""
        return value_loss(value, batch["value_target"])

    @torch.no_grad()
    def add_targets(self, rollout: TensorDict, value: Tensor) -> None:
        """Adds `state_value`, `advantage` and `value_target` to a whole rollout."""
        after, weight = rollout["next"], rollout["weight"] > 0
        reward, discount = self.scale_rewards(after["reward"]), self.gamma * ~after["terminated"]
        steps = (reward, discount, value, self.bootstrap_values(rollout, value), after["done"])
        advantage = surplus = generalized_advantages(*steps, gae_lambda=self.gae_lambda)
        if self.value_lambda is not None and self.value_lambda != self.gae_lambda:
            surplus = generalized_advantages(*steps, gae_lambda=self.value_lambda)
        rollout["state_value"], rollout["value_target"] = value, value + surplus
        rollout["advantage"] = standardize(advantage, weight) if self.normalize_advantages else advantage
        self.record("explained_variance", explained_variance(value, rollout["value_target"], weight))

    def features(self, batch: TensorDict) -> Tensor:
        """[B, T, _], what the head and the critic read."""
        return self.with_privileged(self.policy.trunk.unroll(PolicyInput.of(batch), self._first_state(batch)), batch)

    @torch.no_grad()
    def next_features(self, batch: TensorDict) -> Tensor:
        """[B, T, _], those of the observation that each step led to. At an episode's end that is its last one."""
        trunk, reached = self.policy.trunk, PolicyInput.of(batch["next"])
        if trunk.has_large_state:  # the batch lacks the state at each step, so the core is run again
            inputs, state, steps = PolicyInput.of(batch), self._first_state(batch), []
            for time in range(batch.shape[1]):
                state = trunk(inputs.between(time, time + 1), state)[1]
                steps.append(trunk.unroll(reached.between(time, time + 1), state))
            features = torch.cat(steps, 1)
        else:
            state = batch["next", "state"].flatten(0, 1) if self.core else torch.empty(0)
            one_step_each = reached.map(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))
            features = trunk.unroll(one_step_each, state).reshape(*batch.shape, -1)
        return self.with_privileged(features, reached)

    def _first_state(self, batch: TensorDict) -> Tensor:
        if self.policy.trunk.has_large_state:
            return first_state(batch[STATE_PIECES], self.policy.state_size)
        return batch["state"][:, 0] if self.core else torch.empty(0)

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        found = self.policy.probabilities(features, inputs.mask)
        return found | {"value": self.state_value(features, inputs)}

    def state_value(self, features: Tensor, inputs: PolicyInput) -> Tensor:
        """[B, T], from the policy's own features of these inputs."""
        return self.critic(self.with_privileged(features, inputs)).squeeze(-1)

    def shuffled(self, rollout: TensorDict, batch_size: int, sequence_length: int, epochs: int) -> Iterator[TensorDict]:
        """Minibatches of sequences, each of which starts from the recurrent state that the actor had there."""
        sequences = rollout.exclude("collector").reshape(-1, sequence_length)
        count, size = len(sequences), max(batch_size // sequence_length, 1)
        orders = [noise.permutation(count, self.device) for _ in range(epochs)]
        if count % size == 0 or count < size:
            return Minibatches(sequences, [torch.cat(orders).view(-1, min(size, count))])
        parts = [part for order in orders for part in order.tensor_split([count - count % size])]
        return Minibatches(sequences, [part.view(-1, min(size, len(part))) for part in parts])

    def evaluate_actions(self, batch: TensorDict) -> tuple[Distribution, dict[str, Tensor]]:
        """The present policy at each step, and a loss's `features`, `logits`, `log_prob`, `entropy` and `value`."""
        features = self.features(batch)
        logits, value = self.policy.head(features), self.critic(features).squeeze(-1)
        policy = self.policy.distribution(logits, batch.get(MASK_KEY, None))
        log_prob, entropy = policy.log_prob(batch["action"]), policy.entropy()
        self.record("entropy", entropy, batch["weight"])
        return policy, {
            "features": features,
            "logits": logits,
            "log_prob": log_prob,
            "entropy": entropy,
            "value": value,
        }

    @torch.no_grad()
    def bootstrap_values(self, batch: TensorDict, value: Tensor) -> Tensor:
        """[B, T], the value of what each step led to. The core is run again for states that the batch lacks."""
        after, trunk = batch["next"], self.policy.trunk
        if not trunk.has_large_state:
            return self.next_values(after, value)
        unknown = after["truncated"].clone()
        unknown[:, -1] = True
        times = unknown.any(0).nonzero()[:, 0].tolist() if is_free_to_read(value) else range(value.shape[1])
        state, values, start = self._first_state(batch), value.roll(-1, 1), 0
        for time in times:
            state = trunk(PolicyInput.of(batch).between(start, time + 1), state)[1]
            start = time + 1
            reached = PolicyInput.of(after).between(time, time + 1)
            own = self.state_value(trunk.unroll(reached, state), reached).flatten()
            values[:, time] = own.where(unknown[:, time], values[:, time])
        return value.where(after["lost"], values) if "lost" in after else values

    @torch.no_grad()
    def next_values(self, after: TensorDict, value: Tensor) -> Tensor:
        """The following step's value serves, except at a time limit and at the rollout's end."""
        if not is_free_to_read(value):  # so every step's is computed
            inputs = PolicyInput.of(after).map(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))
            features, _ = self.policy.trunk(inputs, after["state"].flatten(0, 1) if self.core else torch.empty(0))
            own = self.state_value(features, inputs).view_as(value)
            return own.where(after["truncated"], torch.cat([value[:, 1:], own[:, -1:]], 1))
        unknown = after["truncated"].clone()
        unknown[:, -1] = True
        where = unknown.nonzero(as_tuple=True)
        inputs = PolicyInput.of(after).map(lambda tensor: tensor[where].unsqueeze(1))
        features, _ = self.policy.trunk(inputs, after["state"][where] if self.core else torch.empty(0))
        return value.roll(-1, 1).index_put_(where, self.state_value(features, inputs).flatten())

    # What the Engine asks.

    def rollout_plan(self) -> RolloutPlan:
        return RolloutPlan(self.rollout_steps, needs_log_prob=True, info_keys=self.info_keys)

    def expected_updates(self, setup: Setup) -> float:
        return self.clock.budget / (setup.num_envs * self.rollout_steps)

    def begin_run(self, setup: Setup) -> list[str]:
        frames = setup.num_envs * self.rollout_steps
        self.architecture.require_memory(self.policy.spaces, frames)
        require_batch_fits(self, min(frames, getattr(self, "batch_size", frames)), setup.learner_device)
        return super().begin_run(setup)

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if not self.policy.spaces.actions.floats:
            unused |= dict.fromkeys(("initial_std", "squash_mean"), "on discrete actions")
        return unused
