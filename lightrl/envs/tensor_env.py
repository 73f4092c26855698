"""A simulator that gives tensors, which stay on its device."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightrl.config import unpickling
from lightrl.envs import layers, masks
from lightrl.envs.access import EnvRequest
from lightrl.envs.batched import BatchedEnv, Observation, Step
from lightrl.envs.dialects import (
    CRITIC,
    POLICY,
    Dialect,
    Info,
    final_observation,
    first_tensor,
    privileged_in,
    space_of,
)
from lightrl.envs.info import SUCCESS_KEYS, entry
from lightrl.envs.simulators import Stated
from lightrl.envs.spaces import MASK_KEY, Misfit, Spaces, Tree, follow_path, map_leaves, named_leaves
from lightrl.errors import UsageError


class Seen(NamedTuple):
    """[N, ...] tensors that are the caller's to keep."""

    observation: Tree
    mask: Tensor | None

    def where(self, rows: Tensor, other: "Seen") -> "Seen":
        mask = None if self.mask is None else where_rows(rows, self.mask, other.mask)
        return Seen(map_leaves(lambda *pair: where_rows(rows, *pair), self.observation, other.observation), mask)


class TensorStep(NamedTuple):
    """As a `Step`. Where `lost` is true the episode was cut, and `final` only repeats what was acted on."""

    final: Seen
    following: Seen
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    idle: Tensor
    lost: Tensor
    info: dict[str, Tensor]  # those of `info_keys` that came
    metrics: dict[str, Tensor]  # which count where an episode ends
    log: dict[str, Tensor]  # the numbers under extras["log"], each flattened


def where_rows(rows: Tensor, chosen: Any, other: Any) -> Tensor:
    return chosen.where(rows.view(*rows.shape, *[1] * (chosen.ndim - rows.ndim)), other)


