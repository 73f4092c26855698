"""Strategies hold only settings. Those here act alike on arrays and tensors, and make the same draws at each step."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightrl.aliases import PolicyState, Settings
from lightrl.config import checks, user_code
from lightrl.config.configurable import Configurable
from lightrl.config.schedules import Linear, Rate, check_rate, schedules_in, value_at
from lightrl.config.serialization import Missing, is_default
from lightrl.envs.history import library_of
from lightrl.errors import UsageError
from lightrl.networks.arrays import Rows, beside, pick
from lightrl.runtime import noise

_FALLING = Linear(1.0, 0.05, until=0.2)
_NARROWING = Linear(1.0, 0.032, until=0.2)
_TABULATED = 64  # the longest duration in the table of a zeta distribution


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


class Turn(NamedTuple):
    """One step of N environments, as NumPy arrays. A strategy that says `on_tensors = True` may get tensors."""

    q: Rows  # [N, actions], minus infinity where a mask forbids
    is_init: Rows  # [N]
    progress: float | Tensor  # of the run, from 0 to 1
    habits: ExplorationState
    warming_up: bool | Tensor = False
    rates: Sequence[tuple[Rate, Tensor]] = ()  # the strategy's schedules, with their present values

    @property
    def rng(self) -> np.random.Generator:
        """The generator to draw from, so that runs repeat and resume."""
        return noise.generator()

    def now(self, rate: Rate) -> float | Tensor:
        """The present value of a setting that may be a schedule."""
        for schedule, value in self.rates:
            if schedule is rate:
                return value
        return value_at(rate, float(self.progress)) if callable(rate) else rate

    def uniform(self, *shape: int) -> Rows:
        """Draws from 0 to 1."""
        if isinstance(self.q, np.ndarray):
            return noise.generator().random(shape, np.float32)
        return noise.uniform_like(self.q.new_empty(shape, dtype=torch.float32))

    def chance(self, probability: float | Rows) -> Rows:
        """[N] booleans, each true with this probability."""
        return self.uniform(len(self.q)) < probability

    def greedy(self) -> Rows:
        return self.q.argmax(1)

    def random(self) -> Rows:
        """Uniform among the allowed actions."""
        return self._best_allowed(self.uniform(*self.q.shape))

    def random_where(self, flags: bool | Rows, otherwise: Rows) -> Rows:
        """Random actions in these rows."""
        scores = self.uniform(*self.q.shape)
        if not _may_be_any(flags):
            return otherwise
        return library_of(scores).where(flags, self._best_allowed(scores), otherwise)

    def random_or_greedy(self, epsilon: float | Rows) -> Rows:
        return self.random_where(self.chance(epsilon), self.greedy())

    def allows(self, actions: Rows) -> Rows:
        return pick(self.q, actions) != -math.inf

    def _best_allowed(self, scores: Rows) -> Rows:
        return library_of(scores).where(self.q == -math.inf, -1.0, scores).argmax(1)


def _may_be_any(flags: bool | Rows) -> bool:
    """Work that no row needs is skipped on arrays. A tensor is never read."""
    if isinstance(flags, np.ndarray):
        return bool(np.count_nonzero(flags))
    return flags is not False


class Exploration(Configurable):
    """The base of strategies. A subclass defines `choose`.

    Attributes:
        on_tensors: whether `choose` also takes tensors, and reads none. A subclass does not inherit it.
    """

    on_tensors = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls.on_tensors = vars(cls).get("on_tensors", False)

    def choose(self, turn: Turn) -> Rows:
        """[N] action indices."""
        raise NotImplementedError

    def schedules(self) -> dict[str, Callable[[float], float]]:
        """Those of its settings that are logged."""
        return schedules_in(self, self.settings)


class EpsilonGreedy(Exploration):
    """Args:
    epsilon: the chance of a uniformly random action.
    """

    on_tensors = True

    def __init__(self, epsilon: Rate = _FALLING) -> None:
        self.epsilon = check_rate("epsilon", epsilon, 1.0)

    def choose(self, turn: Turn) -> Rows:
        return turn.random_or_greedy(turn.now(self.epsilon))


class VectorEpsilon(Exploration):
    """An epsilon for each environment. The schedule shrinks the number that explore (Xin et al. 2025).

    Args:
        exploring_share: of the environments, though never fewer than two. A lone one's epsilon falls with it instead.
        min_epsilon: that of the others.
        spread: the exploring ones' epsilons rise evenly from `min_epsilon` towards `min_epsilon + spread`.
    """

    on_tensors = True

    def __init__(self, exploring_share: Rate = _NARROWING, *, min_epsilon: float = 0.01, spread: float = 0.8) -> None:
        self.exploring_share = check_rate("exploring_share", exploring_share, 1.0)
        self.min_epsilon = checks.fraction("min_epsilon", min_epsilon)
        self.spread = checks.fraction("spread", spread)

    def choose(self, turn: Turn) -> Rows:
        return turn.random_or_greedy(self.epsilons(turn.habits.rank, turn.habits.total, turn.now(self.exploring_share)))

    def epsilons(self, ranks: Rows, total: int | Tensor, share: float | Tensor) -> Rows:
        library = library_of(ranks)
        totals = library.zeros_like(ranks) + total
        exploring = library.floor(share * totals).clip(min=2)
        rungs = (ranks - (totals - exploring)).clip(min=0) / exploring
        return self.min_epsilon + self.spread * library.where(totals > 1, rungs, share)


class EpsilonZ(Exploration):
    """Repeats a random action for a heavy-tailed number of steps (Dabney et al. 2021).

    Args:
        epsilon: the chance of starting to. The episode's end stops it, and so does a mask that forbids the action.
        exponent: of the zeta distribution of the duration, above 1. Lower gives longer ones.
    """

    on_tensors = True

    def __init__(self, epsilon: Rate = _FALLING, *, exponent: float = 2.0) -> None:
        self.epsilon = check_rate("epsilon", epsilon, 1.0)
        self.exponent = checks.number("exponent", exponent, 1.01)

    def choose(self, turn: Turn) -> Rows:
        habits, where = turn.habits, library_of(turn.q).where
        left = where(turn.allows(habits.action) & ~turn.is_init, habits.steps_left, 0)
        starting = (left == 0) & turn.chance(turn.now(self.epsilon))
        habits.action, uniform = turn.random_where(starting, habits.action), turn.uniform(len(left))
        if _may_be_any(starting):
            left = where(starting, self.durations(uniform), left)
        habits.steps_left = where(left > 0, left - 1, 0)
        return where(left > 0, habits.action, turn.greedy())

    def durations(self, uniform: Rows) -> Rows:
        """Inverts the distribution, since sampling by rejection would not make the same draws at each step."""
        (zeta, longer_than), power, library = _zeta_table(self.exponent), self.exponent - 1, library_of(uniform)
        tail = library.ones_like(uniform) - uniform
        short = (tail[:, None] <= beside(tail, longer_than)).sum(1)
        log_long = -library.log(power * zeta * tail) / power
        long = library.exp(log_long.clip(max=40)) + 0.5  # within an int64
        return library.where(short > _TABULATED, library.asarray(long, dtype=library.int64), short)


@cache
def _zeta_table(exponent: float) -> tuple[float, np.ndarray]:
    """The normaliser, and the probability of lasting longer than 0, 1, ... steps. An integral sums the far tail."""
    far = (_TABULATED + 0.5) ** (1 - exponent) / (exponent - 1)
    sums = np.cumsum([far, *(steps**-exponent for steps in range(_TABULATED, 0, -1))])[::-1]
    return float(sums[0]), (sums / sums[0]).astype(np.float32)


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
    def _load_named(cls, settings: Settings) -> Settings:
        return user_code.load_parts(settings, (), ("acting",))

    def __init__(self, scale: Rate = 0.01, *, lr: Rate = 1e-4, acting: Exploration | str = "epsilon_greedy") -> None:
        self.scale, self.lr = check_rate("scale", scale), check_rate("lr", lr)
        self.acting = as_strategy("acting", acting)
        if isinstance(self.acting, RND):
            raise UsageError("acting cannot be another RND. Use EpsilonGreedy, VectorEpsilon or EpsilonZ.")
        self.on_tensors = type(self).choose is RND.choose and getattr(self.acting, "on_tensors", False)

    def choose(self, turn: Turn) -> Rows:
        return self.acting.choose(turn)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        return self.acting.schedules() | {f"rnd_{name}": rate for name, rate in super().schedules().items()}


_BY_NAME = {
    "epsilon_greedy": EpsilonGreedy,
    "vector_epsilon": VectorEpsilon,
    "epsilon_z": EpsilonZ,
    "rnd": RND,
    "correlated_noise": CorrelatedNoise,
}


def as_strategy(setting: str, value: object) -> Any:
    """A name stands for that strategy with its defaults."""
    if isinstance(value, Exploration | Missing):
        return value
    if not isinstance(value, str):
        raise UsageError(f"{setting} must be a strategy such as EpsilonZ(), or one of {', '.join(_BY_NAME)}.")
    return _BY_NAME[checks.one_of(setting, value, _BY_NAME)]()


def over_values(value: object) -> Any:
    """`as_strategy` for a method that acts on the values of discrete actions."""
    strategy = as_strategy("exploration", value)
    if isinstance(getattr(strategy, "acting", strategy), CorrelatedNoise):
        raise UsageError("CorrelatedNoise is for continuous actions. For discrete ones, EpsilonZ repeats an action.")
    return strategy


def beside_sampling(value: object, method: str) -> tuple[RND | None, CorrelatedNoise | None]:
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
