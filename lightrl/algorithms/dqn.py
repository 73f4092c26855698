"""Deep Q-learning: Mnih et al. (2015), https://doi.org/10.1038/nature14236, and its double and recurrent forms."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.q_learning import QLearning
from lightrl.config.serialization import Missing
from lightrl.envs.spaces import Spaces
from lightrl.exploration.strategies import RND, EpsilonGreedy, Exploration, as_strategy
from lightrl.networks.values import QNetwork
from lightrl.policies.q import QPolicy

_EPSILON_GREEDY = EpsilonGreedy()


class DQN(QLearning):
    """Args:
    exploration: a strategy from `lightrl.exploration`, or "epsilon_greedy", "vector_epsilon", "epsilon_z" or "rnd"
        for one with its defaults.
    **settings: those of `QLearning`, `OffPolicy` and `Agent`.
    """

    def __init__(self, *, exploration: Exploration | str = _EPSILON_GREEDY, **settings: Any) -> None:
        super().__init__(**settings)
        self.exploration = as_strategy("exploration", exploration)
        self.novelty_lr = self.exploration.lr if isinstance(self.exploration, RND) else None

    def make_policy(self, spaces: Spaces, network: QNetwork) -> QPolicy:
        if isinstance(self.exploration, Missing):  # it may be an RND, whose networks the stored weights then hold
            self.exploration()
        return QPolicy(spaces, network, self.exploration)

    def reward(self, batch: TensorDict) -> Tensor:
        if isinstance(self.exploration, RND):
            return super().reward(batch) + self.now(self.exploration.scale) * batch["next", "novelty"]
        return super().reward(batch)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        return super().schedules() | self.exploration.schedules()


class DDQN(DQN):
    """DQN with the double target: van Hasselt et al. (2016), https://arxiv.org/abs/1509.06461."""

    def __init__(self, *, double: bool = True, **settings: Any) -> None:
        super().__init__(double=double, **settings)


class DRQN(DQN):
    """DQN with a core: Hausknecht and Stone (2015), https://arxiv.org/abs/1507.06527."""

    def __init__(self, *, core: str | None = "lstm", batch_size: int = 256, **settings: Any) -> None:
        super().__init__(core=core, batch_size=batch_size, **settings)
