"""Every kind of environment behind one way of stepping: as arrays, with ended episodes restarted in the same step."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from lightrl.aliases import Info
from lightrl.config import unpickling
from lightrl.envs import layers, masks, snapshots
from lightrl.envs.access import EnvRequest
from lightrl.envs.info import SUCCESS_KEYS, InfoMapping, entries, episode_metrics, info_of
from lightrl.envs.spaces import MASK_KEY, Spaces, Tree
from lightrl.envs.staggering import Stagger
from lightrl.envs.step import Observation, Step, take_rows, with_rows
from lightrl.errors import UsageError
from lightrl.runtime import notes

OLD_API = (
    "The environment follows the old Gym API. Gymnasium's reset(seed=...) returns (observation, info), and its step "
    "returns (observation, reward, terminated, truncated, info); the shimmy package wraps old environments."
)
Rows: TypeAlias = slice | np.ndarray
_ALL_ROWS = slice(None)


class BatchedEnv:
    """`num_envs` environments. Every array it returns is new, so callers may keep them."""

    size_is_fixed = False  # whether its source makes this many however many are asked for
    info_keys: Sequence[str] = ()
    has_unused_mask = False  # whether a step's info has had a mask, though the first reset's had none
    bootstraps_success = False  # whether an episode that ends in success counts as truncated
    patience = np.inf  # the steps after which an episode that no reset could end counts from where it is

    def __init__(self, num_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.num_envs = num_envs
        self.spaces = Spaces(observation_space, action_space)

    def reset(self, seed: int) -> Observation:
        """Starts every episode anew; row i is seeded with seed + i. `spaces.masked` is known after this."""
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        """Takes actions in the environment's own space."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def snapshot(self) -> bytes | None:
        """The whole state mid-episode, or None if it cannot be captured."""
        return snapshots.dumps(self)

    def restored(self, snapshot: bytes) -> "BatchedEnv":
        """What takes its place, once it is closed."""
        return unpickling.loads(snapshot)

    def layers(self) -> list[object]:
        """The wrappers and the environment of its first row, as far as they can be seen."""
        return []

    def ask(self, request: EnvRequest) -> list[object]:
        """What each environment answers. One that is many environments in one object answers once."""
        return request.apply([self.layers()])

    def read_like(self, spaces: Spaces | None) -> Self:
        """From now on sets and graphs are padded, and `action_masks()` is asked, as these spaces have it."""
        if spaces is not None and spaces.limits != self.spaces.limits:
            self.spaces = replace(self.spaces, limits=spaces.limits)
        if self.spaces.masked or not self._has_mask_method():
            return self
        if spaces is None or spaces.masked:
            self.spaces = replace(self.spaces, masked=True)
            self._use_mask_method()
        else:
            notes.warn("unmasked", "The policy was made without masks, so the environment's action_masks() is unused.")
        return self

    def _has_mask_method(self) -> bool:
        return False

    def _use_mask_method(self) -> None:
        raise NotImplementedError

    def notices(self) -> list[str]:
        """What has been inferred of it."""
        if not self.bootstraps_success:
            return []
        return [
            "Values are bootstrapped through a success that ends an episode, so that success costs no later rewards. "
            "Set env.bootstrap_success=False to make it terminal."
        ]

    def _through_success(self, step: Step[np.ndarray]) -> Step[np.ndarray]:
        if not self.bootstraps_success:
            return step
        succeeded = np.zeros(self.num_envs, bool)
        succeeded[[row for row, metrics in step.metrics.items() if np.any(metrics.get("success"))]] = True
        return step._replace(terminated=step.terminated & ~succeeded, truncated=step.truncated | succeeded)

    def begin_scoring(self, seed: int, max_steps: int) -> Observation:
        """What an evaluation starts from."""
        return self.reset(seed)

    def as_made(self) -> AbstractContextManager[None]:
        """Meanwhile, whatever a run has set in it is undone."""
        return nullcontext()

    def plain(self) -> "BatchedEnv":
        """The same in a form whose environments may be changed."""
        return self

    def _look_for_masks(self, info: InfoMapping) -> None:
        if MASK_KEY in info and not self.spaces.masked:
            self.spaces = replace(self.spaces, masked=True)

    def _see_listed(self, observations: Sequence[Tree], infos: Sequence[InfoMapping]) -> Observation:
        count, mask = len(observations), None
        if self.spaces.masked:
            holders = observations if self.spaces.mask_in_observation else infos
            anything = np.ones(self.spaces.actions.options, bool)  # a last step often leaves the mask out
            mask = self.spaces.actions.mask([each.get(MASK_KEY, anything) for each in holders], count, listed=True)
        return Observation(self.spaces.observations.batch(observations, count, listed=True), mask)


