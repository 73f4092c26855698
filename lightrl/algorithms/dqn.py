"""Deep Q-learning: Mnih et al. (2015), https://doi.org/10.1038/nature14236, and its double and recurrent forms."""

from collections.abc import Callable
from typing import Unpack

from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.q_learning import QLearning
from lightrl.algorithms.settings import QLearningSettings
from lightrl.config.serialization import Missing
from lightrl.envs.spaces import Spaces
from lightrl.exploration.strategies import RND, EpsilonGreedy, Exploration, over_values
from lightrl.networks.trunk import Trunk
from lightrl.policies.q import QPolicy

_EPSILON_GREEDY = EpsilonGreedy()


class DQN(QLearning):
    """Acts on its values by an exploration strategy, and learns them from replay.

    Args:
        exploration: a strategy from `lightrl.exploration`, or "epsilon_greedy", "vector_epsilon", "epsilon_z" or
            "rnd" for one with its defaults.
    """

    default_settings = {"huber": 1.0, "batch_size": 128, "updates_per_frame": 0.25}

    def __init__(
        self, *, exploration: Exploration | str = _EPSILON_GREEDY, **settings: Unpack[QLearningSettings]
    ) -> None:
        super().__init__(**settings, exploration=None)
        self.exploration = over_values(exploration)
        self.novelty_lr = self.exploration.lr if isinstance(self.exploration, RND) else None

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> QPolicy:
        if isinstance(self.exploration, Missing):  # it may be an RND, whose networks the stored weights then hold
            self.exploration()
        return QPolicy(spaces, trunk, head, self.exploration)

    def reward(self, batch: TensorDict) -> Tensor:
        if isinstance(self.exploration, RND):
            return super().reward(batch) + self.now(self.exploration.scale) * batch["next", "novelty"]
        return super().reward(batch)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        return super().schedules() | ({} if self._explores_little else self.exploration.schedules())


class DDQN(DQN):
    """DQN with the double target: van Hasselt et al. (2016), https://arxiv.org/abs/1509.06461."""

    default_settings = {"double": True}


class DRQN(DQN):
    """DQN with a core: Hausknecht and Stone (2015), https://arxiv.org/abs/1507.06527."""

    default_settings = {"core": "lstm", "batch_size": 256, "updates_per_frame": 0.125}
