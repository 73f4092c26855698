"""Several games at once, played by a team's policies. Training and evaluation both step it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightrl.collect.episodes import Episode
from lightrl.collect.streams import Columns, Streams
from lightrl.envs.games import Agent, Game, Sighting, unknown_agent
from lightrl.policies.team import GLOBAL_STATE, TeamPolicy

_MOST_AGENTS_NAMED = 8
Told = Mapping[int, Mapping[Agent, Sighting]]  # by game
Finished = list[tuple[str, np.ndarray, Columns, Sequence[Sighting]]]  # a group, its rows, their steps and the ends


class PettingZooBatch:
    """Args:
    for_training: whether steps carry what critics see.

    Attributes:
        streams: by group. The row of its agent a in the game g is g * (its number of agents) + a.
        movers: for each game, the sightings of the agents that are to act.
        rivals: for each game, the agents that the present policy does not play.
        are_out: for each game, the present policy's agents that have acted in this episode and then ended.
    """

    def __init__(self, policy: TeamPolicy, games: list[Game], *, for_training: bool) -> None:
        self.policy, self.games, self.for_training = policy, games, for_training
        self.streams = {
            name: Streams(policy.groups[name], len(games) * len(agents), policy.nests(agents[0]))
            for name, agents in policy.agents.items()
        }
        self._places = {
            agent: (name, place, len(agents))
            for name, agents in policy.agents.items()
            for place, agent in enumerate(agents)
        }
        self.movers: list[dict[Agent, Sighting]] = [{} for _ in games]
        self.rivals: list[frozenset[Agent]] = [frozenset()] * len(games)
        self.has_acted: list[set[Agent]] = [set() for _ in games]  # and awaits the outcome
        self.are_out: list[set[Agent]] = [set() for _ in games]
        keys = {key for each in policy.groups.values() for key in each.spaces.privileged_keys}
        self._needs_state = for_training and GLOBAL_STATE in keys
        self._observation_spaces = {agent: each.observation for agent, each in policy.spaces.agents.items()}

    def row_of(self, number: int, agent: Agent) -> tuple[str, int]:
        """With the name of its group."""
        name, place, width = self._places[agent]
        return name, number * width + place

    def start(self, numbers: Iterable[int], seeds: Iterable[int] | None = None) -> None:
        """Resets these games."""
        seeded, told = iter(seeds or ()), {}
        for number in numbers:
            told[number] = self.games[number].reset(next(seeded, None))
            self.has_acted[number].clear()
            self.are_out[number].clear()
        self._hear(told)

    def step(
        self,
        numbers: Sequence[int],
        *,
        explore: bool,
        rival: Mapping[str, Any] | Callable[..., Any],
        epsilon: float = 0.0,
    ) -> Finished:
        """One step of these games. `rival` has a policy for each group, or takes an agent and its sighting."""
        actions: dict[int, dict[Agent, Any]] = {number: {} for number in numbers}
        seats: dict[tuple[str, bool], list[tuple[int, int, Agent]]] = {}
        for number in numbers:
            rivals, has_acted = self.rivals[number], self.has_acted[number]
            for agent, seen in self.movers[number].items():
                name, row = self.row_of(number, agent)
                if agent in rivals and callable(rival):
                    actions[number][agent] = rival(agent, seen)
                else:
                    actions[number][agent] = None  # keeps the agents in the environment's order
                    seats.setdefault((name, agent in rivals), []).append((row, number, agent))
                    has_acted.add(agent)
        for (name, is_rival), some in seats.items():
            policies: Any = rival if is_rival else self.policy.groups
            rows = np.array([each[0] for each in some])
            chosen = self.streams[name].act(policies[name], rows, explore=explore, epsilon=epsilon)
            for (_, number, agent), action in zip(some, chosen, strict=True):
                actions[number][agent] = action
        return self._hear({number: self.games[number].step(actions[number]) for number in numbers})

    def _state(self, game: Game) -> np.ndarray:
        size = self.policy.spaces.state_size
        return game.all_observations(self._observation_spaces) if size is None else game.state(size)

    def _hear(self, told: Told) -> Finished:
        sorts: dict[tuple[str, bool], list[tuple[int, Sighting, Any, bool]]] = {}
        for number, sightings in told.items():
            game, movers, has_acted, rivals = self.games[number], {}, self.has_acted[number], self.rivals[number]
            state = self._state(game) if self._needs_state else None
            for agent, seen in sightings.items():
                if agent not in self._places:
                    raise unknown_agent(agent)
                (name, row), is_known = self.row_of(number, agent), agent in has_acted
                if not seen.has_ended:
                    movers[agent] = seen
                    self.are_out[number].discard(agent)
                elif is_known:
                    has_acted.remove(agent)
                    if agent not in rivals:
                        self.are_out[number].add(agent)
                else:
                    continue
                sorts.setdefault((name, is_known), []).append((row, seen, state, agent not in rivals))
            self.movers[number] = movers
        finished: Finished = []
        for (name, is_known), some in sorts.items():
            places, seen_by_all, states, is_ours = zip(*some, strict=True)
            streams, rows = self.streams[name], np.array(places)
            if not is_known:
                streams.begin(rows, seen_by_all, states if self.for_training else ())
                continue
            if (ended := [each for each in seen_by_all if each.has_ended]) and not streams.can_read(ended):
                seen_by_all = tuple(self._readable(name, *each) for each in zip(places, seen_by_all, strict=True))
            steps = streams.advance(rows, seen_by_all, states if self.for_training else ())
            if not all(is_ours):
                kept = np.flatnonzero(is_ours)
                rows, steps = rows[kept], {key: each[kept] for key, each in steps.items()}
                seen_by_all = tuple(seen_by_all[each] for each in kept)
            finished.append((name, rows, steps, seen_by_all))
        return finished

    def _readable(self, name: str, row: int, seen: Sighting) -> Sighting:
        """An agent that has ended may have nothing left to see with. What it last acted on then stands in."""
        if not seen.has_ended or self.streams[name].can_read([seen]):
            return seen
        agents = self.policy.agents[name]
        return seen._replace(observation=self.games[row // len(agents)].acted_on[agents[row % len(agents)]])

    def episode(self, number: int) -> Episode:
        """Its return is the mean over the present policy's agents. Its metrics have each one's, or each group's."""
        game = self.games[number]
        ours = {agent: total for agent, total in game.totals().items() if agent not in self.rivals[number]}
        shown: dict[str, list[float]] = {}
        for agent, total in ours.items():
            name = agent if len(self._places) <= _MOST_AGENTS_NAMED else self._places[agent][0]
            shown.setdefault(f"return/{name}", []).append(total)
        metrics = game.metrics() | {name: sum(totals) / len(totals) for name, totals in shown.items()}
        return Episode(sum(ours.values()) / max(len(ours), 1), game.steps, metrics)

    def close(self) -> None:
        games, self.games = self.games, []
        for game in games:
            game.env.close()
