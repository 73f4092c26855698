"""Implicit Q-learning: Kostrikov et al. (2022), https://arxiv.org/abs/2110.06169."""

import math

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torch.optim import Optimizer

from lightrl.algorithms.bc import cloning_policy, keep_some_spread, log_likelihood
from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.offline import NOTHING_TO_COLLECT, Offline
from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear
from lightrl.envs.spaces import Spaces
from lightrl.functional import td_target
from lightrl.networks import Trunk, mlp
from lightrl.optim.loss import Loss
from lightrl.policies import StochasticPolicy

_MOST_WEIGHT = 100.0
_LONGEST_EPISODE = 1000  # longer ones count in pieces, or an endless log would make every reward tiny


@has_settings
class IQL(Offline, QActorCritic):
    """Values only the logged actions, and clones those that did better than an optimistic value of their state.

    Args:
        expectile: of the logged actions' values that a state's value learns. 0.5 is their mean, and 1 the best.
        inverse_temperature: of the weights on the logged actions; 0 is behaviour cloning.
        reward_scale: multiplies the rewards. None scales the episodes' returns to span 1000, as the paper does for
            locomotion, but at most 10 for each step of an episode.
        reward_shift: is first added to each reward. For its mazes the paper has -1, with a `reward_scale` of 1.
    """

    capabilities = Capabilities("discrete or bounded", NOTHING_TO_COLLECT, is_offline=True)
    default_settings = {"lr": Linear(1e-3, 0.0, after=0.3)}

    def loss(self, batch: TensorDict) -> Loss:
        """Terms `value`, `critic` and `actor`. Outputs `features`, `value`, `advantage`, `q` and `target`."""
        features, next_features = self.features(batch)
        value = self.value(features).squeeze(-1)
        with torch.no_grad():
            logged = self.target_critics(features, batch["action"]).amin(0)
            next_value = self.value(next_features).squeeze(-1)
            target = td_target(self.scale_rewards(batch["next", "reward"]), batch["next", "discount"], next_value)
        advantage, q = logged - value, self.critics(features, batch["action"])
        weight = (self.inverse_temperature * advantage.detach()).clamp(max=math.log(_MOST_WEIGHT)).exp()
        terms = {
            "value": torch.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage.square(),
            "critic": (q - target).square().sum(0),
            "actor": -weight * log_likelihood(self.policy, features, batch),
        }
        self.record("q", logged, batch["weight"])
        return Loss(terms, {"features": features, "value": value, "advantage": advantage, "q": q, "target": target})

    def learn(self, batch: TensorDict) -> None:
        self.run_update(self._step_and_move_targets, batch)
        keep_some_spread(self.policy)

    def _step_and_move_targets(self, batch: TensorDict) -> None:
        self._gradient_step(batch)
        self.update_targets(self.now(self.tau))

    expectile: float = setting(0.7, checks.fraction)
    inverse_temperature: float = setting(3.0, checks.number)
    reward_scale: float | None = setting(None, checks.positive, fixed=True)
    reward_shift: float = setting(0.0, checks.number, -math.inf)

    def _set_up(self) -> None:
        self._transform_rewards()

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> StochasticPolicy:
        return cloning_policy(spaces, trunk, head)

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        features = self.policy.trunk.size + (self.privileged_trunk.size if spaces.privileged else 0)
        self.value = mlp(features, self.hidden, 1, self.architecture.activation)

    def configure_optimizers(self) -> Optimizer:  # type: ignore[override]
        """One. The three losses share only the encoder and the core."""
        actor = {*self.policy.head.parameters(), *self.policy.parameters(recurse=False)}
        trained = [each for each in self.parameters() if each.requires_grad]
        return self.make_optimizer((p for p in trained if p in actor), (p for p in trained if p not in actor))

    def _reward_unit(self) -> float:
        starts = self._logged.starts
        ends = [*starts[1:], len(self._logged)]
        starts = np.concatenate([np.arange(*each, _LONGEST_EPISODE) for each in zip(starts, ends, strict=True)])
        returns = np.add.reduceat(self._rewards.astype(float), starts)
        # An expert's returns hardly differ, and in a short episode a span of 1000 would be all on a few steps.
        span = max(np.ptp(returns), np.abs(returns).max())
        return float(span / min(1000, 10 * len(self._logged) / len(returns)))
