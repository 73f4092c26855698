"""Policies over action values: greedy in evaluation, and in training led by a strategy or by LESSON's options."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightrl.envs.spaces import Spaces
from lightrl.exploration.strategies import Exploration, Turn
from lightrl.fast.mirror import Mirror, mirror_of
from lightrl.functional.options import end_probability, option_probabilities
from lightrl.networks.trunk import PolicyInput
from lightrl.networks.values import QNetwork, allowed
from lightrl.policies.actor import ExplorationState
from lightrl.policies.base import Policy
from lightrl.runtime import noise

OPTIONS = ("random", "repeat", "novelty", "greedy")


class QPolicy(Policy):
    warming_up: Tensor
    progress: Tensor

    def __init__(self, spaces: Spaces, network: QNetwork, exploration: Exploration) -> None:
        super().__init__(spaces, network.trunk)
        self.head, self.exploration = network.head, exploration
        self.register_buffer("warming_up", torch.tensor(False))
        self.register_buffer("progress", torch.tensor(0.0))

    def choose(self, features: Tensor, mask: Tensor | None, greedy: bool) -> tuple[Tensor, Tensor]:
        """Always greedy; `behave` explores."""
        action = allowed(self.head(features), mask).argmax(-1)
        return action, features.new_zeros(action.shape)

    def behave(
        self, inputs: PolicyInput, state: Tensor, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        features, state = self.trunk(inputs, state)
        return *self._explore(self._turn(self.head(features), inputs, habits)), state

    def mirror(self, rows: int) -> Mirror | None:
        return mirror_of(self.trunk, self.head, rows) if type(self) is QPolicy else None

    def choose_from(
        self, outputs: np.ndarray, inputs: PolicyInput, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray]:
        q = outputs if inputs.mask is None else np.where(inputs.mask, outputs, -np.inf)
        return self._explore(Turn(q, inputs.is_init, self.progress.item(), habits))

    def _explore(self, turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        action = turn.random() if self.warming_up.item() else self.exploration.choose(turn)
        return action, np.zeros(len(action), np.float32)

    def _turn(self, q: Tensor, inputs: PolicyInput, habits: ExplorationState) -> Turn:
        return Turn(_rows(allowed(q, inputs.mask)), _rows(inputs.is_init), float(self.progress), habits)


class OptionPolicy(QPolicy):
    """Its recurrent state is the task network's followed by the novelty network's. Both advance on every step."""

    def __init__(
        self,
        spaces: Spaces,
        network: QNetwork,
        novelty_q: QNetwork,
        option_net: QNetwork,
        options: Sequence[str],
        inverse_temperature: float,
    ) -> None:
        super().__init__(spaces, network, Exploration())
        self.novelty_q, self.option_net = novelty_q, option_net
        self.options, self.inverse_temperature = tuple(options), inverse_temperature

    @property
    def state_size(self) -> int:
        return 2 * self.trunk.state_size

    def forward(self, inputs: PolicyInput, state: Tensor, *, greedy: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        own, other = state.tensor_split(2, -1)
        action, log_prob, own = super().forward(inputs, own, greedy=greedy)
        return action, log_prob, torch.cat([own, other], -1)

    def behave(
        self, inputs: PolicyInput, state: Tensor, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        own, other = state.tensor_split(2, -1)
        features, own = self.trunk(inputs, own)
        novelty_features, other = self.novelty_q.trunk(inputs, other)
        turn = self._turn(self.head(features), inputs, habits)
        random = turn.random()
        renewed = self._renew_options(inputs, turn)
        habits.action = np.where(renewed | ~turn.allows(habits.action), random, habits.action)
        novel = _rows(allowed(self.novelty_q.head(novelty_features), inputs.mask)).argmax(1)
        proposals = dict(zip(OPTIONS, (random, habits.action, novel, turn.greedy()), strict=True))
        assert habits.option is not None
        action = habits.option.choose([proposals[name] for name in self.options])
        return action, np.zeros(len(action), np.float32), torch.cat([own, other], -1)

    def _renew_options(self, inputs: PolicyInput, turn: Turn) -> np.ndarray:
        """Draws an option wherever an episode starts or the last one ends, and returns where."""
        values, end_logits = option_outputs(self.option_net, inputs)
        habits, count = turn.habits, len(turn.q)
        cumulative = _rows(option_probabilities(values, self.inverse_temperature)).cumsum(1)
        drawn = (noise.generator().random((count, 1)) >= cumulative[:, :-1]).sum(1)
        if habits.option is None:
            habits.option = drawn
            return np.ones(count, bool)
        renewed = turn.is_init | turn.chance(_rows(end_probability(end_logits))[np.arange(count), habits.option])
        habits.option = np.where(renewed, drawn, habits.option)
        return renewed


def option_outputs(network: QNetwork, inputs: PolicyInput) -> tuple[Tensor, Tensor]:
    """[B, T, options] values, and logits of the chance that each option ends."""
    return network.head(network.trunk.unroll(inputs, torch.empty(0))).chunk(2, -1)


def _rows(step: Tensor) -> np.ndarray:
    return step.numpy(force=True)[:, 0]
