"""The Harlow task (Wang et al. 2018) in the one-dimensional form of BKHMSI/Meta-RL-Harlow.

An episode is some trials with two objects, one of which pays. On each trial the agent walks to a fixation mark, sees
the objects three cells to either side, and walks to one. It can only guess on the first trial.
"""

import colorsys
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lightrl.aliases import Info
from lightrl.config import checks
from lightrl.envs.bandits import ArrayTask

RING, CENTRE, SIGHT = 17, 8, 4
REACH = 3  # cells from the mark to each object
TRIALS, MAX_STEPS = 6, 250
MARK, MARK_REWARD = 1.0, 0.2
IDS = 999  # an object shows id / 1000, so never the empty cell's 0 or the mark's 1
START_OFFSETS = (-3, -2, -1, 1, 1, 2)  # the original draws from -3..2 and turns 0 into 1
POOL, RENEWAL = 4, 0.25  # recurring variant: the pairs in circulation, and the chance that a drawn one is replaced
_CELL = 40  # pixels
View = np.ndarray | dict[str, np.ndarray]


class _Rules(NamedTuple):
    trials: int = TRIALS
    max_steps: int = MAX_STEPS
    objects: int = IDS
    reversal: int | None = None

    def is_reversed(self, trial: Any) -> Any:
        """`trial` counts from 0."""
        return trial + 1 >= (self.reversal or np.inf)


class _Deal(NamedTuple):
    offset: int
    paying: float
    other: float
    pays_left: np.ndarray  # [trials], before any reversal

    @property
    def cue(self) -> np.ndarray:
        """Names the pair without telling which of the two pays."""
        return np.array(sorted((self.paying, self.other)), dtype=np.float32)


class _Dealer:
    """Makes all of an episode's random draws at its start."""

    def __init__(self, recurring: bool) -> None:
        self.recurring = recurring
        self.pool: dict[int, tuple[float, float]] = {}

    def deal(self, rng: np.random.Generator, rules: _Rules) -> _Deal:
        draws, ids = rng.random(5 + rules.trials), rules.objects
        start, first, gap, slot, renewal = draws[:5].tolist()
        paying = int(first * ids)
        other = (paying + 1 + int(gap * (ids - 1))) % ids
        pair = (paying + 1) / (ids + 1), (other + 1) / (ids + 1)
        if self.recurring:
            # Pairs keep being replaced, so weights cannot learn them: only a memory of earlier episodes helps.
            if renewal < RENEWAL or int(slot * POOL) not in self.pool:
                self.pool[int(slot * POOL)] = pair
            pair = self.pool[int(slot * POOL)]
        return _Deal(START_OFFSETS[int(start * len(START_OFFSETS))], *pair, draws[5:] < 0.5)


