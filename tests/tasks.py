"""Small tasks with nested actions, sets, graphs, hidden variables and costs."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, Sequence, Tuple


class OneStep(gym.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.draw(self.np_random)
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        scores = {name: float(each) for name, each in self.score(action).items()}
        return self.shown, sum(scores.values()), True, False, {"metrics": scores}


class Mixed(OneStep):
    """Each part of the action has its own right answer. The tool that would pay most is never allowed."""

    action_space = Dict(tool=Discrete(3, start=1), arm=Tuple([Box(0, 10, (1,)), MultiBinary(2)]))
    observation_space = Dict(cue=Box(-1, 1, (3,)), action_mask=Dict(tool=MultiBinary(3)))

    def draw(self, rng):
        return {"cue": np.float32(rng.choice([-1, 1], 3)), "action_mask": {"tool": np.int8([1, 1, 0])}}

    def score(self, action):
        cue, (reach, grip) = self.shown["cue"], action["arm"]
        assert action["tool"] != 3
        return {
            "tool": action["tool"] == 1 + (cue[0] > 0),
            "reach": 1 - abs(reach[0] - 5 - 3 * cue[1]) / 3,
            "grip": grip.tolist() == [cue[2] > 0, 1],
        }


class Largest(OneStep):
    """Say whether the largest of up to six things is marked."""

    action_space = Discrete(2)
    observation_space = Sequence(Dict(size=Box(0, 1, (1,)), mark=Discrete(2)))

    def draw(self, rng):
        return tuple({"size": np.float32([rng.random()]), "mark": rng.integers(2)} for _ in range(rng.integers(1, 7)))

    def score(self, action):
        return {"right": action == max(self.shown, key=lambda each: each["size"][0])["mark"]}


class Linked(OneStep):
    """Say whether the two marked nodes of a ring are neighbours. Only the edges tell."""

    observation_space = Dict(graph=Graph(Discrete(2), Box(0, 1, (1,))), noise=Box(0, 1, (1,)))

    def __init__(self, continuous=False):
        self.action_space = Dict(say=Box(-1, 1, (1,))) if continuous else Discrete(2)

    def draw(self, rng):
        ring, self.answer = rng.permutation(count := rng.integers(4, 8)), rng.integers(2)
        nodes = np.isin(np.arange(count), ring[[0, 2 - self.answer]]).astype(np.int64)
        graph = GraphInstance(nodes, np.ones((count, 1), np.float32), np.stack([ring, np.roll(ring, 1)], 1))
        return {"graph": graph, "noise": np.float32([rng.random()])}

    def score(self, action):
        return {"right": (action["say"][0] > 0 if isinstance(action, dict) else action) == self.answer}


class Windy(gym.Env):
    """A hidden wind adds to each reward. Every third step has a cost, and `level` is there to be set."""

    observation_space = Dict(seen=Box(-1, 1, (1,)), state=Dict(wind=Box(-1, 1, (1,))))

    def __init__(self, continuous=True, level=0):
        self.action_space, self.level = Box(-1, 1, (1,)) if continuous else Discrete(2), level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.first_level = 0, self.level
        return self.observe(), {"cost": -1}

    def observe(self):
        self.wind = self.np_random.uniform(-1, 1)
        return {"seen": np.float32([self.time / 6]), "state": {"wind": np.float32([self.wind])}}

    def step(self, action):
        reward, self.time = self.wind + 0.1 * float(np.sum(action)), self.time + 1
        info = {"levels": {"both": np.array([self.first_level, self.level])}, "success": True, "name": "gale"}
        info |= {"cost": self.time, "metrics": {"level": self.level}} if self.time % 3 == 0 else {}
        return self.observe(), reward, False, self.time == 6, info

    def set_level(self, level):
        before, self.level = self.level, level
        return before
