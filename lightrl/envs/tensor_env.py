"""A batched torchrl environment: the user's own, or the adapter of a simulator. Its tensors stay on its device.

Nothing here imports torchrl, so that a run without a simulator need not.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from lightrl.aliases import StateDict
from lightrl.config import unpickling
from lightrl.envs.info import SUCCESS_KEYS, InfoMapping, entry
from lightrl.envs.layers import all_layers_of
from lightrl.envs.simulators import Simulator, Stated, counts_steps, find, find_setting
from lightrl.envs.spaces import MASK_KEY, Misfit, Spaces, Tree, follow_path, map_leaves, named_leaves
from lightrl.envs.step import Observation, Step, where_rows
from lightrl.errors import UsageError

if TYPE_CHECKING:
    from torchrl.envs import EnvBase

_PLACE = ("resets", "latest", "_as_made", "_is_under_way")  # how far a run has come in it


class Report(NamedTuple):
    """What is known of a step beside its tensordict: the flags of a `Step`, and copies of the numbers in `info`."""

    done: Tensor
    valid: Tensor | None
    has_final: Tensor | None
    info: dict[str, Tensor]  # [N, ...], those of `info_keys` that came
    metrics: dict[str, Tensor]  # [N, ...], which count where an episode ends
    failed: Tensor | None
    log: dict[str, Tensor]  # those under extras["log"], each flattened
    has_mask: bool


class TensorEnv(Simulator):
    """For training, torchrl's collector steps `env`. The methods on arrays serve whatever else wants an environment.

    Attributes:
        carrier: the tensordict that `env` is to be stepped with next.
        has_one_key: whether the whole observation is under `observation`.
        is_one_hot: whether `env` takes its choices that way.
        resets: how often it has been reset or played on, by which a collector notices that it has lost its place.
        midway: true for rows whose present episode does not count, since it was not played from its start.
    """

    carrier: TensorDictBase
    has_one_key = is_one_hot = _is_under_way = False

    def __init__(self, env: "EnvBase", spaces: Spaces, device: torch.device, stated: Stated) -> None:
        super().__init__(env.batch_size[0], spaces, stated)
        self.env, self.device, self.resets = env, device, 0
        self.spaces = replace(spaces, only_clips=self._is_only_a_clip(spaces.action))
        self._everywhere = torch.ones(self.num_envs, dtype=torch.bool, device=device)
        self._is_finite_horizon = bool(find_setting(self.layers(), "is_finite_horizon"))
        if stated.stagger_episodes and not counts_steps(self.layers()):
            raise UsageError("stagger_episodes needs a simulator with an episode_length_buf and a max_episode_length.")

    def layers(self) -> list[object]:
        return all_layers_of(self.env)

    def observe(self, tensordict: TensorDictBase) -> Observation:
        """Of one step's tensordict, or of a rollout's."""
        values = tensordict.get("observation") if self.has_one_key else tensordict
        mask = values.get(MASK_KEY) if self.spaces.masked else None
        return fitted(self.spaces, values, mask, tensordict.batch_size, self.device, copy=tensordict.ndim == 1)

    def set_action(self, tensordict: TensorDictBase, action: Tree) -> None:
        """Takes it in the environment's own space."""
        for key in self.env.observation_keys:  # the step may overwrite the buffers that they are in
            tensordict.set(key, tensordict.get(key).clone())
        spec = self.env.full_action_spec[self.env.action_key]
        action = torch.as_tensor(action, device=spec.device)
        if self.is_one_hot:
            action = spec.to_categorical_spec().to_one_hot(action)
        tensordict.set(self.env.action_key, action.to(spec.dtype))

    def report(self, tensordict: TensorDictBase) -> Report:
        """Of the latest step, whose tensordict this is."""
        info = {key: each for key, each in tensordict.get("next").items() if isinstance(each, Tensor)}
        done = info["done"].to(self.device).flatten()
        extras = getattr(all_layers_of(self.env)[-1], "extras", None)  # which torchrl's wrappers leave behind
        log = extras.get("log") if isinstance(extras, dict) else None
        # As torchrl's wrappers of Isaac Lab and mjlab have it with `native_autoreset=True`.
        has_final = ~done if vars(self.env).get("_torchrl_native_autoreset") else None
        return read_report(info | {"log": log}, self.info_keys, done, None, has_final)

    def _is_only_a_clip(self, actions: gym.Space) -> bool:
        """Wrappers for rsl_rl write their `clip_actions` into the space, though actions are meant to be near 1."""
        clip = find(self.layers(), "clip_actions", find(self.layers(), "_clip_actions"))
        if not isinstance(actions, gym.spaces.Box) or isinstance(clip, bool) or not isinstance(clip, int | float):
            return False
        return bool(clip != 1 and np.isfinite(clip) and np.allclose([-actions.low, actions.high], clip))

    def begin(self, carrier: TensorDictBase) -> None:
        """Takes what a reset of `env` gave."""
        self.carrier, self.resets, self._is_under_way = carrier, self.resets + 1, False
        self.midway = np.zeros(self.num_envs, bool)

    @torch.no_grad()
    def stagger(self, seed: int) -> None:
        """Moves each row's count of steps to a random point, so that the rows do not all end at once."""
        if self.staggers:
            steps, limit = find(self.layers(), "episode_length_buf"), find(self.layers(), "max_episode_length")
            shares = torch.rand(self.num_envs, generator=torch.Generator().manual_seed(seed)).to(steps.device)
            steps.copy_((shares * limit).floor().view_as(steps))
            self.midway = self.midway | as_array(steps.flatten() > 0)

    def read(self, steps: TensorDictBase, reports: Sequence[Report]) -> Step[Tensor]:
        """The tensordict of one step or of a rollout as a `Step` of its shape, before any reset."""
        after, shape, everywhere = steps.get("next"), steps.batch_size, self._everywhere

        def stacked(flags: Iterable[Tensor | None]) -> Tensor:
            columns = [everywhere if each is None else each for each in flags]
            return torch.stack(columns, 1) if len(shape) == 2 else columns[0]

        done, valid = stacked([each.done for each in reports]), None
        if any(each.valid is not None for each in reports):
            valid = stacked([each.valid for each in reports])
        reward = after.get("reward").to(self.device, torch.float32).reshape(shape)
        terminated = done if self._is_finite_horizon else after.get("terminated").to(self.device).reshape(shape)
        if self.bootstraps_success:
            terminated = terminated & ~stacked(map(self._succeeded, reports))
        final, has_final = self.observe(after), stacked([each.has_final for each in reports])
        if len(shape) == 2 or done.any():  # a lone step is bound for the host anyway
            for leaf in named_leaves(final.values).values():  # torchrl's wrappers give NaN for what was not kept
                has_final = has_final & ~(done & leaf.isnan().reshape(*shape, -1).all(-1))
            final = where_rows(has_final, final, self.observe(steps))
        self.has_unused_mask |= not self.spaces.masked and any(each.has_mask for each in reports)
        self._is_under_way = True
        return Step(final, final, reward, terminated, done & ~terminated, valid, has_final)

    def _succeeded(self, report: Report) -> Tensor | None:
        """Where the simulator does not report successes, all the ends that it does not call failures."""
        if "success" in report.metrics:
            return (report.metrics["success"] != 0).reshape(self.num_envs, -1).any(1)
        return None if report.failed is None else (report.failed == 0).reshape(self.num_envs, -1).any(1)

    @torch.no_grad()
    def reset(self, seed: int) -> Observation:
        self.env.set_seed(seed)
        self.begin(self.env.reset())
        return _on_host(self.observe(self.carrier))

    def begin_scoring(self, seed: int, max_steps: int) -> Observation:
        """A reset would move the curriculum of each row that it cut short, so episodes under way are played out."""
        limit = find(self.layers(), "max_episode_length") if counts_steps(self.layers()) else np.inf
        if not self._is_under_way or torch.as_tensor(limit).max() > max_steps:
            return self.reset(seed)
        self.midway, self.resets = np.ones(self.num_envs, bool), self.resets + 1
        return _on_host(self.observe(self.carrier))

    @torch.no_grad()
    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        self.set_action(self.carrier, self.spaces.actions.batched(actions))
        tensordict, self.carrier = self.env.step_and_maybe_reset(self.carrier)
        report = self.report(tensordict)
        step = self.read(tensordict, [report])
        reward, terminated, truncated = as_array(step.reward), as_array(step.terminated), as_array(step.truncated)
        valid = ~self.midway if step.valid is None else as_array(step.valid) & ~self.midway
        done, self.patience = terminated | truncated, self.patience - 1
        self.midway = self.midway & ~done if self.patience else np.zeros_like(done)
        ended = (done & valid).nonzero()[0].tolist()
        reported = {name: each.tolist() for name, each in report.metrics.items()} if ended else {}
        metrics = {row: {name: each[row] for name, each in reported.items()} for row in ended}
        info = {key: each.tolist() for key, each in report.info.items()}
        observation, final = _on_host(self.observe(self.carrier)), _on_host(step.final_observation)
        return Step(observation, final, reward.astype(float), terminated, truncated, valid, info=info, metrics=metrics)

    def snapshot(self) -> bytes | None:
        return super().snapshot() if self.device.type == "cpu" else None

    def restored(self, snapshot: bytes) -> Self:
        saved = vars(unpickling.loads(snapshot))
        self.shut_down()
        if "dialect" in saved:
            self._take_over(saved)
            saved = {name: saved[name] for name in _PLACE if name in saved}
        vars(self).update(saved)
        return self

    def _take_over(self, saved: StateDict) -> None:
        """Takes `env` and `carrier` from what format 2 pickled, when every simulator was behind a `dialect`."""
        self.env, self.carrier = saved["dialect"].env._env, saved["dialect"].env._now
        copy_after_steps(self.env)

    def shut_down(self) -> None:
        self.env.close(raise_if_closed=False)


