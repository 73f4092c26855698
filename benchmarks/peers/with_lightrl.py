"""lightrl's side: a whole Engine, with its console, metrics and last checkpoint."""

import math
import tempfile

from log import Log
from pendulums import Pendulums
from work import BUFFER_SIZE, CORE_SIZE, PPO_EPOCHS, Work

from lightrl import Callback, Engine, Env, Linear, Recipe
from lightrl.algorithms import DQN, PPO, SAC, TD3
from lightrl.exploration import EpsilonGreedy
from lightrl.fast import classic

classic._FEWEST_WORTH_ARRAYS = math.inf  # every library steps Gymnasium's own CartPole


class Collecting(PPO):
    def update(self, batch) -> None:
        pass


def make(work: Work):
    if work.method == "race":
        return Recipe.load("cartpole_ppo").algorithm
    shared = {"lr": work.lr, "hidden": work.hidden, "rollout_steps": work.rollout_steps}
    shared |= {"normalize_observations": False, "normalize_rewards": work.method == "lstm"}
    if work.method == "collect":
        return Collecting(**shared)
    shared["batch_size"] = work.batch_size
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
    return DQN(huber=1.0, max_grad_norm=10, target_every=work.target_every, exploration=exploration, **pixels, **shared)


def run(work: Work, seed: int, threads: int, log: Log, **settings) -> dict[str, float]:
    class Reporting(Callback):
        def on_episode(self, run, episode) -> None:
            log.episode(episode.total_reward)

        def on_train_batch_start(self, trainer, module, *_) -> None:
            log.collected(module.clock.frames)

        def on_train_batch_end(self, trainer, module, *_) -> None:
            trainer.should_stop |= log.race_is_won(module.clock.frames, evaluate)

    def evaluate() -> float:
        return engine.evaluate(algorithm, env, episodes=work.episodes)["return_mean"]

    algorithm, env = make(work), Env(f"atari:{work.env}", backend="ale") if work.method == "ddqn" else work.env
    env = Pendulums if work.method == "tensors" else env
    with tempfile.TemporaryDirectory() as out:
        settings |= {"frames": work.frames, "num_envs": work.num_envs, "seed": seed, "threads": threads, "out": out}
        settings |= {"compile": True} if work.compiled else {}
        engine = Engine(eval_every=None, checkpoint_every=None, callbacks=[Reporting()], **settings)
        engine.fit(algorithm, env)
    if work.method == "ddqn":
        store = algorithm.replay.storage
        arrays = [part for leaf in store.frames.values() for part in (leaf.ring, leaf.pool, leaf.start)]
        log.figures["replay_megabytes"] = sum(each.nbytes for each in (*arrays, *store.fields.values())) / 1e6
    return log.conclude(None if work.method == "collect" else evaluate)
