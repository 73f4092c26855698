"""Memory and open files over all of a run's processes, at its usual length and at ten times that. Replay is full."""

import tempfile

import psutil

from lightrl import Callback, Recipe
from lightrl.replay import UniformReplay

RUNS = {
    "cartpole_ppo": (61_000, {"engine.workers": 2}),
    "cartpole_dqn": (20_000, {"algorithm.buffer_size": 10_000}),
    "breakout_ddqn_short": (12_000, {"algorithm.buffer_size": 10_000, "engine.evaluators": 0}),
    "cartpole_impala": (200_000, {"algorithm.replay": UniformReplay(), "engine.workers": 4}),
}


class Census(Callback):
    def __init__(self) -> None:
        self.readings: list[tuple[float, int]] = []

    def on_checkpoint(self, run, path) -> None:
        if path.name.startswith("frames"):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            memory = sum(each.memory_info().rss for each in family)
            self.readings.append((memory / 1e6, sum(each.num_fds() for each in family)))


if __name__ == "__main__":
    for name, (usual, changes) in RUNS.items():
        with tempfile.TemporaryDirectory() as out:
            engine = {"frames": 10 * usual, "out": out, "console": False, "callbacks": [census := Census()]}
            engine |= {"checkpoint_every": usual, "eval_every": usual // 2, "eval_episodes": 2}
            Recipe.load(name).override(changes | {f"engine.{key}": value for key, value in engine.items()}).fit()
        (memory, files), (later, later_files) = census.readings[0], census.readings[-1]
        print(
            f"{name}: {memory:.0f} to {later:.0f} MB ({later / memory - 1:+.1%}); {files} to {later_files} files",
            flush=True,
        )
