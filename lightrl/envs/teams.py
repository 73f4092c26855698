"""The agents of a PettingZoo environment: their spaces, and the sides that they play on."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, Game, Sighting, is_game, mask_in
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError

_TRIAL_EPISODES, _TRIAL_STEPS = 8, 1000


@dataclass
class TeamSpaces:
    """Attributes:
    agents: the spaces of each that may appear.
    state_size: of the environment's `state()`, or None if it has none.
    is_zero_sum: whether the sides' returns cancelled out in a few episodes of random play.
    """

    agents: dict[Agent, Spaces]
    state_size: int | None = None
    is_zero_sum: bool = False

    def __str__(self) -> str:
        kinds: dict[str, list[str]] = {}
        for agent, spaces in self.agents.items():
            kinds.setdefault(str(spaces), []).append(str(agent))
        return "; ".join(f"{_listed(names)}: {spaces}" for spaces, names in kinds.items())

    @property
    def sides(self) -> dict[str, list[Agent]]:
        """Agents such as red_0 and red_1 are on one side. If that leaves just one, each agent is its own."""
        sides: dict[str, list[Agent]] = {}
        for agent in self.agents:
            sides.setdefault(str(agent).rpartition("_")[0] or str(agent), []).append(agent)
        return sides if len(sides) > 1 else {str(agent): [agent] for agent in self.agents}

    def difference(self, other: "TeamSpaces") -> str | None:
        if list(self.agents) != list(other.agents):
            return f"the agents were {', '.join(map(str, self.agents))} and are {', '.join(map(str, other.agents))}"
        found = ((agent, spaces.difference(other.agents[agent])) for agent, spaces in self.agents.items())
        return next((f"for {agent}, {difference}" for agent, difference in found if difference), None)

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"agents": [[agent, spaces.to_plain()] for agent, spaces in self.agents.items()]}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "TeamSpaces":
        agents = {agent: Spaces.from_plain(spaces) for agent, spaces in plain["agents"]}
        return cls(agents, plain["state_size"], plain["is_zero_sum"])


def open_game(env: Env) -> Game:
    if not is_game(made := env.make_one()):
        made.close()
        raise UsageError(f"{env} is not a PettingZoo environment. For a single agent, use a method such as PPO.")
    return Game(made)


def random_action(spaces: Spaces, sighting: Sighting, rng: np.random.Generator) -> Any:
    actions, mask = spaces.actions, mask_in(sighting)
    mask = None if mask is None else actions.mask([mask], 1, listed=True)
    return actions.to_env(actions.random(1, mask, rng))[0]


def play_at_random(game: Game, spaces: TeamSpaces, seed: int) -> Iterator[dict[Agent, Sighting]]:
    """Endlessly. `game.is_over` marks an episode's last sightings."""
    rng, told = np.random.default_rng(seed), game.reset(seed)
    while True:
        for agent in told.keys() - spaces.agents.keys():
            raise unknown_agent(agent)
        yield told
        movers = {agent: seen for agent, seen in told.items() if not (seen.terminated or seen.truncated)}
        actions = {agent: random_action(spaces.agents[agent], seen, rng) for agent, seen in movers.items()}
        told = game.reset() if game.is_over else game.step(actions)


def survey(env: Env, *, plays: bool = True) -> TeamSpaces:
    """With `plays`, random play also shows whether it is zero-sum, and whether late agents have masks."""
    game = open_game(env)
    with closing(game.env):
        told = game.reset(0)
        agents = getattr(game.env, "possible_agents", None) or game.env.agents
        if odd := [agent for agent in agents if type(agent) not in (str, int)]:
            raise UsageError(f"An agent's name must be a string or an integer, got {odd[0]!r}.")
        pairs = {agent: (game.env.observation_space(agent), game.env.action_space(agent)) for agent in agents}
        state = game.state(None)
        spaces = TeamSpaces({agent: Spaces(*pairs[agent]) for agent in agents}, None if state is None else len(state))
        masked = {agent: mask_in(seen) is not None for agent, seen in told.items()}
        totals: list[list[float]] = []
        for _, told in zip(range(_TRIAL_STEPS), play_at_random(game, spaces, 0), strict=False):
            masked = {agent: mask_in(seen) is not None for agent, seen in told.items()} | masked
            totals += [list(game.returns.values())] * game.is_over
            if len(totals) == _TRIAL_EPISODES or (not plays and len(masked) == len(pairs)):
                break
    for agent, pair in pairs.items():  # one that never appeared is taken to be like its kind
        is_masked = masked.get(agent, any(has and pairs[other] == pair for other, has in masked.items()))
        spaces.agents[agent] = Spaces(*pair, masked=is_masked)
    is_decided = any(map(any, totals)) or (game.is_turn_based and len(pairs) == 2 and any(masked.values()))
    spaces.is_zero_sum = is_decided and all(abs(sum(each)) <= 1e-6 * sum(map(abs, each)) for each in totals)
    return spaces


def unknown_agent(agent: Agent) -> UsageError:
    return UsageError(f"The agent {agent!r} has appeared, but is not in possible_agents. List there all that may.")


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]} ({len(names)} agents)"
