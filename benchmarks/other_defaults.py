"""Untouched defaults that defaults.py leaves out, on classic tasks. A second call does only what is missing.

python benchmarks/other_defaults.py --out runs/others
"""

import argparse
from pathlib import Path

from defaults import own_scores

RUNS = [
    ("sac", "CartPole-v1", 20_000),
    ("sac", "Acrobot-v1", 30_000),
    ("c51", "CartPole-v1", 40_000),
    ("rainbow", "CartPole-v1", 30_000),
    ("qrdqn", "Acrobot-v1", 100_000),
    ("pqn", "CartPole-v1", 200_000),
    ("pqn", "Acrobot-v1", 200_000),
    ("sac", "Pendulum-v1", 5000),
    ("tqc", "Pendulum-v1", 5000),
    ("crossq", "Pendulum-v1", 5000),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    print("| method | task | frames | score on each seed |\n" + "|---" * 4 + "|")
    for method, task, frames in RUNS:
        scores = own_scores(method, task, frames, args.seeds, args.jobs, args.out / f"{method}-{task}")
        print(
            f"| {method} | {task} | {frames // 1000}k |", ", ".join(f"{each:.0f}" for each in scores), "|", flush=True
        )
