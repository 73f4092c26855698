"""PettingZoo's parallel and turn-based environments, behind one way of stepping."""

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lightrl.aliases import StateDict
from lightrl.envs import states
from lightrl.envs.actions import MASK_KEY, ActionCodec
from lightrl.envs.info import InfoMapping, episode_metrics
from lightrl.envs.layers import all_layers_of
from lightrl.envs.spaces import Tree
from lightrl.envs.step import Metrics
from lightrl.errors import UsageError, suggest

Agent = str | int
_ALL = "__all__"  # RLlib's games add this key to their flags
_RECORDS = ("agents", "rewards", "terminations", "truncations", "infos")


class AgentStep(NamedTuple):
    """What an agent is told: the reward is all that it has earned since it last acted."""

    observation: Tree
    info: InfoMapping
    reward: float
    terminated: bool
    truncated: bool

    @property
    def has_ended(self) -> bool:
        return bool(self.terminated or self.truncated)


def is_game(env: object) -> bool:
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


def mask_in(step: AgentStep) -> Tree:
    observation = step.observation
    holder = observation if isinstance(observation, dict) and MASK_KEY in observation else step.info
    return holder.get(MASK_KEY)


def forbids_all(mask: object) -> bool:
    """That is how a parallel game says that it is another agent's turn."""
    return isinstance(mask, np.ndarray | list) and not np.count_nonzero(mask)


def idle_action(actions: ActionCodec) -> object:
    """What PettingZoo's own tests send for an agent that may do nothing: the first action."""
    return actions.to_env(np.zeros((1, *actions.shape), np.int64))[0]


def unknown_agent(agent: Agent) -> UsageError:
    return UsageError(f"The agent {agent!r} has appeared, but is not in possible_agents. List there all that may.")


def misspelt(where: str, name: object, agents: Iterable[Agent]) -> UsageError:
    known = suggest(str(name), map(str, agents))
    if str(name) in map(str, agents):
        known = f"Write it as a {'number' if isinstance(name, str) else 'string'}."
    return UsageError(f"{where} names {name!r}, which is not an agent. {known}")


def is_like_one_of(name: object, agents: Iterable[Agent]) -> bool:
    return bool(get_close_matches(str(name).lower(), [str(agent).lower() for agent in agents], 1, 0.75))


