"""Policies over action values: greedy in evaluation, and in training led by a strategy or by LESSON's options."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightrl.envs.spaces import Spaces
from lightrl.exploration.state import ExplorationState
from lightrl.exploration.strategies import Exploration, Turn
from lightrl.functional.options import end_probability, option_probabilities
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.networks.values import QNetwork, allowed
from lightrl.policies.base import Extras, Policy, State

OPTIONS = ("random", "repeat", "novelty", "greedy")


class QPolicy(Policy):
    """Its `head` values each action. It takes the best, or explores by a strategy from `lightrl.exploration`."""

    warming_up: Tensor
    progress: Tensor

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module, exploration: Exploration) -> None:
        super().__init__(spaces, trunk, head)
        self.exploration = exploration
        self.register_buffer("warming_up", torch.tensor(False))
        self.register_buffer("progress", torch.tensor(0.0))

    def initial_state(self, rows: int) -> State:
        return super().initial_state(rows) | {"exploration": ExplorationState(np.arange(rows), rows).to_tree()}

    def forward(self, inputs: PolicyInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        if not explore:
            return super().forward(inputs, state)
        features, core = self.trunk(inputs, state["core"])
        q, extras = self.values(features)
        turn = self._turn(q, inputs, state)
        action = _step_of(self.explore(turn), q)
        return action, extras, state | {"core": core, "exploration": turn.habits.to_tree()}

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        """The greedy action. Exploring needs the state, and so is done in `forward`."""
        q, extras = self.values(features)
        return allowed(q, mask).argmax(-1), extras

    def probabilities(self, features: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Those of the greedy choice, with the `q` that it follows from and the highest of those as `value`."""
        value, best = allowed(q := self.values(features)[0], mask).max(-1)
        return {"probs": nn.functional.one_hot(best, q.shape[-1]).float(), "q": q, "value": value}

    def values(self, features: Tensor) -> tuple[Tensor, Extras]:
        """The [N, 1, actions] values to act on, and any extras."""
        return self.head(features), {}

    def explore(self, turn: Turn) -> np.ndarray:
        return turn.random() if self._read_number("warming_up") else np.asarray(self.exploration.choose(turn))

    def _turn(self, q: Tensor, inputs: PolicyInput, state: State) -> Turn:
        remembered = ExplorationState.of(state["exploration"])
        return Turn(_rows(allowed(q, inputs.mask)), _rows(inputs.is_init), self._read_number("progress"), remembered)


class OptionPolicy(QPolicy):
    """Its core's state is the task network's followed by the novelty network's. Its extra is the acting `option`."""

    def __init__(
        self,
        spaces: Spaces,
        network: QNetwork,
        novelty_q: QNetwork,
        option_net: QNetwork,
        options: Sequence[str],
        inverse_temperature: float,
    ) -> None:
        super().__init__(spaces, network.trunk, network.head, Exploration())
        self.novelty_q, self.option_net = novelty_q, option_net
        self.options, self.inverse_temperature = tuple(options), inverse_temperature

    @property
    def state_size(self) -> int:
        return 2 * self.trunk.state_size

    def forward(self, inputs: PolicyInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        own, other = state["core"].tensor_split(2, -1)
        features, own = self.trunk(inputs, own)
        if not explore:
            return *self.choose(features, inputs.mask, explore), state | {"core": torch.cat([own, other], -1)}
        novelty_features, other = self.novelty_q.trunk(inputs, other)
        turn = self._turn(self.head(features), inputs, state)
        random, habits = turn.random(), turn.habits
        option, renewed = self._renew_options(inputs, turn, vars(habits).get("option"))
        habits.action = np.where(renewed | ~turn.allows(habits.action), random, habits.action)
        novel = _rows(allowed(self.novelty_q.head(novelty_features), inputs.mask)).argmax(1)
        proposals = dict(zip(OPTIONS, (random, habits.action, novel, turn.greedy()), strict=True))
        action = option.choose([proposals[name] for name in self.options])
        exploration = habits.to_tree() | {"option": torch.from_numpy(option)}
        state = state | {"core": torch.cat([own, other], -1), "exploration": exploration}
        return _step_of(action, features), {"option": _step_of(option, features)}, state

    def _renew_options(
        self, inputs: PolicyInput, turn: Turn, option: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws an option wherever an episode starts or the last one ends. Returns the options, and which are new."""
        values, end_logits = option_outputs(self.option_net, inputs)
        count = len(turn.q)
        cumulative = _rows(option_probabilities(values, self.inverse_temperature)).cumsum(1)
        drawn = (turn.rng.random((count, 1)) >= cumulative[:, :-1]).sum(1)
        if option is None:
            return drawn, np.ones(count, bool)
        renewed = turn.is_init | turn.chance(_rows(end_probability(end_logits))[np.arange(count), option])
        return np.where(renewed, drawn, option), renewed


def option_outputs(network: QNetwork, inputs: PolicyInput) -> tuple[Tensor, Tensor]:
    """[B, T, options] values, and logits of the chance that each option ends."""
    return network.head(network.trunk.unroll(inputs, torch.empty(0))).chunk(2, -1)


def _rows(step: Tensor) -> np.ndarray:
    return step.numpy(force=True)[:, 0]


def _step_of(rows: np.ndarray, beside: Tensor) -> Tensor:
    return torch.from_numpy(rows[:, None]).to(beside.device)
