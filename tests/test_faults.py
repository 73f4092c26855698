"""Lost workers, damaged files, full disks, NaNs, and two runs in one folder."""

import errno
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FIT_OR_RESUME,
    ROOT,
    Counting,
    StopAt,
    Witness,
    checkpoint_of,
    learning_columns,
    noisy,
    same_weights,
    small,
)

from lightrl import Callback, Env, RunError, UsageError, load_policy
from lightrl.algorithms import A2C, A3C, CEM, DQN, IMPALA, PPO
from lightrl.cli import main
from lightrl.distributed import pool, processes


class Faulty(Counting):
    """Fails at its fiftieth step: once in the whole run if given a `marker` file to leave, and otherwise always."""

    def __init__(self, how, marker=None):
        super().__init__(lengths=(7,))
        self.how, self.marker, self.steps = how, marker, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 50 and self._is_due():
            {"raises": lambda: 1 / 0, "exits": lambda: os._exit(9), "hangs": threading.Event().wait}[self.how]()
        return super().step(action)

    def _is_due(self):
        try:
            return self.marker is None or not Path(self.marker).touch(exist_ok=False)
        except FileExistsError:
            return False


@pytest.fixture(autouse=True)
def no_worker_outlives_its_run():
    yield
    assert multiprocessing.active_children() == []


CAUSES = {"raises": "raised ZeroDivisionError", "exits": "exit code 9", "hangs": "within worker_timeout"}


@pytest.mark.parametrize(
    ("method", "how"),
    [
        (A2C, "raises"),
        (A2C, "exits"),
        (A2C, "hangs"),
        (IMPALA, "exits"),
        (A3C, "exits"),
        (A3C, "hangs"),
        (CEM, "exits"),
    ],
)
def test_a_lost_worker_is_replaced_and_its_broken_episode_dropped(engine, tmp_path, capsys, method, how):
    witness, timeout = Witness(), 4 if how == "hangs" else 600
    trainer = engine(640, workers=2, worker_timeout=timeout, console=True, callbacks=[witness])
    trainer = trainer if method is CEM else trainer.replace(num_envs=2)
    trainer = trainer.replace(workers=1) if method in (A3C, IMPALA) else trainer  # or the other could finish alone
    summary = trainer.fit(
        CEM(population=4) if method is CEM else small(method), Env(Faulty, how=how, marker=str(tmp_path / "done"))
    )
    assert summary["status"] == "finished" and witness.rows[-1]["workers/restarts"] == 1
    assert {episode.total_reward for episode in witness.episodes} == {7} and CAUSES[how] in capsys.readouterr().out


def test_the_others_keep_their_episodes_and_replay_joins_nothing_across_the_break(engine, tmp_path):
    algorithm, witness = small(DQN, n_step=3, updates_per_frame=0.01), Witness()
    env = Env(Faulty, how="exits", marker=str(tmp_path / "done"))
    engine(192, workers=2, num_envs=2, callbacks=[witness]).fit(algorithm, env)
    seen = torch.cat([batch["observation"] for batch in witness.rollouts], 1)[..., 0]
    assert sorted((row == torch.arange(96) % 7).all().item() for row in seen) == [False, True]
    sample = algorithm.replay.sample(2000)
    assert torch.equal(
        (sample["next", "observation"] - sample["observation"]).round().flatten(),
        sample["next", "reward"].round().flatten(),
    )


@pytest.mark.parametrize(("how", "message"), [("raises", r"(?s)in step.*ZeroDivisionError"), ("exits", "exit code 9")])
@pytest.mark.parametrize("method", [A2C, A3C])
def test_past_the_limit_the_run_ends_with_the_cause_after_a_checkpoint(engine, method, how, message):
    trainer = engine(10_000, workers=1, num_envs=1, max_restarts=2, log_every=16)
    with pytest.raises(RunError, match=message):
        trainer.fit(method(), Env(Faulty, how=how))
    assert checkpoint_of(trainer.out)["lightrl"]["clock"]["frames"] == 3 * 48


