"""A simulator that gives tensors, stepped without reading anything back from its device."""

import copy
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightrl.envs import layers
from lightrl.envs.access import EnvRequest
from lightrl.envs.batched import BatchedEnv, Observation, Step
from lightrl.envs.dialects import Dialect, final_observation, first_tensor
from lightrl.envs.info import SUCCESS_KEYS, entry
from lightrl.envs.spaces import MASK_KEY, Misfit, Tree, follow_path, map_leaves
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


def where_rows(rows: Tensor, chosen: Any, other: Any) -> Tensor:
    return chosen.where(rows.view(*rows.shape, *[1] * (chosen.ndim - rows.ndim)), other)


class TensorEnv(BatchedEnv):
    """Training uses `reset_tensors` and `step_tensors`. The methods on arrays serve whatever else wants an environment.

    Attributes:
        resets: how often it has been reset, by which a collector notices that an evaluation has borrowed it.
        midway: true for rows that are in an episode which began before the last reset.
    """

    def __init__(self, dialect: Dialect, observation: Any, info: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(dialect.num_envs, *dialect.spaces(observation))
        if self.spaces.observations.padded:
            raise UsageError("A simulator's observations must be tensors of one size. Pad its sequences and graphs.")
        self.dialect, self.device, self.resets = dialect, device, 0
        self.spaces = replace(self.spaces, on_device=True, masked=MASK_KEY in info)
        self._as_made: dict[str, Any] = {}

    @classmethod
    def of(cls, env: Any, seed: int, first: Any = None) -> "TensorEnv":
        """`first` is what a reset has just given."""
        dialect = Dialect(env)
        observation, info = first or dialect.reset(seed)[:2]
        if (tensor := first_tensor(observation)) is None:
            raise UsageError(
                f"{type(env).__name__} has num_envs, but gives no tensors. Derive it from gymnasium.vector.VectorEnv."
            )
        return cls(dialect, observation, info, tensor.device)

    @torch.no_grad()
    def reset_tensors(self, seed: int) -> Seen:
        actions = self.spaces.actions
        no_action = actions.on_tensors(self.device)(torch.zeros(self.num_envs, *actions.shape, device=self.device))
        observation, info, midway = self.dialect.reset(seed, no_action)
        self._nowhere = self._idle = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._seen, self.midway = self._see(observation, info), self._nowhere if midway is None else midway
        self.resets += 1
        return self._seen

    @torch.no_grad()
    def step_tensors(self, action: Any) -> TensorStep:
        """Takes actions in the environment's own space."""
        observation, reward, terminated, truncated, info = self.dialect.step(action)
        reward, terminated, truncated = (each.to(self.device) for each in (reward, terminated, truncated))
        following = final = self._see(observation, info)
        done, idle, lost, mode = terminated | truncated, self._idle, self._nowhere, self.dialect.mode
        names = [
            *SUCCESS_KEYS,
            *(f"metrics.{name}" for each in (info, info.get("final_info", {})) for name in each.get("metrics", ())),
        ]
        asked, reported = (self._read(info, done, keys) for keys in (self.info_keys, names))
        if mode is AutoresetMode.NEXT_STEP:
            reward, terminated, truncated, self._idle = (
                reward * ~idle,
                terminated | idle,
                truncated & ~idle,
                done & ~idle,
            )
        elif mode is AutoresetMode.DISABLED:
            if (start := self.dialect.reset_rows(done)) is not None:
                following = self._see(*start).where(done, final)
        elif (last := final_observation(info)) is not None:
            final = self._see(last, info.get("final_info", {})).where(done, following)
        else:
            final, lost = self._seen.where(done, following), truncated
        self._seen = following
        metrics = {
            "success" if key in SUCCESS_KEYS else key.removeprefix("metrics."): each for key, each in reported.items()
        }
        return TensorStep(final, following, reward, terminated, truncated, idle, lost, asked, metrics)

    def _see(self, observation: Any, info: Mapping[str, Any]) -> Seen:
        codec, leaves, mask = self.spaces.observations, {}, None
        for name, space in codec.leaves.items():
            what, shape = f"The observation {name}".strip(), (self.num_envs, *(space.shape or ()))
            try:
                leaf = torch.as_tensor(follow_path(observation, codec.paths[name]))
            except (KeyError, IndexError, TypeError) as error:
                raise Misfit(f"{what} does not fit its space ({type(error).__name__}: {error}).") from error
            if [side for side in leaf.shape if side != 1] != [side for side in shape if side != 1]:
                raise Misfit(f"{what} does not fit its space: expected shape {shape}, got shape {tuple(leaf.shape)}.")
            leaf = leaf.detach().to(self.device, getattr(torch, np.dtype(space.dtype).name), copy=True).reshape(shape)
            leaves[name] = leaf - leaf.new_tensor(codec.starts[name]) if name in codec.starts else leaf
        if self.spaces.masked:
            given = (observation if self.spaces.mask_in_observation else info).get(MASK_KEY)
            mask = self._nowhere.new_ones(self.num_envs, self.spaces.actions.options)
            mask = mask if given is None else (given != 0).reshape(mask.shape)
        return Seen(leaves.get("", leaves), mask)

    def _read(self, info: Mapping[str, Any], done: Tensor, keys: Any) -> dict[str, Tensor]:
        """After a reset in the same step, an ended episode's own entries are under `final_info`."""
        found = {}
        for key in keys:
            now, last = (self._column(each, key) for each in (info, info.get("final_info", {})))
            if last is not None:
                found[key] = where_rows(done, last, 0.0 if now is None else now)
            elif now is not None:
                found[key] = now
        return found

    def _column(self, info: Mapping[str, Any], key: str) -> Tensor | None:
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

    def step(self, actions: Any) -> Step:
        actions = self.spaces.actions.batched(actions)
        step = self.step_tensors(
            apply_to_collection(actions, np.ndarray, lambda each: torch.tensor(each, device=self.device))
        )
        waiting, self.midway = step.idle | self.midway, self.midway & ~(step.terminated | step.truncated)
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
        saved = pickle.loads(snapshot)
        self.shut_down()
        vars(self).update(vars(saved))
        return self

    def close(self) -> None:
        """It stays open, since it may not be possible to make another."""

    def shut_down(self) -> None:
        if hasattr(self.dialect.env, "close"):
            self.dialect.env.close()


def _on_host(seen: Seen) -> Observation:
    mask = None if seen.mask is None else seen.mask.numpy(force=True)
    return Observation(map_leaves(lambda leaf: leaf.numpy(force=True), seen.observation), mask)
