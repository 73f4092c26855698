"""What is written can be read, and every ending saves."""

import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import Counting, StopAt, Witness, checkpoint_of, same_weights, small
from torch import nn

from lightrl import Callback, Engine, Linear, RunError, UsageError, load_policy
from lightrl.algorithms import A2C, DQN, PPO, SAC
from lightrl.cli import main
from lightrl.experiments import report
from lightrl.experiments.harlow import TrialAccuracyPlot, accuracy_by_fifth
from lightrl.storage.metrics_file import MetricsFile, read_metrics, read_rows

SMALL = {"num_envs": 2, "eval_episodes": 2}


def saved_frames(run):
    return checkpoint_of(run)["lightrl"]["clock"]["frames"]


class Keeping(Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"best": self.state}

    def load_state_dict(self, state):
        self.state = state["best"]


class Remembering(A2C):
    def __init__(self, lr):
        super().__init__(lr=lr)
        self.save_hyperparameters()


def test_numpy_numbers_and_hyperparameters_leave_checkpoints_that_open(engine, tmp_path):
    run = tmp_path / "run"
    engine(32, out=run, callbacks=[Keeping(np.mean([1.0, 2.0]))], **SMALL).fit(Remembering(Linear(1e-3)), Counting)
    engine(64, out=run, callbacks=[kept := Keeping(0)], **SMALL).fit(Remembering(Linear(1e-3)), Counting, resume=run)
    assert kept.state == 1.5


def test_state_that_would_not_open_is_named_at_the_first_save(engine, tmp_path):
    fit = engine(6400, out=tmp_path, checkpoint_every=32, callbacks=[Keeping(Path())], **SMALL).fit
    with pytest.raises(UsageError, match=r"Keeping\['best'\] is a pathlib"):
        fit(small(A2C), Counting)
    assert saved_frames(tmp_path) == 32 and load_policy(tmp_path).act(np.zeros(1, np.float32)) in (0, 1)


@pytest.mark.parametrize("hook", ["on_rollout", "on_episode", "on_metrics", "on_evaluation", "on_train_batch_end"])
def test_an_error_in_a_hook_saves_and_the_run_then_resumes_exactly(engine, tmp_path, hook):
    def fail(self, *_):
        if agent.clock.frames >= 64:
            raise KeyError("the hook's own")

    settings = {"eval_every": 64, "log_every": 16, **SMALL}
    straight = engine(192, **settings).fit(whole := small(A2C), "CartPole-v1")
    failing = type("Failing", (Callback,), {hook: fail})()
    with pytest.raises(KeyError, match="the hook's own"):
        engine(192, out=tmp_path / "r", callbacks=[failing], **settings).fit(agent := small(A2C), "CartPole-v1")
    assert 64 <= saved_frames(tmp_path / "r") == agent.clock.frames < 192
    resumed = engine(192, out=tmp_path / "r", **settings).fit(again := small(A2C), "CartPole-v1", resume="auto")
    assert same_weights(whole, again) and resumed["best_return"] == straight["best_return"]


class FailsWhenScored(Counting):
    failure = None

    def reset(self, *, seed=None, options=None):
        if self.failure and any(frame.name == "evaluate_policy" for frame in traceback.extract_stack()):
            raise self.failure
        return super().reset(seed=seed)


@pytest.mark.parametrize(("failure", "raised"), [(OSError("no screen"), OSError), (SystemExit(0), RunError)])
@pytest.mark.parametrize("frames", [64, 128])
def test_an_error_in_evaluation_saves_and_that_evaluation_is_still_owed(engine, tmp_path, failure, raised, frames):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(raised):
        patch.setattr(FailsWhenScored, "failure", failure)
        engine(frames, out=tmp_path, eval_every=64, **SMALL).fit(small(A2C), FailsWhenScored)
    assert saved_frames(tmp_path) == 64
    engine(frames, out=tmp_path, eval_every=64, **SMALL).fit(small(A2C), FailsWhenScored, resume=tmp_path)
    scored = [row["frames"] for row in read_rows(tmp_path / "metrics.csv") if "eval/return_mean" in row]
    assert scored == list(range(64, frames + 1, 64))


def test_an_environment_that_exits_is_a_failure(engine, tmp_path):
    class Exits(Counting):
        steps = 0

        def step(self, action):
            self.steps += 1
            return sys.exit(0) if self.steps > 20 else super().step(action)

    with pytest.raises(RunError, match=r"called sys\.exit\(0\)"):
        engine(640, out=tmp_path, **SMALL).fit(small(A2C), Exits)
    assert saved_frames(tmp_path) == 32