def test_a_spawned_worker_that_dies_before_it_has_read_a_large_policy_is_lost_like_any_other(
    engine, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text("import os, sys\nif '--multiprocessing-fork' in sys.argv: os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    spawning = processes.spawning
    monkeypatch.setattr(processes, "spawning", lambda _: spawning([torch.device("cuda")]))
    with pytest.raises(RunError, match="died as it started"):
        engine(64, workers=1, max_restarts=1).fit(A2C(hidden=(256, 256)), Counting)


def test_in_process_the_environments_own_error_comes_after_a_checkpoint(engine, capsys):
    trainer = engine(10_000, num_envs=1, console=True)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(A2C(), Env(Faulty, how="raises"))
    assert "lightrl fit --resume" in capsys.readouterr().out
    assert trainer.replace(frames=96).fit(A2C(), Env(Faulty, how="raises"), resume=trainer.out)["updates"] == 6


def test_a_learner_that_pauses_past_the_timeout_loses_no_worker(engine):
    class Pause(Callback):
        def on_rollout(self, run, batch):
            time.sleep(4.5 * (run.clock.updates == 1))

    engine(128, workers=2, num_envs=2, worker_timeout=4, max_restarts=0, asynchronous=True, callbacks=[Pause()]).fit(
        A2C(), Counting
    )


def test_a_signal_saves_and_ends_the_run_although_a_worker_hangs(engine, monkeypatch):
    class Interrupt(Callback):
        def on_rollout(self, run, batch):
            if run.clock.frames == 48:
                threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGTERM)).start()

    monkeypatch.setattr(pool, "_GRACE_SECONDS", 0.1)
    trainer = engine(10_000, workers=1, num_envs=1, callbacks=[Interrupt()])
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(A2C(), Env(Faulty, how="hangs"))
    assert checkpoint_of(trainer.out)["lightrl"]["clock"]["frames"] == 48