class EnvList(BatchedEnv):
    """Single Gymnasium environments, stepped one after another."""

    may_sample_spaces = True
    stagger: Stagger | None = None

    def __init__(self, envs: list[gym.Env]) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space)
        self.envs = envs
        for env in envs[1:]:
            pair = env.observation_space, env.action_space
            if pair != (self.spaces.observation, self.spaces.action) and (
                differs := self.spaces.difference(Spaces(*pair))
            ):
                raise UsageError(f"Every environment needs the same spaces, but from the first to another {differs}.")

    def layers(self) -> list[object]:
        return layers.layers_of(self.envs[0])

    def ask(self, request: EnvRequest) -> list[object]:
        return request.apply([layers.with_functional(layers.layers_of(env)) for env in self.envs])

    def _has_mask_method(self) -> bool:
        return masks.mask_method(self.layers()) is not None

    def _use_mask_method(self) -> None:
        self.envs = masks.with_masks_in_info(self.envs)

    def reset(self, seed: int) -> Observation:
        return self.start_rows(range(self.num_envs), range(seed, seed + self.num_envs))

    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        step = self.step_rows(_ALL_ROWS, actions)
        if self.stagger is not None:
            step = self.stagger.apply(step)
        ended = [*step.metrics, *step.cut]
        if not ended:
            return step
        observation = with_rows(step.observation, ended, self.start_rows(ended))
        return self._through_success(step._replace(observation=observation))

    def start_rows(self, rows: Sequence[int], seeds: Sequence[int] | None = None) -> Observation:
        """Without seeds, each goes on with its own generator."""
        if seeds is None:
            starts: list[tuple[Tree, InfoMapping]] = [self.envs[row].reset() for row in rows]
        else:
            for row, seed in zip(rows, seeds, strict=True) if self.may_sample_spaces else ():
                layers.seed_spaces(self.envs[row], seed)
            starts = [first_observation(self.envs[row], seed) for row, seed in zip(rows, seeds, strict=True)]
            self._look_for_masks(starts[0][1])
            self.spaces.observations.warn_of_unknown_keys(starts[0][0])
        return self._see_listed(*zip(*starts, strict=True))

    def step_rows(self, rows: Rows, actions: np.ndarray) -> Step[np.ndarray]:
        """Restarts nothing."""
        envs = self.envs[rows] if isinstance(rows, slice) else [self.envs[row] for row in rows.tolist()]
        results = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        if len(results[0]) != 5:
            raise UsageError(OLD_API)
        observations, rewards, terminations, truncations, infos = zip(*results, strict=True)
        reward, terminated, truncated = _signals(rewards, terminations, truncations, len(envs))
        if infos[0] and not self.spaces.masked and MASK_KEY in infos[0]:
            self.has_unused_mask = True
        seen, info = self._see_listed(observations, infos), entries(infos, self.info_keys)
        metrics = {row: episode_metrics(infos[row]) for row in (terminated | truncated).nonzero()[0].tolist()}
        return Step(seen, seen, reward, terminated, truncated, None, None, info, metrics)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class OneEpisodeEach(BatchedEnv):
    """Rows are seeded in repeating groups of `period`. One whose episode has ended stands still until `reset`."""

    def __init__(self, singles: EnvList, period: int) -> None:
        self.singles, self.period, self.num_envs, self.spaces = singles, period, singles.num_envs, singles.spaces

    def reset(self, seed: int) -> Observation:
        rows = range(self.num_envs)
        self._observation = self.singles.start_rows(rows, [seed + row % self.period for row in rows])
        self._playing, self.spaces = np.arange(self.num_envs), self.singles.spaces
        return self._observation

    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        """Never flags an end, so that no row is restarted. `metrics` names the rows that ended."""
        rows, reward, never = self._playing, np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        step = self.singles.step_rows(rows, actions[rows])
        reward[rows], goes_on = step.reward, ~(step.terminated | step.truncated)
        self._playing = rows[goes_on]
        seen = take_rows(step.observation, goes_on) if step.metrics else step.observation
        self._observation = with_rows(self._observation, self._playing, seen)
        metrics = {int(rows[place]): each for place, each in step.metrics.items()}
        return Step(self._observation, self._observation, reward, never, never, metrics=metrics)

    def close(self) -> None:
        self.singles.close()

    def ask(self, request: EnvRequest) -> list[object]:
        return self.singles.ask(request)