@dataclass
class PettingZooAdapter:
    """`reset` and `step` return a step for each agent. Those agents that have not ended are the next to act.

    An agent that waits for its turn is told nothing, and its rewards add up until then.

    Attributes:
        returns: in this episode, of each agent that has taken part, as far as it has been told.
        steps: of this episode.
        is_over: whether it needs a reset.
        paid: the rewards of the last step.
        late: those of them that went to agents that had already ended.
        acted_on: each agent's observation at its latest turn.
    """

    env: Any
    returns: dict[Agent, float] = field(default_factory=dict)
    steps: int = 0
    is_over: bool = True

    def __post_init__(self) -> None:
        self.is_turn_based = isinstance(self.env, sys.modules["pettingzoo"].AECEnv)
        self._known: set[Agent] = set()
        self._forget_episode()

    def _forget_episode(self) -> None:
        self.paid: dict[Agent, float] = {}
        self.late: dict[Agent, float] = {}
        self.acted_on: dict[Agent, Tree] = {}
        self._latest: dict[Agent, AgentStep] = {}
        self._owed: dict[Agent, float] = {}  # to each agent since it was last told
        self._waiting: dict[Agent, AgentStep] = {}  # those for which a parallel game wants an action
        self._in_rewards: set[Agent] = set()  # those that a turn-based game has paid in its `rewards`
        self._in_last: set[Agent] = set()  # and through its `last()`
        self._state = np.zeros(0)

    def __setstate__(self, saved: StateDict) -> None:
        """A checkpoint may be older than some attributes."""
        self._known = set()
        self._forget_episode()
        self.acted_on = {agent: seen.observation for agent, seen in saved["_latest"].items()}
        self._last_steps, self._waiting = saved.pop("_told", {}), saved.pop("_idle", {})
        vars(self).update(saved)

    def reset(self, seed: int | None = None) -> dict[Agent, AgentStep]:
        self.returns, self.steps = {}, 0
        self._forget_episode()
        start = self.env.reset(seed=seed)
        if not (self.is_turn_based or (isinstance(start, tuple) and len(start) == 2)):
            raise UsageError("A parallel PettingZoo environment's reset must return (observations, infos).")
        if not self.env.agents:
            raise UsageError("The environment has no agents after its reset. Fill `agents` there.")
        if self.is_turn_based:
            self._check_turn_based_names()
            return self._count(self._next_turn())
        return self._count(self._hear_all(start[0], {}, {}, {}, start[1]))

    def step(self, actions: dict[Agent, object]) -> dict[Agent, AgentStep]:
        self.steps += 1
        if self.is_turn_based:
            try:
                self.env.step(*actions.values())
            finally:  # a misspelt name may be why it raised
                self._check_turn_based_names()
            self._pay(getattr(self._records, "rewards", {}))
            self._in_rewards.update(self.paid)
            return self._count(self._next_turn())
        if self._waiting:
            given = actions | {agent: idle_action(ActionCodec(self.env.action_space(agent))) for agent in self._waiting}
            actions = {agent: given[agent] for agent in self.env.agents if agent in given}
        return self._count(self._hear_all(*self.env.step(actions)))

    @cached_property
    def _records(self) -> Any:
        """The outermost layer that holds a turn-based game's dicts. Asking for them through wrappers is slow."""
        for layer in all_layers_of(self.env):
            if any(name in vars(layer) or hasattr(type(layer), name) for name in _RECORDS):
                return layer
        return self.env

    def _check_turn_based_names(self) -> None:
        own = self._records
        self._check_names(
            own.infos, rewards=getattr(own, "rewards", {}), terminations=own.terminations, truncations=own.truncations
        )

    def _check_names(self, infos: Mapping[Agent, object], **others: Mapping[Agent, object]) -> None:
        """PettingZoo allows other keys beside the agents in infos alone."""
        for kind, by_agent in (("infos", infos), *others.items()):
            if type(by_agent) is not dict and not isinstance(by_agent, Mapping):  # the second test is slow
                raise UsageError(f"The game's {kind} must be a dict by agent, not a {type(by_agent).__name__}.")
            if self._known.issuperset(by_agent):
                continue
            self._known.update(getattr(self.env, "possible_agents", None) or self.env.agents)
            for name in (name for name in by_agent if name not in self._known):
                if name in self.env.agents:
                    raise unknown_agent(name)
                if kind == "infos":
                    is_misspelt = is_like_one_of(name, self._known.difference(infos))
                else:
                    is_misspelt = kind == "rewards" or name != _ALL
                if is_misspelt:
                    raise UsageError(
                        f"{name!r} has appeared in the game's {kind}, but is not in possible_agents. "
                        + suggest(str(name), map(str, self._known))
                    )

    def _pay(self, rewards: Mapping[Agent, float]) -> None:
        self.paid = {agent: float(reward) for agent, reward in rewards.items() if reward}
        for agent, reward in self.paid.items():
            self._owed[agent] = self._owed.get(agent, 0.0) + reward

    def _hear_all(
        self,
        observations: Mapping[Agent, Tree],
        rewards: Mapping[Agent, float],
        terminations: Mapping[Agent, bool],
        truncations: Mapping[Agent, bool],
        infos: Mapping[Agent, InfoMapping],
    ) -> dict[Agent, AgentStep]:
        """Of a parallel game. An agent waits if its mask is empty, or if it has left `agents` without ending."""
        self._check_names(infos, rewards=rewards, terminations=terminations, truncations=truncations)
        self._pay(rewards)
        playing = dict.fromkeys(
            [*(agent for agent, seen in self._latest.items() if not seen.has_ended), *self._waiting]
        )
        living = {agent: None for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))}
        steps, self._waiting = {}, {}
        for agent in living | playing:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (living or truncated)
            if agent in living and agent not in observations:
                raise UsageError(f"The environment gave no observation for {agent!r}. Give one to each in `agents`.")
            if agent in living or terminated or truncated:
                seen = observations[agent] if agent in observations else self.acted_on.get(agent)
                steps[agent] = AgentStep(
                    seen, infos.get(agent) or {}, self._owed.get(agent, 0.0), terminated, truncated
                )
        waiting = [agent for agent in living if forbids_all(mask_in(steps[agent]))]
        if len(waiting) < len(living):
            self._waiting = {agent: steps.pop(agent) for agent in waiting}
        for agent in steps:
            self._owed.pop(agent, None)
        self.late = {
            agent: self._owed.pop(agent)
            for agent in self.paid
            if agent not in steps and agent not in living and agent in self._latest and self._latest[agent].has_ended
        }
        return steps

    def _next_turn(self) -> dict[Agent, AgentStep]:
        """An agent that has ended takes one more turn, on which it is told so. That is how a loser gets its reward."""
        env, records, steps = self.env, self._records, dict[Agent, AgentStep]()
        while records.agents:
            agent, (seen, reward, terminated, truncated, info) = env.agent_selection, self._last()
            reward = self._since_last_turn(agent, float(reward), dead_steps=len(steps))
            seen = self.acted_on.get(agent) if seen is None else seen
            steps[agent] = AgentStep(seen, info or {}, reward, terminated, truncated)
            if not (terminated or truncated):
                break
            if len(steps) == 1:
                self._keep_state()  # dead steps may take it away
            env.step(None)
            if agent in records.agents:
                raise UsageError(f"{agent!r} has ended, but is still in `agents` after step(None). Remove it there.")
        for agent, seen in () if records.agents else (self._latest | steps).items():
            if not seen.has_ended:
                raise UsageError(
                    f"{agent!r} left `agents` without a last turn, so its last reward is lost. Set its termination, "
                    "and remove it only in the step(None) that follows, as `_was_dead_step` does."
                )
        return steps

    def _last(self) -> tuple[Any, ...]:
        try:
            return self.env.last()
        except Exception:  # an agent that has ended may have nothing left to observe with
            if (agent := self.env.agent_selection) not in self._known:
                raise misspelt("The game's agent_selection", agent, self._known) from None
            if not (self.env.terminations[agent] or self.env.truncations[agent]):
                raise
            return self.env.last(observe=False)

    def _since_last_turn(self, agent: Agent, reward: float, dead_steps: int) -> float:
        """`last()` gives the game's own sum of its `rewards`. Ours serves where the game has plainly slipped.

        It may never add them up, never clear the sum, or add the last ones again at each dead step, as Shimmy does.
        """
        owed = self._owed.pop(agent, 0.0)
        if reward:
            self._in_last.add(agent)
        if reward == owed or agent not in self._in_rewards:
            return reward
        repeats = self.returns.get(agent, 0.0), dead_steps * self.paid.get(agent, 0.0)
        is_repeated = any(each and math.isclose(reward - owed, each, rel_tol=1e-4) for each in repeats)
        return owed if is_repeated or agent not in self._in_last else reward

    def _count(self, steps: dict[Agent, AgentStep]) -> dict[Agent, AgentStep]:
        self.is_over = True
        for agent, seen in steps.items():
            self.returns[agent] = self.returns.get(agent, 0.0) + seen.reward
            if not seen.has_ended:
                self.acted_on[agent], self.is_over = seen.observation, False
        for agent, reward in self.late.items():
            self.returns[agent] += reward
        self._last_steps = steps
        self._latest.update(steps)
        return steps

    def totals(self) -> dict[Agent, float]:
        """The returns so far, with what waiting agents have yet to be told."""
        present = dict.fromkeys([*self.returns, *(() if self.is_over else self.env.agents)])
        return {agent: self.returns.get(agent, 0.0) + self._owed.get(agent, 0.0) for agent in present}

    def metrics(self) -> Metrics:
        """What the agents' last infos report of the episode."""
        return {name: each for seen in self._latest.values() for name, each in episode_metrics(seen.info).items()}

    def _keep_state(self) -> None:
        with suppress(Exception):  # as multiwalker's raises once a walker has fallen
            self._state = states.read_state(self.env)

    def state(self, size: int) -> np.ndarray:
        """The latest `state()` that the game could give in this episode."""
        if not (self.is_turn_based and self.is_over):
            self._keep_state()
        return states.fitted(self._state, size)

    def all_observations(self, spaces: Mapping[Agent, gym.Space]) -> np.ndarray:
        """They are flat and joined, with 0 for the absent."""
        parts = [states.flat(space, self._observation_of(agent)) for agent, space in spaces.items()]
        return states.finite(np.concatenate(parts))

    def _observation_of(self, agent: Agent) -> Tree:
        if (seen := self._last_steps.get(agent) or self._waiting.get(agent)) is not None:
            return seen.observation
        if self.is_turn_based and agent in self.env.agents:
            with suppress(Exception):  # a game need only show anything to the agent that is to move
                if (observation := self.env.observe(agent)) is not None:
                    return observation
        return self.acted_on.get(agent) if agent in self._latest and not self._latest[agent].has_ended else None
