"""A data set in replay's own storage, so that its samples are those of a replay."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from tensordict import TensorDict

from lightrl.config import checks
from lightrl.data.dataset import Dataset
from lightrl.data.environments import time_limit
from lightrl.data.logs import Leaves, Steps, check_steps, spaces_by_path
from lightrl.envs.factory import Env
from lightrl.envs.padding import Padded
from lightrl.envs.spaces import MASK_KEY, ObservationCodec, Tree, is_under
from lightrl.errors import UsageError
from lightrl.policies.base import LOG_PROB, Policy
from lightrl.policies.rollout import Transitions, build_rollout
from lightrl.replay.samples import SamplePlan, gather
from lightrl.replay.storage import Key, Storage


class LoggedReplay:
    """A log has no recurrent states, so a core starts each sample from zeros, `burn_in` steps ahead.

    Attributes:
        starts: the slot at which each episode starts.
        notices: what was inferred or left out, for the user.
    """

    def __init__(
        self, dataset: Dataset, policy: Policy, plan: SamplePlan, env: Env | None = None, *, needs_rewards: bool = True
    ) -> None:
        """`env` gives the time limit to a log that lacks its timeouts."""
        log, history, spaces = dataset.log, policy.trunk.history, policy.spaces
        self.plan, self._policy, self._state_size = replace(plan, state_every=1), policy, policy.state_size
        self.notices = list(log.notices)
        if not log.has_rewards and needs_rewards:
            raise UsageError(f"{dataset} has no array 'reward' or 'rewards'. Save one; only BC learns without.")
        if not log.has_rewards and policy.trunk.core is not None and "reward" in policy.trunk.core_inputs:
            raise UsageError(f"{dataset} has no rewards for the core to read. Set core_inputs to 'action'.")
        if spaces.masked and not log.is_masked:
            raise UsageError(f"{dataset} does not fit the environment: it has no {MASK_KEY}.")
        leaves = (history.leaves | policy.preprocessor.privileged.leaves).items()
        step_bytes = sum(np.zeros(s.shape or (), s.dtype).nbytes // history.depths.get(name, 1) for name, s in leaves)
        size, remedy = log.frames * (step_bytes + 4 * spaces.actions.size + 24), "Use fewer of its episodes."
        checks.fits_in_memory(f"The data set {dataset}, of {log.frames:,} steps,", size, remedy)
        depths: dict[Key, int] = {_key(name): depth for name, depth in history.depths.items()}
        self.storage = Storage(log.frames, 1, depths)
        for logged in log.read(self._time_limit(dataset, env)):
            steps = self._fitted(str(dataset), logged)
            if self.storage.written[0] + len(steps.reward) > log.frames:
                raise UsageError(f"{dataset} has more steps than the {log.frames:,} that it declares.")
            self.storage.add(np.zeros(1, int), {key: each[None] for key, each in self._as_rollout(steps).items()})
        self.starts = np.flatnonzero(self.storage.fields["is_init",])

    def _time_limit(self, dataset: Dataset, env: Env | None) -> int | None:
        if env is None or not dataset.log.lacks_timeouts:
            return None
        if (limit := time_limit(env, self._policy.spaces)) is None:
            finding = f"{env} shows no time limit, so its episodes end only at terminals"
        else:
            finding = f"its episodes are cut after {limit:,} steps, as in {env}"
        self.notices.append(f"{dataset} has no timeouts, and {finding}. Its max_episode_steps changes that.")
        return limit

    def _fitted(self, name: str, steps: Steps) -> Steps:
        """Checked, and with sets and graphs padded as the policy has them."""
        spaces = self._policy.spaces
        wanted = spaces_by_path(spaces.observation)
        wanted = {path: part for path, part in wanted.items() if not is_under(path, (MASK_KEY,))}
        padded = {
            path: each
            for codec in (spaces.observations, spaces.privileged)
            if codec
            for path, each in codec.padded.items()
        }
        for path, each in padded.items():
            del wanted[".".join(map(str, path))]
            wanted |= each.leaves
        for leaves in (steps.observation, steps.next_observation):
            _rename(leaves, wanted)
            for each in padded.values():
                _repad(name, leaves, each)
        _rename(steps.action, spaces_by_path(spaces.action))
        check_steps(name, steps, wanted, spaces.action)
        return steps

    def __len__(self) -> int:
        return len(self.storage)

    def _as_rollout(self, steps: Steps) -> dict[Key, np.ndarray]:
        """A stack is rebuilt from its newest frames on sampling, so only those need be right."""
        preprocessor, spaces, count = self._policy.preprocessor, self._policy.spaces, len(steps.reward)
        is_init, reward = np.roll(steps.terminated | steps.truncated, 1), steps.reward.astype(np.float32)
        action, mask, next_mask = spaces.actions.from_env(steps.action), None, None
        if spaces.masked and steps.masks is not None:
            mask, next_mask = (spaces.actions.mask(each, count) for each in steps.masks)
        now = preprocessor.begin(_encoded(spaces.observations, steps.observation), mask, is_init)
        if preprocessor.history.time_aware:
            times = np.arange(count)
            starts = np.maximum.accumulate(np.where(is_init, times, 0))
            now.observation[preprocessor.history.time_key][:, 0] = times - starts
        final = _encoded(spaces.observations, steps.next_observation)
        chosen = preprocessor.encode(action) if preprocessor.is_recurrent else None
        after = preprocessor.advance(final, next_mask, np.zeros(count, bool), now.observation, chosen, reward)
        if preprocessor.is_recurrent:
            now.feedback[~is_init] = np.roll(after.feedback, 1, 0)[~is_init]
        if spaces.privileged:
            for inputs, given in ((now, steps.observation), (after, steps.next_observation)):
                inputs.observation.update(preprocessor.for_critics(_encoded(spaces.privileged, given)))
        logged = Transitions(now, action, {}, after, reward, steps.terminated, steps.truncated)
        rollout = _flattened(build_rollout(self._policy, logged))
        del rollout[LOG_PROB,]
        return rollout | ({("state",): np.zeros((count, 1), np.float32)} if preprocessor.is_recurrent else {})

    def gather(self, slots: np.ndarray) -> TensorDict:
        """The samples that start at these [B] slots, with the keys of a `ReplayBuffer`'s."""
        sample = gather(self.storage, self.plan, slots, None)
        for key in ("state", ("burn_in", "state")):
            if (state := sample.get(key, None)) is not None:
                sample[key] = state.new_zeros(len(slots), self._state_size)
        return sample

    def track_observations(self, algorithm: Any, slots: np.ndarray) -> None:
        """Gives these steps to the algorithm's normalisers."""
        if algorithm.architecture.normalize_observations:
            for some in np.array_split(slots, len(slots) * self.storage.bytes_per_step() // 2**22 + 1):
                algorithm.track_observations(gather(self.storage, SamplePlan(1.0), some, None))


def _key(name: str) -> Key:
    return ("observation", name) if name else ("observation",)


def _flattened(tree: Tree, path: Key = ()) -> dict[Key, np.ndarray]:
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: leaf for name, part in tree.items() for key, leaf in _flattened(part, (*path, name)).items()}