class TensorEnv(BatchedEnv):
    """Training uses `reset_tensors` and `step_tensors`. The methods on arrays serve whatever else wants an environment.

    Attributes:
        resets: how often it has been reset or played on, by which a collector notices that it has lost its place.
        midway: true for rows whose present episode does not count, since it was not played from its start.
        is_training: whether a collector is in the middle of its episodes.
        is_kept: whether it stays open when it is closed, since it may not be possible to make another.
        latest: by row, the latest whole episodes of training, oldest first.
    """

    is_training, is_kept = False, True
    latest: Mapping[int, tuple[Any, ...]] = {}
    _critic_space: gym.Space | None = None  # of privileged observations that come beside a lone tensor
    _shows_critic = _is_under_way = False
    _patience = np.inf  # the steps after which an episode that has not ended counts from where it is

    def __init__(self, dialect: Dialect, observation: Any, info: Info, device: torch.device) -> None:
        super().__init__(dialect.num_envs, *dialect.spaces(observation))
        if self.spaces.observations.padded:
            raise UsageError("A simulator's observations must be tensors of one size. Pad its sequences and graphs.")
        self.dialect, self.device, self.resets = dialect, device, 0
        only_clips = dialect.is_only_a_clip(self.spaces.action)
        self.spaces = replace(self.spaces, on_device=True, masked=MASK_KEY in info, only_clips=only_clips)
        if isinstance(observation, Tensor) and isinstance(privileged := privileged_in(info), Tensor):
            self._critic_space = space_of(privileged)
        self._as_made: dict[str, Any] = {}

    @classmethod
    def of(cls, env: Any, seed: int, stated: Stated, first: Any = None) -> "TensorEnv":
        """`first` is what a reset has just given."""
        dialect = Dialect(env, stated)
        observation, info = dialect.reset(seed)[:2] if first is None else dialect.started(first)
        if (tensor := first_tensor(observation)) is None:
            raise UsageError(
                f"{type(env).__name__} has num_envs, but gives no tensors. Derive it from gymnasium.vector.VectorEnv."
            )
        return cls(dialect, observation, info, tensor.device)

    def read_like(self, spaces: Spaces | None) -> Self:
        if spaces is not None:
            self.show_critic(isinstance(spaces.observation, gym.spaces.Dict))
        return super().read_like(spaces)

    def show_critic(self, shown: bool) -> None:
        """Privileged observations that come beside a lone tensor are left out, or else both are keys of a Dict."""
        if self._critic_space is not None and shown != self._shows_critic:
            now: Any = self.spaces.observation
            space = gym.spaces.Dict({POLICY: now, CRITIC: self._critic_space}) if shown else now[POLICY]
            self.spaces, self._shows_critic = replace(self.spaces, observation=space), shown

    def _has_mask_method(self) -> bool:
        return masks.method_of_all(self.layers()) is not None

    def _use_mask_method(self) -> None:
        self.dialect.mask_method = masks.method_of_all(self.layers())

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.dialect.staggers:
            notices.append(
                "The first episodes start at random points of their time limit, and are not reported. Set "
                "env.stagger_episodes=False to start all at 0."
            )
        if self.spaces.only_clips:
            notices.append("The bounds of the actions are the simulator's clip_actions, so actions are not scaled.")
        if self._critic_space is not None and not self._shows_critic:
            notices.append(f"Set privileged_keys={CRITIC!r} to show the critic the privileged observations.")
        return notices

    @torch.no_grad()
    def reset_tensors(self, seed: int) -> Seen:
        actions = self.spaces.actions
        no_action = actions.on_tensors(self.device)(torch.zeros(self.num_envs, *actions.shape, device=self.device))
        observation, info, midway = self.dialect.reset(seed, no_action)
        self._nowhere = self._idle = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._seen, self.midway = self._see(observation, info), self._nowhere if midway is None else midway
        self.resets, self._is_under_way = self.resets + 1, False
        return self._seen

    @torch.no_grad()
    def stagger(self, seed: int) -> None:
        """After a reset, so that the rows do not all reach their time limit at once."""
        if self.dialect.staggers:
            self.midway = self.midway | self.dialect.stagger(seed).to(self.device)

    @torch.no_grad()
    def step_tensors(self, action: Any) -> TensorStep:
        """Takes actions in the environment's own space."""
        observation, reward, terminated, truncated, info = self.dialect.step(action)
        reward, terminated, truncated = (each.to(self.device) for each in (reward, terminated, truncated))
        following = final = self._see(observation, info)
        self.has_unused_mask |= MASK_KEY in info and not self.spaces.masked
        done, idle, mode = terminated | truncated, self._idle, self.dialect.mode
        unseen, log = self._nowhere, _numbers_in(info.get("log"))  # the rows whose last observation was not given
        names = [
            *SUCCESS_KEYS,
            *(f"metrics.{name}" for each in (info, info.get("final_info", {})) for name in each.get("metrics", ())),
        ]
        asked, reported = (self._read(info, done, keys) for keys in (self.info_keys, names))
        metrics = {
            "success" if key in SUCCESS_KEYS else key.removeprefix("metrics."): each for key, each in reported.items()
        }
        if self.bootstraps_success:
            succeeded = terminated & self._successes(metrics.get("success"), info, done)
            terminated, truncated = terminated & ~succeeded, truncated | succeeded
        if mode is AutoresetMode.NEXT_STEP:
            reward, terminated, truncated, self._idle = (
                reward * ~idle,
                terminated | idle,
                truncated & ~idle,
                done & ~idle,
            )
        elif mode is AutoresetMode.DISABLED:
            if (start := self.dialect.reset_rows(done)) is not None:
                following, unseen = self._see(*start).where(done, final), done & self._is_blank(final)
                log |= _numbers_in(start[1].get("log"))
        elif (last := final_observation(info)) is not None and not self._shows_critic:
            final = self._see(last, info.get("final_info", {})).where(done, following)
            unseen = done & self._is_blank(final)
        else:
            unseen = done
        if unseen is not self._nowhere:
            final = self._seen.where(unseen, final)
        self._seen, self._is_under_way = following, True
        return TensorStep(
            final, following, reward, terminated, truncated, idle, unseen & truncated, asked, metrics, log
        )

    def _successes(self, success: Tensor | None, info: Info, done: Tensor) -> Tensor:
        """Where the simulator does not report them, all the ends that it does not call failures."""
        if success is None:
            success = self._read(info, done, ["fail"]).get("fail", self._nowhere) == 0
        return (success != 0).reshape(self.num_envs, -1).any(1)

    def _is_blank(self, seen: Seen) -> Tensor:
        """torchrl's wrappers give NaN in place of a last observation that the simulator has not kept."""
        blank = self._nowhere
        for leaf in named_leaves(seen.observation).values():
            blank = blank | leaf.isnan().reshape(self.num_envs, -1).all(1)
        return blank

    def _see(self, observation: Any, info: Info) -> Seen:
        if self._shows_critic:
            observation = {POLICY: observation, CRITIC: privileged_in(info)}
        codec, leaves, mask = self.spaces.observations, {}, None
        for name, space in codec.leaves.items():
            what, shape = f"The observation {name}".strip(), (self.num_envs, *(space.shape or ()))
            try:
                leaf = torch.as_tensor(follow_path(observation, codec.paths[name]))
            except (KeyError, IndexError, TypeError, RuntimeError) as error:
                raise Misfit(f"{what} does not fit its space ({type(error).__name__}: {error}).") from error
            if [side for side in leaf.shape if side != 1] != [side for side in shape if side != 1]:
                raise Misfit(f"{what} does not fit its space: expected shape {shape}, got shape {tuple(leaf.shape)}.")
            leaf = leaf.detach().to(self.device, getattr(torch, np.dtype(space.dtype).name), copy=True).reshape(shape)
            leaves[name] = leaf - leaf.new_tensor(codec.starts[name]) if name in codec.starts else leaf
        if self.spaces.masked:
            given = (observation if self.spaces.mask_in_observation else info).get(MASK_KEY)
            mask = self._nowhere.new_ones(self.num_envs, self.spaces.actions.options)
            if given is not None:
                given = given if isinstance(given, Tensor) else torch.as_tensor(np.asarray(given))
                if given.numel() != mask.numel():
                    raise Misfit(f"The {MASK_KEY} needs the shape {tuple(mask.shape)}, got {tuple(given.shape)}.")
                mask = (given != 0).to(self.device).reshape(mask.shape)
        return Seen(leaves.get("", leaves), mask)

    def _read(self, info: Info, done: Tensor, keys: Any) -> dict[str, Tensor]:
        """After a reset in the same step, an ended episode's own entries are under `final_info`."""
        found = {}
        for key in keys:
            now, last = (self._column(each, key) for each in (info, info.get("final_info", {})))
            if last is not None:
                found[key] = where_rows(done, last, 0.0 if now is None else now)
            elif now is not None:
                found[key] = now
        return found

    def _column(self, info: Info, key: str) -> Tensor | None:
        if (value := entry(info, key)) is None or key.rpartition(".")[2].startswith("_"):
            return None
        try:
            column = torch.as_tensor(value).detach().to(self.device, torch.float32, copy=True)
        except (TypeError, ValueError, RuntimeError):
            if key not in self.info_keys:
                return None
            raise UsageError(f"info[{key!r}] must be a tensor, got a {type(value).__name__}.") from None
        column = column if column.shape[:1] == (self.num_envs,) else column.expand(self.num_envs, *column.shape)
        has_it = info.get(f"_{key}")
        return column if has_it is None else where_rows(torch.as_tensor(has_it, device=self.device), column, 0.0)

    def reset(self, seed: int) -> Observation:
        return _on_host(self.reset_tensors(seed))

    def begin_scoring(self, seed: int, max_steps: int) -> Observation:
        """A reset would move the curriculum of each row that it cut short, so episodes under way are played out."""
        limit = self.dialect.find("max_episode_length") if self.dialect.counts_steps else np.inf
        self._patience = max_steps
        if not self._is_under_way or torch.as_tensor(limit).max() > max_steps:
            return self.reset(seed)
        self.midway = ~self._nowhere
        self.resets += 1
        return _on_host(self._seen)

    def step(self, actions: Any) -> Step:
        actions = self.spaces.actions.batched(actions)
        step = self.step_tensors(
            apply_to_collection(actions, np.ndarray, lambda each: torch.tensor(each, device=self.device))
        )
        waiting, self.midway = step.idle | self.midway, self.midway & ~(step.terminated | step.truncated)
        self._patience -= 1
        if self._patience == 0:
            self.midway = self._nowhere
        reward, terminated, truncated, idle = (
            each.numpy(force=True) for each in (step.reward, step.terminated, step.truncated, waiting)
        )
        reported = {name: each.tolist() for name, each in step.metrics.items()}
        ended = np.flatnonzero((terminated | truncated) & ~idle).tolist()
        metrics = {row: {name: each[row] for name, each in reported.items()} for row in ended}
        info = {key: step.info[key].tolist() if key in step.info else [] for key in self.info_keys}
        return Step(
            _on_host(step.final),
            _on_host(step.following),
            reward.astype(float),
            terminated,
            truncated,
            metrics,
            idle,
            None,
            info,
        )

    def layers(self) -> list[Any]:
        return layers.all_layers_of(self.dialect.env)

    def ask(self, request: EnvRequest) -> list[Any]:
        if request.kind == "set" and request.name not in self._as_made:
            self._as_made[request.name] = copy.copy(super().ask(EnvRequest.of("get", request.name))[0])
        return super().ask(request)

    @contextmanager
    def as_made(self) -> Iterator[None]:
        changed, keys = self.undo_changes(), self.info_keys
        try:
            yield
        finally:
            self.info_keys = keys
            self._set(changed)

    def undo_changes(self) -> dict[str, Any]:
        """Returns the values that had been set."""
        changed = {name: self.ask(EnvRequest.of("get", name))[0] for name in self._as_made}
        self._set(self._as_made)
        return changed

    def _set(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(EnvRequest.of("get", name).owner(self.layers()), name, value)

    def snapshot(self) -> bytes | None:
        return super().snapshot() if self.device.type == "cpu" else None

    def restored(self, snapshot: bytes) -> "TensorEnv":
        saved = unpickling.loads(snapshot)
        self.shut_down()
        vars(self).update(vars(saved))
        return self

    def close(self) -> None:
        self.is_training = False
        if not self.is_kept:
            self.shut_down()

    def shut_down(self) -> None:
        if hasattr(self.dialect.env, "close"):
            self.dialect.env.close()


def _numbers_in(log: Any, prefix: str = "") -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, value in log.items() if isinstance(log, Mapping) else ():
        if isinstance(value, Tensor | Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            found[f"{prefix}{name}"] = torch.as_tensor(value).detach().to(torch.float32, copy=True).flatten()
        else:
            found |= _numbers_in(value, f"{prefix}{name}/")
    return found


def _on_host(seen: Seen) -> Observation:
    mask = None if seen.mask is None else seen.mask.numpy(force=True)
    return Observation(map_leaves(lambda leaf: leaf.numpy(force=True), seen.observation), mask)
