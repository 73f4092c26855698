"""Lightning's loggers and callbacks, and notebooks."""

import sys

import pytest
from helpers import FIT_OR_RESUME, Counting, Witness, small
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightrl import Linear, UsageError, load_policy
from lightrl.algorithms import A2C, A3C, CEM
from lightrl.cli import main


def test_tensorboard_has_frames_on_the_x_axis_across_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for frames in ("512", "1024"):
        assert main([*FIT_OR_RESUME, frames, "--tensorboard", "--out", str(tmp_path)]) == 0
    curve = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/value")
    assert [point.step for point in curve] == [256, 512, 768, 1024]


def test_weights_and_biases_offline_gets_a_run_for_each_fit(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    try:
        for name in ("one", "two"):
            assert main([*FIT_OR_RESUME, "768", "--wandb", "my-project", "--out", str(tmp_path / name)]) == 0
            assert wandb.run is None
    finally:
        wandb.teardown()
    files = list(tmp_path.glob("*/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 2
    assert all(
        word in files[0].read_bytes() for word in (b"my-project", b"loss/value", b"frames", b"768", b"gae_lambda")
    )


def test_a_missing_tracker_is_refused_with_its_install_command(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match="pip install wandb"):
        engine(1, wandb=True).fit(A2C(), Counting)


@pytest.mark.parametrize("algorithm", [A2C(), A3C(), CEM()], ids=lambda each: type(each).__name__)
def test_model_checkpoint_works_even_where_lightning_sees_no_step(engine, tmp_path, algorithm):
    keeper = ModelCheckpoint(tmp_path / "kept", monitor="eval/return_mean", mode="max")
    engine(1024, eval_every=512, eval_episodes=1, callbacks=[keeper]).fit(algorithm.replace(), Counting)
    assert keeper.best_model_score == 5 and load_policy(keeper.best_model_path).act([0.0]) in (0, 1)


def test_learning_rate_monitor_sees_the_schedule(engine, tmp_path):
    monitor, witness = LearningRateMonitor("step"), Witness()
    trainer = engine(800, num_envs=1, callbacks=[monitor, witness], loggers=[CSVLogger(tmp_path / "log")])
    trainer.fit(small(A2C, lr=Linear(1.0e-2)), Counting)
    assert monitor.lrs["lr-Adam"] == pytest.approx([0.51e-2, 0.01e-2]) and "stats/lr-Adam" in witness.rows[-1]


CELLS = [
    "from lightrl import Engine\nfrom lightrl.algorithms import A2C\nclass Mine(A2C):\n    pass\n"
    "engine, algorithm = Engine(frames=256, eval_episodes=1), Mine()\nengine.fit(algorithm, 'CartPole-v1')",
    "engine.fit(algorithm, 'CartPole-v1')",
]


def test_fitting_twice_in_one_notebook_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=str(tmp_path))
    try:
        for cell in CELLS:
            shown = []
            reply = client.execute_interactive(cell, timeout=120, output_hook=lambda m, s=shown: s.append(m["content"]))
            assert reply["content"]["status"] == "ok" and "Finished" in str(shown), shown
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 2
