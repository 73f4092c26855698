"""Whether a search's winner beats the defaults on ten seeds that the search never saw. A second call goes on.

python benchmarks/searching.py --out runs/searching
"""

import argparse
import json
import statistics
from pathlib import Path

from lightrl import Engine, Recipe
from lightrl.algorithms import METHODS
from lightrl.experiments import search, sweep
from lightrl.experiments.statistics import verdicts

PAIRS = [
    ("ppo", "Pendulum-v1", 24_000),
    ("a2c", "InvertedPendulum-v5", 16_000),
    ("dqn", "CartPole-v1", 6000),
    ("ppo", "CartPole-v1", 20_000),  # which the defaults solve
    ("pqn", "CartPole-v1", 12_000),
    ("ppo", "InvertedDoublePendulum-v5", 8000),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    root = parser.parse_args().out
    print(
        "| method | task | frames | the search says | on its test | on seeds 0 to 9 | there it is |\n"
        + "|---" * 7
        + "|"
    )
    for method, task, frames in PAIRS:
        engine = Engine(frames=frames, eval_every=frames // 4, eval_episodes=8, checkpoint_every=None)
        given, out = Recipe(METHODS[method](), task, engine), root / f"{method}-{task}"
        search(given, out=out / "search", trials=36, console=False)
        found = json.loads((out / "search/search.json").read_text())
        cells = [
            found["verdict"],
            "{:.4g} against {:.4g}".format(*(statistics.mean(found[k]) for k in ("winner", "given"))),
        ]
        if found["best"] == "given":
            cells += ["the defaults are returned", ""]
        else:
            runs = sweep({"best": out / "search/best.py", "given": given}, out=out / "fresh", seeds=10, console=False)
            fresh = [[run["score"] for run in some] for some in (runs[:10], runs[10:])]
            cells += ["{:.4g} against {:.4g}".format(*map(statistics.mean, fresh)), *verdicts(fresh, [(0, 1)])]
        print(f"| {method} | {task} | {frames:,} |", " | ".join(cells), "|", flush=True)
