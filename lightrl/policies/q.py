"""Policies over action values: greedy in evaluation, and in training led by a strategy or by LESSON's options."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl.config.schedules import value_at
from lightrl.config.serialization import Missing
from lightrl.envs.history import library_of
from lightrl.envs.spaces import Spaces
from lightrl.exploration.strategies import Exploration, ExplorationState, Turn
from lightrl.functional.options import end_probability, option_probabilities
from lightrl.networks.arrays import Rows, pick
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.networks.values import QNetwork, allowed
from lightrl.policies.base import Extras, Policy, State
from lightrl.runtime import noise
from lightrl.runtime.tracing import is_traced

OPTIONS = ("random", "repeat", "novelty", "greedy")


class QPolicy(Policy):
    """Its `head` values each action. It takes the best, or explores by a strategy from `lightrl.exploration`."""

    warming_up: Tensor
    progress: Tensor
    rates: Tensor  # of the strategy's schedules, such as epsilon, at that progress

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module, exploration: Exploration) -> None:
        super().__init__(spaces, trunk, head)
        self.exploration = exploration
        self.register_buffer("warming_up", torch.tensor(False))
        self.register_buffer("progress", torch.tensor(0.0))
        schedules = exploration.schedules().values() if getattr(exploration, "on_tensors", False) else ()
        self._schedules = [each for each in schedules if not isinstance(each, Missing)]
        self.register_buffer("rates", torch.zeros(len(self._schedules)), persistent=False)
        self.register_load_state_dict_post_hook(_update_rates)
        self._follow_schedules()

    def _follow_schedules(self) -> None:
        for place, value in enumerate(self._rates_at(self.progress.item()) if self._schedules else ()):
            self.rates[place] = value

    def _rates_at(self, progress: float) -> list[float]:
        return [value_at(schedule, progress) for schedule in self._schedules]

    def acting(self) -> AbstractContextManager[None]:
        self._follow_schedules()
        return super().acting()

    def initial_state(self, rows: int) -> State:
        rank = torch.arange(rows, device=self.device)
        habits = {"rank": rank, "total": torch.full_like(rank, rows)}
        habits |= {"action": torch.zeros_like(rank), "steps_left": torch.zeros_like(rank)}
        return super().initial_state(rows) | {"exploration": habits}

    def forward(self, inputs: PolicyInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        if not explore:
            return super().forward(inputs, state)
        features, core = self.trunk(inputs, state["core"])
        q, extras = self.values(features)
        is_stock = getattr(self.explore, "__func__", None) is QPolicy.explore  # an override expects arrays
        turn = self._turn(q, inputs, state, is_stock and getattr(self.exploration, "on_tensors", False))
        return _step_of(self.explore(turn), q), extras, state | {"core": core, "exploration": turn.habits.to_tree()}

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        """The greedy action. Exploring needs the state, and so is done in `forward`."""
        q, extras = self.values(features)
        return allowed(q, mask).argmax(-1), extras

    def probabilities(self, features: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Those of the greedy choice, with the `q` that it follows from and the highest of those as `value`."""
        q, _ = self.values(features)
        value, best = allowed(q, mask).max(-1)
        return {"probs": nn.functional.one_hot(best, q.shape[-1]).float(), "q": q, "value": value}

    def values(self, features: Tensor) -> tuple[Tensor, Extras]:
        """The [N, 1, actions] values to act on, and any extras."""
        return self.head(features), {}

    def explore(self, turn: Turn) -> Rows:
        if getattr(self.exploration, "on_tensors", False):
            return turn.random_where(turn.warming_up, self.exploration.choose(turn))
        return turn.random() if turn.warming_up else np.asarray(self.exploration.choose(turn))

    def _turn(self, q: Tensor, inputs: PolicyInput, state: State, on_tensors: bool) -> Turn:
        """On the CPU, arrays are several times as fast. They serve wherever nothing needs tensors."""
        q, kept = allowed(q, inputs.mask), state["exploration"]
        if not on_tensors or (q.is_cpu and not is_traced(q) and not noise.is_supplied()):
            arrays = q.numpy(force=True)[:, 0], inputs.is_init.numpy(force=True)[:, 0]
            return Turn(*arrays, self.progress.item(), ExplorationState.as_arrays(kept), bool(self.warming_up))
        habits = ExplorationState(**apply_to_collection(kept, Tensor, Tensor.to, q.device))
        rates = list(zip(self._schedules, self.rates.unbind(), strict=True))
        return Turn(q[:, 0], inputs.is_init[:, 0], self.progress, habits, self.warming_up, rates)


def _update_rates(policy: QPolicy, *_: object) -> None:
    policy._follow_schedules()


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

    def initial_state(self, rows: int) -> State:
        state = super().initial_state(rows)
        state["exploration"]["option"] = torch.zeros(rows, dtype=torch.int64, device=self.device)
        return state

    def forward(self, inputs: PolicyInput, state: State, explore: bool = False) -> tuple[Tensor, Extras, State]:
        own, other = state["core"].tensor_split(2, -1)
        features, own = self.trunk(inputs, own)
        if not explore:
            return *self.choose(features, inputs.mask, explore), state | {"core": torch.cat([own, other], -1)}
        novelty_features, other = self.novelty_q.trunk(inputs, other)
        turn = self._turn(self.head(features), inputs, state, True)
        random, habits, library = turn.random(), turn.habits, library_of(turn.q)
        habits.option, renewed = self._renew_options(inputs, turn)
        habits.action = library.where(renewed | ~turn.allows(habits.action), random, habits.action)
        novel = _rows(allowed(self.novelty_q.head(novelty_features), inputs.mask), turn).argmax(1)
        proposals = dict(zip(OPTIONS, (random, habits.action, novel, turn.greedy()), strict=True))
        action = pick(library.stack([proposals[name] for name in self.options], 1), habits.option)
        state = state | {"core": torch.cat([own, other], -1), "exploration": habits.to_tree()}
        return _step_of(action, features), {"option": _step_of(habits.option, features)}, state

    def _renew_options(self, inputs: PolicyInput, turn: Turn) -> tuple[Rows, Rows]:
        """Draws an option wherever an episode starts or the last one ends. Returns the options, and which are new."""
        values, end_logits = option_outputs(self.option_net, inputs)
        cumulative = _rows(option_probabilities(values, self.inverse_temperature), turn).cumsum(1)
        drawn = (turn.uniform(len(turn.q), 1) >= cumulative[:, :-1]).sum(1)
        renewed = turn.is_init | turn.chance(pick(_rows(end_probability(end_logits), turn), turn.habits.option))
        return library_of(drawn).where(renewed, drawn, turn.habits.option), renewed


def option_outputs(network: QNetwork, inputs: PolicyInput) -> tuple[Tensor, Tensor]:
    """[B, T, options] values, and logits of the chance that each option ends."""
    return network.head(network.trunk.unroll(inputs, torch.empty(0))).chunk(2, -1)


def _rows(step: Tensor, turn: Turn) -> Rows:
    return step.numpy(force=True)[:, 0] if isinstance(turn.q, np.ndarray) else step[:, 0]


def _step_of(rows: Rows, beside: Tensor) -> Tensor:
    return rows[:, None] if isinstance(rows, Tensor) else torch.from_numpy(rows[:, None]).to(beside.device)
