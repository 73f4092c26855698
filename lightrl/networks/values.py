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
    """A state's value plus centred advantages (Wang et al. 2016). Each has its own copy of the last hidden layer.

    Args:
        atoms: the outputs that each action has, side by side. They are joined atom by atom.
    """

    def __init__(
        self, inputs: int, widths: Sequence[int], outputs: int, activation: Activation, atoms: int = 1
    ) -> None:
        super().__init__()
        self.shared, self.atoms = hidden_layers(inputs, widths[:-1], activation, None), atoms
        size = (inputs, *widths[:-1])[-1]
        self.value = mlp(size, widths[-1:], atoms, activation)
        self.advantage = mlp(size, widths[-1:], outputs, activation)

    def forward(self, features: Tensor) -> Tensor:
        shared = self.shared(features)
        advantage = self.advantage(shared).unflatten(-1, (-1, self.atoms))
        return (self.value(shared).unsqueeze(-2) + advantage - advantage.mean(-2, keepdim=True)).flatten(-2)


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

    def __init__(
        self, count: int, inputs: int, widths: Sequence[int], activation: Activation, outputs: int = 1
    ) -> None:
        super().__init__()
        self.count = count
        self.layers = nn.ModuleList(EnsembleLayer(count, *sizes) for sizes in pairwise((inputs, *widths, outputs)))
        self.activation = make_activation(activation)

    def forward(self, features: Tensor, action: Tensor, *, first: int | None = None) -> Tensor:
        x = torch.cat([features, action], -1).flatten(0, -2).expand(first or self.count, -1, -1)
        for depth, layer in enumerate(self.layers):
            x = layer(self.activation(x) if depth else x)
        return x.view(len(x), *action.shape[:-1], x.shape[-1]).squeeze(-1)


class DiscreteCritics(nn.Module):
    """`Critics` of discrete actions. Each gives the values of all actions from the features alone."""

    def __init__(self, critics: nn.Module) -> None:
        super().__init__()
        self.critics = critics

    def forward(self, features: Tensor, action: Tensor | None = None) -> Tensor:
        """[count, B, T] values of these [B, T] actions, or without any the [count, B, T, actions] values of all."""
        values = self.critics(features, features[..., :0])
        values = values.reshape(len(values), *features.shape[:-1], -1)
        return values if action is None else values.take_along_dim(action[None, ..., None], -1).squeeze(-1)
