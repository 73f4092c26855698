"""The parallelised Q-network: Gallici et al. (2024), https://arxiv.org/abs/2407.04811."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.on_policy import OnPolicy
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear
from lightrl.envs.spaces import Spaces
from lightrl.exploration.strategies import EpsilonGreedy
from lightrl.functional import greedy_value, value_loss, value_of
from lightrl.networks.layers import make_activation
from lightrl.networks.trunk import PolicyInput, Trunk, checked
from lightrl.optim.loss import Loss
from lightrl.policies import QPolicy


@has_settings
class PQN(OnPolicy):
    """Q-learning on the lambda-returns of fresh rollouts. LayerNorm stands in for replay and a target network.

    The `hidden` layers follow the core.

    Args:
        exploration: a strategy from `lightrl.exploration`, as for DQN.
        q_lambda: from 0, one-step targets, to 1, whole returns. Exploratory actions do not cut the trace.
        epochs: passes over each rollout.
        batch_size: frames in a minibatch.
        sequence_length: with a core, the steps that gradients flow through. It must divide `rollout_steps`.
    """

    capabilities = Capabilities(actions="discrete")
    default_frames, default_num_envs = 500_000, 32
    default_settings = {
        "exploration": EpsilonGreedy(),
        "lr": Linear(1e-3, 0.0),
        "hidden": (128, 128),
        "rollout_steps": 32,
        "max_grad_norm": 10.0,
        "normalize_rewards": True,
    }
    _acts_on_values = True
    _without = (
        *("critic_lr", "entropy_cost", "value_cost", "initial_std", "squash_mean"),
        *("gae_lambda", "value_lambda", "normalize_advantages", "privileged_keys"),
    )

    def loss(self, batch: TensorDict) -> Loss:
        """The term `q`. Outputs `features` and the [B, T] `q`."""
        features = self.features(batch)
        q = value_of(self.policy.head(features), batch["action"])
        self.record("q", q, batch["weight"])
        return Loss({"q": value_loss(q, batch["value_target"]) / 2}, {"features": features, "q": q})

    def learn(self, batch: TensorDict) -> None:
        self._before_epochs(self._add_returns, batch)
        minibatches = self.shuffled(batch, self.batch_size, self.sequence_length, self.epochs)
        self.run_update(self._gradient_step, iter(minibatches))
        self.policy.progress.fill_(self._exploring_progress)

    @torch.no_grad()
    def _add_returns(self, rollout: TensorDict) -> None:
        """The lambda-return of the highest values is GAE's target for a critic."""
        self.add_targets(rollout, self.state_value(self.features(rollout), PolicyInput.of(rollout)))

    def state_value(self, features: Tensor, inputs: PolicyInput) -> Tensor:
        values = self.policy.head(features)
        return greedy_value(values, values, inputs.mask)

    q_lambda: float = setting(0.9, checks.fraction)
    epochs: int = setting(4, checks.whole)
    batch_size: int = setting(128, checks.whole)
    sequence_length: int = setting(16, checks.whole)

    def _set_up(self) -> None:
        self.exploration: Any
        self.gae_lambda = self.value_lambda = self.q_lambda
        self.sequence_length = self._fit_sequences(self.sequence_length)

    def build(self, spaces: Spaces) -> None:
        trunk = Trunk(spaces, self.architecture)
        self.policy: Any = self.make_policy(spaces, trunk, checked(self.make_head, trunk.size, spaces.actions.size))

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> QPolicy:  # type: ignore[override]
        return QPolicy(spaces, trunk, head, self.exploration)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        head, widths = nn.Sequential(), (features, *self.hidden)
        for inputs, width in pairwise(widths):
            head.extend([nn.Linear(inputs, width), nn.LayerNorm(width), make_activation(self.architecture.activation)])
        return head.append(nn.Linear(widths[-1], outputs))

    def configure_optimizers(self) -> Optimizer:
        return self.make_optimizer(self.parameters())

    def begin_run(self, setup: Setup) -> list[str]:
        self.policy.progress.fill_(self._exploring_progress)
        return super().begin_run(setup)

    def rollout_plan(self) -> RolloutPlan:
        return replace(super().rollout_plan(), needs_log_prob=False, sequence_length=self.sequence_length)

    def expected_updates(self, setup: Setup) -> float:
        return self.epochs * self.clock.budget / self.batch_size

    def schedules(self) -> dict[str, Callable[[float], float]]:
        return super().schedules() | ({} if self._explores_little else self.exploration.schedules())

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | ({} if self.core else {"sequence_length": "without a core"})
