"""Playing an environment with random actions to find its faults."""

import copy
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Number
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import env_checker

from lightrl.config import origins
from lightrl.envs import simulators
from lightrl.envs.actions import walk
from lightrl.envs.batched import BatchedEnv, EnvList
from lightrl.envs.factory import Env, SeveralAgents
from lightrl.envs.functional import FunctionalEnv
from lightrl.envs.games import Agent, AgentStep, mask_in
from lightrl.envs.layers import statistics_notices, with_functional
from lightrl.envs.mistakes import FEWEST_EPISODES, Moment, mistakes_in, still_keys
from lightrl.envs.padding import Limits
from lightrl.envs.spaces import Spaces, follow_path, named_leaves
from lightrl.envs.step import Step
from lightrl.envs.teams import infer_spaces, open_game, play_at_random
from lightrl.errors import UsageError
from lightrl.runtime import notes

SEED_STEPS = 50
_MOST_ROWS = 16  # of a vector environment, that are held against the space
_FUNCTIONAL_ROWS = 11  # a slip in broadcasting would pass with one row, or with as many as a state has numbers
ENOUGH_STEPS, ENOUGH_SECONDS = 2000, 1.5
MOST_STEPS, MOST_SECONDS = 50_000, 4.0  # spent only while few episodes have ended, or all have gone alike
_ENDLESS = "No episode ended in {:,} steps, so no return would be reported. If they can last for ever, truncate them"
_ROOMY = Limits(2**12, 2**15)


@dataclass
class Report:
    problems: dict[str, str] = field(default_factory=dict)  # the first of each kind
    notices: list[str] = field(default_factory=list)
    spaces: Any = None
    lengths: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    log: list[Moment] = field(default_factory=list)
    reuses_arrays: bool = False
    is_own: bool = False  # whether any of its code is the user's
    info_keys: dict[str, None] = field(default_factory=dict)  # those that hold numbers
    largest: dict[str, int] = field(default_factory=dict)  # by the setting that limits it
    steps: int = 0
    traceback: str = ""
    seconds: float = 0.0  # inside the environment

    def suspect(self, kind: str, sentence: str) -> None:
        """What is likely a mistake in the user's own code is likely meant in a published task."""
        if self.is_own:
            self.problems[kind] = sentence
        else:
            self.notices.append(sentence)


def check(env: Env) -> Report:
    env.target  # noqa: B018 (a mistyped name is a mistake in the command, not a finding)
    if env.is_made_by_lightrl:  # so is a mistyped game, or a missing extra
        env.make(1).close()
    report = Report()
    try:
        with notes.sent_to(lambda note: report.notices.append(note.message)), simulators.one_of_each():
            try:
                _inspect_steps(env, report)
                repeats = _inspect_seeding(env, report)
                if not report.problems:
                    _look_for_mistakes(env, report, repeats=repeats)
            except SeveralAgents:
                _inspect_game(env, report)
    except UsageError as error:
        report.problems.setdefault("observation" if "does not fit" in str(error) else "boundary", str(error))
    except Exception as error:
        report.problems["raises"] = f"It raised {traceback.format_exception_only(error)[-1].strip()}"
        report.traceback = "".join(traceback.format_exception(error))
    for setting, size in report.largest.items():
        if size > getattr(Limits(), setting):
            report.notices.append(f"An observation had {size} rows, so set the algorithm's {setting} to that or more.")
    return report


def _make(env: Env, seed: int) -> BatchedEnv:
    made = env.make(1, seed)
    if _is_functional(made):
        made.num_envs = _FUNCTIONAL_ROWS
    return made.read_like(replace(made.spaces, limits=_ROOMY))


def _is_functional(envs: BatchedEnv) -> bool:
    return any(isinstance(each, FunctionalEnv) for each in envs.layers())


