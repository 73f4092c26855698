"""Soft actor-critic with a learned temperature: Haarnoja et al. (2018), https://arxiv.org/abs/1812.05905.

On discrete actions, expectations are exact sums: Christodoulou (2019), https://arxiv.org/abs/1910.07207.
"""

import math

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.errors import UsageError
from lightrl.networks.trunk import Trunk
from lightrl.optim.loss import Loss
from lightrl.policies.base import Policy
from lightrl.policies.heads import SquashedPolicy, StochasticPolicy


@has_settings
class SAC(QActorCritic):
    """Maximises the return plus the policy's entropy, weighted by a temperature.

    Each update takes a step on `loss`, the sum over two critics of (Q(s, a) - R - g `bootstrap`)^2. R sums `n_step`
    discounted rewards, without entropy, and g is gamma to the power of their number, or 0 after a termination. It then
    takes a step on `actor_loss`, and moves the target critics the share `tau` of the way to the critics.

    Args:
        temperature: its first value.
        learn_temperature: move it so that the entropy meets `target_entropy`.
        target_entropy: of actions scaled to -1..1. None is minus the number of action dimensions, or for
            discrete actions 0.3 log(the number of allowed actions).
    """

    capabilities = Capabilities(actions="discrete or bounded")
    default_settings = {"lr": 1e-3, "n_step": 2, "tau": 0.02, "warmup_frames": 500, "activation": "auto"}
    outputs_per_action = 2  # the mean and the log deviation of each continuous action

    def bootstrap(self, batch: TensorDict, next_features: Tensor) -> Tensor:
        """The soft value of the next state. It takes no gradient."""
        if self.policy.spaces.actions.continuous:
            return self.next_value(next_features)
        return self._soft_value(self.target_critics, next_features, batch.get(("next", MASK_KEY), None))[0]

    def next_value(self, next_features: Tensor) -> Tensor:
        """min Q'(s', a') - temperature log pi(a' | s'), for a sampled a' and the target critics Q'."""
        action, log_prob = self.policy.gaussian(next_features).sample_squashed()
        return self.target_critics(next_features, action).amin(0) - self.log_temperature.exp() * log_prob

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        """Terms `actor` and `temperature`. For continuous actions, outputs `action` and `log_prob`."""
        temperature = self.log_temperature.detach().exp()
        actions, mask = self.policy.spaces.actions, batch.get(MASK_KEY, None)
        if actions.continuous:
            action, log_prob = self.policy.gaussian(features).sample_squashed()
            entropy = -log_prob
            value = self.action_value(features, action) - temperature * log_prob
            outputs = {"action": action, "log_prob": log_prob}
            default_entropy = -actions.size
        else:
            value, entropy = self._soft_value(self.critics, features, mask)
            outputs = {}
            default_entropy = 0.3 * (math.log(actions.size) if mask is None else mask.sum(-1).clamp(min=1).log())
        terms = {"actor": -value}
        if self.log_temperature.requires_grad:
            target = default_entropy if self.target_entropy is None else self.target_entropy
            terms["temperature"] = self.log_temperature * (entropy.detach() - target)
        self.record("entropy", entropy.detach(), batch["weight"])
        self.record("temperature", temperature)
        return Loss(terms, outputs)

    def action_value(self, features: Tensor, action: Tensor) -> Tensor:
        """[B, L], the value of continuous actions that the actor climbs."""
        return self.critics(features, action).amin(0)

    def _soft_value(self, critics: nn.Module, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Over discrete actions, the expected value with the entropy's bonus, and that entropy."""
        choice = self.policy.distribution(self.policy.head(features), mask)
        entropy, expected = choice.entropy(), (choice.log_probs.exp() * critics(features).amin(0)).sum(-1)
        return expected + self.log_temperature.detach().exp() * entropy, entropy

    temperature: float = setting(0.2, checks.positive, fixed=True, keep_as="_first_temperature")
    learn_temperature: bool = setting(True, checks.flag, fixed=True)
    target_entropy: float | None = setting(None, checks.number, -math.inf)

    def _set_up(self) -> None:
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self._first_temperature)), self.learn_temperature)

    def build(self, spaces: Spaces) -> None:
        for name in ("next_value", "action_value"):
            if not spaces.actions.continuous and getattr(type(self), name) is not getattr(SAC, name):
                raise UsageError(f"SAC calls {name} only on continuous actions. Override bootstrap or actor_loss.")
        super().build(spaces)

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> Policy:
        return (SquashedPolicy if spaces.actions.continuous else StochasticPolicy)(spaces, trunk, head)

    def actor_parameters(self) -> list[Tensor]:
        return [*super().actor_parameters(), self.log_temperature]