def test_an_error_in_the_learner_leaves_no_worker(engine):
    class Crash(Callback):
        def on_rollout(self, run, batch):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        engine(1000, workers=4, callbacks=[Crash()]).fit(A2C(), Counting)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["policy.head.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 999), flip_a_weight])
def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(engine, capsys, damage):
    whole, broken = (engine(1024, checkpoint_every=256, console=True, log_every=256) for _ in range(2))
    whole.fit(A2C(), noisy)
    broken.replace(callbacks=[StopAt(768)]).fit(A2C(), noisy)
    for name in ("last.ckpt", "best.ckpt", "frames-0000000768.ckpt"):
        damage(broken.out / "checkpoints" / name)
    with pytest.warns(UserWarning, match="frames-0000000512.ckpt"):
        load_policy(broken.out)
    broken.fit(A2C(), noisy, resume=broken.out)
    assert "last.ckpt is damaged or missing" in capsys.readouterr().out
    assert same_weights(checkpoint_of(whole.out)["state_dict"], checkpoint_of(broken.out)["state_dict"])
    assert learning_columns(whole.out) == learning_columns(broken.out)


def test_the_policy_and_the_run_both_outlive_a_damaged_replay_file(engine, capsys):
    trainer = engine(96, console=True)
    trainer.fit(algorithm := small(DQN), "CartPole-v1")
    os.truncate(next(trainer.out.glob("checkpoints/replay-*.pt")), 100)
    assert same_weights(load_policy(trainer.out), algorithm.policy)
    assert trainer.replace(frames=256).fit(small(DQN), "CartPole-v1", resume=trainer.out)["frames"] == 256
    assert "Replay starts empty" in capsys.readouterr().out


@pytest.mark.parametrize("method", [A2C, DQN])
def test_a_disk_that_fills_leaves_the_last_good_checkpoint(engine, method):
    class Fill(Callback):
        def on_checkpoint(self, run, path):
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))

    limits, trainer = resource.getrlimit(resource.RLIMIT_FSIZE), engine(192, num_envs=2, checkpoint_every=96)
    try:
        with pytest.raises(RunError, match=f"{os.strerror(errno.EFBIG)}. The last checkpoint is unharmed"):
            trainer.replace(callbacks=[Fill()]).fit(small(method), "CartPole-v1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint_of(trainer.out)["lightrl"]["clock"]["frames"] == 96 and not list(trainer.out.rglob("*.draft"))
    assert trainer.fit(small(method), "CartPole-v1", resume=trainer.out)["frames"] == 192


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_a_policy_unpickles_nothing(engine, tmp_path):
    (trainer := engine(1)).fit(A2C(), Counting)
    torch.save(checkpoint_of(trainer.out) | {"extra": Bomb(tmp_path / "went off")}, tmp_path / "odd.ckpt")
    with pytest.raises(UsageError, match="not a checkpoint"):
        load_policy(tmp_path / "odd.ckpt")
    assert not (tmp_path / "went off").exists()


def test_a_folder_in_use_refuses_a_second_writer(engine):
    class Intrude(Callback):
        def on_checkpoint(self, run, path):
            for resume in (run.folder, "auto"):
                with pytest.raises(UsageError, match="Another process is training"):
                    trainer.fit(A2C(), Counting, resume=resume)
            refused.append(path)

    trainer, refused = engine(1), []
    trainer.replace(callbacks=[Intrude()]).fit(A2C(), Counting)
    assert refused and trainer.replace(frames=512).fit(A2C(), Counting, resume="auto")["frames"] == 512


def test_the_same_command_with_resume_auto_starts_continues_and_then_does_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for frames, said in (("256", "Finished"), ("1e3", "resuming at 256"), ("1_000", "already had")):
        assert main([*FIT_OR_RESUME, frames]) == 0 and said in capsys.readouterr().out
    (run,) = Path("runs").iterdir()
    (run / "summary.json").unlink()  # as if killed just before writing it
    assert main([*FIT_OR_RESUME, "1k"]) == 0 and (run / "summary.json").is_file()
    for checkpoint in run.glob("checkpoints/*"):  # and before the first checkpoint
        checkpoint.unlink()
    assert main([*FIT_OR_RESUME, "256"]) == 0 and len(learning_columns(run)) == 1
    assert main([*FIT_OR_RESUME, "256", "--seed", "1"]) == 0 and len(list(Path("runs").iterdir())) == 2
    assert (
        main(["fit", "--algo=ppo", "--env=CartPole-v1", "--resume=auto", "--out", str(run)]) == 2
        and "another run" in capsys.readouterr().err
    )


def test_a_nan_gradient_is_named_and_never_reaches_the_weights(engine):
    class Rooted(PPO):
        def loss(self, batch):
            loss = super().loss(batch)
            loss.terms["root"] = (0 * self.critic[0].bias).sqrt().sum()
            return loss

    algorithm = Rooted(max_grad_norm=None)
    with pytest.raises(RunError, match=r"gradient of critic.0.bias became NaN"):
        engine(10).fit(algorithm, Counting)
    assert all(parameter.isfinite().all() for parameter in algorithm.parameters())


class Overflowing(Counting):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.inf if observation[0] == 3 else 1.0, *rest


def test_an_infinite_reward_in_a_worker_is_no_reason_to_restart_it(engine):
    with pytest.raises(RunError, match=r"^Overflowing \(environment 0\) gave a NaN or infinite reward at its step 3"):
        engine(1000, workers=1).fit(A2C(), Overflowing)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO(hidden=(10**6, 10**6)), {}),
        (PPO(core="lstm", core_size=10**7), {}),
        (PPO(rollout_steps=10**12), {}),
        (PPO(), {"num_envs": 10**10}),
        (PPO(frame_stack=10**5, rollout_steps=10**6), {}),
        (DQN(batch_size=10**11, buffer_size=10**11), {}),
    ],
)
def test_absurd_sizes_are_refused_before_any_work(engine, algorithm, settings):
    with pytest.raises(UsageError, match="Lower"):
        (trainer := engine(10, **settings)).fit(algorithm.replace(), "CartPole-v1")
    assert not trainer.out.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the drill forks, and reads /dev/shm")
def test_a_short_fault_drill():
    drill = subprocess.run(
        [sys.executable, ROOT / "benchmarks/fault_drill.py", "--quick"], capture_output=True, text=True
    )
    assert drill.returncode == 0, drill.stdout + drill.stderr