class _WatchObservations(gym.Wrapper):
    """Sees observations as the environment gives them, before the boundary casts and reshapes them."""

    def __init__(self, env: gym.Env, report: Report) -> None:
        super().__init__(env)
        self.report = report
        self._last: tuple[object, object] = None, None  # an observation, and a copy of it

    def reset(self, **kwargs: Any) -> Any:
        return self._watch(self.env.reset(**kwargs), 2)

    def step(self, action: object) -> Any:
        started = time.perf_counter()
        result = self.env.step(action)
        self.report.seconds += time.perf_counter() - started
        return self._watch(result, 5)

    def _watch(self, result: Any, length: int) -> Any:
        if isinstance(result, tuple) and len(result) == length and isinstance(result[-1], dict):
            numeric = (key for key, each in result[-1].items() if isinstance(each, Number | np.ndarray | np.bool_))
            self.report.info_keys |= dict.fromkeys(map(str, numeric))
            _inspect_observation(result[0], self.observation_space, self.report)
            self.report.reuses_arrays |= not env_checker.data_equivalence(*self._last, exact=True)
            self._last = result[0], copy.deepcopy(result[0])
        return result


def _inspect_observation(observation: object, whole: gym.Space, report: Report, owner: str = "") -> None:
    for path, space in walk(whole):
        if isinstance(space, gym.spaces.Sequence | gym.spaces.Graph):
            continue  # the boundary checks each row
        try:
            value = np.asarray(follow_path(observation, path))
        except (KeyError, IndexError, TypeError):
            continue  # the boundary reports it
        _inspect_leaf(f"{'.'.join(map(str, path))} {owner}".strip(), value, space, report)


def _inspect_leaf(name: str, value: np.ndarray, space: gym.Space, report: Report) -> None:
    what, when = f"The observation {name}".strip(), f"at step {report.steps}"
    if value.shape != space.shape:
        report.problems.setdefault(
            "observation", f"{what} has shape {value.shape} {when}, but its space {space.shape}."
        )
    elif value.dtype.kind == "f" and not np.isfinite(value).all():
        report.problems.setdefault("NaN", f"{what} is NaN or infinite {when}. Training would stop there.")
    elif value.dtype.kind == "f" and np.dtype(space.dtype).kind != "f" and (value != value.round()).any():
        report.problems.setdefault("observation", f"{what} has fractions {when}, but its space holds {space.dtype}.")
    elif not _within(value, space):
        shown = np.array2string(value, threshold=8, precision=4)
        problem = f"{what} is outside its space {when}: {shown} is not in {space}. Widen the space or clip the values."
        report.problems.setdefault("observation", problem)


def _within(value: np.ndarray, space: Any) -> bool:
    """The dtype may differ, since the boundary casts it."""
    if isinstance(space, gym.spaces.Box):
        value = value.astype(space.dtype) if space.dtype.kind == "f" else value
        return bool((value >= space.low).all() and (value <= space.high).all())
    return bool(space.contains(value.astype(space.dtype)[()]))


def _inspect_steps(env: Env, report: Report) -> None:
    with closing(_make(env, 0)) as envs:
        watched = isinstance(envs, EnvList)
        report.notices += statistics_notices(envs.layers())
        report.is_own = any(origins.is_own(type(layer)) for layer in with_functional(envs.layers() or [envs]))
        if isinstance(envs, EnvList):
            envs.envs = [_WatchObservations(one, report) for one in envs.envs]
        started, is_varied = time.perf_counter(), False
        length, total = np.zeros(envs.num_envs, int), np.zeros(envs.num_envs)
        for step, seconds in _play(envs, seed=0):
            report.spaces = envs.spaces
            report.steps += envs.num_envs
            if not watched:
                report.seconds += seconds
                for name, leaf in named_leaves(step.final_observation.values).items():
                    for row in leaf[:_MOST_ROWS]:
                        _inspect_leaf(name, np.asarray(row), envs.spaces.observations.leaves[name], report)
            _inspect_sets(envs.spaces, named_leaves(step.final_observation.values), report)
            if not np.isfinite(step.reward).all():
                report.problems.setdefault("reward", f"The reward is NaN or infinite at step {report.steps}.")
            valid, ended = np.ones(envs.num_envs, bool) if step.valid is None else step.valid, list(step.metrics)
            report.log += [Moment.of(step)] if valid[0] else []
            length, total = length + valid, total + np.where(valid, step.reward, 0)
            report.lengths += length[ended].tolist()
            report.returns += total[ended].tolist()
            length[ended] = total[ended] = 0
            is_varied |= report.log[-1].reward != report.log[0].reward
            is_varied |= bool(report.returns) and report.returns[-1] != report.returns[0]
            has_seen_all = is_varied and len(report.lengths) >= FEWEST_EPISODES
            steps, patience = (ENOUGH_STEPS, ENOUGH_SECONDS) if has_seen_all else (MOST_STEPS, MOST_SECONDS)
            if report.steps >= steps * envs.num_envs or time.perf_counter() - started > patience:
                break
    if not report.lengths:
        report.problems["endless"] = _ENDLESS.format(length.max()) + ", for example with gymnasium.wrappers.TimeLimit."