class Harlow(gym.Env):
    """`lightrl/Harlow1D-v0`. Action 0 moves left and 1 right; the agent sees the nine cells around it.

    An episode's last step reports `info["metrics"]["trial_accuracy"]`: 1 for each trial won, 0 for each lost or never
    finished. Each step's info describes what was acted on: the `trial` from 1 to `trials`, whether the `objects_shown`,
    and whether `left_pays` and `larger_pays` in that trial.

    Args:
        recurring: pairs come back in later episodes, and the observation is a Dict of the `view` and a `cue` that
            identifies the pair. This is `lightrl/Harlow1DRecurring-v0`.
        render_mode: "rgb_array" draws the nine cells, the agent under them, and a lamp for each trial.
        trials: in an episode.
        max_steps: where an episode is cut. None is 250 for every six trials.
        objects: how many there are to draw from. They show as evenly spaced values between 0 and 1.
        reversal: the trial from which the other object pays, if any.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    rules = _Rules()

    def __init__(
        self,
        recurring: bool = False,
        render_mode: str | None = None,
        *,
        trials: int = TRIALS,
        max_steps: int | None = None,
        objects: int = IDS,
        reversal: int | None = None,
    ) -> None:
        trials = checks.whole("trials", trials)
        limit = MAX_STEPS * trials // TRIALS if max_steps is None else checks.whole("max_steps", max_steps)
        reversal = None if reversal is None else checks.whole("reversal", reversal, 2, trials)
        self.rules = _Rules(trials, limit, checks.whole("objects", objects, 2, 10**6), reversal)
        self.recurring, self.render_mode = recurring, render_mode
        view, cue = gym.spaces.Box(0.0, 1.0, (2 * SIGHT + 1,)), gym.spaces.Box(0.0, 1.0, (2,))
        self.observation_space = gym.spaces.Dict(cue=cue, view=view) if recurring else view
        self.action_space = gym.spaces.Discrete(2)
        self._dealer = _Dealer(recurring)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[View, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._dealer = _Dealer(self.recurring)
        self._deal = self._dealer.deal(self.np_random, self.rules)
        self._ring = np.zeros(RING, np.float32)
        self._ring[CENTRE + self._deal.offset] = MARK
        self._won = np.zeros(self.rules.trials)
        self._trial = self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[View, float, bool, bool, Info]:
        if action not in (0, 1):
            raise ValueError(f"Harlow's actions are 0 (left) and 1 (right), got {action!r}.")
        rules, is_reversed = self.rules, bool(self.rules.is_reversed(self._trial))
        info: Info = {"trial": self._trial + 1, "trials": rules.trials}
        info["objects_shown"] = np.count_nonzero(self._ring) == 2
        info["left_pays"] = self._deal.pays_left[self._trial] != is_reversed
        info["larger_pays"] = (self._deal.paying > self._deal.other) != is_reversed
        self._ring = np.roll(self._ring, 1 if action == 0 else -1)
        self._steps += 1
        deal, reached, reward = self._deal, self._ring[CENTRE], 0.0
        if reached == MARK:
            reward = MARK_REWARD
            sides = (deal.paying, deal.other) if deal.pays_left[self._trial] else (deal.other, deal.paying)
            self._ring[:] = 0
            self._ring[[CENTRE - REACH, CENTRE + REACH]] = sides
        elif reached:
            self._won[self._trial] = won = (reached == np.float32(deal.paying)) != is_reversed
            reward = 1.0 if won else -1.0
            self._trial += 1
            self._ring[:] = 0
            self._ring[CENTRE + (REACH if action == 0 else -REACH)] = MARK
        terminated = self._trial == rules.trials
        truncated = not terminated and self._steps >= rules.max_steps
        if terminated or truncated:
            info["metrics"] = {"trial_accuracy": self._won.copy()}
        return self._observe(), reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        view = self._ring[CENTRE - SIGHT : CENTRE + SIGHT + 1]
        return _picture(view, self._won[: self._trial], self.rules.trials)

    def _observe(self) -> View:
        view = self._ring[CENTRE - SIGHT : CENTRE + SIGHT + 1].copy()
        return {"cue": self._deal.cue, "view": view} if self.recurring else view


class BatchedHarlow(ArrayTask):
    """Each ring stands still here, with the mark at cell 0, and the agent's position on it moves."""

    rules = _Rules()

    def __init__(self, num_envs: int = 1, recurring: bool = False, **rules: Any) -> None:
        single = Harlow(recurring, **rules)
        super().__init__(num_envs, single)
        self.rules, self.recurring = single.rules, recurring
        self._rows = np.arange(num_envs)
        self._cells_seen = (np.arange(RING)[:, None] + np.arange(-SIGHT, SIGHT + 1)) % RING
        stages = 2 * self.rules.trials + 1  # mark, objects, mark...
        self._rings = np.zeros((num_envs, stages, RING), np.float32)
        self._rings[:, ::2, 0] = MARK
        self._rewards = np.zeros(self._rings.shape)
        self._rewards[:, ::2, 0] = MARK_REWARD
        self._cues = np.zeros((num_envs, 2), np.float32)
        self._won = np.zeros((num_envs, self.rules.trials))
        self._position, self._stage, self._steps = np.zeros((3, num_envs), np.int64)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[View, Info]:
        if seed is not None or not self._rngs:
            self._seed_rows(seed)
            self._dealers = [_Dealer(self.recurring) for _ in self._rngs]
        for row in range(self.num_envs):
            self._begin(row)
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> tuple[View, np.ndarray, np.ndarray, np.ndarray, Info]:
        info = self._describe()
        self._position = (self._position + 2 * np.asarray(actions) - 1) % RING
        self._steps = self._steps + 1
        reward = self._rewards[self._rows, self._stage, self._position]
        winners = np.flatnonzero(reward == 1.0)
        self._won[winners, self._stage[winners] // 2] = 1.0
        self._stage = self._stage + (reward != 0)
        terminated = self._stage == 2 * self.rules.trials
        truncated = (self._steps >= self.rules.max_steps) & ~terminated
        done = terminated | truncated
        if done.any():
            final_info = info | {"metrics": {"trial_accuracy": self._won.copy()}}
            info |= {"final_obs": self._observe(), "_final_obs": done, "final_info": final_info, "_final_info": done}
            for row in np.flatnonzero(done).tolist():
                self._begin(row)
        return self._observe(), reward, terminated, truncated, info

    def _describe(self) -> Info:
        objects, trial = (self._rows, self._stage | 1), self._stage // 2 + 1
        left_pays = self._rewards[*objects, -REACH] > 0
        left_is_larger = self._rings[*objects, -REACH] > self._rings[*objects, REACH]
        info = {"trial": trial, "trials": np.full(self.num_envs, self.rules.trials)}
        info["objects_shown"] = self._stage % 2 == 1
        return info | {"left_pays": left_pays, "larger_pays": left_pays == left_is_larger}

    def _begin(self, row: int) -> None:
        deal = self._dealers[row].deal(self._rngs[row], self.rules)
        is_reversed = self.rules.is_reversed(np.arange(self.rules.trials))
        for cell, pays in ((-REACH, deal.pays_left), (REACH, ~deal.pays_left)):
            self._rings[row, 1::2, cell] = np.where(pays, deal.paying, deal.other)
            self._rewards[row, 1::2, cell] = np.where(pays != is_reversed, 1.0, -1.0)
        if self.recurring:
            self._cues[row] = deal.cue
        self._position[row] = -deal.offset % RING
        self._stage[row] = self._steps[row] = self._won[row] = 0

    def _observe(self) -> View:
        view = self._rings[self._rows[:, None], self._stage[:, None], self._cells_seen[self._position]]
        return {"cue": self._cues.copy(), "view": view} if self.recurring else view


def _picture(view: np.ndarray, won: np.ndarray, trials: int) -> np.ndarray:
    """The mark is a cross, and an object a disc whose colour follows its id. `won` has the finished trials."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (len(view) * _CELL, 3 * _CELL), "#14181d")
    draw, middle = ImageDraw.Draw(image), len(view) * _CELL // 2
    for cell, content in enumerate(view.tolist()):
        left, top = cell * _CELL, _CELL
        draw.rectangle((left + 1, top + 1, left + _CELL - 2, top + _CELL - 2), "#272e37")
        if content == 1:
            draw.rectangle((left + 8, top + 18, left + 31, top + 21), "white")
            draw.rectangle((left + 18, top + 8, left + 21, top + 31), "white")
        elif content:
            colour = colorsys.hsv_to_rgb(content * 618.034 % 1, 0.7, 255)  # near ids get far hues
            draw.ellipse((left + 5, top + 5, left + 34, top + 34), tuple(map(round, colour)))
    draw.polygon([(middle, 2 * _CELL + 6), (middle - 12, 2 * _CELL + 28), (middle + 12, 2 * _CELL + 28)], "white")
    pitch = min(24, (2 * middle - 16) / trials)
    lamps = ["#3ecf6e" if each else "#e5484d" for each in won] + ["#3a434f"] * (trials - len(won))
    for trial, lamp in enumerate(lamps):
        left = round(middle + pitch * (trial - trials / 2) + 5)
        draw.ellipse((left, 13, left + min(13, pitch), 26), lamp)
    return np.asarray(image)
