"""What exploration remembers."""

from types import SimpleNamespace
from typing import Self

import numpy as np
import torch

from lightrl.aliases import PolicyState


class ExplorationState(SimpleNamespace):
    """What exploration keeps for each of N environments from step to step. A strategy may add attributes.

    Attributes:
        rank: [N], each one's number among all the run's `total` environments.
        action: [N], a random action that is being repeated.
        steps_left: [N], for how much longer.
    """

    @classmethod
    def as_arrays(cls, tree: PolicyState) -> Self:
        """From the `exploration` of a policy's state. It copies: a view would keep every earlier state alive."""
        state = cls(**tree)
        for name, each in tree.items():
            if isinstance(each, torch.Tensor):
                setattr(state, name, int(each[0]) if name == "total" else each.cpu().numpy().copy())
        return state

    def to_tree(self) -> PolicyState:
        return {name: torch.from_numpy(each) if type(each) is np.ndarray else each for name, each in vars(self).items()}
