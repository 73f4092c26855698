"""Which agents share a policy."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightrl.config import checks
from lightrl.envs.games import Agent
from lightrl.envs.teams import TeamSpaces
from lightrl.errors import UsageError, suggest

Groups = str | Mapping[str, Sequence[Agent]]


def check_groups(groups: Any) -> Groups:
    if isinstance(groups, Mapping):
        return {str(name): checks.several(agents) for name, agents in groups.items()}
    if not isinstance(groups, str):
        raise UsageError(
            f"groups must be 'shared', 'separate' or a dict from names to lists of agents, got {groups!r}."
        )
    return checks.one_of("groups", groups, ("shared", "separate"))


def group_agents(groups: Groups, spaces: TeamSpaces) -> dict[str, list[Agent]]:
    """Agents that `groups` does not name share by their spaces."""
    if groups == "separate":
        return {str(agent): [agent] for agent in spaces.agents}
    found = {} if isinstance(groups, str) else {name: list(agents) for name, agents in groups.items() if agents}
    left = dict(spaces.agents)
    for name, agents in found.items():
        for agent in agents:
            if left.pop(agent, None) is None:
                known = "Name it once." if agent in spaces.agents else suggest(str(agent), map(str, spaces.agents))
                raise UsageError(f"groups names {agent!r}, which is not an agent that is left to place. {known}")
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
        found[name], left = alike, {agent: own for agent, own in left.items() if agent not in alike}
    return found


def _kind(agent: Agent) -> str:
    return str(agent).rstrip("_-0123456789") or "agents"
