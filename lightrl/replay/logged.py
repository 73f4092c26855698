"""A data set in replay's own storage, so that its samples are those of a replay."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from tensordict import TensorDict

from lightrl.config import checks
from lightrl.data.dataset import Dataset
from lightrl.data.logs import Leaves, Steps, check_steps
from lightrl.envs.factory import Env
from lightrl.envs.spaces import MASK_KEY, ObservationCodec, named_leaves
from lightrl.errors import UsageError
from lightrl.policies.base import Policy
from lightrl.replay.samples import SamplePlan, gather
from lightrl.replay.storage import Key, Storage


class LoggedReplay:
    """A log has no recurrent states, so a core starts each sample from zeros, `burn_in` steps ahead.

    Attributes:
        starts: the slot at which each episode starts.
    """

    def __init__(self, dataset: Dataset, policy: Policy, plan: SamplePlan, env: Env | None = None) -> None:
        log, history, spaces = dataset.log, policy.trunk.history, policy.spaces
        self.notices: list[str] = []
        self.plan, self._policy, self._state_size = replace(plan, state_every=1), policy, policy.state_size
        if spaces.observations.padded:
            raise UsageError("A data set cannot hold Sequence or Graph observations. Pad them to arrays.")
        if spaces.masked and not log.is_masked:
            raise UsageError(f"{dataset} does not fit the environment: it has no {MASK_KEY}.")
        leaves = (history.leaves | policy.perception.privileged.leaves).items()
        step_bytes = sum(np.zeros(s.shape or (), s.dtype).nbytes // history.depths.get(name, 1) for name, s in leaves)
        size, remedy = log.frames * (step_bytes + 4 * spaces.actions.size + 24), "Use fewer of its episodes."
        checks.fits_in_memory(f"The data set {dataset}, of {log.frames:,} steps,", size, remedy)
        depths: dict[Key, int] = {_key(name): depth for name, depth in history.depths.items()}
        self.storage, seen = Storage(log.frames, 1, depths), spaces.observation
        if isinstance(seen, Dict):
            seen = Dict([(key, part) for key, part in seen.spaces.items() if key != MASK_KEY])
        for steps in log.read():
            check_steps(str(dataset), steps, seen, spaces.action)
            if self.storage.written[0] + len(steps.reward) > log.frames:
                raise UsageError(f"{dataset} has more steps than the {log.frames:,} that it declares.")
            self.storage.add(np.zeros(1, int), {key: each[None] for key, each in self._as_rollout(steps).items()})
        self.starts = np.flatnonzero(self.storage.fields["is_init",])

    def __len__(self) -> int:
        return len(self.storage)

    def _as_rollout(self, steps: Steps) -> dict[Key, np.ndarray]:
        """A stack is rebuilt from its newest frames on sampling, so only those need be right."""
        perception, spaces, count = self._policy.perception, self._policy.spaces, len(steps.reward)
        done, reward = steps.terminated | steps.truncated, steps.reward.astype(np.float32)
        is_init, action = np.roll(done, 1), spaces.actions.from_env(steps.action)
        seen, reached = (_encoded(spaces.observations, each) for each in (steps.observation, steps.next_observation))
        now = perception.begin(seen, None, is_init)
        if perception.history.time_aware:
            times = np.arange(count)
            now.observation[perception.history.time_key][:, 0] = times - np.maximum.accumulate(times * is_init)
        chosen = perception.encode(action) if perception.is_recurrent else None
        after = perception.advance(reached, None, np.zeros(count, bool), now.observation, chosen, reward)
        found: dict[Key, np.ndarray] = {
            ("action",): action,
            ("is_init",): is_init,
            ("weight",): np.ones(count, np.float32),
        }
        flags = {"terminated": steps.terminated, "truncated": steps.truncated, "done": done}
        found |= {("next", name): each for name, each in (flags | {"reward": reward, "is_init": after.is_init}).items()}
        for side, inputs, given in (((), now, steps.observation), (("next",), after, steps.next_observation)):
            hidden = perception.for_critics(_encoded(spaces.privileged, given)) if spaces.privileged else {}
            found |= {(*side, *_key(name)): leaf for name, leaf in (named_leaves(inputs.observation) | hidden).items()}
        if spaces.masked and steps.masks is not None:
            found[MASK_KEY,], found["next", MASK_KEY] = (spaces.actions.mask(each, count) for each in steps.masks)
        if perception.is_recurrent:
            found["feedback",], found["next", "feedback"] = (
                np.roll(after.feedback, 1, 0) * ~is_init[:, None],
                after.feedback,
            )
            found["state",] = np.zeros((count, 1), np.float32)
        return found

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


def _encoded(codec: ObservationCodec, leaves: Leaves) -> Any:
    """What `codec.batch` gives, from leaves that are already flat and checked."""
    found = {name: leaves[name] - codec.starts[name] if name in codec.starts else leaves[name] for name in codec.leaves}
    found = {name: leaf.astype(codec.leaves[name].dtype, copy=False) for name, leaf in found.items()}
    return found.get("", found)
