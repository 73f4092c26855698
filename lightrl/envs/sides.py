"""Who plays with whom, as the rewards of random play show it. Agents' names only label what is found."""

from collections.abc import Iterable, Mapping

import numpy as np

from lightrl.envs.games import Agent, PettingZooAdapter

Sides = dict[str, list[Agent]]

_ROUNDING = 1e-6
_FEW, _ENOUGH, _MOST = 8, 32, 256  # episodes in which someone was paid
_USUAL_MOVES, _MOST_MOVES = 2000, 10_000


def cancels(rewards: Iterable[float]) -> bool:
    values = list(rewards)
    return any(values) and abs(sum(values)) <= _ROUNDING * sum(map(abs, values))


class Payoffs:
    """The rewards that were not all 0, as rows with a column for each agent.

    Attributes:
        is_enough: whether more play would not repay its time.
        pays_the_ended: whether some agent was paid after it had ended.
    """

    def __init__(self, agents: Iterable[Agent]) -> None:
        self.agents = list(agents)
        self.is_enough = self.pays_the_ended = False
        self._steps: list[list[float]] = []
        self._returns: list[list[float]] = []
        self._moves = self._episodes = 0
        self._largest = 0.0  # reward of this episode

    def watch(self, game: PettingZooAdapter, moves: int) -> None:
        """Takes in the game's last step, after which this many agents are to move."""
        self._moves += moves
        self.pays_the_ended |= bool(game.late)
        if game.paid:
            self._steps.append(self._row(game.paid))
            self._largest = max(self._largest, *map(abs, game.paid.values()))
        if game.is_over:
            returns = self._row(game.totals())
            is_decided = not max(map(abs, returns)) <= _ROUNDING * self._largest
            if is_decided:
                self._returns.append(returns)
            if is_decided or self._largest:
                self._episodes += 1
                self.is_enough = self._is_clear()
            self._largest = 0.0
        if self._moves >= _MOST_MOVES:
            self.is_enough = True

    def _row(self, rewards: Mapping[Agent, float]) -> list[float]:
        return [rewards.get(agent, 0.0) for agent in self.agents]

    def _is_clear(self) -> bool:
        count = len(self._returns)
        failures = count - round(count * (self.cancelling_share() or 0))
        if (failures >= 3 and failures > count / 2) or self._episodes >= _MOST:
            return True
        has_played = self._episodes >= _ENOUGH or (self._moves >= _USUAL_MOVES and count > 0)
        return has_played and (failures > 0 or not self.cancelling_share() or self.sides() is not None)

    @property
    def _rows(self) -> list[list[float]]:
        """Returns, or else single steps: a lost game of Hanabi takes back all that it has paid."""
        return self._returns or self._steps

    def cancelling_share(self) -> float | None:
        """Of the episodes that paid anything, or None if none did. Two sides of any sizes may win and lose alike."""
        if not self._rows:
            return None
        alike = self._alike()
        if len(alike) == 2 and all(cancels(row[some[0]] for some in alike) for row in self._rows):
            return 1.0
        return sum(map(cancels, self._rows)) / len(self._rows)

    def are_all_alike(self) -> bool:
        return bool(self._rows) and len(self._alike()) == 1

    def _alike(self) -> list[list[int]]:
        """The columns that are always equal."""
        found: dict[tuple[float, ...], list[int]] = {}
        for place, column in enumerate(zip(*self._rows, strict=True)):
            found.setdefault(column, []).append(place)
        return list(found.values())

    def sides(self) -> Sides | None:
        """None if the rewards leave it open. Agents that are always paid alike are partners."""
        if len(self.agents) == 2:
            return _named([[agent] for agent in self.agents])
        alike = self._alike()
        if len(alike) < 2 or len(self._rows) < _FEW:
            return None
        if len(alike) > 2:  # they might be partners with rewards of their own, unless one gains where another loses
            steps = np.reshape(self._steps, (-1, len(self.agents)))[:, [some[0] for some in alike]]
            gains_where_loses = (steps > 0).T.astype(np.float32) @ (steps < 0)
            if not (gains_where_loses + gains_where_loses.T + np.eye(len(alike))).all():
                return None
        return _named([[self.agents[place] for place in some] for some in alike])


def _named(sides: list[list[Agent]]) -> Sides:
    """red_0 and red_1 are called red, if such names tell all the sides apart."""
    prefixes = [{str(agent).rpartition("_")[0] or str(agent) for agent in some} for some in sides]
    if all(len(each) == 1 for each in prefixes) and len(set.union(*prefixes)) == len(sides):
        return {min(each): some for each, some in zip(prefixes, sides, strict=True)}
    return {str(some[0]) if len(some) == 1 else f"side_of_{some[0]}": some for some in sides}
