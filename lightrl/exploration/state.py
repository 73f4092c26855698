"""What exploration remembers."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch


@dataclass
class ExplorationState:
    """What exploration keeps for each of N environments from step to step. A strategy may add attributes.

    Attributes:
        rank: [N], each one's number among all the run's `total` environments.
        action: [N], a random action that is being repeated.
        steps_left: [N], for how much longer.
    """

    rank: np.ndarray
    total: int
    action: np.ndarray = field(init=False)
    steps_left: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.action, self.steps_left = np.zeros((2, len(self.rank)), np.int64)

    @classmethod
    def of(cls, tree: dict[str, Any]) -> Self:
        """From the `exploration` of a policy's state. It copies: a view would keep every earlier state alive."""
        state = cls.__new__(cls)
        for name, each in tree.items():
            setattr(state, name, each.numpy().copy() if torch.is_tensor(each) else each)
        return state

    def to_tree(self) -> dict[str, Any]:
        """Its tensors stay on the CPU, where strategies work."""
        return {name: torch.as_tensor(each) if type(each) is np.ndarray else each for name, each in vars(self).items()}
