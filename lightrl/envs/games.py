"""PettingZoo's parallel and turn-based environments, behind one way of stepping."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lightrl.envs.actions import MASK_KEY
from lightrl.envs.info import episode_metrics
from lightrl.errors import UsageError

Agent = Any  # a name or a number


class Sighting(NamedTuple):
    """What an agent is told: the reward is all that it has earned since it last acted."""

    observation: Any
    info: Mapping[str, Any]
    reward: float
    terminated: bool
    truncated: bool


def is_game(env: Any) -> bool:
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


def mask_in(sighting: Sighting) -> Any:
    observation = sighting.observation
    holder = observation if isinstance(observation, dict) and MASK_KEY in observation else sighting.info
    return holder.get(MASK_KEY)


@dataclass
class Game:
    """`reset` and `step` return sightings by agent. Those agents that have not ended are the next to act.

    Attributes:
        returns: in this episode, of each agent that has taken part.
        steps: of this episode.
        is_over: whether it needs a reset.
    """

    env: Any
    returns: dict[Agent, float] = field(default_factory=dict)
    steps: int = 0
    is_over: bool = True

    def __post_init__(self) -> None:
        self.is_turn_based = isinstance(self.env, sys.modules["pettingzoo"].AECEnv)
        self._latest: dict[Agent, Sighting] = {}

    def reset(self, seed: int | None = None) -> dict[Agent, Sighting]:
        self.returns, self.steps, self._latest = {}, 0, {}
        start = self.env.reset(seed=seed)
        if self.is_turn_based:
            told = self._next_turn()
        elif isinstance(start, tuple) and len(start) == 2:
            told = {a: Sighting(start[0][a], start[1].get(a) or {}, 0.0, False, False) for a in self.env.agents}
        else:
            raise UsageError("A parallel PettingZoo environment's reset must return (observations, infos).")
        if not self.env.agents:
            raise UsageError("The environment has no agents after its reset. Fill `agents` there.")
        return self._count(told)

    def step(self, actions: dict[Agent, Any]) -> dict[Agent, Sighting]:
        self.steps += 1
        if self.is_turn_based:
            self.env.step(*actions.values())
            return self._count(self._next_turn())
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        living, told = self.env.agents, {}
        for agent in {**actions, **dict.fromkeys(living)}:
            if agent not in observations and (agent in living or truncations.get(agent)):
                raise UsageError(f"The environment's step gave no observation for {agent!r}. Give one to every agent.")
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in living)
            seen = observations[agent] if agent in observations else self._latest[agent].observation
            if agent in actions or not (terminated or truncated):
                told[agent] = Sighting(
                    seen, infos.get(agent) or {}, float(rewards.get(agent, 0)), terminated, truncated
                )
        return self._count(told)

    def _next_turn(self) -> dict[Agent, Sighting]:
        """An agent that has ended takes one more turn, on which it is told so. That is how a loser gets its reward."""
        env, told = self.env, {}
        while env.agents:
            agent, (seen, reward, terminated, truncated, info) = env.agent_selection, env.last()
            if seen is None and agent in self._latest:
                seen = self._latest[agent].observation
            told[agent] = Sighting(seen, info or {}, float(reward), terminated, truncated)
            if not (terminated or truncated):
                break
            if len(env.agents) == 1:
                self._final_state = self._state_if_any()  # the last dead step may take it away
            env.step(None)
            if agent in env.agents:
                raise UsageError(f"{agent!r} has ended, but is still in `agents` after step(None). Remove it there.")
        for agent, seen in () if env.agents else (self._latest | told).items():
            if not (seen.terminated or seen.truncated):
                raise UsageError(
                    f"{agent!r} left `agents` without a last turn, so its last reward is lost. Set its termination, "
                    "and remove it only in the step(None) that follows, as `_was_dead_step` does."
                )
        return told

    def _count(self, told: dict[Agent, Sighting]) -> dict[Agent, Sighting]:
        returns, self.is_over = self.returns, True
        for agent, (_, _, reward, terminated, truncated) in told.items():
            returns[agent] = returns.get(agent, 0.0) + reward
            self.is_over &= bool(terminated or truncated)
        self._told = told
        self._latest.update(told)
        return told

    def metrics(self) -> dict[str, Any]:
        """What the agents' last infos report of the episode."""
        return {name: each for seen in self._latest.values() for name, each in episode_metrics(seen.info).items()}

    def _state_if_any(self) -> np.ndarray | None:
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        if isinstance(state, Mapping | tuple):
            state = gym.spaces.flatten(self.env.state_space, state)
        return None if state is None else np.array(state, np.float32).ravel()

    def state(self, spaces: Mapping[Agent, gym.Space] | None) -> np.ndarray | None:
        """Its own global state, if any. Given their `spaces`, all agents' observations instead, 0 for the absent."""
        if spaces is None:
            return self._final_state if self.is_turn_based and self.is_over else self._state_if_any()
        parts = []
        for agent, space in spaces.items():
            if agent in self._told or (self.is_turn_based and agent in self.env.agents):
                seen = self._told[agent].observation if agent in self._told else self.env.observe(agent)
                parts.append(gym.spaces.flatten(space, seen))
            else:
                parts.append(np.zeros(gym.spaces.flatdim(space)))
        return np.concatenate(parts, dtype=np.float32)  # type: ignore[arg-type]
