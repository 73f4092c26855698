"""Worker processes: torchrl's two multi-process collectors, and A3C's workers that learn."""

import multiprocessing
import os
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import Counting, StopAt, Witness, checkpoint_of, collector_for, same_weights, small
from torch.testing import assert_close

from lightrl import Callback, Env, Linear
from lightrl.algorithms import A2C, A3C, PPO, SAC
from lightrl.collect.source import Setup
from lightrl.envs.probes import RememberCue
from lightrl.runtime.clock import Clock
from lightrl.runtime.seeding import seed_everything


@pytest.fixture(autouse=True)
def no_worker_outlives_its_run():
    yield
    assert multiprocessing.active_children() == []


def global_noise():
    env = Counting(continuous=True)
    return gym.wrappers.TransformObservation(
        env, lambda count: count + np.float32(np.random.rand()), env.observation_space
    )


def test_synchronous_workers_repeat_resume_exactly_and_share_one_normaliser(engine):
    def fit(*callbacks, resume=None):
        trainer = engine(480, workers=2, num_envs=3, callbacks=callbacks, **({"out": resume} if resume else {}))
        trainer.fit(small(PPO, core="lstm", lr=Linear(1e-2)), global_noise, resume=resume)
        return trainer.out

    witness = Witness()
    whole, broken = fit(witness), fit(StopAt(200))
    weights = checkpoint_of(fit(resume=broken))["state_dict"]
    assert same_weights(checkpoint_of(whole)["state_dict"], weights)
    assert [batch["collector", "policy_version"].unique().item() for batch in witness.rollouts] == list(range(0, 20, 2))
    seen = torch.cat([batch["observation"] for batch in witness.rollouts], 1)
    assert len(seen[:, 0].unique()) == 3  # the workers' global generators differ
    assert weights["policy.trunk.scaler.moments.0.mean"].item() == pytest.approx(seen.mean().item(), abs=1e-5)
    assert len(witness.episodes) == 480 // 5


def test_every_worker_of_every_seed_has_a_stream_of_its_own():
    def streams(seed):
        setup = Setup(Env("CartPole-v1"), 4, 4, False, (torch.device("cpu"),), seed, Clock(), 1)
        return [(each.seed, each.env.make(1).reset(each.env_seed).values.tobytes()) for each in setup.placements()]

    assert streams(0) == streams(0)
    assert [len(set(kind)) for kind in zip(*streams(0), *streams(1), strict=True)] == [8, 8]


@pytest.mark.parametrize(("method", "asynchronous"), [(PPO, False), (PPO, True), (A3C, False)])
def test_workers_carry_recurrent_state_and_learn_a_cue(engine, method, asynchronous):
    settings = {"core": "lstm", "core_inputs": (), "gamma": 0.8, "normalize_advantages": True, "rollout_steps": 8}
    algorithm, witness = small(method, lr=Linear(1e-2, after=0.5), **settings), Witness()
    trainer = engine(16_000, workers=2, num_envs=16, asynchronous=asynchronous, callbacks=[witness])
    summary = trainer.fit(algorithm, RememberCue)
    assert trainer.evaluate(algorithm, RememberCue, episodes=50)["return_mean"] == 1
    assert sum(batch.numel() for batch in witness.rollouts) == summary["frames"]
    assert sum(batch["next", "done"].sum() for batch in witness.rollouts) == summary["episodes"]
    assert all(batch["state"][:, 1:].abs().sum(-1).all() for batch in witness.rollouts)
    assert (witness.rows[-1].get("stats/policy_lag", 0) > 0) == asynchronous


def test_asynchronous_workers_lose_no_step_while_the_learner_pauses(engine, capsys):
    class Pause(Callback):
        def on_rollout(self, run, batch):
            time.sleep(2.5 * (run.clock.frames == 32))

    algorithm, env = small(SAC, updates_per_frame=0.1), Env(Counting, lengths=(1000,), continuous=True)
    trainer = engine(240, workers=3, num_envs=3, asynchronous=True, callbacks=[Pause()])
    assert trainer.fit(algorithm, env)["updates"] == 17
    store = algorithm.replay.storage
    for index, size in enumerate(store.sizes):
        seen = store.frames[("observation",)].before(np.full(size, index), np.arange(size))
        assert seen[:, 0].tolist() == list(range(size))
    trainer.replace(frames=320, workers=0, asynchronous=False, console=True).fit(algorithm, env, resume=trainer.out)
    assert len(algorithm.replay) >= 320 and "start new episodes" in capsys.readouterr().out


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_one_a3c_worker_takes_the_steps_that_a2c_would(engine, optimizer):
    settings = {"core": "lstm", "optimizer": optimizer, "normalize_observations": True, "lr": Linear(1e-3)}
    a3c, a2c = small(A3C, **settings), small(A2C, **settings)
    engine(320, workers=1, num_envs=4).fit(a3c, "CartPole-v1")

    engine(1).evaluate(a2c, "CartPole-v1", episodes=1)  # builds it with the same first weights
    (placement,) = Setup(Env("CartPole-v1"), 4, 1, False, (torch.device("cpu"),), 0, Clock(), 1).placements()
    seed_everything(placement.seed)
    collector, a2c.clock = collector_for(a2c, "CartPole-v1", 4, 8, placement.env_seed), Clock(budget=320)
    while not a2c.clock.spent:
        batch = collector.rollout()
        a2c.clock.frames += batch.numel()
        a2c.update(batch)
    assert_close(a3c.state_dict(), a2c.state_dict())


def test_a3c_workers_share_weights_and_optimiser_state_also_after_resuming(engine):
    class Marked(A3C):
        """Its own parameter moves only if its own term takes effect in the workers."""

        def build(self, spaces):
            super().build(spaces)
            self.mark = torch.nn.Parameter(torch.zeros(()))

        def loss(self, batch):
            loss = super().loss(batch)
            loss.terms["mark"] = -self.mark
            self.record(f"process/{os.getpid()}", 1.0)
            return loss

    def state(trainer):
        checkpoint = checkpoint_of(trainer.out)
        steps = checkpoint["optimizer_states"][0]["state"][0]["step"].item()
        return checkpoint["state_dict"]["mark"].item(), steps, checkpoint["lightrl"]["clock"]["updates"]

    witness = Witness()
    trainer = engine(6400, workers=2, num_envs=8, eval_every=3000, eval_episodes=2, callbacks=[witness])
    trainer.fit(Marked(max_grad_norm=None), "CartPole-v1")
    learners = {name for row in witness.rows for name in row if name.startswith("process/")}
    assert len(learners) == 2 and f"process/{os.getpid()}" not in learners
    for frames in (6400, 12_800):
        trainer.replace(frames=frames).fit(Marked(max_grad_norm=None), "CartPole-v1", resume=trainer.out)
        mark, steps, updates = state(trainer)
        assert frames // 64 <= updates <= frames // 64 + 1
        # Adam moves it by lr at each update. A worker that is paused in a step undoes some; private state loses half.
        assert steps == pytest.approx(updates, rel=0.3) and mark == pytest.approx(1e-3 * updates, rel=0.3)
