"""Small PettingZoo games whose answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv


class Relay(ParallelEnv):
    """`early` dies after two steps, `late` appears after two, and `steady` plays all four, with other spaces.

    Each is paid 1 for matching its own cue, so the best returns are 2, 2 and 4.
    """

    metadata = {"render_modes": ["rgb_array"]}
    possible_agents = ["early", "late", "steady"]

    def __init__(self, render_mode=None, pay=1.0):
        self.render_mode, self.pay, self.rng = render_mode, pay, np.random.default_rng()

    def observation_space(self, agent):
        return Box(0, 9, (2,)) if agent == "steady" else Discrete(3)

    def action_space(self, agent):
        return Discrete(2 if agent == "steady" else 3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = ["early", "steady"], 0
        return self._show(self.agents), {agent: {} for agent in self.agents}

    def _show(self, agents):
        self.cues = {agent: int(self.rng.integers(self.action_space(agent).n)) for agent in agents}
        shown = {a: np.array([cue, self.time], "f") if a == "steady" else cue for a, cue in self.cues.items()}
        return shown | {"referee": "not an agent"}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = {agent: self.pay * (action == self.cues[agent]) for agent, action in actions.items()}
        self.time += 1
        told = [*self.agents, *["late"] * (self.time == 2)]
        dead = {agent: agent == "early" and self.time == 2 for agent in told}
        self.agents = [agent for agent in told if not dead[agent] and self.time < 4]
        infos = {agent: {"cost": self.time} for agent in told}
        return self._show(told), {"late": 0.0} | rewards, dead, dict.fromkeys(told, self.time == 4), infos

    def render(self):
        return np.full((8, 8, 3), 50 * self.time, np.uint8)


class Hidden(ParallelEnv):
    """Both agents are paid a number that only the state shows."""

    metadata = {}
    possible_agents = ["agent_0", "agent_1"]

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.secret = self.possible_agents[:], self.rng.normal()
        return dict.fromkeys(self.agents, np.zeros(1, "f")), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, each = [], lambda value: dict.fromkeys(self.possible_agents, value)
        return each(np.zeros(1, "f")), each(self.secret), each(True), each(False), each({})

    def state(self):
        return np.array([self.secret])


class Nim(AECEnv):
    """Take one stone or two; whoever takes the last wins. Leaving a multiple of three always does."""

    metadata = {}
    possible_agents = ["player_0", "player_1"]

    def observation_space(self, agent):
        return Discrete(8)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.agent_selection, self.stones = (
            self.possible_agents[:],
            "player_0",
            int(self.rng.integers(4, 8)),
        )
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self._mask()

    def _mask(self):
        self.infos = {
            agent: {"action_mask": np.array([self.stones > 0, self.stones > 1], np.int8)} for agent in self.agents
        }

    def observe(self, agent):
        return self.stones

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        assert self.infos[mover]["action_mask"][action]
        self.stones -= int(action) + 1
        self.agent_selection = other = self.agents[1 - self.agents.index(mover)]
        if not self.stones:
            self.rewards, self.terminations = {mover: 1, other: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self._mask()


def perfect(agent, stones, mask):
    return int(stones % 3 == 2)


class Scripted(ParallelEnv):
    """Each of `steps` steps pays what `pay(rng, time)` gives, in the order of the agents. Actions change nothing."""

    metadata = {}

    def __init__(self, pay=lambda rng, time: (1, 1), agents=("a", "b"), steps=1):
        self.pay, self.possible_agents, self.steps = pay, list(agents), steps

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = self.possible_agents[:], 0
        return self.each(np.zeros(1, "f")), self.each({})

    def step(self, actions):
        self.time, self.actions = self.time + 1, actions
        rewards = dict(zip(self.possible_agents, self.pay(self.rng, self.time), strict=True))
        self.agents = self.agents if self.time < self.steps else []
        seen = self.each(np.array([self.time], "f"))
        return seen, rewards, self.each(not self.agents), self.each(False), self.each({})


class Round(AECEnv):
    """Three agents move in turn, twice each. Every move pays everyone, so some are paid before their first."""

    metadata = {}
    possible_agents = ["north", "east", "south"]

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.time = self.possible_agents[:], "north", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, each) for each in (0, 0, False, False, {})
        )

    def observe(self, agent):
        return np.array([self.time], "f")

    def step(self, action):
        if self.truncations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.time += 1
        self.rewards = {agent: self.time * 10**place + action for place, agent in enumerate(self.agents)}
        self.truncations = dict.fromkeys(self.agents, self.time == 6)
        self.agent_selection = self.agents[self.time % 3]
        self.add_up(mover)

    def add_up(self, mover):
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()


class Steer(ParallelEnv):
    """One step, in which `left` is best off with the action -0.5 and `right` with 0.5."""

    metadata = {}
    possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {"left": -abs(actions["left"].item() + 0.5), "right": -abs(actions["right"].item() - 0.5)}
        self.agents = []
        seen, ended, cut = (dict.fromkeys(rewards, each) for each in (1, True, False))
        return seen, rewards, ended, cut, {agent: {} for agent in rewards}
