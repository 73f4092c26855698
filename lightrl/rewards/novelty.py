"""How new an observation is: the error of a trained network in predicting a frozen random one."""

from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.envs.spaces import Spaces
from lightrl.networks.architecture import Architecture
from lightrl.networks.layers import hidden_layers, mlp
from lightrl.networks.trunk import PolicyInput, Trunk

_WIDTH, _OUTPUTS = 64, 16


class Novelty(nn.Module):
    """Both networks are small heads on one frozen random encoder. It never has a core."""

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.trunk = Trunk(spaces, replace(architecture, core=None))
        widths = architecture.hidden[:-1]
        self.body = hidden_layers(self.trunk.size, widths, architecture.activation)
        size = (self.trunk.size, *widths)[-1]
        self.target = mlp(size, (_WIDTH,), _OUTPUTS, "relu", None)
        self.requires_grad_(False)
        self.predictor = mlp(size, (_WIDTH,), _OUTPUTS, "relu", None)
        self._moments = np.zeros(3)  # count, mean and summed squared deviation; float64, which not every GPU has

    def error(self, inputs: PolicyInput) -> Tensor:
        """[B, T]."""
        self.trunk.eval()
        encoded = self.body(self.trunk.unroll(inputs, torch.empty(0)))
        return (self.predictor(encoded) - self.target(encoded)).square().mean(-1)

    @torch.no_grad()
    def score(self, rollout: TensorDict) -> Tensor:
        """[B, T], the standardised errors of what a rollout's steps led to."""
        device = next(self.parameters()).device
        reached = PolicyInput.of(rollout["next"]).map(lambda leaf: leaf.to(device))
        errors = self.error(reached).cpu().T  # in the order that they happened
        counted, bonus = rollout["weight"].cpu().T > 0, torch.zeros_like(errors)
        bonus[counted] = torch.from_numpy(self.standardize(errors[counted].numpy())).float()
        return bonus.T.to(rollout["weight"].device)

    def standardize(self, errors: np.ndarray) -> np.ndarray:
        """Each of [N] errors in turn joins the whole run's mean and sample deviation, and is then scaled by them."""
        if not len(errors):
            return errors
        count, mean, squares = self._moments
        origin = mean if count else errors[0]
        shifted, counts = errors.astype(float) - origin, count + np.arange(1, len(errors) + 1)
        means = shifted.cumsum() / counts
        spreads = np.maximum(squares + np.square(shifted).cumsum() - counts * np.square(means), 0)
        self._moments = np.array([counts[-1], origin + means[-1], spreads[-1]])
        return (shifted - means) / (np.sqrt(spreads / np.maximum(counts - 1, 1)) + 1e-10)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._moments)

    def set_extra_state(self, state: Tensor) -> None:
        self._moments = state.numpy(force=True).copy()
