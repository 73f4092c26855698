"""The agents of one group, in several games. Each pair of a game and an agent is a row, with a stream of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from lightrl.envs.games import Sighting, mask_in
from lightrl.envs.spaces import MASK_KEY, Misfit, named_leaves
from lightrl.errors import RunError, UsageError
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy
from lightrl.policies.team import GLOBAL_STATE, OWN
from lightrl.runtime import noise

Columns = dict[tuple[str, ...], np.ndarray]  # [rows, ...], by their keys in a batch


class Streams:
    """Rows move on independently. A row's step runs from its `act` to its next `advance`, however far off that is.

    Attributes:
        now: what each row last perceived, and then the action that it took and its extras.
        state: the policy's, for each row.
        early: what each row earned before its first move, which its first step gets.
    """

    def __init__(self, policy: Policy, rows: int, nests: bool) -> None:
        self.preprocessor, self.spaces, self.rows, self.nests = policy.preprocessor, policy.spaces, rows, nests
        self.now: Columns = {}
        self.state = {key: each for key, each in policy.initial_state(rows).items() if key not in ("frames", "action")}
        self.device, self.early = policy.device, np.zeros(rows, np.float32)

    def begin(self, rows: np.ndarray, sightings: Sequence[Sighting], states: Sequence[np.ndarray]) -> None:
        """For agents that have just appeared. `states` are the global ones, or empty where no critic will look."""
        observation, mask, privileged = self._read(sightings, states)
        self._put(rows, _columns(self.preprocessor.begin(observation, mask, np.ones(len(rows), bool)), privileged))
        self.early[rows] = [each.reward for each in sightings]

    def act(self, policy: Policy, rows: np.ndarray, *, explore: bool, epsilon: float) -> np.ndarray:
        """In the environment's own form. Each is a random one with the chance `epsilon`."""
        inputs = self._inputs(rows)
        if inputs.mask is not None and not inputs.mask.any(1).all():
            raise RunError("action_mask forbids every action of an agent that is to act. End it, or allow one.")
        places = torch.from_numpy(rows)
        has_state = policy.state_size or len(self.state) > 1
        with torch.inference_mode():
            state = (
                apply_to_collection(self.state, torch.Tensor, lambda leaf: leaf[places]) if has_state else self.state
            )
            tensors = inputs.map(lambda array: torch.from_numpy(array[:, None]).to(self.device))
            action, extras, later = policy(tensors, state, explore)
            action, extras = policy.without_time(action, extras, len(rows))
            if has_state:
                _write_rows(self.state, self.rows, places, later)
        taken = extras | {"action": action} | ({"state": state["core"]} if policy.state_size else {})
        self._put(rows, {(name,): each.numpy(force=True) for name, each in taken.items()})
        if epsilon:
            is_random = noise.generator().random(len(rows)) < epsilon
            drawn = self.spaces.actions.random(len(rows), inputs.mask, noise.generator())
            self.now["action",][rows[is_random]] = drawn[is_random]
        return self.spaces.actions.to_env(self.now["action",][rows])

    def advance(self, rows: np.ndarray, sightings: Sequence[Sighting], states: Sequence[np.ndarray]) -> Columns:
        """For agents that have acted. Returns their finished steps."""
        preprocessor, (observation, mask, privileged) = self.preprocessor, self._read(sightings, states)
        steps = {key: each[rows] for key, each in self.now.items()}
        reward, terminated, truncated = np.array([each[2:] for each in sightings], np.float32).T
        action = preprocessor.encode(steps["action",]) if preprocessor.is_recurrent else None
        view = self._inputs(rows).observation if preprocessor.kept else observation
        reached = _columns(
            preprocessor.advance(observation, mask, np.zeros(len(rows), bool), view, action, reward), privileged
        )
        self._put(rows, reached)
        reward, self.early[rows] = reward + self.early[rows], 0
        reached |= {("reward",): reward, ("terminated",): terminated > 0, ("truncated",): truncated > terminated}
        if ("state",) in steps:
            reached["state",] = self.state["core"].numpy(force=True)[rows]
        return steps | {("next", *key): each for key, each in reached.items()}

    def can_read(self, sightings: Sequence[Sighting]) -> bool:
        try:
            seen = self.spaces.observations.batch(self._own(sightings), len(sightings), listed=True)
        except Misfit:
            return False
        return all(np.isfinite(leaf).all() for leaf in named_leaves(seen).values())

    def _own(self, sightings: Sequence[Sighting]) -> list[Any]:
        return [{OWN: each.observation} if self.nests else each.observation for each in sightings]

    def _read(self, sightings: Sequence[Sighting], states: Sequence[np.ndarray]) -> tuple[Any, Any, dict[str, Any]]:
        spaces, count, mask, privileged = self.spaces, len(sightings), None, {}
        seen = self._own(sightings)
        masks = [None if each.has_ended else mask_in(each) for each in sightings]
        if spaces.masked:
            anything = np.ones(spaces.actions.options, bool)
            mask = spaces.actions.mask([anything if each is None else each for each in masks], count, listed=True)
        elif any(each is not None for each in masks):
            raise UsageError(
                f"The game gave an {MASK_KEY} to an agent whose policy was made without masks. Give one at every turn, "
                "from the start of training."
            )
        if spaces.privileged and len(states):
            whole = [{**own, GLOBAL_STATE: state} for own, state in zip(seen, states, strict=True)]
            privileged = self.preprocessor.for_critics(spaces.privileged.batch(whole, count, listed=True))
        return spaces.observations.batch(seen, count, listed=True), mask, privileged

    def _inputs(self, rows: np.ndarray) -> PolicyInput:
        now = self.now
        leaves = {name: now["observation", name][rows] for name in self.preprocessor.history.leaves}
        others = (now[name,][rows] if (name,) in now else None for name in ("is_init", "feedback", MASK_KEY))
        return PolicyInput(leaves.get("", leaves), *others)

    def _put(self, rows: np.ndarray, columns: Columns) -> None:
        for key, values in columns.items():
            if key not in self.now:
                self.now[key] = np.zeros((self.rows, *values.shape[1:]), values.dtype)
            self.now[key][rows] = values

    def save(self) -> tuple[Any, ...]:
        return self.now, apply_to_collection(self.state, torch.Tensor, torch.Tensor.cpu), self.early

    def load(self, now: Columns, state: Any, early: np.ndarray | float = 0.0) -> None:
        self.now, self.state = now, apply_to_collection(state, torch.Tensor, lambda leaf: leaf.to(self.device))
        if "rank" in state.get("exploration", ()):  # Q-learning's strategies work on the CPU
            self.state["exploration"] = state["exploration"]
        self.early[:] = early


def _columns(inputs: PolicyInput, privileged: dict[str, Any]) -> Columns:
    leaves: Columns = {
        ("observation", name): leaf for name, leaf in (named_leaves(inputs.observation) | privileged).items()
    }
    others = zip(("is_init", "feedback", MASK_KEY), inputs[1:], strict=True)
    return leaves | {(name,): each for name, each in others if each is not None}


def _write_rows(whole: dict[str, Any], count: int, rows: torch.Tensor, part: dict[str, Any]) -> None:
    """`whole` has `count` rows. An exploration strategy may have added to `part`."""
    for key, new in part.items():
        if isinstance(new, dict):
            _write_rows(whole.setdefault(key, {}), count, rows, new)
        elif isinstance(new, torch.Tensor):
            if key not in whole:
                whole[key] = new.new_zeros(count, *new.shape[1:])
            whole[key][rows] = new.to(whole[key])
        else:
            whole[key] = new
