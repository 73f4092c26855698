"""Collecting, learning and evaluating all at once."""

import multiprocessing
import time

import pytest
import torch
from helpers import Counting, StopAt, Witness, checkpoint_of, same_weights, small

from lightrl import Env, RunError, UsageError
from lightrl.algorithms import A2C, DDQN, DQN, SAC
from lightrl.distributed import torchrl_transport
from lightrl.exploration import VectorEpsilon
from lightrl.storage.metrics_file import read_rows


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert not multiprocessing.active_children()


def test_the_ratio_holds_and_weights_are_published_in_steps(engine):
    witness = Witness()
    algorithm = small(DDQN, updates_per_frame=0.25, exploration=VectorEpsilon(0, min_epsilon=0, spread=1), lr=0)
    trainer = engine(1600, workers=2, num_envs=4, asynchronous=True, publish_every=40, callbacks=[witness])
    assert trainer.replace(log_every=1).fit(algorithm, Env(Counting, lengths=(1,)))["updates"] == (1600 - 64) / 4
    assert {row["stats/samples_per_frame"] for row in witness.rows[5:]} == {8}
    versions = {batch["collector", "policy_version"].max().item() for batch in witness.rollouts}
    assert len(versions) > 5 and all(version % 40 == 0 or version <= 4 for version in versions)
    # Only the last of all the environments explores, not the last of each worker's.
    trained = [batch for batch in witness.rollouts if batch["collector", "policy_version"].min() > 0]
    rows = [row for batch in trained for row in batch.unbind(0) if len(row["action"].unique()) > 1]
    assert {row["collector", "traj_ids"][0].item() for row in rows} == {3}


def test_a_worker_collects_with_what_torchrls_collector_is_given(engine, monkeypatch):
    class Halving(torchrl_transport.MultiAsyncCollector):
        def __init__(self, create_env_fn, *, policy_factory, frames_per_batch, **others):
            given.append((create_env_fn[0]().num_envs, policy_factory(), frames_per_batch))
            others |= {"policy_factory": policy_factory, "frames_per_batch": frames_per_batch // 2}
            super().__init__(create_env_fn, **others)

    given, witness, algorithm = [], Witness(), small(A2C, lr=0)
    monkeypatch.setattr(torchrl_transport, "MultiAsyncCollector", Halving)
    engine(24, workers=1, num_envs=3, callbacks=[witness]).fit(algorithm, Counting)
    ((num_envs, policy, frames_per_batch),) = given
    assert (num_envs, frames_per_batch) == (3, 24) and torch.equal(
        policy.head[0].weight, algorithm.policy.head[0].weight
    )
    assert [batch.shape for batch in witness.rollouts] == [(3, 4), (3, 4)]


def test_without_time_feedback_the_learner_goes_on_while_a_slow_actor_collects(engine):
    class Slow(Counting):
        def step(self, action):
            time.sleep(0.05)
            return super().step(action)

    trainer, algorithm = engine(48, workers=1, asynchronous=True), small(SAC, updates_per_frame=None, warmup_frames=8)
    assert trainer.fit(algorithm, Env(Slow, continuous=True))["updates"] > 5  # one for each rollout is the least


def test_evaluators_give_the_results_and_the_best_checkpoint_that_waiting_would(engine):
    def fit(**settings):
        trainer = engine(640, eval_every=64, eval_episodes=3, log_every=32, **settings)
        summary = trainer.fit(small(DQN, updates_per_frame=0.25, lr=1e-2), "CartPole-v1")
        rows = [(row["frames"], row.get("eval/return_mean")) for row in read_rows(trainer.out / "metrics.csv")]
        return trainer.out, rows, [summary[name] for name in ("best_frames", "best_return", "evaluation")]

    witness = Witness()
    (waited, *expected), (background, *results) = fit(), fit(evaluators=1, callbacks=[witness])
    assert results == expected and len(witness.evaluations) == 10
    assert any(frames > 64 * number for number, (frames, _) in enumerate(witness.evaluations, 1))
    for name in ("best.ckpt", "last.ckpt"):
        assert same_weights(checkpoint_of(waited, name)["state_dict"], checkpoint_of(background, name)["state_dict"])
    assert not list(background.glob("checkpoints/.*"))
    assert (background / "checkpoints/replay-0000000640.pt").is_file()


def test_an_evaluator_that_fails_gives_its_cause_and_leaves_a_checkpoint(engine):
    class Unscorable(A2C):
        def evaluate(self, *args, **kwargs):
            raise ZeroDivisionError

    trainer = engine(1024, eval_every=512, evaluators=1, callbacks=[StopAt(512)])
    with pytest.raises(RunError, match=r"(?s)An evaluator raised.*ZeroDivisionError"):
        trainer.fit(Unscorable(), Counting)
    assert checkpoint_of(trainer.out)["lightrl"]["clock"]["frames"] == 512
    assert [path.name for path in trainer.out.glob("checkpoints/.*")] == [".snapshot-0000000512.ckpt"]  # still owed


@pytest.mark.parametrize(
    ("settings", "ratio", "message"),
    [
        ({"publish_every": 5}, 1, "needs asynchronous=True"),
        ({}, None, "needs an Engine with asynchronous=True"),
        ({"evaluator_devices": "cpu"}, 1, "Set evaluators"),
        ({"evaluators": 1, "evaluator_devices": "cuda:99"}, 1, "'cuda:99' was asked for"),
    ],
)
def test_settings_that_could_do_nothing_are_refused(engine, settings, ratio, message):
    with pytest.raises(UsageError, match=message):
        engine(100, **settings).fit(DQN(updates_per_frame=ratio), Counting)


@pytest.mark.gpu
def test_every_role_on_a_gpu(engine):
    devices = {"accelerator": "gpu", "worker_devices": "gpu", "evaluator_devices": "gpu"}
    trainer = engine(256, workers=1, asynchronous=True, evaluators=1, eval_every=128, **devices)
    assert trainer.fit(small(DDQN, replay_device="gpu", frame_stack=2), Counting)["best_return"] == 5
    algorithm = small(DDQN, replay_device="gpu", frame_stack=2)
    assert trainer.replace(frames=512).fit(algorithm, Counting, resume=trainer.out)["frames"] == 512