class GymVector(BatchedEnv):
    """A Gymnasium vector environment in any autoreset mode. `info` is that of its latest step."""

    _masks_of_all: Callable[[], Tree] | None = None  # where its single environments are out of reach

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.env = env
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = AutoresetMode(mode)
        # Wrappers and native vector environments may ignore reset_mask and restart every row, so those are left to
        # spend a step resetting, which is then marked idle.
        stock = type(env) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)
        stock &= getattr(env, "shared_memory", True)  # without it, Gymnasium's workers reset a second time
        self._resets_on_request = self._mode is AutoresetMode.DISABLED or stock
        self._resetting = np.zeros(self.num_envs, bool)

    def layers(self) -> list[object]:
        singles = getattr(self.env.unwrapped, "envs", ())
        return [*layers.layers_of(self.env), *(layers.layers_of(singles[0]) if singles else ())]

    def ask(self, request: EnvRequest) -> list[object]:
        own, base = layers.layers_of(self.env), self.env.unwrapped
        if isinstance(base, gym.vector.SyncVectorEnv):
            return request.apply([[*layers.layers_of(single), *own] for single in base.envs])
        if isinstance(base, gym.vector.AsyncVectorEnv) and all(base.call("has_wrapper_attr", request.name)):
            args, kwargs = request.arguments
            if request.kind == "call":
                return list(base.call(request.name, *args, **kwargs))
            return list(base.call(f"{request.kind}_wrapper_attr", request.name, *args))
        return request.apply([layers.all_layers_of(self.env)])

    def _has_mask_method(self) -> bool:
        return masks.method_of_all(layers.layers_of(self.env)) is not None

    def _use_mask_method(self) -> None:
        own, base = layers.layers_of(self.env), self.env.unwrapped
        if isinstance(base, gym.vector.SyncVectorEnv) and masks.mask_method(own) is None:
            base.envs = masks.with_masks_in_info(base.envs)
        else:
            self._masks_of_all = masks.method_of_all(own)

    def _masked(self, observation: Observation) -> Observation:
        if self._masks_of_all is None:
            return observation
        given = [masks.as_mask(each) for each in self._masks_of_all()]
        return observation._replace(mask=self.spaces.actions.mask(given, self.num_envs, listed=True))

    def reset(self, seed: int) -> Observation:
        for row, single in enumerate(getattr(self.env.unwrapped, "envs", None) or [self.env]):
            layers.seed_spaces(single, seed + row)
        observation, info = self._reset_all(seed)
        self.spaces.observations.warn_of_unknown_keys(observation)
        self._resetting = np.zeros(self.num_envs, bool)
        self._look_for_masks(info)
        return self._masked(self._see(observation, info))

    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        observation, reward, terminated, truncated, info = self._step_all(self.spaces.actions.batched(actions))
        self.has_unused_mask |= MASK_KEY in info and not self.spaces.masked
        reward, terminated, truncated = _signals(reward, terminated, truncated, self.num_envs)
        self.info = info
        observation = final = self._see(observation, info)
        done = terminated | truncated
        ended, valid, last = np.flatnonzero(done), None, info
        if self._mode is AutoresetMode.SAME_STEP and len(ended):
            last = info.get("final_info", {})
            final = with_rows(observation, ended, self._see_final(info["final_obs"], last, ended))
        metrics = {row: episode_metrics(self._info_of(last, row)) for row in ended.tolist()}
        infos = [self._info_of(last if done[row] else info, row) for row in range(len(done)) if self.info_keys]
        asked = entries(infos, self.info_keys)
        if self._mode is not AutoresetMode.SAME_STEP and not self._resets_on_request:
            valid, self._resetting = ~self._resetting, done
        elif self._mode is not AutoresetMode.SAME_STEP and len(ended):
            observation = with_rows(final, ended, self._reset_rows(done))
        if self._masks_of_all is not None:  # it is asked after the resets, so a last observation allows everything
            observation = self._masked(observation)
            final = final._replace(mask=observation.mask | done[:, None])
        step = Step(observation, final, reward, terminated, truncated, valid, info=asked, metrics=metrics)
        return self._through_success(step)

    def _info_of(self, info: InfoMapping, row: int) -> InfoMapping:
        asked = [name for key in self.info_keys for name in (key, key.partition(".")[0])]
        return info_of(info, row, ("metrics", *SUCCESS_KEYS, "episode", MASK_KEY, *asked))

    def close(self) -> None:
        self.env.close()

    def snapshot(self) -> bytes | None:
        # Pickling the pipes to an AsyncVectorEnv's processes succeeds, and captures nothing.
        return None if isinstance(self.env.unwrapped, gym.vector.AsyncVectorEnv) else super().snapshot()

    def _step_all(self, actions: Tree) -> tuple[Any, ...]:
        return self.env.step(actions)

    def _reset_all(self, seed: int) -> tuple[Tree, Info]:
        return self.env.reset(seed=seed)

    def _reset_rows(self, done: np.ndarray) -> Observation:
        return take_rows(self._see(*self.env.reset(options={"reset_mask": done})), done)

    def _see(self, observation: Tree, info: InfoMapping, count: int | None = None) -> Observation:
        count, mask = count or self.num_envs, None
        if self.spaces.mask_in_observation:
            mask = self.spaces.actions.mask(observation[MASK_KEY], count)
        elif self.spaces.masked:
            anything = np.ones(self.spaces.actions.options, bool)
            given = [self._info_of(info, row).get(MASK_KEY, anything) for row in range(count)]
            mask = self.spaces.actions.mask(given, count, listed=True)
        return Observation(self.spaces.observations.batch(observation, count), mask)

    def _see_final(self, finals: Tree, info: InfoMapping, ended: np.ndarray) -> Observation:
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            return self._see_listed([finals[row] for row in ended], [self._info_of(info, row) for row in ended])
        return take_rows(self._see(finals, info), ended)


