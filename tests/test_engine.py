import csv
import json
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    Counting,
    Witness,
    checkpoint_of,
    learning_columns,
    noisy,
    same_weights,
    small,
)
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

from lightrl import Callback, Engine, Env, Linear, Recipe, RunError, UsageError, load_policy
from lightrl.algorithms import A2C, A3C, PPO, SAC, TD3
from lightrl.envs.probes import RememberCue
from lightrl.experiments import TrialAccuracyPlot


def test_a_run_folder_holds_what_the_contract_says(engine):
    trainer, witness = engine(1000, num_envs=4, eval_every=400, checkpoint_every=300, log_every=200), Witness()
    algorithm = A2C(core="gru", rollout_steps=25)
    summary = trainer.replace(callbacks=[witness]).fit(algorithm, "CartPole-v1")
    assert json.loads((trainer.out / "summary.json").read_text()) == summary
    assert (summary["frames"], summary["updates"], summary["status"]) == (1000, 10, "finished")
    assert summary["episodes"] == len(witness.episodes) > 0 and summary["seconds"] > 0
    config = json.loads((trainer.out / "config.json").read_text())
    assert config["format_version"] == 3 and config["versions"]["torch"] == torch.__version__
    assert config["algorithm"]["settings"]["gamma"] == 0.99 and config["engine"]["settings"]["workers"] == 0
    with (trainer.out / "metrics.csv").open() as file:
        assert [int(row["frames"]) for row in csv.DictReader(file)] == [200, 400, 600, 800, 1000]
    assert [frames for frames, _ in witness.evaluations] == [400, 800, 1000]
    names = {"last.ckpt", "best.ckpt", *(f"frames-{frames:010d}.ckpt" for frames in (300, 600, 900))}
    assert {path.name for path in (trainer.out / "checkpoints").iterdir()} == names == set(witness.paths)
    assert same_weights(checkpoint_of(trainer.out)["state_dict"], algorithm)
    assert same_weights(A2C.load_from_checkpoint(trainer.out / "checkpoints/last.ckpt"), algorithm)


def test_best_is_the_checkpoint_with_the_highest_evaluation(engine):
    class Scripted(A2C):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"return_mean": -abs(self.clock.frames - 512.0)}

    trainer = engine(1024, eval_every=256, eval_episodes=1)
    assert trainer.fit(Scripted(), Counting)["best_frames"] == 512
    assert checkpoint_of(trainer.out, "best.ckpt")["lightrl"]["clock"]["frames"] == 512


def test_subclasses_of_the_engine_and_of_an_algorithm_get_the_hooks(engine, tmp_path):
    heard = []

    class Listening(Engine):
        def on_evaluation(self, run, results):
            heard.append(("engine", results["episodes"]))

    class Attentive(A2C):
        def on_episode(self, run, episode):
            heard.append(("algorithm", episode.length))

    Listening(frames=16, num_envs=1, out=tmp_path, console=False, eval_episodes=7).fit(Attentive(), Counting)
    assert heard == [("algorithm", 5)] * 3 + [("engine", 7)]


def test_each_rollout_comes_from_the_newest_weights(engine):
    witness = Witness()
    engine(1280, callbacks=[witness]).fit(A2C(), "CartPole-v1")
    assert [batch["collector", "policy_version"].unique().item() for batch in witness.rollouts] == [0, 1, 2, 3, 4]


def test_the_seed_decides_the_weights_and_evaluation_does_not_disturb_them(engine):
    runs = [small(PPO, core="lstm") for _ in range(3)]
    engine(768, seed=0).fit(runs[0], noisy)
    engine(768, seed=0, eval_every=128, checkpoint_every=128, log_every=1).fit(runs[1], noisy)
    engine(768, seed=1).fit(runs[2], noisy)
    assert same_weights(runs[0], runs[1]) and not same_weights(runs[0], runs[2])


def test_a_run_that_crashed_resumes_from_its_checkpoint_with_no_row_doubled(engine):
    class Crash(Callback):
        def on_rollout(self, run, batch):
            if run.clock.frames > 1280:
                raise ZeroDivisionError

    settings = {"checkpoint_every": 768, "log_every": 512}
    whole, broken = engine(2048, **settings), engine(2048, **settings)
    whole.fit(A2C(), noisy)
    with pytest.raises(ZeroDivisionError):
        broken.replace(callbacks=[Crash()]).fit(A2C(), noisy)
    broken.fit(A2C(), noisy, resume=broken.out)
    assert same_weights(checkpoint_of(whole.out)["state_dict"], checkpoint_of(broken.out)["state_dict"])
    assert learning_columns(whole.out) == learning_columns(broken.out)


def test_a_finished_run_trains_again_only_with_a_larger_budget(engine, capsys):
    first, make = engine(512, console=True), lambda: A2C(lr=Linear(1e-3))
    first.fit(make(), Counting)
    before = (first.out / "checkpoints/last.ckpt").read_bytes()
    assert first.fit(make(), Counting, resume=first.out)["frames"] == 512
    assert (first.out / "checkpoints/last.ckpt").read_bytes() == before
    assert first.replace(frames=1024).fit(make(), Counting, resume=first.out)["updates"] == 4
    output = capsys.readouterr().out
    assert "already had its 512 frames" in output and "schedules move with that: lr 0 to 0.0005" in output


