"""The base class of an environment that is written as pure functions of tensors."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym

from lightrl.config.trust import Harmless

if TYPE_CHECKING:
    from torch import Tensor


class FunctionalEnv(Harmless):
    """N environments as three functions of tensors whose first dimension is N. lightrl counts steps and resets rows.

    A subclass defines `initial`, `observe` and `step`. It may also define `action_mask(state)`, which gives
    [N, actions] booleans. It holds no state, and takes all its randomness from the `noise` that it is given.

    Attributes:
        observation_space: of one environment.
        action_space: of one environment.
        max_steps: the time limit, or None.
        noise_size: each call gets [N, noise_size] fresh numbers, uniform in [0, 1).
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_steps: int | None = None
    noise_size: int = 0

    def initial(self, noise: "Tensor") -> Any:
        """The state that episodes start in: a tensor, or a dict of tensors."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """A tensor, or a dict of them for a Dict space. By default it is the state."""
        return state

    def step(self, state: Any, action: Any, noise: "Tensor") -> tuple[Any, ...]:
        """Returns the next state, the [N] rewards and [N] `terminated`, and may add an `info` of [N, ...] tensors.

        Actions are in the units of the action space.
        """
        raise NotImplementedError

    def to_gymnasium(self) -> gym.Env:
        """One ordinary Gymnasium environment."""
        from lightrl.envs.functional_batch import FunctionalAsGymnasium

        return FunctionalAsGymnasium(self)