class EnvPool(GymVector):
    """An envpool pool. It is seeded when it is made, and cannot be snapshotted."""

    def __init__(self, pool: gym.vector.VectorEnv) -> None:
        super().__init__(pool)
        self._resets_on_request = True

    def snapshot(self) -> None:
        return None

    def _reset_all(self, seed: int) -> tuple[Tree, Info]:
        return self.env.reset()

    def _reset_rows(self, done: np.ndarray) -> Observation:
        observation, info = self.env.reset(options={"reset_mask": done})  # answers for those rows alone
        return take_rows(self._see(observation, info, int(done.sum())), np.argsort(info["env_id"]))


def _signals(
    reward: object, terminated: object, truncated: object, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        _one_each("reward", reward, float, count),
        _one_each("terminated", terminated, bool, count),
        _one_each("truncated", truncated, bool, count),
    )


def _one_each(name: str, values: Any, dtype: type, count: int) -> np.ndarray:
    """[count], where an array of one entry counts as a number."""
    try:
        return np.array(values, dtype).reshape(count)
    except (ValueError, TypeError, RuntimeError):
        values = list(values) if np.iterable(values) else [values]
    numbers = []
    for value in values:
        try:
            numbers.append(dtype(value.item() if hasattr(value, "item") else np.asarray(value).item()))
        except (ValueError, TypeError, RuntimeError):
            raise UsageError(f"The environment's {name} must be one value a step, got {reprlib.repr(value)}.") from None
    if len(numbers) != count:
        raise UsageError(f"The {name} of {count} environments has {len(numbers)} entries.")
    return np.array(numbers)


def first_observation(env: gym.Env, seed: int) -> tuple[Tree, InfoMapping]:
    """`env.reset(seed=seed)`, with a clear refusal of the old Gym API."""
    try:
        start = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" in str(error) and "reset" in str(error):
            raise UsageError(f"{error}. {OLD_API}") from error
        raise
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise UsageError(OLD_API)
    return start
