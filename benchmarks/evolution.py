"""Evolution strategies beside their peers.

python benchmarks/evolution.py rosenbrock   # evaluations to reach 1e-8, against the cmaes package alone
python benchmarks/evolution.py population   # frames/s in scoring 64 candidates, against one at a time
"""

import argparse
import statistics
import tempfile
import time

import cmaes
import numpy as np
import torch

from lightrl import Engine, Env
from lightrl.algorithms import CEM, CMAES
from lightrl.collect.scoring import EpisodeScorer, Generation
from lightrl.policies.population import evolved

TARGET = 1e-8


def rosenbrock(x: np.ndarray) -> float:
    return float(np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))


def alone(seed: int) -> tuple[int, float]:
    search, count, best = cmaes.CMA(np.zeros(10), 0.5, seed=seed), 0, np.inf
    while best > TARGET and not search.should_stop():
        told = [(x, rosenbrock(x)) for x in (search.ask() for _ in range(search.population_size))]
        search.tell(told)
        count, best = count + len(told), min(best, *(cost for _, cost in told))
    return count, best


def on_the_engine(seed: int) -> tuple[int, float]:
    algorithm = CMAES(start=np.zeros(10), sigma=0.5, target_cost=TARGET)
    with tempfile.TemporaryDirectory() as out:
        return Engine(seed=seed, out=out, console=False).fit(algorithm, rosenbrock)[
            "frames"
        ], algorithm.best_cost.item()


def compare_on_rosenbrock() -> None:
    for name, minimise in (("cmaes alone", alone), ("lightrl", on_the_engine)):
        counts, costs = zip(*map(minimise, range(5)), strict=True)
        print(f"{name}: median {statistics.median(counts)} of {counts}; costs {', '.join(f'{c:.1e}' for c in costs)}")


def one_at_a_time(policy, env, candidates: np.ndarray) -> int:
    frames = 0
    for candidate in torch.tensor(candidates, dtype=torch.float32):
        torch.nn.utils.vector_to_parameters(candidate, evolved(policy).values())
        policy.reset()
        (observation, _), reward, done = env.reset(seed=0), 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation, reward))
            frames, done = frames + 1, terminated or truncated
    return frames


def bare_loop(policy, env, candidates: np.ndarray) -> int:
    """The least that a loop in torch could do: no normaliser, no checks, and only for a feed-forward policy."""
    frames, discrete = 0, not policy.spaces.actions.continuous
    for candidate in torch.tensor(candidates, dtype=torch.float32):
        torch.nn.utils.vector_to_parameters(candidate, evolved(policy).values())
        (observation, _), done = env.reset(seed=0), False
        with torch.inference_mode():
            while not done:
                output = policy.head(torch.as_tensor(observation, dtype=torch.float32).flatten())
                observation, _, terminated, truncated, _ = env.step(
                    int(output.argmax()) if discrete else output.numpy()
                )
                frames, done = frames + 1, terminated or truncated
    return frames


def rate(work, *given) -> float:
    started = time.perf_counter()
    return work(*given) / (time.perf_counter() - started)


def compare_scoring(name: str, **settings) -> None:
    """Candidates are drawn around a briefly trained mean, so that episodes are as long as in a real run."""
    algorithm, env = CEM(population=64, hidden=(64, 64), **settings), Env(name)
    with tempfile.TemporaryDirectory() as out:
        Engine(frames=60_000, out=out, console=False, eval_every=None).fit(algorithm, env)
    policy, candidates = algorithm.policy, algorithm.ask()
    job, single = EpisodeScorer(policy, env, range(64), 1, 30_000, torch.device("cpu"), None), env.make_one()
    order = Generation(candidates, 0, {key: each.numpy() for key, each in policy.trunk.scaler.state_dict().items()})
    loops = {"policy.act": one_at_a_time} | ({} if algorithm.core else {"a bare torch loop": bare_loop})
    batched, ratios = [], {loop: [] for loop in loops}
    for _ in range(3):
        batched.append(rate(lambda: int(job.work(order)[0]["frames"].sum())))
        for loop, work in loops.items():
            ratios[loop].append(batched[-1] / rate(work, policy, single, candidates))
    against = (f"{statistics.median(r):.1f} x ({min(r):.1f} to {max(r):.1f}) {loop}" for loop, r in ratios.items())
    print(f"{name} {settings or ''}: {statistics.median(batched):,.0f} frames/s; {'; '.join(against)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["rosenbrock", "population"])
    torch.set_num_threads(1)
    if parser.parse_args().which == "rosenbrock":
        compare_on_rosenbrock()
    else:
        compare_scoring("CartPole-v1")
        compare_scoring("Pendulum-v1")
        compare_scoring("lightrl/Harlow1D-v0", core="lstm")
