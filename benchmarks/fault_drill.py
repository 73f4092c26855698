"""SIGKILLs runs at random moments, and checks that nothing is lost or left behind. Linux only.

Each run is started again with resume="auto" until it finishes. Trainers are forked, to save the imports.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch._dynamo

from lightrl import Data, Engine
from lightrl.algorithms import A3C, CMAES, DQN, IMPALA, PPO, SAC, VAE
from lightrl.storage.metrics_file import read_rows

SMALL = {"hidden": (32,), "batch_size": 32, "warmup_frames": 200, "updates_per_frame": 0.125}
RUNS = {
    "ppo": (PPO(core="lstm", rollout_steps=16, epochs=2), "CartPole-v1", {"frames": 12_000}),
    "dqn": (DQN(**SMALL, prioritized=True), "CartPole-v1", {"frames": 6000, "num_envs": 4}),
    "sac": (SAC(**SMALL), "Pendulum-v1", {"frames": 4000, "num_envs": 4}),
    "impala": (IMPALA(replay="elite"), "CartPole-v1", {"frames": 20_000, "workers": 0}),
    "cmaes": (CMAES(), "CartPole-v1", {"frames": 40_000}),
    "vae": (VAE(hidden=(64,)), Data("lightrl/Catch-v0", frames=500), {"frames": 60_000}),
    "ppo on workers": (PPO(rollout_steps=16, epochs=2), "CartPole-v1", {"frames": 24_000, "workers": 2}),
    "impala on workers": (IMPALA(replay="uniform"), "CartPole-v1", {"frames": 60_000}),
    "a3c": (A3C(), "CartPole-v1", {"frames": 150_000}),
    "cmaes on workers": (CMAES(), "CartPole-v1", {"frames": 80_000, "workers": 2}),
}
REPEATABLE = set(RUNS) - {"impala on workers", "a3c"}
# A run, whom to kill in it, and how often.
FULL = [(name, "main", 8) for name in list(RUNS)[:6]] + [(name, "main", 3) for name in list(RUNS)[6:]]
FULL += [(name, "worker", 10) for name in list(RUNS)[6:]]
QUICK = [("dqn", "main", 4), ("impala on workers", "worker", 2), ("impala on workers", "main", 1)]


def launch(name: str, out: Path) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.dup2(os.open(f"{out}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
        algorithm, env, settings = RUNS[name]
        quiet = {"console": False, "eval_every": settings["frames"], "eval_episodes": 1, "max_restarts": 20}
        Engine(out=out, checkpoint_every=settings["frames"] // 40, **quiet, **settings).fit(
            algorithm, env, resume="auto"
        )
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def session(leader: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def workers_of(leader: int) -> list[int]:
    """The fork server's children."""
    with suppress(psutil.Error):
        return [worker.pid for child in psutil.Process(leader).children() for worker in child.children()]
    return []


def wait_until(condition, seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.001)


def has_ended(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def bury(pid: int, out: Path, *, killed: bool) -> None:
    wait_until(lambda: has_ended(pid), 600, f"{out.name} to finish")
    if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) not in (0, -signal.SIGKILL * killed):
        sys.exit(f"{out.name} ended with {status}:\n{Path(f'{out}.log').read_text()}")
    wait_until(lambda: not session(pid), 30, f"the processes of {out.name} to go")


def is_saving(out: Path) -> bool:
    return any(out.glob("checkpoints/.*.draft"))


def await_moment(pid: int, out: Path, rng: random.Random, *, with_workers: bool, in_a_save: bool) -> bool:
    """False if the run finished first."""
    if with_workers:
        wait_until(lambda: has_ended(pid) or workers_of(pid), 120, "workers")
    time.sleep(rng.uniform(0.02, 0.5))
    if in_a_save:
        wait_until(lambda: has_ended(pid) or is_saving(out), 120, "a save")
    return not has_ended(pid)


def drill(name: str, victim: str, kills: int, out: Path, rng: random.Random, counts: Counter) -> int:
    """Returns how many kills it had time for."""
    pid, done, with_workers = launch(name, out), 0, list(RUNS).index(name) >= 6
    while done < kills and await_moment(pid, out, rng, with_workers=with_workers, in_a_save=done % 3 == 0):
        if victim == "main":
            os.kill(pid, signal.SIGKILL)
            bury(pid, out, killed=True)
            counts["of those, in the middle of a save"] += is_saving(out)
            pid = launch(name, out)
        else:
            try:
                os.kill(rng.choice(workers_of(pid)), signal.SIGKILL)
            except (IndexError, ProcessLookupError):
                continue
        done += 1
    bury(pid, out, killed=False)
    counts[f"kills of a {victim} process"] += done
    return done


def outcome(out: Path) -> tuple[list, list]:
    weights = torch.load(out / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    rows = [{key: cell for key, cell in row.items() if "second" not in key} for row in read_rows(out / "metrics.csv")]
    return [tensor.tolist() for tensor in weights.values()], rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="7 kills, not 100")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    rng, counts, shared_before = random.Random(args.seed), Counter(), set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as scratch:
        for name, victim, kills in QUICK if args.quick else FULL:
            if compared := victim == "main" and name in REPEATABLE:
                drill(name, victim, 0, unbroken := Path(scratch, name), rng, counts)
            while kills:
                out = Path(scratch, f"{name} {counts['runs finished']}")
                kills -= drill(name, victim, kills, out, rng, counts)
                frames = [row["frames"] for row in outcome(out)[1]]
                if frames != sorted(set(frames)) or frames[-1] < RUNS[name][2]["frames"]:
                    sys.exit(f"{out.name} has a doubled or missing row: {frames}")
                if compared and outcome(out) != outcome(unbroken):
                    sys.exit(f"{out.name} ended with other weights or metrics than the unbroken run.")
                counts.update({"runs finished": 1, "of those, identical to an unbroken run": compared})
            print(f"{name}, {victim} killed: passed", flush=True)
    # Other tests may be using shared memory beside the quick drill.
    if not args.quick and (left := set(os.listdir("/dev/shm")) - shared_before):
        sys.exit(f"Shared memory was left behind: {left}")
    print(*(f"{count} {what}" for what, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