def _rename(leaves: Leaves, wanted: Iterable[str]) -> None:
    """A file's slashes were read as nesting, and lightrl's MiniGrid shows its image alone."""
    for key in wanted:
        if key not in leaves and (other := key.replace("/", ".") or "image") in leaves:
            leaves[key] = leaves[other]


def _repad(name: str, leaves: Leaves, padded: Padded) -> None:
    if not padded.leaves.keys() <= leaves.keys():
        return
    for rows in padded.rows:
        if (most := int(leaves[rows.valid].sum(-1).max())) > rows.limit:
            raise UsageError(f"{name} has up to {most} {rows.name}, and {rows.setting} is {rows.limit}. Raise it.")
    for key, space in padded.leaves.items():
        leaf, limit = leaves[key], space.shape[0]
        leaves[key] = np.zeros((len(leaf), limit, *leaf.shape[2:]), np.float32)
        leaves[key][:, : leaf.shape[1]] = leaf[:, :limit]


def _encoded(codec: ObservationCodec, leaves: Leaves) -> Tree:
    """What `codec.batch` gives, from leaves that are already flat and checked."""
    found = {name: leaves[name] - codec.starts[name] if name in codec.starts else leaves[name] for name in codec.leaves}
    found = {name: leaf.astype(codec.leaves[name].dtype, copy=False) for name, leaf in found.items()}
    return found.get("", found)
