"""Keeps a trained head's continuous actions as they were, under other bounds or another squashing."""

import torch
from torch import Tensor, nn

_NEARLY_1 = 0.999  # tanh never reaches 1


class RemappedLinear(nn.Linear):
    """The last layer of such a head. Its outputs from `first` on are the means of `count` continuous actions.

    Attributes:
        was_squashed, is_squashed: whether tanh made actions of the means, and whether it does now.
        limit: where the old actions were clipped.
        scale, shift: from the old actions to the new, both of which have their bounds at -1 and 1.
        gain: of a path around the old bounds. It starts at 0, and lets the policy learn to use the new ones.
    """

    was_squashed: Tensor
    is_squashed: Tensor
    limit: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, layer: nn.Linear, first: int, count: int) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.sizes = [first, count, layer.out_features - first - count]
        self.gain = nn.Parameter(layer.weight.new_zeros(count), layer.weight.requires_grad)
        for name in ("was_squashed", "is_squashed"):
            self.register_buffer(name, layer.weight.new_zeros((), dtype=torch.bool))
        for name in ("limit", "scale", "shift"):
            self.register_buffer(name, layer.weight.new_zeros(count))

    def forward(self, x: Tensor) -> Tensor:
        before, mean, after = super().forward(x).split(self.sizes, -1)
        old = torch.where(self.was_squashed, mean.tanh(), mean.clamp(-self.limit, self.limit))
        new = self.scale * old + self.shift
        new = torch.where(self.is_squashed, new.clamp(-_NEARLY_1, _NEARLY_1).atanh(), new)
        return torch.cat([before, new + self.gain * mean, after], -1)
