"""Strategies hold only settings. They act on NumPy arrays, and draw from `Turn.rng`, which runs save."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightrl.config import checks, user_code
from lightrl.config.configurable import Configurable
from lightrl.config.schedules import Linear, Rate, check_rate, schedules_in, value_at
from lightrl.config.serialization import Missing, is_default
from lightrl.errors import UsageError
from lightrl.exploration.state import ExplorationState
from lightrl.runtime import noise

_FALLING = Linear(1.0, 0.05, until=0.2)
_NARROWING = Linear(1.0, 0.032, until=0.2)


class Turn(NamedTuple):
    """One step of N environments."""

    q: np.ndarray  # [N, actions], minus infinity where a mask forbids
    is_init: np.ndarray  # [N]
    progress: float  # of the run, from 0 to 1
    habits: ExplorationState

    @property
    def rng(self) -> np.random.Generator:
        """The generator to draw from, so that runs repeat and resume."""
        return noise.generator()

    def greedy(self) -> np.ndarray:
        return self.q.argmax(1)

    def random(self) -> np.ndarray:
        """Uniform among the allowed actions."""
        return np.where(self.q == -np.inf, -1.0, self.rng.random(self.q.shape)).argmax(1)

    def random_or_greedy(self, epsilon: Any) -> np.ndarray:
        exploring = self.chance(epsilon)
        return np.where(exploring, self.random(), self.greedy()) if np.count_nonzero(exploring) else self.greedy()

    def allows(self, actions: np.ndarray) -> np.ndarray:
        return self.q[np.arange(len(actions)), actions] != -np.inf

    def chance(self, probability: Any) -> np.ndarray:
        """[N] booleans, each true with this probability."""
        return self.rng.random(len(self.q)) < probability


class Exploration(Configurable):
    """The base of strategies. A subclass defines `choose`."""

    def choose(self, turn: Turn) -> np.ndarray:
        """[N] action indices."""
        raise NotImplementedError

    def schedules(self) -> dict[str, Callable[[float], float]]:
        """Those of its settings that are logged."""
        return schedules_in(self, self.settings)


class EpsilonGreedy(Exploration):
    """Args:
    epsilon: the chance of a uniformly random action.
    """

    def __init__(self, epsilon: Rate = _FALLING) -> None:
        self.epsilon = check_rate("epsilon", epsilon, 1.0)

    def choose(self, turn: Turn) -> np.ndarray:
        return turn.random_or_greedy(value_at(self.epsilon, turn.progress))


class VectorEpsilon(Exploration):
    """An epsilon for each environment. The schedule shrinks the number that explore (Xin et al. 2025).

    Args:
        exploring_share: of the environments, though never fewer than two. A lone one's epsilon falls with it instead.
        min_epsilon: that of the others.
        spread: the exploring ones' epsilons rise evenly from `min_epsilon` towards `min_epsilon + spread`.
    """

    def __init__(self, exploring_share: Rate = _NARROWING, *, min_epsilon: float = 0.01, spread: float = 0.8) -> None:
        self.exploring_share = check_rate("exploring_share", exploring_share, 1.0)
        self.min_epsilon = checks.fraction("min_epsilon", min_epsilon)
        self.spread = checks.fraction("spread", spread)

    def epsilons(self, ranks: np.ndarray, total: int, progress: float) -> np.ndarray:
        share = value_at(self.exploring_share, progress)
        exploring = max(int(share * total), 2)
        rungs = np.maximum(ranks - (total - exploring), 0) / exploring if total > 1 else np.array([share])
        return self.min_epsilon + self.spread * rungs

    def choose(self, turn: Turn) -> np.ndarray:
        return turn.random_or_greedy(self.epsilons(turn.habits.rank, turn.habits.total, turn.progress))


class EpsilonZ(Exploration):
    """Repeats a random action for a heavy-tailed number of steps (Dabney et al. 2021).

    Args:
        epsilon: the chance of starting to. The episode's end stops it, and so does a mask that forbids the action.
        exponent: of the zeta distribution of the duration, above 1. Lower gives longer ones.
    """

    def __init__(self, epsilon: Rate = _FALLING, *, exponent: float = 2.0) -> None:
        self.epsilon = check_rate("epsilon", epsilon, 1.0)
        self.exponent = checks.number("exponent", exponent, 1.01)

    def choose(self, turn: Turn) -> np.ndarray:
        habits = turn.habits
        left = habits.steps_left * (turn.allows(habits.action) & ~turn.is_init)
        starting = (left == 0) & turn.chance(value_at(self.epsilon, turn.progress))
        habits.action = np.where(starting, turn.random(), habits.action)
        left = np.where(starting, turn.rng.zipf(self.exponent, len(left)), left)
        habits.steps_left = np.maximum(left - 1, 0)
        return np.where(left > 0, habits.action, turn.greedy())


class CorrelatedNoise(Exploration):
    """For continuous actions: the policy's own Gaussian noise drifts, as an Ornstein-Uhlenbeck process does.

    Each step's noise keeps its unit variance, so no loss changes (as in Eberhard et al. 2023). The warm-up drifts too.

    Args:
        correlation: between the noise of one step and of the next. It lasts about 1 / (1 - correlation) steps.
    """

    def __init__(self, correlation: float = 0.95) -> None:
        self.correlation = checks.number("correlation", correlation, 0, 0.9999)


class RND(Exploration):
    """Random network distillation (Burda et al. 2019): the learner adds a bonus for novel observations to the reward.

    Args:
        scale: of the bonus, which is standardised over the run.
        lr: of the network that learns to predict a frozen one.
        acting: the strategy that picks the actions. With the default, a policy that samples its own goes on doing so.
    """

    @classmethod
    def _load_named(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return user_code.load_parts(settings, (), ("acting",))

    def __init__(self, scale: Rate = 0.01, *, lr: Rate = 1e-4, acting: Exploration | str = "epsilon_greedy") -> None:
        self.scale, self.lr = check_rate("scale", scale), check_rate("lr", lr)
        self.acting = as_strategy("acting", acting)
        if isinstance(self.acting, RND):
            raise UsageError("acting cannot be another RND. Use EpsilonGreedy, VectorEpsilon or EpsilonZ.")

    def choose(self, turn: Turn) -> np.ndarray:
        return self.acting.choose(turn)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        return self.acting.schedules() | {f"rnd_{name}": rate for name, rate in super().schedules().items()}


_BY_NAME = {
    **{"epsilon_greedy": EpsilonGreedy, "vector_epsilon": VectorEpsilon, "epsilon_z": EpsilonZ},
    **{"rnd": RND, "correlated_noise": CorrelatedNoise},
}


def as_strategy(setting: str, value: Any) -> Any:
    """A name stands for that strategy with its defaults."""
    if isinstance(value, Exploration | Missing):
        return value
    if not isinstance(value, str):
        raise UsageError(f"{setting} must be a strategy such as EpsilonZ(), or one of {', '.join(_BY_NAME)}.")
    return _BY_NAME[checks.one_of(setting, value, _BY_NAME)]()


def over_values(value: Any) -> Any:
    """`as_strategy` for a method that acts on the values of discrete actions."""
    strategy = as_strategy("exploration", value)
    if isinstance(getattr(strategy, "acting", strategy), CorrelatedNoise):
        raise UsageError("CorrelatedNoise is for continuous actions. For discrete ones, EpsilonZ repeats an action.")
    return strategy


def beside_sampling(value: Any, method: str) -> tuple[RND | None, CorrelatedNoise | None]:
    """What `exploration` adds to a method that samples its own actions: a bonus for novelty, and correlated noise."""
    strategy = as_strategy("exploration", value)
    if isinstance(strategy, Missing):
        strategy()
    rnd = strategy if isinstance(strategy, RND) else None
    if rnd is not None:
        strategy = None if is_default(rnd, "acting") else rnd.acting
    if not isinstance(strategy, CorrelatedNoise | None):
        raise UsageError(
            f"{type(strategy).__name__} is for methods such as DQN. {method} takes RND, CorrelatedNoise, or "
            "RND(acting=CorrelatedNoise())."
        )
    return rnd, strategy
