"""Several games at once, played by a team's policies. Training and evaluation both step it."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from lightrl.collect.episodes import Episode
from lightrl.collect.streams import Streams
from lightrl.envs.access import EnvRequest
from lightrl.envs.games import Agent, AgentStep, PettingZooAdapter, unknown_agent
from lightrl.envs.layers import all_layers_of
from lightrl.envs.step import take_rows
from lightrl.policies.base import Policy
from lightrl.policies.rollout import Transitions
from lightrl.policies.team import GLOBAL_STATE, TeamPolicy

_MOST_AGENTS_NAMED = 8
Finished = list[tuple[str, np.ndarray, Transitions, Sequence[AgentStep]]]  # a group, its rows, and their steps


class PettingZooBatch:
    """Args:
    for_training: whether steps carry what critics see.

    Attributes:
        streams: by group. The row of its agent a in the game g is g * (its number of agents) + a.
        acting_agents: for each game, the steps of the agents that are to act.
        opponents: for each game, the agents that the present policy does not play.
        are_out: for each game, the present policy's agents that have acted in this episode and then ended.
    """

    def __init__(self, policy: TeamPolicy, games: list[PettingZooAdapter], *, for_training: bool) -> None:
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
        self.acting_agents: list[dict[Agent, AgentStep]] = [{} for _ in games]
        self.opponents: list[frozenset[Agent]] = [frozenset()] * len(games)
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
        seeded, steps = iter(seeds or ()), {}
        for number in numbers:
            steps[number] = self.games[number].reset(next(seeded, None))
            self.has_acted[number].clear()
            self.are_out[number].clear()
        self._take_in(steps)

    def step(
        self,
        numbers: Sequence[int],
        *,
        explore: bool,
        opponent: Mapping[str, Policy] | Callable[[Agent, AgentStep], object],
        epsilon: float = 0.0,
    ) -> Finished:
        """One step of these games. `opponent` has a policy for each group, or gives an agent's action."""
        actions: dict[int, dict[Agent, object]] = {number: {} for number in numbers}
        seats: dict[tuple[str, Policy], list[tuple[int, int, Agent]]] = {}
        for number in numbers:
            for agent, seen in self.acting_agents[number].items():
                name, row = self.row_of(number, agent)
                player = opponent if agent in self.opponents[number] else self.policy.groups
                if callable(player):
                    actions[number][agent] = player(agent, seen)
                else:
                    actions[number][agent] = None  # keeps the agents in the environment's order
                    seats.setdefault((name, player[name]), []).append((row, number, agent))
                    self.has_acted[number].add(agent)
        for (name, policy), some in seats.items():
            rows = np.array([each[0] for each in some])
            chosen = self.streams[name].act(policy, rows, explore=explore, epsilon=epsilon)
            for (_, number, agent), action in zip(some, chosen, strict=True):
                actions[number][agent] = action
        return self._take_in({number: self.games[number].step(actions[number]) for number in numbers})

    def _state(self, game: PettingZooAdapter) -> np.ndarray:
        size = self.policy.spaces.state_size
        return game.all_observations(self._observation_spaces) if size is None else game.state(size)

    def _take_in(self, by_game: Mapping[int, Mapping[Agent, AgentStep]]) -> Finished:
        sorts: dict[tuple[str, bool], list[tuple[int, AgentStep, np.ndarray | None, bool]]] = {}
        for number, by_agent in by_game.items():
            acting_agents, has_acted, opponents = {}, self.has_acted[number], self.opponents[number]
            state = self._state(self.games[number]) if self._needs_state else None
            for agent, seen in by_agent.items():
                if agent not in self._places:
                    raise unknown_agent(agent)
                (name, row), is_known = self.row_of(number, agent), agent in has_acted
                if not seen.has_ended:
                    acting_agents[agent] = seen
                    self.are_out[number].discard(agent)
                elif is_known:
                    has_acted.remove(agent)
                    if agent not in opponents:
                        self.are_out[number].add(agent)
                else:
                    continue
                sorts.setdefault((name, is_known), []).append((row, seen, state, agent not in opponents))
            self.acting_agents[number] = acting_agents
        finished: Finished = []
        for (name, is_known), some in sorts.items():
            places, steps, states, is_ours = zip(*some, strict=True)
            streams, rows = self.streams[name], np.array(places)
            if not is_known:
                streams.begin(rows, steps, states if self.for_training else ())
                continue
            if (ended := [each for each in steps if each.has_ended]) and not streams.can_read(ended):
                steps = tuple(self._readable(name, *each) for each in zip(places, steps, strict=True))
            transitions = streams.advance(rows, steps, states if self.for_training else ())
            if not all(is_ours):
                kept = np.flatnonzero(is_ours)
                rows, transitions, steps = rows[kept], take_rows(transitions, kept), tuple(steps[each] for each in kept)
            finished.append((name, rows, transitions, steps))
        return finished

    def _readable(self, name: str, row: int, seen: AgentStep) -> AgentStep:
        """An agent that has ended may have nothing left to see with. What it last acted on then stands in."""
        if not seen.has_ended or self.streams[name].can_read([seen]):
            return seen
        agents = self.policy.agents[name]
        return seen._replace(observation=self.games[row // len(agents)].acted_on[agents[row % len(agents)]])

    def episode(self, number: int) -> Episode:
        """Its return is the mean over the present policy's agents. Its metrics have each one's, or each group's."""
        game = self.games[number]
        ours = {agent: total for agent, total in game.totals().items() if agent not in self.opponents[number]}
        shown: dict[str, list[float]] = {}
        for agent, total in ours.items():
            name = agent if len(self._places) <= _MOST_AGENTS_NAMED else self._places[agent][0]
            shown.setdefault(f"return/{name}", []).append(total)
        metrics = game.metrics() | {name: sum(totals) / len(totals) for name, totals in shown.items()}
        return Episode(sum(ours.values()) / max(len(ours), 1), game.steps, metrics)

    def ask(self, request: EnvRequest) -> list[object]:
        return request.apply([all_layers_of(game.env) for game in self.games])

    def close(self) -> None:
        for game in self.games:
            game.env.close()
