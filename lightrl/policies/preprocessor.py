"""From what an environment gives to what a policy's networks read: stacked frames, the time, and the previous step."""

import numpy as np

from lightrl.aliases import PolicyState
from lightrl.envs.history import FrameStack, library_of, zeros_beside
from lightrl.envs.spaces import Spaces, Tree, map_leaves, named_leaves
from lightrl.networks.arrays import Array, beside
from lightrl.networks.trunk import PolicyInput, Trunk


class Preprocessor:
    """Works alike on [N, ...] tensors and arrays, so that a collector of arrays needs no definition of its own.

    Attributes:
        kept: the space of each leaf of the view that the next step builds on.
    """

    def __init__(self, trunk: Trunk, spaces: Spaces) -> None:
        actions, self._own = spaces.actions, list(spaces.observations.leaves) if spaces.privileged else None
        self.privileged = FrameStack(
            spaces.privileged.leaves if spaces.privileged else {}, 1, False, trunk.image_layout
        )
        self.history, self.actions, self.is_recurrent = trunk.history, actions, trunk.core is not None
        self.core_inputs, self.feedback_size = trunk.core_inputs, trunk.feedback_size
        self.kept = {name: leaf for name, leaf in self.history.leaves.items() if self.history.depths.get(name, 2) > 1}
        self._part = np.repeat(np.arange(len(actions.choices)), actions.choices)
        self._option = np.array([option for count in actions.choices for option in range(count)])

    def begin(self, observation: Tree, mask: Array | None, is_init: Array) -> PolicyInput:
        """The first step of an episode."""
        feedback = zeros_beside(is_init, self.feedback_size) if self.is_recurrent else None
        return PolicyInput(self.history.begin(observation), is_init, feedback, mask)

    def advance(
        self, observation: Tree, mask: Array | None, is_init: Array, view: Tree, action: Array | None, reward: Array
    ) -> PolicyInput:
        """The step after the `view`, where an action with the `encode`d form `action` earned this `reward`."""
        feedback = None
        if self.is_recurrent:
            library = library_of(reward)  # asinh tames large rewards, and leaves small ones
            inputs = {"action": action, "reward": _floats(library.asinh(reward))[:, None]}
            parts = [each for name, each in inputs.items() if name in self.core_inputs]
            feedback = library.concatenate(parts, axis=1) if parts else zeros_beside(is_init, 0)
        return PolicyInput(self.history.advance(view, observation), is_init, feedback, mask)

    def restart(self, first: PolicyInput, later: PolicyInput) -> PolicyInput:
        """`first` in the rows where its `is_init` is true, and `later` in the others."""

        def choose(new: Array, old: Array) -> Array:
            return library_of(new).where(first.is_init.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        feedback = choose(first.feedback, later.feedback) if self.is_recurrent else None
        observation = map_leaves(choose, first.observation, later.observation)
        return PolicyInput(observation, first.is_init, feedback, first.mask)

    def encode(self, action: Array) -> Array:
        """[N, size] floats for a core to read: one-hot choices, and then the clipped continuous action."""
        parts = []
        if self.actions.choices:
            chosen = action[:, None] if action.ndim == 1 else action[:, beside(action, self._part)]
            parts.append(_floats(chosen == beside(action, self._option)))
        if self.actions.floats:
            limit = beside(action, self.actions.unit_limit)
            parts.append(action[:, len(self.actions.choices) :].clip(-limit, limit))
        return parts[0] if len(parts) == 1 else library_of(action).concatenate(parts, axis=1)

    def own(self, observation: Tree) -> Tree:
        """The leaves of an environment's observation that the policy may see."""
        return observation if self._own is None else {name: observation[name] for name in self._own}

    def for_critics(self, observation: Tree) -> Tree:
        """The privileged leaves, as a rollout keeps them. They are never stacked."""
        return self.privileged.begin({name: observation[name] for name in self.privileged.leaves})

    def memory(self, view: Tree, action: Array | None) -> PolicyState:
        """What the next step needs of this one, by its key in a policy's state. `action` is `encode`d."""
        leaves = named_leaves(view)
        frames = {"frames": {name: leaves[name] for name in self.kept}} if self.kept else {}
        return ({"action": action} if self.is_recurrent else {}) | frames


def _floats(values: Array) -> Array:
    return values.astype(np.float32) if isinstance(values, np.ndarray) else values.float()
