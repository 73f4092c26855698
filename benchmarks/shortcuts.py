"""What each shortcut buys alone: an eager run's speed with all of them, over its speed without that one.

Run nothing else meanwhile. Each figure is the median of pairs of short runs, taken in turn.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from unittest.mock import patch

from torch import nn

from lightrl import Callback, Engine
from lightrl.algorithms import DQN, PPO, SAC
from lightrl.fast import classic, networks, onednn, updates

WORK = {
    "ppo": (lambda: PPO(epochs=4), "CartPole-v1", 8, 10_240),
    "dqn": (lambda: DQN(hidden=(64, 64), warmup_frames=64, updates_per_frame=0.25), "CartPole-v1", 8, 1600),
    "short-dqn": (lambda: DQN(hidden=(64, 64), batch_size=64, rollout_steps=4, warmup_frames=64), "Acrobot-v1", 1, 400),
    "drqn": (lambda: DQN(core="lstm", warmup_frames=64), "CartPole-v1", 8, 960),
    "sac": (lambda: SAC(warmup_frames=8), "Pendulum-v1", 1, 64),
}


def without_calls_of(*kinds):
    return patch.dict(networks._SHORTCUTS, dict.fromkeys(kinds, lambda *_, **__: None))


SHORTCUTS = {
    "oneDNN products": (lambda: patch.object(onednn, "MKL_IS_SLOW", False), "sac"),
    "the NumPy policy": (lambda: patch("lightrl.collect.actor.numpy_policy_of", lambda *_: None), "ppo"),
    "CartPole as arrays": (lambda: patch.object(classic, "_FEWEST_WORTH_ARRAYS", 10**9), "ppo"),
    "Adam's kernel": (lambda: patch.object(updates, "_adams_work", lambda _: None), "dqn"),
    "the norm in NumPy": (lambda: patch.object(updates, "norm_on_host", lambda _: None), "dqn"),
    "unchecked batches": (lambda: patch("lightrl.fast.batches.switch", Off), "short-dqn"),
    "single LSTM steps": (lambda: without_calls_of(nn.LSTM), "drqn"),
}


class Off:
    is_on = is_unobserved = staticmethod(lambda: False)


class Timer(Callback):
    def on_start(self, run):
        self.marks = []

    def on_rollout(self, run, batch):
        self.marks.append(time.perf_counter())


def seconds(work, context):
    make, env, num_envs, frames = WORK[work]
    settings = {"eval_every": None, "checkpoint_every": None, "log_every": frames, "console": False, "compile": False}
    with context, tempfile.TemporaryDirectory() as out:
        Engine(frames=frames, num_envs=num_envs, out=out, callbacks=[timer := Timer()], **settings).fit(make(), env)
    return statistics.median(later - earlier for earlier, later in zip(timer.marks[2:], timer.marks[3:], strict=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    pairs = parser.parse_args().pairs
    print("| shortcut | speed with it, over speed without |\n|---|---|")
    for name, (without, works) in SHORTCUTS.items():
        cells = []
        for work in works.split():
            ratios = [seconds(work, without()) / seconds(work, nullcontext()) for _ in range(pairs)]
            cells.append(f"{work} {statistics.median(ratios):.2f} x")
        print(f"| {name} | {', '.join(cells)} |", flush=True)