def copy_after_steps(env: "EnvBase") -> None:
    """torchrl keeps what a step gave until the rollout ends, but a reset or the next step may overwrite it."""
    env._post_step_mdp_hooks = partial(_with_copies, env)


def _with_copies(env: "EnvBase", step: TensorDictBase, carrier: TensorDictBase) -> tuple[TensorDictBase, ...]:
    step.set("next", step.get("next").clone())
    own_hook = type(env)._post_step_mdp_hooks
    return (step, carrier) if own_hook is None else own_hook(env, step, carrier)


def first_tensor(tree: Tree) -> Tensor | None:
    if isinstance(tree, Tensor):
        return tree
    parts = tree.values() if hasattr(tree, "keys") else tree if isinstance(tree, tuple) else ()
    return next((each for each in map(first_tensor, parts) if each is not None), None)


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def fitted(
    spaces: Spaces, observation: Tree, mask: Tree, rows: Sequence[int], device: torch.device, *, copy: bool
) -> Observation:
    """What `ObservationCodec.batch` does for arrays. `rows` is the leading shape, and no mask allows everything."""
    codec, leaves = spaces.observations, {}
    for name, space in codec.leaves.items():
        what, shape = f"The observation {name}".strip(), (*rows, *(space.shape or ()))
        try:
            leaf = torch.as_tensor(follow_path(observation, codec.paths[name]))
        except (KeyError, IndexError, TypeError, RuntimeError) as error:
            raise Misfit(f"{what} does not fit its space ({type(error).__name__}: {error}).") from error
        if leaf.shape != shape:
            if [side for side in leaf.shape if side != 1] != [side for side in shape if side != 1]:
                raise Misfit(f"{what} does not fit its space: expected shape {shape}, got shape {tuple(leaf.shape)}.")
            leaf = leaf.reshape(shape)
        leaf = leaf.detach().to(device, torch_dtype(space.dtype), copy=copy)
        leaves[name] = leaf - leaf.new_tensor(codec.starts[name]) if name in codec.starts else leaf
    if not spaces.masked:
        return Observation(leaves.get("", leaves))
    allowed = torch.ones(*rows, spaces.actions.options, dtype=torch.bool, device=device)
    if mask is not None:
        mask = mask if isinstance(mask, Tensor) else torch.as_tensor(np.asarray(mask))
        if mask.numel() != allowed.numel():
            raise Misfit(f"The {MASK_KEY} needs the shape {tuple(allowed.shape)}, got {tuple(mask.shape)}.")
        allowed = (mask != 0).to(device).reshape(allowed.shape)
    return Observation(leaves.get("", leaves), allowed)


