"""A limit on every library: the environments alone, stepped at random."""

import gymnasium as gym
from log import Log
from work import Work


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    env = gym.make(work.env, disable_env_checker=True)
    env.reset(seed=seed)
    actions = [env.action_space.sample() for _ in range(1000)]
    for frames in range(0, work.frames, len(actions)):
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        log.collected(frames)
    return log.conclude()
