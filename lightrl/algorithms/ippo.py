"""PPO for several agents.

IPPO: de Witt et al. (2020), https://arxiv.org/abs/2011.09533.
MAPPO: Yu et al. (2022), https://arxiv.org/abs/2103.01955.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space
from torch import Tensor, nn

from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.algorithms.ppo import PPO
from lightrl.collect.source import Setup
from lightrl.config.schedules import Linear
from lightrl.envs.spaces import Spaces
from lightrl.envs.states import flat_size
from lightrl.envs.teams import TeamSpaces
from lightrl.errors import UsageError
from lightrl.policies.team import GLOBAL_STATE, OWN


class IPPO(MultiAgent, PPO):
    """Independent PPO. Each agent learns from its own observations and rewards, and takes the others as given."""

    default_frames, default_num_envs = 500_000, 32
    default_settings = {
        "lr": Linear(2e-3, 0.0, after=0.3),
        "gamma": 0.95,
        "gae_lambda": 0.9,
        "rollout_steps": 32,
        "epochs": 4,
        "batch_size": 512,
        "initial_std": 0.5,
        "bounds_cost": 0.0,
    }


class MAPPO(IPPO):
    """IPPO whose critics also see the environment's `state()`, or without one the observations of all agents."""

    def member_spaces(self, member: Any, own: Spaces, team: TeamSpaces) -> Spaces:
        size = team.state_size or sum(flat_size(each.observation) for each in team.agents.values())
        if not size:
            raise UsageError("MAPPO cannot join observations that are only sets or graphs. Add a state(), or use IPPO.")
        member.privileged_keys += (GLOBAL_STATE,)
        parts = own.observation.spaces if isinstance(own.observation, Dict) else {OWN: own.observation}
        if callable(make := member.architecture.encoder) and not (
            own.observations.nested or self.architecture.time_aware
        ):
            member.architecture.encoder = partial(_OwnObservation, make)
        return replace(own, observation=Dict([*parts.items(), (GLOBAL_STATE, Box(-np.inf, np.inf, (size,)))]))

    def begin_run(self, setup: Setup) -> list[str]:
        seen = "the game's state()" if self.spaces.state_size else "the observations of all agents"
        reason = f", since state() raised {self.spaces.state_fault}" if self.spaces.state_fault else ""
        return [*super().begin_run(setup), f"The critics also see {seen}{reason}."]


class _OwnObservation(nn.Module):
    """Gives a user's encoder the agent's observation, and not the Dict that holds it beside the state."""

    def __init__(self, make: Callable[[Space], nn.Module], space: Dict) -> None:
        super().__init__()
        self.encoder = make(space[OWN])

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return self.encoder(observation[OWN])
