"""Learning from data that it records itself, and the cost of loading and of an update.

python benchmarks/offline.py scores --out runs/offline
python benchmarks/offline.py demonstrations --out runs/offline
python benchmarks/offline.py loading --out runs/offline
python benchmarks/offline.py speed --out runs/offline --d3rlpy PYTHON   # of an environment that has d3rlpy
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from lightrl import Callback, Dataset, Engine, Recipe
from lightrl.algorithms import BC, IQL, SAC, TD3BC
from lightrl.cli import main as lightrl
from lightrl.replay.logged import LoggedReplay

QUIET = {"console": False, "checkpoint_every": None, "threads": 1}
SMALL = {"hidden": (64, 64), "batch_size": 128}
SEEDS = range(3)
PEER = """
import sys, time, d3rlpy, numpy as np, torch
torch.set_num_threads(1)
data = np.load(sys.argv[1])
keys = "observations", "actions", "rewards", "terminals", "timeouts"
steps = d3rlpy.dataset.MDPDataset(*(data[key] for key in keys))
(iql := d3rlpy.algos.IQLConfig(batch_size=256).create()).build_with_dataset(steps)
for updates in (50, 500):
    started = time.perf_counter()
    for _ in range(updates):
        iql.update(steps.sample_transition_batch(256))
print(updates / (time.perf_counter() - started))
"""


def recorded(out: Path, recipe: str, episodes: int, *, is_expert: bool = True) -> Path:
    """By the recipe's agent, or by its untrained networks, sampling."""
    run = out / (recipe + "-untrained" * (not is_expert))
    if not (file := run.with_suffix(".npz")).exists():
        changes = {"engine.out": run, "engine.eval_every": None} | {f"engine.{k}": v for k, v in QUIET.items()}
        Recipe.load(recipe).override(changes | ({} if is_expert else {"engine.frames": 1})).fit(resume="auto")
        lightrl(["record", str(run), "--episodes", str(episodes), "--out", str(file), *["--sample"] * (not is_expert)])
    return file


def score(algorithm, data: Path, seed: int, updates: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        frames = updates * algorithm.batch_size
        engine = Engine(frames=frames, seed=seed, out=out, eval_every=frames, eval_episodes=100, **QUIET)
        return engine.fit(algorithm, data)["evaluation"]["return_mean"]


def scores(out: Path, _: str) -> None:
    sets = {
        recorded(out, "cartpole_ppo", 20): {BC: 1500, IQL: 1500},
        recorded(out, "pendulum_sac", 100): {BC: 3000, IQL: 3000},
        recorded(out, "pendulum_sac", 100, is_expert=False): {BC: 1500, IQL: 8000, TD3BC: 8000},
    }
    for data, methods in sets.items():
        for method, updates in methods.items():
            found = ", ".join(f"{score(method(**SMALL), data, seed, updates):.0f}" for seed in SEEDS)
            mean = np.load(data)["reward"].sum(1).mean()
            print(f"| {data.stem} | {mean:.0f} | {method.__name__} | {updates:,} | {found} |", flush=True)


class UntilSolved(Callback):
    def on_evaluation(self, run, results) -> None:
        if results["return_mean"] >= 90:
            run.stop()


def demonstrations(out: Path, _: str) -> None:
    """Plain SAC, with white noise, is given twice the frames that the slowest seed with demonstrations took."""
    data, recipe, frames = (
        recorded(out, "mountaincar_continuous_sac", 10),
        Recipe.load("mountaincar_continuous_sac"),
        20_000,
    )
    for shown in (str(data), None):
        runs = []
        for seed in SEEDS:
            agent = SAC(
                **recipe.algorithm._given | {"exploration": None, "warmup_frames": 500, "demonstrations": shown}
            )
            with tempfile.TemporaryDirectory() as scratch:
                own = {"frames": frames, "seed": seed, "out": scratch, "eval_every": 2000, "eval_episodes": 5}
                runs.append(Engine(**own, num_envs=4, callbacks=[UntilSolved()], **QUIET).fit(agent, recipe.env))
        print(shown, [(run["frames"], round(run["evaluation"]["return_mean"])) for run in runs], flush=True)
        frames = 2 * max(run["frames"] for run in runs)


def noise(out: Path, count: int) -> Path:
    """Of HalfCheetah's sizes."""
    rng, file = np.random.default_rng(0), out / f"noise-{count}.npz"
    arrays = {"observations": rng.standard_normal((count, 17), "f"), "actions": rng.random((count, 6), "f") * 2 - 1}
    flags = {"terminals": np.zeros(count, bool), "timeouts": np.arange(count) % 1000 == 999}
    np.savez(file, **arrays, **flags, rewards=rng.random(count, "f"))
    return file


def loading(out: Path, _: str) -> None:
    file, process = noise(out, 10**6), psutil.Process()
    before, started = process.memory_info().rss, time.perf_counter()
    (agent := BC()).ensure_built((dataset := Dataset(file)).spaces)
    logged = LoggedReplay(dataset, agent.policy, agent.sample_plan)
    held = (process.memory_info().rss - before) / file.stat().st_size
    print(f"{len(logged):,} steps in {time.perf_counter() - started:.1f} s, holding {held:.2f} x the file's size")


class Pace(Callback):
    def on_start(self, run) -> None:
        self.marks = []

    def on_train_batch_end(self, trainer, module, *_) -> None:
        self.marks.append((module.clock.updates, time.perf_counter()))


def speed(out: Path, python: str) -> None:
    file = noise(out, 100_000)
    for _ in range(3):
        rates = []
        for compiled in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                own = {"frames": 256 * 560, "out": scratch, "eval_every": None, "log_every": 256 * 100}
                Engine(**own, compile=compiled, callbacks=[pace := Pace()], **QUIET).fit(IQL(), file)
            rates.append(np.divide(*np.subtract(pace.marks[-1], pace.marks[3])))
        peer = float(subprocess.check_output([python, "-c", PEER, file], text=True).split()[-1])
        print(f"updates a second: eager {rates[0]:.0f}, compiled {rates[1]:.0f}, d3rlpy {peer:.0f}", flush=True)


if __name__ == "__main__":
    jobs = {each.__name__: each for each in (scores, demonstrations, loading, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    jobs[args.job](args.out, args.d3rlpy)
