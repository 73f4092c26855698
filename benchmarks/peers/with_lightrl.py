"""lightrl's side: a whole Engine, with its console, metrics and last checkpoint."""

import os
import tempfile
from functools import partial

import gymnasium as gym
from log import Log
from pendulums import Pendulums
from work import BUFFER_SIZE, CORE_SIZE, PPO_EPOCHS, Work

from lightrl import Callback, Engine, Env, Linear
from lightrl.algorithms import DQN, PPO, SAC, TD3
from lightrl.exploration import EpsilonGreedy


class Collecting(PPO):
    def update(self, batch) -> None:
        pass


def make(work: Work):
    if work.is_race:
        return {"ppo": PPO, "dqn": DQN, "sac": SAC}[work.method]()
    shared = {"lr": work.lr, "hidden": work.hidden, "rollout_steps": work.rollout_steps}
    is_beside_rejax = "rejax" in work.peers
    shared["normalize_observations"] = is_beside_rejax
    shared["normalize_rewards"] = work.method == "lstm" or (is_beside_rejax and work.method == "ppo")
    if work.method == "collect":
        return Collecting(**shared)
    shared["batch_size"] = work.batch_size
    if work.method in ("tensors", "ppo", "lstm"):
        shared |= {"gae_lambda": 0.95, "bounds_cost": 0}  # as the peers have them
    if work.method == "tensors":  # rsl_rl's defaults, but for our own scaling of rewards
        robotics = {"epochs": 5, "desired_kl": 0.01, "entropy_cost": 0.01, "value_cost": 1.0, "value_clip": 0.2}
        robotics |= {"normalize_observations": True, "normalize_rewards": True, "max_grad_norm": 1.0}
        return PPO(activation="elu", initial_std=1.0, **shared | robotics)
    if work.method in ("ppo", "lstm"):
        core = {"core": "lstm", "core_size": CORE_SIZE, "core_inputs": ()} if work.method == "lstm" else {}
        return PPO(epochs=PPO_EPOCHS, entropy_cost=0.01, optimizer_eps=1e-5, **core, **shared)
    shared |= {"warmup_frames": work.warmup_frames, "updates_per_frame": work.updates_per_frame}
    shared |= {"buffer_size": BUFFER_SIZE, "n_step": 1}
    if work.method in ("td3", "sac"):
        return (TD3 if work.method == "td3" else SAC)(**shared)
    pixels = {"double": True, "frame_stack": 4} if work.method == "ddqn" else {}
    exploration = EpsilonGreedy(Linear(1.0, 0.05, until=0.2))
    shared["huber"] = None if is_beside_rejax else 1.0
    return DQN(max_grad_norm=10, target_every=work.target_every, exploration=exploration, **pixels, **shared)


def run(work: Work, seed: int, threads: int, log: Log, **settings) -> dict[str, float]:
    class Reporting(Callback):
        def on_start(self, run) -> None:
            self.started = log.seconds()

        def on_metrics(self, run, row) -> None:
            log.collected(run.clock.frames)
            if work.compiled and run.clock.updates:
                log.figures.setdefault("build_seconds", log.seconds() - self.started)
            if log.race_is_over(run.clock.frames, evaluate):
                run.stop()

    class Listening(Callback):
        def on_episode(self, run, episode) -> None:
            log.episode(episode.total_reward)

    def evaluate() -> float:
        return engine.evaluate(algorithm, env, episodes=work.episodes)["return_mean"]

    algorithm, env = (
        make(work),
        {"ddqn": Env(f"atari:{work.env}", backend="ale"), "tensors": Pendulums}.get(work.method),
    )
    if env is None:  # by its id, CartPole would be stepped in a faster form than the peers have
        env = work.env if work.is_race or "/" in work.env else partial(gym.make, work.env, disable_env_checker=True)
    if not work.is_race:
        settings |= {"frames": work.frames, "num_envs": work.num_envs, "threads": threads, "compile": work.compiled}
    with tempfile.TemporaryDirectory() as out:
        os.environ["XDG_CACHE_HOME"] = out  # so that it builds its graphs each time, as JAX does
        callbacks = [Reporting(), *([Listening()] if work.goal and not work.is_race else [])]
        engine = Engine(
            seed=seed, out=f"{out}/run", eval_every=None, checkpoint_every=None, callbacks=callbacks, **settings
        )
        engine.fit(algorithm, env)
    if work.method == "ddqn":
        store = algorithm.replay.storage
        arrays = [part for leaf in store.frames.values() for part in (leaf.ring, leaf.pool, leaf.start)]
        log.figures["replay_megabytes"] = sum(each.nbytes for each in (*arrays, *store.fields.values())) / 1e6
    return log.conclude(None if work.method == "collect" else evaluate)
