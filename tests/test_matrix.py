"""Features multiply: each method trains with each feature, and three methods with each pair, unless that is unsound.

A feature that starts processes or a compiler has a file of its own, which goes through the methods too.
"""

from itertools import combinations
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode
from helpers import SMALL, is_continuous

from lightrl import Env, UsageError, load_policy
from lightrl.algorithms import DQN, PPO, SAC


class Task(gym.Env):
    """Five steps towards a goal. It has all that any feature needs."""

    def __init__(self, continuous=False, masked=False):
        self.observation_space = Dict(
            {key: Box(-9, 9, (1,)) for key in ("achieved_goal", "desired_goal", "observation")}
        )
        self.continuous, self.masked = continuous, masked
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3)

    def see(self):
        seen = {"achieved_goal": self.place, "desired_goal": self.goal, "observation": np.float32([self.time])}
        return seen, {"cost": 1.0} | ({"action_mask": np.int8([1, 0, 1])} if self.masked else {})

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-1, 1, (2, 1)).astype("f"), 0
        return self.see()

    def step(self, action):
        assert not (self.masked and action == 1)
        self.place, self.time = self.place + np.float32(action if self.continuous else action - 1), self.time + 1
        seen, info = self.see()
        return seen, float(self.compute_reward(self.place, self.goal, info)), False, self.time == 5, info


def next_step_vector(num_envs, **arguments):
    return gym.vector.SyncVectorEnv([lambda: Task(**arguments)] * num_envs, autoreset_mode=AutoresetMode.NEXT_STEP)


class Feature(NamedTuple):
    algorithm: dict = {}
    env: dict = {}
    engine: dict = {}


FEATURES = {
    "lstm": Feature({"core": "lstm"}),
    "transformer": Feature({"core": "transformer"}),
    "frame_stack": Feature({"frame_stack": 2}),
    "time_aware": Feature({"time_aware": True}),
    "simba": Feature({"encoder": "simba"}),
    "raw": Feature({"normalize_observations": False, "normalize_rewards": False}),
    "running_return": Feature({"normalize_rewards": True}),
    "rnd": Feature({"exploration": "rnd"}),
    "correlated_noise": Feature({"exploration": "correlated_noise"}, {"continuous": True}),
    "info_keys": Feature({"info_keys": "cost"}),
    "privileged_keys": Feature({"privileged_keys": "observation"}),
    "prioritized": Feature({"prioritized": True}),
    "hindsight": Feature({"hindsight": True}),
    "demonstrations": Feature({"demonstrations": "logs.npz"}),
    "rmsprop": Feature({"optimizer": "rmsprop"}),
    "masks": Feature(env={"masked": True, "continuous": False}),
    "next_step_reset": Feature(env={"source": next_step_vector}),
    "bf16": Feature(engine={"precision": "bf16-mixed"}),
    "plain_torch": Feature(engine={"fast_paths": False}),
}


def applies(method, names):
    """Whether the method has those settings and takes such actions, and no two features set the same thing."""
    features, kinds = [FEATURES[name] for name in names], method.capabilities.actions
    settings, arguments = ([each for feature in features for each in feature[part]] for part in (0, 1))
    actions = [feature.env["continuous"] for feature in features if "continuous" in feature.env]
    return (
        set(settings) <= method().settings.keys()
        and len({*settings, *arguments}) == len(settings) + len(arguments)
        and not any(kinds == ("discrete" if continuous else "bounded") for continuous in actions)
    )


CASES = [(method, (name,)) for method in SMALL for name in FEATURES]
CASES += [(method, pair) for method in (PPO, DQN, SAC) for pair in combinations(sorted(FEATURES), 2)]


def save_logs(**arguments):
    env, steps = Task(**arguments), []
    for seed in range(4):
        seen, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            reached, reward, _, is_over, _ = env.step(action := np.float32([0.5]) if env.continuous else 2)
            step = {f"observations/{key}": seen[key] for key in seen} | {"actions": action, "rewards": reward}
            step |= {f"next_observations/{key}": reached[key] for key in seen} | {
                "terminals": False,
                "timeouts": is_over,
            }
            steps.append(step | ({"action_mask": np.int8([1, 0, 1])} if env.masked else {}))
            seen = reached
    np.savez("logs.npz", **{key: [step[key] for step in steps] for key in steps[0]})


@pytest.mark.parametrize(
    ("method", "names"),
    [pytest.param(*case, id="-".join([case[0].__name__, *case[1]])) for case in CASES if applies(*case)],
)
def test_it_trains_or_is_refused_as_unsound(engine, tmp_path, monkeypatch, method, names):
    monkeypatch.chdir(tmp_path)
    settings, arguments, of_engine = SMALL[method] | {"hidden": (8,), "core_size": 8}, {}, {}
    arguments["continuous"] = is_continuous(method)
    for feature in map(FEATURES.get, names):
        settings, arguments, of_engine = (
            settings | feature.algorithm,
            arguments | feature.env,
            of_engine | feature.engine,
        )
    source = arguments.pop("source", Task)
    if "demonstrations" in names:
        save_logs(**arguments)
    if "hindsight" in names and settings.get("core", method().core) is not None:  # the one pair that is unsound
        with pytest.raises(UsageError, match="belong to the real goal"):
            method(**settings)
        return

    trainer, algorithm = (
        engine(72, num_envs=2, workers=0, eval_every=72, eval_episodes=1, **of_engine),
        method(**settings),
    )
    summary = trainer.fit(algorithm, Env(source, **arguments))
    assert summary["updates"] and np.isfinite(summary["evaluation"]["return_mean"])
    seen, info = Task(**arguments).reset(seed=0)
    stored = load_policy(trainer.out, trust=True)
    action, again = (each.act(seen, action_mask=info.get("action_mask")) for each in (algorithm.policy, stored))
    assert np.array_equal(action, again) and all(each.isfinite().all() for each in algorithm.parameters())