def read_report(
    info: InfoMapping, info_keys: Sequence[str], done: Tensor, valid: Tensor | None, has_final: Tensor | None
) -> Report:
    """After a reset in the same step, an ended episode's own entries are under `final_info`."""
    final_info = info.get("final_info", {})

    def columns(keys: Iterable[str]) -> dict[str, Tensor]:
        found = {}
        for key in keys:
            now = _column(info, key, done, is_needed=key in info_keys)
            last = _column(final_info, key, done, is_needed=key in info_keys) if final_info else None
            if last is not None:
                found[key] = where_rows(done, last, torch.zeros_like(last) if now is None else now)
            elif now is not None:
                found[key] = now
        return found

    names = [f"metrics.{name}" for each in (info, final_info) for name in each.get("metrics", ())]
    found = columns([key for key in (*SUCCESS_KEYS, "fail") if key in info or key in final_info] + names)
    failed = found.pop("fail", None)
    metrics = {"success" if key in SUCCESS_KEYS else key.removeprefix("metrics."): each for key, each in found.items()}
    log = numbers_in(info.get("log"))
    return Report(done, valid, has_final, columns(info_keys), metrics, failed, log, MASK_KEY in info)


def _column(info: InfoMapping, key: str, rows: Tensor, *, is_needed: bool) -> Tensor | None:
    value = entry(info, key)
    if value is None or key.rpartition(".")[2].startswith("_"):
        return None
    try:
        column = torch.as_tensor(value).detach().to(rows.device, torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        if not is_needed:
            return None
        raise UsageError(f"info[{key!r}] must be a tensor, got a {type(value).__name__}.") from None
    if column.shape[:1] != rows.shape:
        column = column.expand(len(rows), *column.shape)
    if (has_it := info.get(f"_{key}")) is not None:
        return where_rows(torch.as_tensor(has_it, device=rows.device), column, torch.zeros_like(column))
    return column


def numbers_in(log: object, prefix: str = "") -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, value in log.items() if isinstance(log, Mapping) else ():
        if isinstance(value, Tensor | Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            found[f"{prefix}{name}"] = torch.as_tensor(value).detach().to(torch.float32, copy=True).flatten()
        else:
            found |= numbers_in(value, f"{prefix}{name}/")
    return found


def _on_host(observation: Observation) -> Observation:
    values, mask = observation
    return Observation(map_leaves(as_array, values), None if mask is None else as_array(mask))


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