def test_a_setting_changed_on_resuming_takes_effect_or_is_refused(engine):
    first, witness = engine(256), Witness()
    first.fit(A2C(), Counting)
    longer = first.replace(frames=512, callbacks=[witness])
    for trainer, algorithm, name in ((longer.replace(seed=1), A2C(), "seed"), (longer, A2C(betas=(0, 0.5)), "betas")):
        with pytest.raises(UsageError, match=f"{name} cannot change on resuming"):
            trainer.fit(algorithm, Counting, resume=first.out)
    longer.fit(A2C(lr=0.25), Env(Counting, lengths=(3,)), resume=first.out)
    assert {episode.length for episode in witness.episodes} == {3}
    assert checkpoint_of(first.out)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.25


def test_a_run_without_a_recipe_file_is_given_one_that_repeats_it(engine):
    first, again = engine(64, seed=3, callbacks=[TrialAccuracyPlot()]), engine(64)
    first.fit(small(PPO, lr=Linear(1 / 3e3)), Env("Pendulum-v1", g=np.array(2.0)))
    Recipe.load(first.out / "recipe.py").override({"engine.out": again.out}).fit()
    assert same_weights(checkpoint_of(first.out)["state_dict"], checkpoint_of(again.out)["state_dict"])


def test_an_earlier_checkpoint_continues_in_a_new_folder_only(engine):
    first, fork = engine(1024, checkpoint_every=512), engine(1024)
    first.fit(A2C(), noisy)
    earlier = first.out / "checkpoints/frames-0000000512.ckpt"
    with pytest.raises(UsageError, match="set `out`"):
        first.fit(A2C(), noisy, resume=earlier)
    fork.fit(A2C(), noisy, resume=earlier)
    assert same_weights(checkpoint_of(first.out)["state_dict"], checkpoint_of(fork.out)["state_dict"])


def test_an_environment_that_pickles_without_its_state_is_announced(engine, capsys):
    class Forgetful(Counting, gym.utils.EzPickle):
        def __init__(self):
            Counting.__init__(self)
            gym.utils.EzPickle.__init__(self)

    first = engine(256, console=True)
    first.fit(A2C(), Forgetful)
    first.replace(frames=512).fit(A2C(), Forgetful, resume=first.out)
    assert "start new episodes, because they could not be saved" in capsys.readouterr().out


def test_saved_environments_that_no_longer_load_cost_only_their_episodes(engine, capsys):
    class Unloadable(Counting):
        def __setstate__(self, state):
            raise ImportError

    first = engine(256, console=True)
    first.fit(A2C(), Unloadable)
    assert first.replace(frames=512).fit(A2C(), Unloadable, resume=first.out)["updates"] == 2
    assert "their saved state does not load" in capsys.readouterr().out


def test_a_new_run_never_overwrites(engine, tmp_path, monkeypatch):
    trainer = engine(16)
    trainer.fit(A2C(), Counting)
    with pytest.raises(UsageError, match="already holds a run"):
        trainer.fit(A2C(), Counting)
    with pytest.raises(UsageError, match="not an empty folder"):
        trainer.replace(out=tmp_path).fit(A2C(), Counting)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "-now")
    assert len({trainer.replace(out=None).fit(A2C(), Counting)["folder"] for _ in range(2)}) == 2


def test_a_loaded_policy_plays_as_evaluation_does(engine):
    trainer, algorithm = (
        engine(6000),
        A2C(core="lstm", lr=1e-2, hidden=(16,), core_size=16, rollout_steps=6, frame_stack=2),
    )
    trainer.fit(algorithm, RememberCue)
    policy, env = load_policy(trainer.out), RememberCue()
    for seed in range(10):
        policy.reset()
        observation, reward, done = env.reset(seed=seed)[0], 0.0, False
        while not done:
            observation, reward, done, *_ = env.step(policy.act(observation, reward))
        assert reward == 1


def test_evaluation_does_not_favour_short_episodes_and_cuts_endless_ones(engine):
    results = engine(1).evaluate(A2C(), Env(Counting, lengths=(2, 10)), episodes=16)
    assert results.pop("returns") == [2, 2, 10, 10] * 4
    assert results == {"episodes": 16, "return_mean": 6.0, "return_std": 4.0, "length_mean": 6.0}
    results = engine(1, eval_max_steps=50).evaluate(A2C(), Env(Counting, lengths=(-1,)), episodes=3)
    assert (results["length_mean"], results["cut_episodes"]) == (50, 3)


def test_a_nan_observation_stops_the_run_and_leaves_the_checkpoint_clean(engine):
    def make():
        calls = iter(range(10**6))
        env = Counting(lengths=(1000,))
        space = gym.spaces.Dict(speed=env.observation_space)
        return gym.wrappers.TransformObservation(
            env, lambda o: {"speed": o * (np.nan if next(calls) == 300 else 1)}, space
        )

    trainer = engine(1000, num_envs=1, checkpoint_every=100)
    with pytest.raises(RunError, match=r"environment 0\) gave a NaN or infinite observation speed at its step 300\."):
        trainer.fit(small(PPO), make)
    assert all(tensor.isfinite().all() for tensor in checkpoint_of(trainer.out)["state_dict"].values())