def _inspect_game(env: Env, report: Report) -> None:
    report.spaces, traces = infer_spaces(env), list[list[bytes]]()
    for is_repeat in (False, True):
        game, started = open_game(env), time.perf_counter()
        traces.append([])
        with closing(game.env):
            played = islice(play_at_random(game, report.spaces, 1), SEED_STEPS if is_repeat else MOST_STEPS)
            for step, by_agent in enumerate(played):
                if step < SEED_STEPS:
                    traces[-1].append(repr([seen[::2] for seen in by_agent.values()]).encode())
                if is_repeat:
                    continue
                report.steps, report.seconds = step + 1, time.perf_counter() - started
                if game.is_over:
                    report.lengths.append(game.steps)
                    report.returns.append(float(np.mean(list(game.totals().values()))))
                for agent, seen in by_agent.items():
                    _inspect_agent_step(agent, seen, report)
                steps, patience = (ENOUGH_STEPS, ENOUGH_SECONDS) if report.lengths else (MOST_STEPS, MOST_SECONDS)
                if step >= steps or report.seconds > patience:
                    break
    if not report.lengths:
        report.problems["endless"] = _ENDLESS.format(report.steps) + "."
    if traces[0] != traces[1][: len(traces[0])]:
        report.problems["seed"] = "It ignores its seed: the same seed and actions gave different results."


def _inspect_agent_step(agent: Agent, seen: AgentStep, report: Report) -> None:
    spaces, mask = report.spaces.agents[agent], mask_in(seen)
    spaces.observations.batch([seen.observation], 1, listed=True)
    _inspect_observation(seen.observation, spaces.observation, report, f"of {agent}")
    if not np.isfinite(seen.reward):
        report.problems.setdefault("reward", f"The reward of {agent} is NaN or infinite at step {report.steps}.")
    if not (mask is None or seen.terminated or seen.truncated or spaces.actions.mask([mask], 1, listed=True).any()):
        report.problems.setdefault("mask", f"The action_mask of {agent} forbids every action at step {report.steps}.")


def _inspect_sets(spaces: Spaces, leaves: dict[str, np.ndarray], report: Report) -> None:
    for rows in (rows for each in spaces.observations.padded.values() for rows in each.rows):
        report.largest[rows.setting] = max(report.largest.get(rows.setting, 0), int(leaves[rows.valid].sum(1).max()))
        if rows.width and not np.isfinite(leaves[rows.name]).all():
            report.problems.setdefault("NaN", f"The observation {rows.name} is NaN or infinite at step {report.steps}.")


def _inspect_seeding(env: Env, report: Report) -> bool:
    """Returns whether a seed repeats."""

    def trace() -> list[bytes]:
        seen = []
        with closing(_make(env, 1)) as envs:
            for step, _ in islice(_play(envs, seed=1), min(SEED_STEPS, report.steps)):
                seen += [leaf.tobytes() for leaf in (*named_leaves(step.observation.values).values(), step.reward)]
        return seen

    if trace() == trace():
        return True
    if report.spaces is not None and report.spaces.on_device:
        report.notices.append("The same seed and actions gave different results, so runs will not repeat.")
    else:
        remedy = "Call super().reset(seed=seed) in reset, and draw from self.np_random."
        with closing(_make(env, 1)) as envs:
            remedy = "Take all its random numbers from `noise`." if _is_functional(envs) else remedy
        report.problems["seed"] = f"It ignores its seed: the same seed and actions gave different results. {remedy}"
    return False