class SignalAt(Callback):
    def __init__(self, frames, number=signal.SIGTERM):
        self.frames, self.number = frames, number

    def on_rollout(self, run, batch):
        if run.clock.frames == self.frames:
            assert callable(signal.getsignal(self.number))
            os.kill(os.getpid(), self.number)


@pytest.mark.parametrize(("name", "evaluators"), [("SIGTERM", 0), ("SIGHUP", 0), ("SIGUSR1", 0), ("SIGTERM", 1)])
def test_a_signal_saves_and_changes_no_evaluation(engine, tmp_path, name, evaluators):
    def scores(run):
        return [(row["frames"], row["eval/return_mean"]) for row in read_metrics(run) if "eval/return_mean" in row]

    settings, number = {"eval_every": 64, "evaluators": evaluators, **SMALL}, getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    straight = engine(256, out=tmp_path / "a", **settings).fit(small(A2C), "CartPole-v1")
    with pytest.raises(SystemExit, match=str(128 + number)):
        engine(256, out=tmp_path / "b", callbacks=[SignalAt(128, number)], **settings).fit(small(A2C), "CartPole-v1")
    signal.signal(number, before)
    assert saved_frames(tmp_path / "b") == 128
    resumed = engine(256, out=tmp_path / "b", **settings).fit(small(A2C), "CartPole-v1", resume="auto")
    assert scores(tmp_path / "a") == scores(tmp_path / "b") and resumed["best_frames"] == straight["best_frames"]


def test_a_lost_evaluator_leaves_a_checkpoint(engine, tmp_path):
    class Kill(Callback):
        def on_rollout(self, run, batch):
            if run.clock.frames == 48:
                (session,) = [each for each in run.algorithm.trainer.callbacks if hasattr(each, "evaluation")]
                psutil.Process(session.evaluation.evaluators._pool.transport.processes[0].pid).kill()

    with pytest.raises(RunError, match="An evaluator died"):
        engine(6400, out=tmp_path, eval_every=64, evaluators=1, callbacks=[Kill()], **SMALL).fit(small(A2C), Counting)
    assert saved_frames(tmp_path) >= 64


def test_an_evaluator_that_hangs_is_noticed(engine, tmp_path):
    class Hangs(Counting):
        def step(self, action):
            time.sleep(600 * (os.getpid() != parent))
            return super().step(action)

    parent = os.getpid()
    with pytest.raises(RunError, match="An evaluator did not answer"):
        engine(64, out=tmp_path, eval_every=64, evaluators=1, worker_timeout=1, **SMALL).fit(small(A2C), Hangs)
    assert saved_frames(tmp_path) == 64


def test_an_environment_that_prints_outlives_its_reader(tmp_path):
    source = "from helpers import Counting\nclass Loud(Counting):\n def step(self, a):\n  print('x' * 999)\n"
    (tmp_path / "loud.py").write_text(source + "  return super().step(a)\n")
    words = [sys.executable, "-m", "lightrl", "fit", "--algo=a2c", "--env=loud.py:Loud", "--frames=1024", "--out=run"]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen(words, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and saved_frames(tmp_path / "run") >= 1024


def test_a_backbone_that_its_author_froze_keeps_its_statistics(engine):
    def pretrained(space):
        return nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval(), nn.Tanh())

    engine(64, eval_every=32, **SMALL).fit(agent := small(PPO, encoder=pretrained), "CartPole-v1")
    assert agent.policy.trunk.encoder[0][1].num_batches_tracked == 0 and agent.policy.head.training


@pytest.mark.parametrize(("method", "env"), [(PPO, "CartPole-v1"), (DQN, "CartPole-v1"), (SAC, "Pendulum-v1")])
@pytest.mark.parametrize("midway", [False, True])
def test_a_frozen_layer_stays_frozen_after_a_resume(engine, tmp_path, method, env, midway):
    class Freeze(Callback):
        def on_rollout(self, run, batch):
            next(run.algorithm.policy.head.parameters()).requires_grad_(False)

    engine(128, **SMALL).fit(agent := small(method), env)
    name, layer = next(agent.policy.head.named_parameters("policy.head"))
    layer.requires_grad_(midway)
    engine(128, out=tmp_path / "r", callbacks=[Freeze()] * midway, **SMALL).fit(agent, env)
    assert main(["fit", "--resume", str(tmp_path / "r"), "--frames=256", "--set=engine.callbacks=none"]) == 0
    after = checkpoint_of(tmp_path / "r")["state_dict"]
    assert torch.equal(after[name], layer) and not same_weights(after, agent.state_dict())


