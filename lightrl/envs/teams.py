"""The agents of a PettingZoo environment: their spaces, and what random play shows of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightrl.envs import states
from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, Game, Sighting, is_game, mask_in, unknown_agent
from lightrl.envs.sides import Payoffs, Sides
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError

_STEPS_TO_APPEAR = 1000


@dataclass
class TeamSpaces:
    """Attributes:
    agents: the spaces of each that may appear.
    state_size: of the environment's `state()`, or None if it gives none.
    is_zero_sum: whether the sides play against each other, as was stated or found. None if nothing showed it.
    sides: if so, the agents of each.
    pays_the_ended: whether random play paid an agent that had ended.
    state_fault: what `state()` raised, if it is there but never worked.
    payoffs: the evidence for `is_zero_sum` and `sides`, until a method has weighed it.
    """

    agents: dict[Agent, Spaces]
    state_size: int | None = None
    is_zero_sum: bool | None = None
    sides: Sides = field(default_factory=dict)
    pays_the_ended: bool = False
    state_fault: str | None = None
    payoffs: Payoffs | None = None

    def __str__(self) -> str:
        kinds: dict[str, list[Agent]] = {}
        for agent, spaces in self.agents.items():
            kinds.setdefault(str(spaces), []).append(agent)
        return "; ".join(f"{listed(names)}: {spaces}" for spaces, names in kinds.items())

    def difference(self, other: "TeamSpaces") -> str | None:
        """Masks in `info` may come at any step, so they are checked as they come."""
        if list(self.agents) != list(other.agents):
            return f"the agents were {', '.join(map(str, self.agents))} and are {', '.join(map(str, other.agents))}"
        for agent, ours in self.agents.items():
            theirs = other.agents[agent]
            if difference := ours.difference(replace(theirs, masked=True) if ours.masked > theirs.masked else theirs):
                return f"for {agent}, {difference}"
        return None

    def to_plain(self) -> dict[str, Any]:
        plain = {name: each for name, each in vars(self).items() if name != "payoffs"}
        return plain | {"agents": [[agent, spaces.to_plain()] for agent, spaces in self.agents.items()]}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "TeamSpaces":
        agents = {agent: Spaces.from_plain(spaces) for agent, spaces in plain["agents"]}
        return cls(**{**plain, "agents": agents})


def open_game(env: Env) -> Game:
    if not is_game(made := env.make_one()):
        if hasattr(made, "close"):
            made.close()
        raise UsageError(f"{env} is not a PettingZoo environment. For a single agent, use a method such as PPO.")
    return Game(made)


def open_games(env: Env, count: int, *, or_fewer: bool = False) -> list[Game]:
    """With `or_fewer`, it makes do with those that can be made, for a game that limits its instances."""
    games = [open_game(env)]
    try:
        while len(games) < count:
            games.append(open_game(env))
    except Exception as error:
        if not or_fewer:
            for game in games:
                game.env.close()
            raise UsageError(
                f"{env} could be made {len(games)} times, but not {count} ({type(error).__name__}: {error}). Set "
                f"num_envs to {len(games)}, or use workers so that no process has more."
            ) from error
    if len({id(game.env.unwrapped) for game in games}) < len(games):
        raise UsageError(f"{env} returns the same environment on each call. Have it make a new one each time.")
    return games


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
        movers = {agent: seen for agent, seen in told.items() if not seen.has_ended}
        actions = {agent: random_action(spaces.agents[agent], seen, rng) for agent, seen in movers.items()}
        told = game.reset() if game.is_over else game.step(actions)


def survey(env: Env, *, plays: bool = True) -> TeamSpaces:
    """With `plays`, random play also shows the agents' masks, the state and the payoffs."""
    game = open_game(env)
    with closing(game.env):
        told = game.reset(0)
        agents = getattr(game.env, "possible_agents", None) or game.env.agents
        if odd := [agent for agent in agents if type(agent) not in (str, int)]:
            raise UsageError(f"An agent's name must be a string or an integer, got {odd[0]!r}.")
        spaces = TeamSpaces({})
        for agent in agents:
            is_masked = agent in told and mask_in(told[agent]) is not None
            spaces.agents[agent] = Spaces(game.env.observation_space(agent), game.env.action_space(agent), is_masked)
        if plays:
            _learn_from_play(game, spaces)
    return spaces


def _learn_from_play(game: Game, spaces: TeamSpaces) -> None:
    payoffs, masked, head_counts = Payoffs(spaces.agents), dict[Agent, bool](), set[int]()
    for step, told in enumerate(play_at_random(game, spaces, 0)):
        movers = {agent: seen for agent, seen in told.items() if not seen.has_ended}
        masked |= {agent: masked.get(agent) or mask_in(seen) is not None for agent, seen in movers.items()}
        if movers and (spaces.state_size is None or len(game.env.agents) not in head_counts):
            head_counts.add(len(game.env.agents))  # a state may grow with it
            _measure_state(game, spaces)
        if not payoffs.is_enough:
            payoffs.watch(game, len(movers))
        if payoffs.is_enough and (len(masked) == len(spaces.agents) or step >= _STEPS_TO_APPEAR):
            break
    with_masks = [spaces.agents[agent] for agent, has in masked.items() if has]
    for agent, own in spaces.agents.items():  # one that never moved is taken to be like its kind
        if masked[agent] if agent in masked else any(map(own.fits, with_masks)):
            spaces.agents[agent] = replace(own, masked=True)
    spaces.payoffs, spaces.pays_the_ended = payoffs, payoffs.pays_the_ended


def _measure_state(game: Game, spaces: TeamSpaces) -> None:
    try:
        size = states.shrunk(states.read_state(game.env)).size
    except NotImplementedError:
        return
    except Exception as error:
        if spaces.state_size is None:
            spaces.state_fault = f"{type(error).__name__}: {error}"
        return
    spaces.state_size, spaces.state_fault = max(size, spaces.state_size or 0) or None, None


def listed(agents: Sequence[Agent]) -> str:
    return ", ".join(map(str, agents)) if len(agents) <= 4 else f"{agents[0]} to {agents[-1]} ({len(agents)} agents)"
