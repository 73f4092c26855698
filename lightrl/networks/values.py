"""Networks with one value for each discrete action."""

import torch
from torch import Tensor, nn

from lightrl.envs.spaces import Spaces
from lightrl.networks.layers import hidden_layers, mlp
from lightrl.networks.trunk import Architecture, Trunk


class QNetwork(nn.Module):
    def __init__(self, trunk: Trunk, head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head


class Dueling(nn.Module):
    """A state's value plus centred advantages (Wang et al. 2016). Each has its own copy of the last hidden layer."""

    def __init__(self, inputs: int, widths: tuple[int, ...], actions: int, activation: str) -> None:
        super().__init__()
        self.shared = hidden_layers(inputs, widths[:-1], activation, None)
        size = (inputs, *widths[:-1])[-1]
        self.value = mlp(size, widths[-1:], 1, activation, None)
        self.advantage = mlp(size, widths[-1:], actions, activation, None)

    def forward(self, features: Tensor) -> Tensor:
        shared = self.shared(features)
        advantage = self.advantage(shared)
        return self.value(shared) + advantage - advantage.mean(-1, keepdim=True)


def q_network(spaces: Spaces, architecture: Architecture, dueling: bool) -> QNetwork:
    """The `hidden` layers follow the core."""
    trunk = Trunk(spaces, architecture, (architecture.core_size,), skip_core=True)
    layout = (trunk.size, architecture.hidden, spaces.actions.size, architecture.activation)
    return QNetwork(trunk, Dueling(*layout) if dueling else mlp(*layout, None))


def allowed(q: Tensor, mask: Tensor | None) -> Tensor:
    return q if mask is None else q.where(mask, -torch.inf)
