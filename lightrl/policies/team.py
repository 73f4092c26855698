"""The policies of several agents, with the past versions that self-play meets."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn

from lightrl.envs.games import Agent, AgentStep, forbids_all, idle_action, is_like_one_of, mask_in, misspelt
from lightrl.envs.spaces import MASK_KEY, Misfit, Tree
from lightrl.envs.teams import TeamSpaces
from lightrl.errors import UsageError, suggest
from lightrl.policies.base import Policy, State

GLOBAL_STATE = "global_state"  # the privileged key of a critic that sees it
OWN = "observation"  # beside it, the key of an observation that is not a Dict
Opponent = Callable[[Agent, Tree, Tree], object]  # from an agent, its observation and its mask to its action


class TeamPolicy(nn.Module):
    """What `load_policy` gives for several agents.

    Attributes:
        groups: by name, the `Policy` that a group of agents shares.
        agents: by group, its agents.
        past_share: in self-play, the share of training episodes that are against a snapshot. Otherwise None.
        opponent: in self-play, what an evaluation is against. None is random play.
    """

    snapshots: Tensor

    def __init__(
        self,
        spaces: TeamSpaces,
        agents: Mapping[str, list[Agent]],
        policies: Mapping[str, Policy],
        pool_size: int = 0,
        past_share: float | None = None,
    ) -> None:
        super().__init__()
        self.spaces, self.agents, self.past_share = spaces, dict(agents), past_share
        self.groups = dict(policies)  # a group's name need not be one that torch allows a module
        self.present = nn.ModuleList(policies.values())
        self.pool = nn.ModuleList(copy.deepcopy(self.present).requires_grad_(False) for _ in range(pool_size))
        self.register_buffer("snapshots", torch.ones((), dtype=torch.int64))  # the first is the untrained policy
        self.group_of = {agent: name for name, some in agents.items() for agent in some}
        self.opponent: Opponent | None = None
        self._memories: dict[Agent, tuple[State | None, bool]] = {}
        self._earned: dict[Agent, float] = {}  # since each last acted

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def take_snapshot(self) -> None:
        """It takes the place of the oldest."""
        self.pool[int(self.snapshots) % len(self.pool)].load_state_dict(self.present.state_dict())
        self.snapshots.add_(1)

    def nests(self, agent: Agent) -> bool:
        """Whether its policy reads its observation under the key `OWN`."""
        own = self.groups[self.group_of[agent]].spaces.observation
        return isinstance(own, Dict) and not isinstance(self.spaces.agents[agent].observation, Dict)

    @contextmanager
    def acting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for policy in (each for each in self.modules() if isinstance(each, Policy)):
                stack.enter_context(policy.acting())
            yield

    def require_fit(self, spaces: TeamSpaces, env: str) -> None:
        if differs := self.spaces.difference(spaces):
            raise UsageError(f"The policy was made for other spaces than those of {env}: {differs}.")

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._memories = {agent: (state, True) for agent, (state, _) in self._memories.items()}
        self._earned = {}

    def act(
        self,
        observation: Mapping[Agent, object],
        reward: Mapping[Agent, float] | None = None,
        *,
        action_mask: Mapping[Agent, object] | None = None,
        greedy: bool = True,
    ) -> dict[Agent, Any]:
        """`Policy.act` for each agent that is given, with a memory of its own.

        Args:
            observation: by agent. A key that is plainly no agent's is left out.
            reward: by agent. That of an agent that does not act now is kept for its turn.
            action_mask: by agent, for a game that gives its masks in `info`. An agent with an empty mask waits.
            greedy: take the likeliest actions; otherwise sample as in training.
        """
        masks = {} if action_mask is None else action_mask
        self._check_names(observation, {} if reward is None else reward, masks)
        for agent, earned in (reward or {}).items():
            self._earned[agent] = self._earned.get(agent, 0.0) + earned
        actions = {}
        for agent, seen in observation.items():
            if agent not in self.group_of:
                continue
            policy, mask = self.groups[self.group_of[agent]], masks.get(agent)
            if forbids_all(mask_in(AgentStep(seen, {MASK_KEY: mask}, 0.0, False, False))):
                actions[agent] = idle_action(policy.spaces.actions)
                continue
            policy._state, policy._starting = self._memories.get(agent, (None, True))
            given = () if reward is None and agent not in self._earned else (self._earned.pop(agent, 0.0),)
            actions[agent] = policy.act(
                {OWN: seen} if self.nests(agent) else seen, *given, action_mask=mask, greedy=greedy
            )
            self._memories[agent] = policy._state, False
        return actions

    def _check_names(
        self, observation: Mapping[Agent, object], reward: Mapping[Agent, float], masks: Mapping[Agent, object]
    ) -> None:
        if not isinstance(observation, Mapping) or (observation and not observation.keys() & self.group_of.keys()):
            known = (
                suggest(str(next(iter(observation), "")), map(str, self.group_of)) if type(observation) is dict else ""
            )
            raise UsageError(f"This policy is for several agents, so act takes {{agent: observation}}. {known}".strip())
        for argument, given in (("reward", reward), ("action_mask", masks)):
            if not isinstance(given, Mapping):
                raise UsageError(f"This policy is for several agents, so act takes {argument}={{agent: {argument}}}.")
            for name in given.keys() - self.group_of.keys():
                if given[name] is not None:
                    raise misspelt(argument, name, self.group_of)
        for name in observation.keys() - self.group_of.keys():  # PettingZoo allows other keys here
            absent = self.group_of.keys() - observation.keys()
            if is_like_one_of(name, self.group_of) or any(self._could_see(each, observation[name]) for each in absent):
                raise misspelt("observation", name, absent or self.group_of)

    def _could_see(self, agent: Agent, observation: object) -> bool:
        try:
            self.spaces.agents[agent].observations.batch([observation], 1, listed=True, strict=True)
        except Misfit:
            return False
        return True
