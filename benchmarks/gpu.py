"""Learning and speed on a GPU, eager and as CUDA graphs, beside the CPU's. It fails if the GPU learns less."""

import sys
import tempfile

from lightrl import Recipe

ENOUGH = {"cartpole_ppo": 400, "cartpole_dqn": 400, "pendulum_td3": -300, "pendulum_sac": -300}
WAYS = {"cpu": ("cpu", False), "gpu": ("gpu", False), "gpu, as graphs": ("gpu", True)}

if __name__ == "__main__":
    short = []
    print("| recipe | where | best return | frames/s | share in updates |\n|---|---|---|---|---|")
    for name, enough in ENOUGH.items():
        for way, (accelerator, compiled) in WAYS.items():
            with tempfile.TemporaryDirectory() as out:
                changes = {"accelerator": accelerator, "compile": compiled, "out": out, "console": False}
                changes = {f"engine.{key}": value for key, value in (changes | {"worker_devices": "cpu"}).items()}
                summary = Recipe.load(name).override(changes).fit()
            rate, share = summary["frames"] / summary["seconds"], summary["share_of_seconds"]["updates"]
            print(f"| {name} | {way} | {summary['best_return']:.0f} | {rate:,.0f} | {share:.0%} |", flush=True)
            if summary["best_return"] < enough:
                short.append(f"{name} on {way}")
    sys.exit(f"These learned too little: {'; '.join(short)}." if short else 0)