def test_lightnings_own_loggers_callbacks_and_training_step_work(engine, tmp_path):
    class Native(A2C):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.automatic_optimization = True

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch, batch_idx):
            self.log("mine", 7.0)
            return self.loss(batch).total(batch["weight"])

    stopper = EarlyStopping("eval/return_mean", patience=2, mode="max")
    logger, witness = CSVLogger(tmp_path / "logs"), Witness()
    trainer = engine(5000, log_every=256, eval_every=256, loggers=[logger], callbacks=[witness, stopper])
    summary = trainer.fit(Native(), Counting)
    assert (summary["updates"], summary["status"], witness.rows[-1]["stats/mine"]) == (3, "stopped", 7)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file) if row["frames"]] == ["256", "512", "768"]


def test_fitting_again_starts_from_the_trained_weights(engine):
    algorithm = small(SAC)
    engine(80).fit(algorithm, "Pendulum-v1")
    trained = {name: tensor.clone() for name, tensor in algorithm.policy.head.state_dict().items()}
    assert engine(8).fit(algorithm, "Pendulum-v1")["frames"] == 8
    assert same_weights(trained, algorithm.policy.head)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (A3C(), {"accelerator": "gpu"}, "For a GPU use A2C"),
        (A2C(), {"accelerator": "cuda:99"}, "'cuda:99' was asked for"),
        (A2C(), {"worker_devices": ["cuda:99"]}, "'cuda:99' was asked for"),
        (A2C(), {"asynchronous": True}, "needs worker processes"),
        (A2C(), {"workers": 3, "num_envs": 2}, "at least 3 environments"),
        (A2C, {}, "must be an instance"),
        (TD3(), {}, r"needs continuous \(Box\) actions.*a2c, a3c, vpg, ppo"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_anything_is_written(engine, algorithm, settings, message):
    trainer = engine(100, **settings)
    with pytest.raises(UsageError, match=message):
        trainer.fit(algorithm, "CartPole-v1")
    assert not trainer.out.exists()


def test_a_newer_format_or_a_damaged_file_is_refused(engine):
    trainer = engine(16)
    trainer.fit(A2C(), Counting)
    path, checkpoint = trainer.out / "checkpoints/last.ckpt", checkpoint_of(trainer.out)
    with pytest.raises(UsageError, match=r"holds a A2C, not a PPO"):
        PPO.load_from_checkpoint(path)
    checkpoint["lightrl"]["format_version"] += 1
    torch.save(checkpoint, path)
    with pytest.raises(UsageError, match="Upgrade lightrl"):
        load_policy(trainer.out)
    path.write_bytes(path.read_bytes()[:100])
    path.with_name("best.ckpt").unlink()
    with pytest.raises(UsageError, match="damaged"):
        load_policy(trainer.out)


def test_the_shares_of_time_show_where_it_went(engine):
    class Slow(A2C):
        def learn(self, batch):
            time.sleep(0.25)
            super().learn(batch)

    trainer = engine(64, num_envs=2, log_every=16, eval_every=64, eval_episodes=1, callbacks=[witness := Witness()])
    shares = trainer.fit(Slow(rollout_steps=8), "CartPole-v1")["share_of_seconds"]
    assert list(shares) == ["collection", "updates", "evaluation", "saving", "other"] and min(shares.values()) > 0
    assert sum(shares.values()) == pytest.approx(1, abs=1e-3) and shares["updates"] > shares["collection"]
    assert [row["share_of_seconds/evaluation"] > 0 for row in witness.rows] == [False, False, False, True]


@pytest.mark.parametrize("watcher", [None, "on_train_batch_start", "log"])
def test_one_step_of_lightnings_takes_all_batches_up_to_what_is_due(engine, watcher):
    seen, steps = [], []

    class Own(A2C):
        def update(self, batch):
            seen.append((self.clock.frames, self.global_step))
            steps.append(self.trainer.fit_loop.epoch_loop.total_batch_idx)
            if watcher == "log":
                self.log("own", 1.0)
            super().update(batch)

    hooks = {watcher: lambda *_: None} if watcher else {}
    witness = type("Watcher", (Witness,), hooks)()
    trainer = engine(320, num_envs=2, log_every=100, eval_every=150, checkpoint_every=250, callbacks=[witness])
    trainer.fit(Own(hidden=4, rollout_steps=8), "CartPole-v1")
    assert seen == [(16 * (batch + 1), batch) for batch in range(20)] and len(witness.rollouts) == 20
    assert len(set(steps)) == (20 if watcher else 6)
    assert [row["frames"] for row in witness.rows] == [112, 160, 208, 304, 320]
    assert [frames for frames, _ in witness.evaluations] == [
        160,
        304,
        320,
    ] and "frames-0000000256.ckpt" in witness.paths