def _look_for_mistakes(env: Env, report: Report, *, repeats: bool) -> None:
    if repeats:
        _inspect_resets(env, report)
        _inspect_actions(env, report)
    if report.reuses_arrays:
        report.suspect("reuse", "An array is reused: an observation changed after it was returned. Return a copy.")
    is_bandit = report.spaces.observation == gym.spaces.Discrete(1)
    for kind, sentence in mistakes_in(report.log, is_blind=is_bandit).items():
        report.suspect(kind, sentence)
    if report.is_own and (keys := still_keys(report.log)):
        report.notices.append(
            f"These keys of the observation never changed within an episode: {', '.join(keys)}. That is right for a "
            "goal. A reading must be filled in again at each step."
        )
    if report.is_own and not (report.problems or report.spaces.masked):  # its random actions obey no mask
        _ask_gymnasium(env, report)


def _inspect_resets(env: Env, report: Report) -> None:
    """An environment must play a seed as it did alone and new: after an episode, and beside another."""

    def differs(played: Iterator[tuple[Any, Any]]) -> bool:
        pairs = zip(report.log[:SEED_STEPS], played, strict=False)  # a physics engine may round otherwise
        return not all(first.resembles(Moment.of(step), tolerance=1e-3) for first, (step, _) in pairs)

    with closing(_make(env, 0)) as envs:
        if not isinstance(envs, EnvList):
            return
        for _ in islice(_play(envs, seed=1), report.lengths[0] + 3):
            pass
        if differs(_play(envs, seed=0)):
            found = "State survives reset: after an episode, the same seed and actions gave other results than"
            return report.suspect("reset", f"{found} at first. Have reset set all that step changes.")
        with suppress(Exception), closing(_make(env, 1)) as other:  # there may be room for only one
            if differs(ours for ours, _ in zip(_play(envs, seed=0), _play(other, seed=1), strict=False)):
                report.suspect("shared", "Its copies share state. Keep that on self, not in the class or a global.")


def _inspect_actions(env: Env, report: Report) -> None:
    actions, log = report.spaces.actions, report.log[:ENOUGH_STEPS]
    if report.spaces.on_device or (actions.size == len(actions.choices)):  # it cannot start anew, or has no choice
        return
    with closing(_make(env, 0)) as envs:
        played = (step for step, _ in _play(envs, seed=0, variant=1) if step.valid is None or step.valid[0])
        if all(moment.resembles(Moment.of(step)) for moment, step in zip(log, played, strict=False)):
            found = f"The action changes nothing: other actions gave the same {len(log):,} observations and rewards."
            report.suspect("action", f"{found} See that step uses its argument.")


def _ask_gymnasium(env: Env, report: Report) -> None:
    """What it refuses beyond our own findings, such as another dtype, lightrl copes with."""
    with closing(_make(env, 0)) as envs, warnings.catch_warnings(action="ignore"):
        try:
            if isinstance(envs, EnvList):
                env_checker.check_env(envs.envs[0], skip_render_check=True, skip_close_check=True)
        except Exception as error:
            report.notices.append(f"lightrl can train on it, but Gymnasium's checker refuses it: {error}")


def _play(envs: BatchedEnv, seed: int, variant: int = 0) -> Iterator[tuple[Step[np.ndarray], float]]:
    """Random legal steps, each with the seconds it took. Another `variant` has other actions."""
    rng, observation = np.random.default_rng(seed + variant), envs.reset(seed)
    while True:
        actions = envs.spaces.actions.to_env(envs.spaces.actions.random(envs.num_envs, observation.mask, rng))
        started = time.perf_counter()
        step = envs.step(actions)
        observation = step.observation
        yield step, time.perf_counter() - started
