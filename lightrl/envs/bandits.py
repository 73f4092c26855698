"""The Bernoulli bandit (Wang et al. 2016) and the two-step task (Daw et al. 2011; Wang et al. 2018).

In both a step is one trial, and an episode's chances are all drawn at its start. No observation shows what paid.
"""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector.utils import batch_space

from lightrl.aliases import Info
from lightrl.config import checks
from lightrl.errors import UsageError

Arrays = dict[str, np.ndarray]


class _Trials(gym.Env):
    """A subclass defines the task on [N, ...] arrays, of which a single environment has one row."""

    trials: int

    def deal(self, rng: np.random.Generator) -> Arrays:
        """One episode's draws."""
        raise NotImplementedError

    def play(self, deal: Arrays, trial: int, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, Arrays]:
        """The observations, the rewards and the info, which has the `regret`."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._episodes = _Episodes(self, [self.np_random])
        return np.zeros(self.observation_space.shape or (), np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        if not self.action_space.contains(int(action)):
            raise ValueError(f"The action must be in {self.action_space}, got {action!r}.")
        observation, reward, info = self._episodes.step(np.array([action]))
        own: Info = {key: each[0] for key, each in info.items()}
        is_over = self._episodes.trial == self.trials
        if is_over:
            own["metrics"] = {"regret": self._episodes.regret[0]}
        return observation[0], float(reward[0]), is_over, False, own


class _Episodes:
    def __init__(self, task: _Trials, rngs: Sequence[np.random.Generator]) -> None:
        deals = [task.deal(rng) for rng in rngs]
        self.task, self.deal = task, {key: np.array([each[key] for each in deals]) for key in deals[0]}
        self.trial, self.regret = 0, np.zeros(len(rngs))

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, Arrays]:
        observation, reward, info = self.task.play(self.deal, self.trial, actions)
        self.trial, self.regret = self.trial + 1, self.regret + info["regret"]
        return observation.astype(np.float32), reward.astype(float), info


class Bandit(_Trials):
    """`lightrl/Bandit-v0`. Each arm pays 1 or 0, and the observation is the count of trials over 100.

    `info` has the arms' `chances`, and the `regret`: the best chance less that of the arm that was pulled.

    Args:
        arms: their number.
        trials: in an episode.
        dependent: the chances sum to 1, so that two arms have p and 1 - p. Otherwise each is drawn from U(0, 1).
        chances: fixed ones, such as (0.25, 0.75), which are dealt to the arms at random.
    """

    def __init__(
        self, arms: int = 2, trials: int = 100, dependent: bool = False, chances: Sequence[float] | None = None
    ) -> None:
        self.arms, self.trials = checks.whole("arms", arms, 2), checks.whole("trials", trials)
        self.dependent = checks.flag("dependent", dependent)
        self.chances = None
        if chances is not None:
            self.chances = [checks.fraction("Each of chances", each) for each in checks.several(chances)]
        if self.chances is not None and (len(self.chances) != self.arms or dependent):
            raise UsageError(f"chances needs one for each of the {self.arms} arms, and dependent left out.")
        self.observation_space, self.action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(self.arms)

    def deal(self, rng: np.random.Generator) -> Arrays:
        if self.chances is not None:
            chances = rng.permutation(self.chances)
        else:
            chances = rng.dirichlet(np.ones(self.arms)) if self.dependent else rng.random(self.arms)
        return {"chances": chances, "luck": rng.random(self.trials)}

    def play(self, deal: Arrays, trial: int, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, Arrays]:
        chance = deal["chances"][np.arange(len(action)), action]
        info = {"chances": deal["chances"].copy(), "regret": deal["chances"].max(1) - chance}
        return np.full((len(action), 1), (trial + 1) / 100), deal["luck"][:, trial] < chance, info


class TwoStep(_Trials):
    """`lightrl/TwoStep-v0`. Each of two actions mostly leads to its own second state, and one of those mostly pays.

    The observation is the second state that the last trial reached, one-hot. `info` has whether that transition was the
    `common` one, the `good_state`, and the `regret`.

    Args:
        trials: in an episode.
        common: the chance that an action leads to its own state.
        reward_chance: that the good state pays. The other pays with the rest.
        switch_chance: that the two change places before a trial.
    """

    def __init__(
        self, trials: int = 100, common: float = 0.8, reward_chance: float = 0.9, switch_chance: float = 0.025
    ) -> None:
        self.trials, self.common = checks.whole("trials", trials), checks.number("common", common, 0.5, 1)
        self.reward_chance = checks.number("reward_chance", reward_chance, 0.5, 1)
        self.switch_chance = checks.fraction("switch_chance", switch_chance)
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def deal(self, rng: np.random.Generator) -> Arrays:
        switches, transitions, luck = rng.random((3, self.trials))
        good = (rng.integers(2) + np.cumsum(switches < self.switch_chance)) % 2
        return {"good": good, "common": transitions < self.common, "luck": luck}

    def play(self, deal: Arrays, trial: int, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, Arrays]:
        good, common = deal["good"][:, trial], deal["common"][:, trial]
        state = np.where(common, action, 1 - action)
        chance = np.where(state == good, self.reward_chance, 1 - self.reward_chance)
        regret = (action != good) * (2 * self.common - 1) * (2 * self.reward_chance - 1)
        info = {"common": common, "good_state": good, "regret": regret}
        return np.eye(2)[state], deal["luck"][:, trial] < chance, info


class ArrayTask(gym.vector.VectorEnv):
    """Many of one environment, stepped as arrays. Seeded with s, row i equals a single one seeded with s + i."""

    def __init__(self, num_envs: int, single: gym.Env) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = single.observation_space, single.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._rngs: list[np.random.Generator] = []

    def _seed_rows(self, seed: int | None) -> None:
        self._rngs = [seeding.np_random(None if seed is None else seed + row)[0] for row in range(self.num_envs)]


class _Batched(ArrayTask):
    kind: type[_Trials]

    def __init__(self, num_envs: int = 1, **options: Any) -> None:
        self.env = self.kind(**options)
        super().__init__(num_envs, self.env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        if seed is not None or not self._rngs:
            self._seed_rows(seed)
        self._episodes = _Episodes(copy.copy(self.env), self._rngs)  # an option that is set holds from the next episode
        return np.zeros(self.observation_space.shape or (), np.float32), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        episodes = self._episodes
        observation, reward, info = episodes.step(np.asarray(actions))
        done, never = np.full(self.num_envs, episodes.trial == episodes.task.trials), np.zeros(self.num_envs, bool)
        if not done[0]:
            return observation, reward, done, never, info
        last = {"final_obs": observation, "final_info": info | {"metrics": {"regret": episodes.regret}}}
        return self.reset()[0], reward, done, never, last | {"_final_obs": done, "_final_info": done}


class BatchedBandit(_Batched):
    kind = Bandit


class BatchedTwoStep(_Batched):
    kind = TwoStep