EDITS = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "a title": lambda text: f"My run\n{text}".encode(),
    "a column of notes": lambda text: "".join(f"{line},note\n" for line in text.splitlines()).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "spaces": lambda text: text.replace(",", ", ").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "emptied": lambda text: b"",
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_table_neither_blocks_a_resume_nor_loses_a_row(engine, tmp_path, edit):
    settings = {"out": tmp_path, "log_every": 16, "eval_every": 32, **SMALL}
    summary, table = engine(64, **settings).fit(small(A2C), "CartPole-v1"), tmp_path / "metrics.csv"
    rows = read_rows(table)
    table.write_bytes(edited := EDITS[edit](table.read_text()))
    assert report(tmp_path, console=False)["scores"][0]["iqm"] == summary["evaluation"]["return_mean"]
    engine(96, **settings).fit(small(A2C), "CartPole-v1", resume=tmp_path)
    assert read_rows(table)[:4] == rows and len(read_rows(table)) == 6
    if edit not in ("no last newline", "spaces", "emptied"):
        assert (tmp_path / "metrics-edited-1.csv").read_bytes() == edited


@pytest.mark.parametrize("whole_folder", [False, True])
def test_files_that_are_deleted_in_mid_run_come_back(engine, tmp_path, whole_folder):
    class Delete(Callback):
        def on_rollout(self, run, batch):
            if run.clock.frames == 112:
                shutil.rmtree(run.folder) if whole_folder else (run.folder / "metrics.csv").unlink()

    run, settings = tmp_path / "run", {"log_every": 16, "checkpoint_every": 32, **SMALL}
    engine(160, out=run, callbacks=[Delete()], **settings).fit(small(DQN), "CartPole-v1")
    engine(192, out=run, **settings).fit(agent := small(DQN), "CartPole-v1", resume=run)
    assert [row["frames"] for row in read_rows(run / "metrics.csv")] == list(range(16, 193, 16))
    assert len(agent.replay) == 192


def test_new_columns_and_late_results_cost_no_more_as_rows_grow(tmp_path):
    def written(rows):
        (folder := tmp_path / str(rows)).mkdir()
        before, file = psutil.Process().io_counters().write_chars, MetricsFile(folder, 0, print)
        for frames in range(1, rows + 1):
            file.append({"frames": frames, "stats/a": 0.5, "stats/b": 0.25})
            file.amend(frames, {"eval/return_mean": 1.0})
        file.close()
        assert [row["eval/return_mean"] for row in read_rows(folder / "metrics.csv")] == [1.0] * rows
        return psutil.Process().io_counters().write_chars - before

    assert written(20_000) < 12 * written(2000)


def test_lightnings_own_last_checkpoint_is_not_ours(engine, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    callbacks = [theirs := ModelCheckpoint(save_last=True, every_n_train_steps=3), StopAt(160)]
    engine(256, out=tmp_path, checkpoint_every=128, callbacks=callbacks, **SMALL).fit(small(DQN), "CartPole-v1")
    assert Path(theirs.last_model_path) == tmp_path / "checkpoints/lightning-last.ckpt"
    engine(256, out=tmp_path, **SMALL).fit(agent := small(DQN), "CartPole-v1", resume=tmp_path)
    assert len(agent.replay) == 256


def test_a_figure_takes_any_number_of_trials_and_never_fails_a_run(engine, tmp_path, monkeypatch):
    class TenTrials(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"metrics": {"trial_accuracy": [0.0] + [1.0] * 9}}

    engine(64, out=tmp_path / "a", eval_every=64, callbacks=[TrialAccuracyPlot()], **SMALL).fit(small(A2C), TenTrials)
    assert accuracy_by_fifth(tmp_path / "a").round(6).tolist() == [[0.0] + [1.0] * 9] * 5
    assert (tmp_path / "a/trial_accuracy.png").is_file() and report(tmp_path / "a", console=False)["page"].is_file()
    monkeypatch.setattr("lightrl.experiments.harlow.draw", None)
    assert engine(64, callbacks=[TrialAccuracyPlot()], **SMALL).fit(small(A2C), TenTrials)["status"] == "finished"


def test_remedies_are_in_pythons_terms_in_python(tmp_path):
    (fit := Engine(frames=16, out=tmp_path, eval_every=None, callbacks=[Witness()], console=False).fit)(A2C(), Counting)
    with pytest.raises(UsageError, match='Choose another `out`, or continue it with resume="'):
        fit(A2C(), Counting)
