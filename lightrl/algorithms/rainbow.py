"""Rainbow: Hessel et al. (2018), https://arxiv.org/abs/1710.02298, with the noisy networks of Fortunato et al."""

import torch
from torch import Tensor, nn

from lightrl.algorithms.c51 import C51
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.envs.spaces import Spaces
from lightrl.exploration import EpsilonGreedy
from lightrl.networks import PolicyInput, Trunk
from lightrl.policies import QPolicy
from lightrl.policies.base import Extras, State
from lightrl.runtime import noise


@has_settings
class Rainbow(C51):
    """C51 with double targets, a dueling head, prioritised replay, several-step returns, and noisy weights to explore.

    Args:
        weight_noise: the first deviation of the head's weights, times the root of their inputs. It is then learned.
    """

    default_settings = {"double": True, "dueling": True, "prioritized": True, "exploration": EpsilonGreedy(0.0)}

    weight_noise: float = setting(0.5, checks.positive)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        head = super().make_head(features, outputs)
        for name, layer in list(head.named_modules()):
            if isinstance(layer, nn.Linear):
                head.set_submodule(name, NoisyLinear(layer, self.weight_noise))
        return head

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> QPolicy:
        return NoisyPolicy(spaces, trunk, head, self.exploration)


class NoisyLinear(nn.Module):
    """Adds factorised Gaussian noise to a layer's weights in training mode. Each call draws its own."""

    def __init__(self, mean: nn.Linear, deviation: float) -> None:
        super().__init__()
        self.mean, self.deviation = mean, nn.Linear(mean.in_features, mean.out_features)
        for each in self.deviation.parameters():
            nn.init.constant_(each, deviation / mean.in_features**0.5)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.mean(x)
        sizes = [self.mean.in_features, self.mean.out_features]
        draw = noise.normal_like(torch.empty(sum(sizes), device=x.device))
        of_inputs, of_outputs = (draw.sign() * draw.abs().sqrt()).split(sizes)
        return self.mean(x) + self.deviation(x * of_inputs) * of_outputs


class NoisyPolicy(QPolicy):
    """Policies act in eval mode, so this one turns the noise back on to explore."""

    def forward(self, inputs: PolicyInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        switched = [each for each in self.head.modules() if isinstance(each, NoisyLinear) and each.training != explore]
        for layer in switched:
            layer.training = explore
        try:
            return super().forward(inputs, state, explore)
        finally:
            for layer in switched:
                layer.training = not explore
