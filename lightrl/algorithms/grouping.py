"""Which agents share a policy, and which play against each other."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from lightrl.config import checks
from lightrl.envs.games import Agent, misspelt
from lightrl.envs.sides import Payoffs, Sides
from lightrl.envs.teams import TeamSpaces, listed
from lightrl.errors import UsageError

Groups = str | Mapping[str, Sequence[Agent]]

_MOSTLY = 0.75
_STATE_SIDES = 'State them, as in sides={"red": [...], "blue": [...]}'


def check_groups(name: str, groups: object) -> Groups:
    if isinstance(groups, Mapping):
        return _lists_by_name(name, groups)
    if not isinstance(groups, str):
        raise UsageError(
            f"groups must be 'shared', 'separate' or a dict from names to lists of agents, got {groups!r}."
        )
    return checks.one_of(name, groups, ("shared", "separate"))


def check_sides(name: str, sides: object) -> Sides:
    if not (isinstance(sides, Mapping) and sides and all(map(checks.several, sides.values()))):
        raise UsageError(f"sides must be a dict from names to lists of one agent or more, got {sides!r}.")
    return _lists_by_name(name, sides)


def _lists_by_name(setting: str, given: Mapping[object, object]) -> dict[str, list[Agent]]:
    found = {str(name): list(checks.several(agents)) for name, agents in given.items()}
    named: set[Agent] = set()
    for agent in (agent for agents in found.values() for agent in agents):
        if not isinstance(agent, str | int):
            raise UsageError(f"{setting} needs lists of agents, which are strings or integers, got {agent!r}.")
        if agent in named:
            raise UsageError(f"{setting} names {agent!r} twice. Name it once.")
        named.add(agent)
    return found


def _left_out(setting: str, given: Mapping[str, Sequence[Agent]], agents: Collection[Agent]) -> list[Agent]:
    """Refuses a name that is no agent's."""
    named = dict.fromkeys(agent for some in given.values() for agent in some)
    for agent in named:
        if agent not in agents:
            raise misspelt(setting, agent, agents)
    return [agent for agent in agents if agent not in named]


def group_agents(groups: Groups, spaces: TeamSpaces) -> dict[str, list[Agent]]:
    """Agents that `groups` does not name share by their spaces."""
    if groups == "separate":
        return {str(agent): [agent] for agent in spaces.agents}
    found = {} if isinstance(groups, str) else {name: list(agents) for name, agents in groups.items() if agents}
    left = {agent: spaces.agents[agent] for agent in _left_out("groups", found, spaces.agents)}
    for name, agents in found.items():
        for agent in agents:
            if difference := spaces.agents[agents[0]].difference(spaces.agents[agent]):
                raise UsageError(
                    f"The group {name!r} needs equal spaces, but from {agents[0]} to {agent} {difference}."
                )
    while left:
        first = next(iter(left.values()))
        alike = [agent for agent, own in left.items() if first.fits(own)]
        name = str(alike[0]) if len(alike) == 1 else "_and_".join(dict.fromkeys(map(_kind, alike)))[:60]
        while name in found:
            name += "_"
        found[name] = alike
        for agent in alike:
            del left[agent]
    return found


def _kind(agent: Agent) -> str:
    return str(agent).rstrip("_-0123456789") or "agents"


def choose_sides(payoffs: Payoffs, self_play: bool | Literal["auto"], sides: Sides | None) -> tuple[bool | None, Sides]:
    """Whether to use self-play, or None if nothing shows it, and if so the sides. What is stated beats the evidence."""
    if sides is not None:
        if left := _left_out("sides", sides, payoffs.agents):
            raise UsageError(f"sides leaves out {listed(left)}. Put each agent on a side.")
        if len(sides) > 1 and self_play == "auto" and payoffs.are_all_alike():
            raise UsageError(
                "sides sets agents against each other that random play always paid alike. Leave it out, or if they do "
                "compete, add self_play=True."
            )
        return (True, sides) if len(sides) > 1 else (False, {})
    if self_play == "auto":
        share = payoffs.cancelling_share()
        if share is not None and _MOSTLY <= share < 1:
            raise UsageError(
                f"Under random play the agents' rewards cancel {share:.0%} of the time, which leaves it open whether "
                "they compete. Set self_play=True if they do, and otherwise self_play=False."
            )
        if share != 1:
            return None if share is None else False, {}
    elif not self_play:
        return False, {}
    if len(payoffs.agents) < 2:
        raise UsageError("self_play needs two agents or more. Leave it out.")
    if (found := payoffs.sides()) is None:
        raise UsageError(
            f"Self-play needs to know the sides, and the rewards of random play do not show which of "
            f"{listed(payoffs.agents)} play together. {_STATE_SIDES}, or set self_play=False."
        )
    return True, found
