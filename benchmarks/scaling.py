"""How collection and learning scale.

python benchmarks/scaling.py workers    # 8 workers against 1, on an environment that waits 5 ms a step
python benchmarks/scaling.py learners   # two DDP learners: their speed, and whether they stay equal
python benchmarks/scaling.py costs      # what a rollout, an update and a broadcast cost the learner's process
python benchmarks/scaling.py devices    # the Atari learner on the CPU, a GPU, and a GPU in mixed precision
"""

import argparse
import pickle
import statistics
import tempfile
import time

import gymnasium as gym
import lightning
import torch

from lightrl import Callback, Engine, Recipe
from lightrl.algorithms import IMPALA, PPO
from lightrl.distributed.weights import CopiedWeights, SharedWeights

QUIET = {"console": False, "eval_every": None, "checkpoint_every": None}


class Waiting(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


class Pace(Callback):
    """Frames a second over the last three quarters of the run, and the time inside the learner's steps."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []
        self.busy: list[float] = []

    def on_train_batch_start(self, trainer, module, batch, index) -> None:
        self.batch, self._began = batch, time.perf_counter()

    def on_train_batch_end(self, trainer, module, *_) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), module.clock.frames))
        self.busy.append(self.marks[-1][0] - self._began)

    def rate(self) -> float:
        (then, before), (now, frames) = self.marks[len(self.marks) // 4], self.marks[-1]
        return (frames - before) / (now - then)

    def learner_seconds_a_frame(self) -> float:
        return statistics.mean(self.busy[len(self.busy) // 4 :]) / self.batch.numel()


def paced(algorithm, env, *callbacks, **settings) -> Pace:
    with tempfile.TemporaryDirectory() as out:
        Engine(out=out, callbacks=[pace := Pace(), *callbacks], **QUIET, **settings).fit(algorithm, env)
    return pace


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"


def workers() -> None:
    pairs = [
        [paced(IMPALA(rollout_steps=32), Waiting, frames=1280 * n, workers=n, num_envs=n).rate() for n in (1, 8)]
        for _ in range(3)
    ]
    one, eight = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    print(f"1 worker {one:,.0f} frames/s, 8 workers {eight:,.0f}: {spread([b / a for a, b in pairs])}; target 7 x")


class Disagreement(lightning.Callback):
    """The largest difference between the learners' weights or normalisers after any batch."""

    largest = 0.0

    def on_train_batch_end(self, trainer, module, *_) -> None:
        own = torch.cat([tensor.flatten().double() for tensor in module.state_dict().values()])
        self.largest = max(self.largest, (module.all_gather(own) - own).abs().max().item())


def learners() -> None:
    def rate(count: int) -> float:
        return paced(PPO(), "CartPole-v1", watch, frames=20_480 * count, learners=count).rate()

    watch = Disagreement()
    ratios = [rate(2) / rate(1) for _ in range(3)]
    print(f"two learners make {spread(ratios)} the frames of one; they differ by at most {watch.largest:g}")


def seconds(work) -> float:
    times = []
    for _ in range(20):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def plain_impala(name: str) -> tuple[IMPALA, object]:
    recipe = Recipe.load(name).override({"algorithm.replay": ()})
    return recipe.algorithm, recipe.env


def costs() -> None:
    for name, num_envs, rollouts in (("cartpole_impala", 16, 200), ("atari_impala_elite", 10, 8)):
        algorithm, env = plain_impala(name)
        frames = num_envs * algorithm.rollout_steps
        pace = paced(algorithm, env, frames=frames * rollouts, workers=0, num_envs=num_envs)
        learning, packed = pace.learner_seconds_a_frame(), pickle.dumps(pace.batch.numpy())
        policy, shared = algorithm.policy, SharedWeights(algorithm.policy)
        figures = {
            "frames in a rollout": frames,
            "bytes a frame": len(packed) / frames,
            "one actor, frames/s": 1 / (1 / pace.rate() - learning),
            "receiving a rollout from shared memory, ms": 1e3 * seconds(pace.batch.clone),
            "receiving one as bytes, ms": 1e3 * seconds(lambda packed=packed: pickle.loads(packed)),
            "learning from one, ms": 1e3 * learning * frames,
            "weights, kB": len(pickle.dumps(CopiedWeights(policy, 0))) / 1e3,
            "publishing them to shared memory, ms": 1e3 * seconds(lambda s=shared, p=policy: s.publish(p, 0)),
            "copying them for Ray, ms": 1e3 * seconds(lambda p=policy: pickle.dumps(CopiedWeights(p, 0))),
        }
        print(name, *(f"  {label}: {value:,.2f}" for label, value in figures.items()), sep="\n", flush=True)


def devices() -> None:
    rates = {}
    for accelerator, precision in (("cpu", "32-true"), ("gpu", "32-true"), ("gpu", "bf16-mixed")):
        settings = {"accelerator": accelerator, "precision": precision, "worker_devices": ["cpu"]}
        pace = paced(*plain_impala("atari_impala_elite"), frames=8000, workers=0, num_envs=10, **settings)
        rates[accelerator, precision] = rate = 1 / pace.learner_seconds_a_frame()
        print(f"{accelerator}, {precision}: learns from {rate:,.0f} frames/s, {rate / rates['cpu', '32-true']:.1f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["workers", "learners", "costs", "devices"])
    torch.set_num_threads(1)
    globals()[parser.parse_args().which]()
