"""Replay and the actor-sharer-learner. Run nothing else meanwhile.

python benchmarks/replay.py size    # a million Atari transitions: memory, and sampling time beside that at 100k
python benchmarks/replay.py pacing  # samples a frame, with a slowed actor and with a slowed learner
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import psutil
import torch

from lightrl import Callback, Engine, Env
from lightrl.algorithms import DDQN
from lightrl.collect.collector import ArrayCollector
from lightrl.collect.source import Setup
from lightrl.replay import ReplayBuffer
from lightrl.runtime.clock import Clock


def sampling_seconds(replay: ReplayBuffer) -> float:
    started = time.process_time()
    for _ in range(200):
        replay.sample(32)
    return (time.process_time() - started) / 200


def size() -> None:
    """Rollouts of random play are added over and over. Each pass begins new games, as the first did."""
    env, cpu = Env("atari:Breakout"), torch.device("cpu")
    setup = Setup(env, 4, 0, False, (cpu,), 0, Clock(), 1)
    agents = {frames: DDQN(frame_stack=4, n_step=1, buffer_size=frames) for frames in (100_000, 1_000_000)}
    for agent in agents.values():
        agent.ensure_built(env.make(1).spaces)
        agent.begin_run(setup)
    collector = ArrayCollector(agent.policy, agent.rollout_plan(), setup.placements()[0])
    rollouts = [collector.rollout() for _ in range(100)]
    for frames, agent in agents.items():
        before = psutil.Process().memory_info().rss
        for index in range(frames * 5 // 4 // rollouts[0].numel()):  # past wrapping round
            agent.replay.add(rollouts[index % len(rollouts)])
        used = psutil.Process().memory_info().rss - before
        print(f"{len(agent.replay):,} transitions take {used / 1e9:.2f} GB; whole stacks, {frames * 28_224 / 1e9:.1f}")
    pairs = [[sampling_seconds(agent.replay) for agent in agents.values()] for _ in range(5)]
    ratios = sorted(large / small for small, large in pairs)
    spread = f"{statistics.median(ratios):.2f} x the time at 100k ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"a sample of 32 from 1M takes {statistics.median(p[1] for p in pairs) * 1e6:.0f} us, {spread}")


class Counted(gym.Wrapper):
    """Writes a byte a step, so that frames are counted where they are made and not where they arrive."""

    def __init__(self, tally: str, pause: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.tally, self.pause = tally, pause

    def step(self, action):
        time.sleep(self.pause)
        with open(self.tally, "ab") as file:
            file.write(b".")
        return self.env.step(action)


class Slowed(DDQN):
    def __init__(self, *, pause: float, **settings) -> None:
        super().__init__(**settings)
        self.pause = pause

    def learn(self, batch) -> None:
        time.sleep(self.pause)
        super().learn(batch)


class Ratios(Callback):
    def __init__(self, tally: Path) -> None:
        self.tally, self.seen = tally, []

    def on_metrics(self, run, row) -> None:
        if run.clock.progress > 0.5:
            frames = self.tally.stat().st_size - run.algorithm.warmup_frames
            self.seen.append(run.clock.updates * run.algorithm.batch_size / frames)


def pacing() -> None:
    for slowed, actor, learner in (("actor", 0.002, 0.0), ("learner", 0.0, 0.01)):
        for ratio in (8 / 32, None):
            with tempfile.TemporaryDirectory() as scratch:
                ratios = Ratios(Path(scratch, "tally"))
                quiet = {"console": False, "eval_every": None, "checkpoint_every": None, "out": Path(scratch, "run")}
                engine = Engine(frames=8000, num_envs=8, workers=1, asynchronous=True, callbacks=[ratios], **quiet)
                algorithm = Slowed(pause=learner, batch_size=32, updates_per_frame=ratio, rollout_steps=4)
                engine.fit(algorithm, Env(Counted, tally=str(ratios.tally), pause=actor))
            seen = f"{min(ratios.seen):.2f} to {max(ratios.seen):.2f} samples a frame over the second half"
            print(f"slowed {slowed}, {'set to 8' if ratio else 'no feedback'}: {seen}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["size", "pacing"])
    torch.set_num_threads(1)
    {"size": size, "pacing": pacing}[parser.parse_args().which]()
