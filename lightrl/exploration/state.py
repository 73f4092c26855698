"""What exploration remembers."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class ExplorationState:
    """What exploration keeps for each of N environments from step to step.

    Attributes:
        rank: [N], each one's number among all the run's `total` environments.
        action: [N], a random action that is being repeated.
        steps_left: [N], for how much longer.
        option: [N], the option that chose the last action, for a policy that has options.
        notes: [N, ...] arrays about the last action, which become keys of the rollout.
    """

    rank: np.ndarray
    total: int
    action: np.ndarray = field(init=False)
    steps_left: np.ndarray = field(init=False)
    option: np.ndarray | None = None
    notes: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.action, self.steps_left = np.zeros((2, len(self.rank)), np.int64)
