"""The agents of one group, in several games. Each pair of a game and an agent is a row, with a stream of its own."""

from collections.abc import Sequence

import numpy as np

from lightrl.aliases import StateDict
from lightrl.collect.actor import Actor, Arrays
from lightrl.envs.games import AgentStep, mask_in
from lightrl.envs.spaces import MASK_KEY, Misfit, Tree, map_leaves, named_leaves
from lightrl.envs.step import Observation, Step, take_rows, write_rows
from lightrl.errors import UsageError
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy
from lightrl.policies.rollout import Transitions
from lightrl.policies.team import GLOBAL_STATE, OWN


class Streams:
    """Rows move on independently. A row's step runs from its `act` to its next `advance`, however far off that is.

    Attributes:
        privileged: what critics saw at each row's latest turn.
        extras: those of its latest action.
        state: the core's, before that action.
        early: what each row earned before its first move, which its first step gets.
    """

    def __init__(self, policy: Policy, rows: int, nests: bool) -> None:
        self.policy, self.spaces, self.rows, self.nests = policy, policy.spaces, rows, nests

        def zeros(space: Tree) -> np.ndarray:
            return np.zeros((rows, *space.shape), space.dtype)

        blank = map_leaves(zeros, self.spaces.observations.leaves)
        mask = np.ones((rows, self.spaces.actions.options), bool) if self.spaces.masked else None
        self.actor = Actor(policy, Observation(blank.get("", blank), mask), rows)
        self.privileged: Arrays = map_leaves(zeros, policy.preprocessor.privileged.leaves)
        self.extras: Arrays = {}
        self.state, self.early = np.zeros((rows, policy.state_size), np.float32), np.zeros(rows, np.float32)

    def begin(self, rows: np.ndarray, steps: Sequence[AgentStep], states: Sequence[np.ndarray]) -> None:
        """For agents that have just appeared. `states` are the global ones, or empty where no critic will look."""
        self.actor.begin(self._read(rows, steps, states), rows)
        self.early[rows] = [each.reward for each in steps]

    def act(self, policy: Policy, rows: np.ndarray, *, explore: bool, epsilon: float) -> np.ndarray:
        """In the environment's own form. Each is a random one with the probability `epsilon`."""
        if policy.state_size:
            self.state[rows] = self._core_state(rows)
        action, extras = self.actor.act(explore=explore, epsilon=epsilon, rows=rows, policy=policy)
        for name, values in extras.items():
            if name not in self.extras:
                self.extras[name] = np.zeros((self.rows, *values.shape[1:]), values.dtype)
            self.extras[name][rows] = values
        return self.spaces.actions.to_env(action)

    def unfinished(self, rows: np.ndarray) -> Transitions:
        """The steps that these rows are in, as if nothing had come of them."""
        inputs, nowhere = self._with_privileged(take_rows(self.actor.inputs, rows), rows), np.zeros(len(rows), bool)
        action, extras = self.actor.action[rows], take_rows(self.extras, rows)
        state = self.state[rows] if self.policy.state_size else None
        return Transitions(
            inputs, action, extras, inputs, self.early[rows], nowhere, nowhere, state=state, next_state=state
        )

    def advance(self, rows: np.ndarray, steps: Sequence[AgentStep], states: Sequence[np.ndarray]) -> Transitions:
        """For agents that have acted. Returns their finished steps."""
        begun, observation = self.unfinished(rows), self._read(rows, steps, states)
        reward, terminated, truncated = np.array([each[2:] for each in steps], np.float32).T
        step = Step(observation, observation, reward, terminated > 0, truncated > 0)
        self.early[rows] = 0
        return begun._replace(
            next_inputs=self._with_privileged(self.actor.observe(step, rows), rows),
            reward=begun.reward + reward,
            terminated=step.terminated,
            truncated=step.truncated & ~step.terminated,
            next_state=self._core_state(rows) if self.policy.state_size else None,
        )

    def can_read(self, steps: Sequence[AgentStep]) -> bool:
        try:
            seen = self.spaces.observations.batch(self._own(steps), len(steps), listed=True)
        except Misfit:
            return False
        return all(np.isfinite(leaf).all() for leaf in named_leaves(seen).values())

    def _own(self, steps: Sequence[AgentStep]) -> list[Tree]:
        return [{OWN: each.observation} if self.nests else each.observation for each in steps]

    def _read(self, rows: np.ndarray, steps: Sequence[AgentStep], states: Sequence[np.ndarray]) -> Observation:
        """What the policy sees. It keeps what only critics do."""
        spaces, count, seen, mask = self.spaces, len(steps), self._own(steps), None
        masks = [None if each.has_ended else mask_in(each) for each in steps]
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
            hidden = self.policy.preprocessor.for_critics(spaces.privileged.batch(whole, count, listed=True))
            write_rows(self.privileged, rows, hidden)
        return Observation(spaces.observations.batch(seen, count, listed=True), mask)

    def _with_privileged(self, inputs: PolicyInput, rows: np.ndarray) -> PolicyInput:
        if not self.privileged:
            return inputs
        return inputs._replace(observation=inputs.observation | take_rows(self.privileged, rows))

    def _core_state(self, rows: np.ndarray) -> np.ndarray:
        return self.actor.core_state.numpy(force=True)[rows]

    def save(self) -> StateDict:
        own = {name: getattr(self, name) for name in ("privileged", "extras", "state", "early")}
        return {"actor": (self.actor.core_state.cpu(), *self.actor.save()), "action": self.actor.action, "own": own}

    def load(self, saved: StateDict) -> None:
        self.actor.load(*saved["actor"])
        self.actor.action = saved["action"]
        vars(self).update(saved["own"])
