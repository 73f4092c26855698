"""Several learners through DDP, and mixed precision."""

import multiprocessing
import os

import lightning
import pytest
import torch
from helpers import Counting, StopAt, Witness, checkpoint_of, same_weights, small, task_for
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import DDPStrategy

from lightrl import Env, RunError, UsageError
from lightrl.algorithms import A2C, A3C, DQN, IMPALA, LESSON, PPO, SAC
from lightrl.envs.probes import MatchCue


class EachLearner(lightning.Callback):
    """Saves every learner's last weights, and the observations of all its batches."""

    def on_train_start(self, trainer, module):
        assert isinstance(trainer.strategy, DDPStrategy) and trainer.world_size == 2
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append(batch["observation"].flatten(0, 1))

    def on_train_end(self, trainer, module):
        torch.save((module.state_dict(), torch.cat(self.seen)), f"{trainer.default_root_dir}/{trainer.global_rank}.pt")


@pytest.mark.parametrize(
    ("method", "settings", "workers"),
    [(PPO, {"core": "lstm", "target_kl": 1e-3}, 0), (SAC, {"updates_per_frame": 0.05}, 0), (IMPALA, {}, 1)],
)
def test_two_learners_see_different_data_and_keep_equal_weights_and_normalisers(engine, method, settings, workers):
    algorithm = small(method, normalize_observations=True, normalize_rewards=True, **settings)
    trainer = engine(512, learners=2, workers=workers, num_envs=4, eval_every=256, eval_episodes=1)
    summary = trainer.replace(callbacks=[EachLearner()]).fit(algorithm, task_for(method))
    (first, seen_first), (second, seen_second) = (torch.load(trainer.out / f"{rank}.pt") for rank in (0, 1))
    assert same_weights(first, second) and same_weights(first, checkpoint_of(trainer.out)["state_dict"])
    assert len(seen_first) == len(seen_second) == summary["frames"] / 2 and not torch.equal(seen_first, seen_second)
    mean = torch.cat([seen_first, seen_second]).mean(0)
    assert summary["updates"] and torch.allclose(first["policy.trunk.scaler.moments.0.mean"], mean, atol=1e-5)
    assert not multiprocessing.active_children() and not torch.distributed.is_initialized()


def test_the_step_is_on_the_mean_of_the_learners_gradients(engine):
    class Pulled(A2C):
        def build(self, spaces):
            super().build(spaces)
            self.mark = torch.nn.Parameter(torch.zeros(()))

        def configure_optimizers(self):
            return torch.optim.SGD([self.mark], lr=1.0)

        def loss(self, batch):
            loss = super().loss(batch)
            loss.terms["pull"] = -self.mark * (1 + 3 * self.global_rank)
            return loss

    algorithm = Pulled(max_grad_norm=None)
    engine(32, learners=2, num_envs=1).fit(algorithm, Counting)
    assert algorithm.mark.item() == 2.5


def test_two_learners_resume_exactly_with_their_own_replay_and_stop_together(engine):
    def fit(*callbacks, resume=None, **settings):
        trainer = engine(256, learners=2, num_envs=2, callbacks=callbacks, **{"out": resume} if resume else settings)
        summary = trainer.fit(small(DQN, updates_per_frame=0.1), "CartPole-v1", resume=resume)
        return trainer.out, summary["frames"]

    whole, (broken, frames) = fit()[0], fit(StopAt(128))
    assert frames < 256
    assert same_weights(*(checkpoint_of(run)["state_dict"] for run in (whole, fit(resume=broken)[0])))
    assert fit(EarlyStopping("eval/return_mean", patience=0, min_delta=1e9), eval_every=64, eval_episodes=1)[1] == 128


class Fragile(A2C):
    how = "raises"

    def loss(self, batch):
        if self.global_rank == 1 and self.clock.updates == 2:
            return os._exit(7) if self.how == "exits" else 1 / 0
        return super().loss(batch)


@pytest.mark.parametrize(("how", "message"), [("raises", "ZeroDivisionError"), ("exits", "exit code 7")])
def test_a_learner_that_fails_ends_the_run_with_its_cause(engine, how, message):
    algorithm = Fragile()
    algorithm.how = how
    with pytest.raises(RunError, match=message):
        engine(10_000, learners=2, num_envs=1).fit(algorithm, Counting)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (A3C(), {"learners": 2}, "are its learners"),
        (A3C(), {"precision": "bf16-mixed"}, "plain float32"),
        (PPO(), {"learners": 2, "evaluators": 1}, "Set evaluators to 0"),
        (IMPALA(), {"learners": 2, "num_envs": 3}, "a multiple of 2"),
        (PPO(), {"accelerator": "cuda:63"}, "'cuda:63' was asked for"),
        (PPO(), {"workers": 2, "worker_devices": ["cpu", "cuda:63"]}, "'cuda:63' was asked for"),
        (PPO(), {"ray_address": "127.0.0.1:6379"}, "needs backend='ray'"),
        (PPO(), {"workers": 10**6}, "Lower workers"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(engine, algorithm, settings, message):
    trainer = engine(100, **settings)
    with pytest.raises(UsageError, match=message):
        trainer.fit(algorithm.replace(), "CartPole-v1")
    assert not trainer.out.exists()


ON_EACH_DEVICE = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    ("method", "core"), [(PPO, None), (A2C, "lstm"), (IMPALA, "episodic"), (SAC, "rgu"), (LESSON, "gru")]
)
def test_mixed_precision_shortens_the_networks_and_nothing_else(engine, method, core, accelerator):
    class Watched(method):
        def loss(self, batch):
            loss = super().loss(batch)
            kinds.update(term.dtype for term in loss.terms.values())
            return loss

    kinds, runs = set(), [small(method, core=core) for _ in range(2)]
    for algorithm, precision in zip(runs, ("32-true", "bf16-mixed"), strict=True):
        algorithm.__class__ = Watched
        trainer = engine(96, workers=0, num_envs=4, precision=precision, accelerator=accelerator)
        trainer.fit(algorithm, task_for(method))
    assert kinds == {torch.float32} and not same_weights(*runs)


@ON_EACH_DEVICE
def test_it_learns_in_mixed_precision(engine, accelerator):
    algorithm, witness = small(IMPALA, lr=1e-2), Witness()
    trainer = engine(1600, workers=0, num_envs=8, precision="bf16-mixed", accelerator=accelerator, callbacks=[witness])
    trainer.fit(algorithm, Env(MatchCue))
    assert trainer.evaluate(algorithm, MatchCue)["return_mean"] > 0.9


@pytest.mark.gpu
def test_auto_finds_the_gpu_and_two_gpus_train_together(engine):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    trainer = engine(512, learners=2, accelerator="auto", callbacks=[EachLearner()])
    trainer.fit(small(PPO), "CartPole-v1")
    first, second = (torch.load(trainer.out / f"{rank}.pt", map_location="cpu")[0] for rank in (0, 1))
    assert same_weights(first, second)
