"""The agents of a PettingZoo environment: their spaces, and what random play shows of them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from lightrl.aliases import Plain
from lightrl.envs import states
from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, AgentStep, PettingZooAdapter, is_game, mask_in, unknown_agent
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

    def to_plain(self) -> Plain:
        plain = {name: each for name, each in vars(self).items() if name != "payoffs"}
        return plain | {"agents": [[agent, spaces.to_plain()] for agent, spaces in self.agents.items()]}

    @classmethod
    def from_plain(cls, plain: Plain) -> "TeamSpaces":
        agents = {agent: Spaces.from_plain(spaces) for agent, spaces in plain["agents"]}
        return cls(**{**plain, "agents": agents})


def open_game(env: Env) -> PettingZooAdapter:
    if not is_game(made := env.make_one()):
        if hasattr(made, "close"):
            made.close()
        raise UsageError(f"{env} is not a PettingZoo environment. For a single agent, use a method such as PPO.")
    return PettingZooAdapter(made)


def open_games(env: Env, count: int, *, or_fewer: bool = False) -> list[PettingZooAdapter]:
    """With `or_fewer`, it makes do with those that can be made, for a game that limits its instances."""
    return [PettingZooAdapter(each) for each in env.more_like(open_game(env).env, count, or_fewer)]


def random_action(spaces: Spaces, step: AgentStep, rng: np.random.Generator) -> object:
    actions, mask = spaces.actions, mask_in(step)
    mask = None if mask is None else actions.mask([mask], 1, listed=True)
    return actions.to_env(actions.random(1, mask, rng))[0]


def play_at_random(game: PettingZooAdapter, spaces: TeamSpaces, seed: int) -> Iterator[dict[Agent, AgentStep]]:
    """Endlessly. `game.is_over` marks an episode's last steps."""
    rng, steps = np.random.default_rng(seed), game.reset(seed)
    while True:
        for agent in steps.keys() - spaces.agents.keys():
            raise unknown_agent(agent)
        yield steps
        acting_agents = {agent: seen for agent, seen in steps.items() if not seen.has_ended}
        actions = {agent: random_action(spaces.agents[agent], seen, rng) for agent, seen in acting_agents.items()}
        steps = game.reset() if game.is_over else game.step(actions)


def infer_spaces(env: Env, *, plays: bool = True) -> TeamSpaces:
    """With `plays`, random play also shows the agents' masks, the state and the payoffs."""
    game = open_game(env)
    with closing(game.env):
        steps = game.reset(0)
        agents = getattr(game.env, "possible_agents", None) or game.env.agents
        if odd := [agent for agent in agents if type(agent) not in (str, int)]:
            raise UsageError(f"An agent's name must be a string or an integer, got {odd[0]!r}.")
        spaces = TeamSpaces({})
        for agent in agents:
            is_masked = agent in steps and mask_in(steps[agent]) is not None
            spaces.agents[agent] = Spaces(game.env.observation_space(agent), game.env.action_space(agent), is_masked)
        if plays:
            _learn_from_play(game, spaces)
    return spaces


def _learn_from_play(game: PettingZooAdapter, spaces: TeamSpaces) -> None:
    payoffs, masked, head_counts = Payoffs(spaces.agents), dict[Agent, bool](), set[int]()
    for time, steps in enumerate(play_at_random(game, spaces, 0)):
        acting_agents = {agent: seen for agent, seen in steps.items() if not seen.has_ended}
        masked |= {agent: masked.get(agent) or mask_in(seen) is not None for agent, seen in acting_agents.items()}
        if acting_agents and (spaces.state_size is None or len(game.env.agents) not in head_counts):
            head_counts.add(len(game.env.agents))  # a state may grow with it
            _measure_state(game, spaces)
        if not payoffs.is_enough:
            payoffs.watch(game, len(acting_agents))
        if payoffs.is_enough and (len(masked) == len(spaces.agents) or time >= _STEPS_TO_APPEAR):
            break
    with_masks = [spaces.agents[agent] for agent, has in masked.items() if has]
    for agent, own in spaces.agents.items():  # one that never moved is taken to be like its kind
        if masked[agent] if agent in masked else any(map(own.fits, with_masks)):
            spaces.agents[agent] = replace(own, masked=True)
    spaces.payoffs, spaces.pays_the_ended = payoffs, payoffs.pays_the_ended


def _measure_state(game: PettingZooAdapter, spaces: TeamSpaces) -> None:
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
