"""A stopped and resumed run must equal an unbroken one: every method, and simulators that are hard to save."""

import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from helpers import StopAt, blobs, checkpoint_of, learning_columns, noisy, same_weights, small, task_for

from lightrl import Env, Linear
from lightrl.algorithms import IMPALA, METHODS, PPO, VAE, Evolution, MultiAgent, Offline
from lightrl.envs.spaces import named_leaves
from lightrl.replay import AttentiveReplay, EliteReplay


def case(method, elaborate):
    """The algorithm, what it is fitted on, and any settings of the Engine."""
    recurrent = {"core": "episodic", "frame_stack": 2} if elaborate else {}
    if issubclass(method, VAE):
        return method(hidden=(8,), latent_size=2, batch_size=12, beta=Linear(0, 1)), blobs(50), {}
    if issubclass(method, Evolution):
        env = Env(noisy, name="Pendulum-v1", steps=4)
        return method(population=4, hidden=(3,), core_size=2, **recurrent), env, {}
    if elaborate and method is IMPALA:
        buffers = [EliteReplay(share=0.5, elite_insertion=2, buffer_size=40), AttentiveReplay(share=0.25)]
        recurrent |= {"replay": buffers, "compress": True, "batch_size": 32}
    elif elaborate and "buffer_size" in method().settings:
        recurrent |= {"prioritized": True, "n_step": 2, "buffer_size": 80}
    algorithm = small(method, lr=Linear(1e-2), normalize_rewards=True, **recurrent)
    return algorithm, Env(noisy, name=task_for(method)), {"num_envs": 2, "asynchronous": False}


@pytest.mark.parametrize("elaborate", [False, True], ids=["plain-on-workers", "elaborate-in-process"])
@pytest.mark.parametrize("method", [each for each in METHODS.values() if not issubclass(each, MultiAgent | Offline)])
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(engine, method, elaborate):
    def fit(**settings):
        algorithm, env, needs = case(method, elaborate)
        workers = 0 if elaborate or issubclass(method, VAE) or method.__name__ == "A3C" else 2
        trainer = engine(192, workers=workers, eval_every=64, eval_episodes=2, log_every=32, **needs, **settings)
        trainer.fit(algorithm, env, resume=settings.get("out"))
        return trainer.out

    whole, broken = fit(), fit(callbacks=[StopAt(128)])
    assert 128 <= checkpoint_of(broken)["lightrl"]["clock"]["frames"] < 150
    fit(out=broken)
    assert same_weights(checkpoint_of(whole)["state_dict"], checkpoint_of(broken)["state_dict"])
    assert learning_columns(whole) == learning_columns(broken)


def raw_atari():
    import ale_py

    return gym.wrappers.TimeLimit(ale_py.AtariEnv("breakout", obs_type="ram", repeat_action_probability=0.25), 150)


@pytest.mark.parametrize(
    ("package", "env"),
    [
        ("mujoco", Env("Hopper-v5")),
        ("mujoco", Env("Ant-v5", max_episode_steps=100)),
        ("ale_py", Env("atari:Breakout", backend="ale", sticky_actions=0.25, max_episode_steps=150)),
        ("ale_py", Env(raw_atari)),
        ("minigrid", Env("MiniGrid-Dynamic-Obstacles-6x6-v0")),
    ],
    ids=str,
)
def test_a_simulator_saved_mid_episode_goes_on_exactly(package, env):
    def play(envs, actions):
        steps = [envs.step(action[None]) for action in actions]
        return [[leaf.tobytes() for leaf in (*named_leaves(s.observation.values).values(), s.reward)] for s in steps]

    pytest.importorskip(package)
    with closing(env.make(1)) as envs:
        envs.reset(5)
        envs.spaces.action.seed(0)
        actions = [np.asarray(envs.spaces.action.sample()) for _ in range(200)]
        play(envs, actions[:67])
        with closing(pickle.loads(envs.snapshot())) as restored:
            assert play(restored, actions[67:]) == play(envs, actions[67:])


def test_a_run_on_mujoco_workers_resumes_exactly(engine):
    pytest.importorskip("mujoco")
    whole, broken = engine(96, workers=2, num_envs=2), engine(96, workers=2, num_envs=2)
    whole.fit(small(PPO), "Hopper-v5")
    broken.replace(callbacks=[StopAt(32)]).fit(small(PPO), "Hopper-v5")
    broken.fit(small(PPO), "Hopper-v5", resume=broken.out)
    assert same_weights(checkpoint_of(whole.out)["state_dict"], checkpoint_of(broken.out)["state_dict"])
