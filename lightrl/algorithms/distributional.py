"""What C51, QR-DQN and Rainbow share: a distribution of returns for each action, and acting on its mean."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.envs.spaces import MASK_KEY
from lightrl.functional import greedy_action


class ReturnsHead(nn.Module):
    """Gives the means of the actions' returns. Those are quantiles, or with a `support` the logits of its atoms."""

    support: Tensor | None

    def __init__(self, network: nn.Module, size: int, support: Tensor | None) -> None:
        super().__init__()
        self.network, self.size = network, size
        self.register_buffer("support", support)

    def distributions(self, features: Tensor) -> Tensor:
        """[B, T, actions, size]."""
        return self.network(features).float().unflatten(-1, (-1, self.size))

    def mean(self, distributions: Tensor) -> Tensor:
        return distributions.mean(-1) if self.support is None else (distributions.softmax(-1) * self.support).sum(-1)

    def forward(self, features: Tensor) -> Tensor:
        return self.mean(self.distributions(features))

    def inspect(self, features: Tensor) -> dict[str, Tensor]:
        found = self.distributions(features)
        if self.support is None:
            return {"quantiles": found}
        return {"atom_probs": found.softmax(-1), "atoms": self.support.expand(*found.shape[:2], -1)}


def taken_and_next(method: Any, batch: TensorDict) -> tuple[Tensor, Tensor, Tensor]:
    """The features, the [B, L, size] outputs for the taken actions, and the target network's for the best next ones."""
    online, target = method.policy.head, method.target_network.head
    features = method.online_features(batch)
    with torch.no_grad():
        following = target.distributions(method.next_features(batch, method.target_network.trunk))
        chooser = method.next_values(batch, method.policy) if method.double_q else target.mean(following)
        best = greedy_action(chooser, batch.get(("next", MASK_KEY), None))
    taken = _of_action(online.distributions(features), batch["action"])
    method.record("q", online.mean(taken.detach()), batch["weight"])
    return features, taken, _of_action(following, best)


def _of_action(distributions: Tensor, action: Tensor) -> Tensor:
    return distributions.take_along_dim(action[..., None, None], -2).squeeze(-2)
