"""Networks that value actions: one value for each discrete action, or critics of a continuous one."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightrl.networks.layers import Activation, hidden_layers, make_activation, mlp
from lightrl.networks.trunk import Trunk


class QNetwork(nn.Module):
    def __init__(self, trunk: Trunk, head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head


class Dueling(nn.Module):
    """A state's value plus centred advantages (Wang et al. 2016). Each has its own copy of the last hidden layer."""

    def __init__(self, inputs: int, widths: Sequence[int], actions: int, activation: Activation) -> None:
        super().__init__()
        self.shared = hidden_layers(inputs, widths[:-1], activation, None)
        size = (inputs, *widths[:-1])[-1]
        self.value = mlp(size, widths[-1:], 1, activation)
        self.advantage = mlp(size, widths[-1:], actions, activation)

    def forward(self, features: Tensor) -> Tensor:
        shared = self.shared(features)
        advantage = self.advantage(shared)
        return self.value(shared) + advantage - advantage.mean(-1, keepdim=True)


def allowed(q: Tensor, mask: Tensor | None) -> Tensor:
    return q if mask is None else q.where(mask, -torch.inf)


class Critics(nn.ModuleList):
    """Several Q networks, each from [B, T, features + action] to [B, T, 1]."""

    def forward(self, features: Tensor, action: Tensor, *, first: int | None = None) -> Tensor:
        """[count, B, T] values of [B, T, _] inputs; from only the `first` so many networks if given."""
        x = torch.cat([features, action], -1)
        return torch.stack([critic(x).squeeze(-1) for critic in list(self)[:first]])


class EnsembleLayer(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        """Takes [networks, N, inputs] for the first so many networks."""
        return self.bias[: len(x)].baddbmm(x, self.weight[: len(x)])


class QEnsemble(nn.Module):
    """`Critics` that are multilayer perceptrons, evaluated in one batched product a layer."""

    def __init__(self, count: int, inputs: int, widths: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.count = count
        self.layers = nn.ModuleList(EnsembleLayer(count, *sizes) for sizes in pairwise((inputs, *widths, 1)))
        self.activation = make_activation(activation)

    def forward(self, features: Tensor, action: Tensor, *, first: int | None = None) -> Tensor:
        x = torch.cat([features, action], -1).flatten(0, -2).expand(first or self.count, -1, -1)
        for depth, layer in enumerate(self.layers):
            x = layer(self.activation(x) if depth else x)
        return x.view(len(x), *action.shape[:-1])
