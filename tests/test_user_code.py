"""The user's code and ours do not disturb each other, and nothing is accepted and ignored."""

import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import Counting, Witness, checkpoint_of, small, task_for
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from lightrl import Callback, Engine, UsageError, load_policy
from lightrl.algorithms import A2C, A3C, CMAES, DQN, IMPALA, PPO, SAC
from lightrl.cli import main

SMALL = {"num_envs": 2, "eval_episodes": 2}


def test_fit_gives_the_global_generators_back(engine):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(lambda: engine(32, eval_every=16, **SMALL).fit(small(A2C), Counting)) == draws(lambda: None)


@pytest.mark.parametrize("method", [PPO, DQN])
def test_an_environment_that_reseeds_the_globals_does_not_make_exploration_repeat(engine, method):
    class FixedLayout(Counting):
        def reset(self, **arguments):
            np.random.seed(7), torch.manual_seed(7)
            return super().reset(**arguments)

    agent = small(method, lr=0, **{"warmup_frames": 999} if method is DQN else {})
    engine(320, num_envs=1, callbacks=[seen := Witness()]).fit(agent, lambda: FixedLayout((4,)))
    episodes = torch.cat([batch["action"] for batch in seen.rollouts], 1).reshape(-1, 4).tolist()
    assert len(set(map(tuple, episodes))) >= 12


def test_an_environment_may_take_gradients_and_change_directory(tmp_path, monkeypatch):
    class Simulator(Counting):
        def __init__(self):
            super().__init__()
            os.chdir("assets")

        def step(self, action):
            (x := torch.ones(2, requires_grad=True)).square().sum().backward()
            return super().step(action)[0], x.grad.sum().item(), *super().step(action)[2:]

    monkeypatch.chdir(tmp_path)
    Path("assets").mkdir()
    summary = Engine(frames=32, out="run", eval_max_steps=3, console=False, **SMALL).fit(small(A2C), Simulator)
    assert summary["evaluation"]["return_mean"] == 12 and Path.cwd() == tmp_path
    assert Path("run/checkpoints/last.ckpt").is_file() and not any(Path("assets").iterdir())


class Exclusive(Counting):
    def __init__(self, lock):
        super().__init__()
        self.lock, self.file = lock, open(lock, "x")  # noqa: SIM115

    def close(self):
        self.file.close()
        os.remove(self.lock)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_simulator_that_allows_one_instance_trains_and_is_evaluated(engine, tmp_path, workers):
    def make():
        return Exclusive(tmp_path / "lock")

    one = engine(32, num_envs=1, workers=workers, eval_every=16, eval_episodes=3, callbacks=[seen := Witness()])
    one.fit(agent := small(A2C), make)
    assert [(frames, results["episodes"]) for frames, results in seen.evaluations] == [(16, 3), (32, 3)]
    assert one.evaluate(agent, make, episodes=5)["episodes"] == 5
    with pytest.raises(UsageError, match="Set num_envs to 1"):
        engine(32, num_envs=2).fit(small(A2C), make)


class WithChildren(Counting):
    def __init__(self):
        super().__init__()
        self.program = subprocess.Popen(["sleep", "600"])

    def close(self):
        self.program.terminate()
        with open(os.environ["ENDED"], "a") as file:
            print(self.program.wait(), file=file)


def test_an_environment_can_end_its_subprocess_in_workers_and_evaluators(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("ENDED", str(tmp_path / "ended"))
    engine(32, workers=1, evaluators=1, eval_every=32, worker_timeout=30, **SMALL).fit(small(A2C), WithChildren)
    assert (tmp_path / "ended").read_text().split() == ["-15"] * 5


class Scratch(Counting):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()

    def step(self, action):
        Path(self.folder, "state").touch()
        return super().step(action)

    def close(self):
        shutil.rmtree(self.folder)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_with_a_scratch_folder_resumes_with_new_episodes(engine, tmp_path, capsys, workers):
    engine(32, out=tmp_path, workers=workers, **SMALL).fit(small(A2C), Scratch)
    assert engine(64, out=tmp_path, console=True).fit(small(A2C), Scratch, resume=tmp_path)["frames"] == 64
    assert "which they used, is gone" in capsys.readouterr().out


class Market(Counting):
    def __init__(self):
        super().__init__()
        self.prices = np.random.default_rng(0).random(500_000)


def test_a_large_table_stays_out_of_the_best_checkpoint(engine, tmp_path, capsys):
    engine(32, out=tmp_path / "a", console=True, **SMALL).fit(small(A2C), Market)
    best = tmp_path / "a/checkpoints/best.ckpt"
    assert best.stat().st_size < 1e6 and "takes 4.0 MB" in capsys.readouterr().out
    assert engine(64, **SMALL).fit(small(A2C), Market, resume=best)["frames"] == 64


def test_an_id_that_the_script_registers_reaches_workers(engine, monkeypatch):
    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", lambda: Counting((3,))))
    summary = engine(32, workers=1, **SMALL).fit(
        small(A2C), lambda: gym.wrappers.ClipReward(gym.make("Own-v0"), 0, 0.5)
    )
    assert summary["train_return"] == 1.5


@pytest.mark.parametrize(("wrapper", "setting"), [("Observation", "observations"), ("Reward", "rewards")])
def test_wrappers_that_keep_statistics_are_noticed_even_without_a_console(engine, wrapper, setting):
    with pytest.warns(UserWarning, match=f"Normalize{wrapper} keeps statistics.*normalize_{setting}=True"):
        engine(16, **SMALL).fit(small(A2C), lambda: getattr(gym.wrappers, f"Normalize{wrapper}")(Counting()))


def test_hooks_can_do_at_the_start_what_they_can_do_later(engine, tmp_path):
    class AtOnce(Callback):
        def on_start(self, run):
            run.algorithm.log("begun", 1.0)
            run.algorithm.optimizers().param_groups[0]["eps"] = 0.125
            run.stop()

    assert engine(64, out=tmp_path, callbacks=[AtOnce()], **SMALL).fit(small(A2C), Counting)["frames"] == 0
    assert checkpoint_of(tmp_path)["optimizer_states"][0]["param_groups"][0]["eps"] == 0.125
    assert engine(64, out=tmp_path, **SMALL).fit(small(A2C), Counting, resume=tmp_path)["frames"] == 64


def test_a_layer_that_is_replaced_at_the_start_is_trained(engine):
    class Replace(Callback):
        def on_start(self, run):
            run.algorithm.critic = torch.nn.Linear(4, 1)
            self.before = run.algorithm.critic.weight.clone()

    engine(32, callbacks=[replace := Replace()], **SMALL).fit(agent := small(A2C), "CartPole-v1")
    assert not torch.equal(agent.critic.weight, replace.before)


def scheduled(method, form, by_hand=False, **settings):
    class Scheduled(method):
        def configure_optimizers(self):
            self.scheduler = StepLR(optimizer := super().configure_optimizers(), 1, 0.5)
            if form == "plateau":
                self.scheduler = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            if form == "lists":
                return [optimizer], [self.scheduler]
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler, "interval": "step"}}

        def optimize(self, *arguments, **named):
            self.record("rate", self.updater.optimizers(self)[0].param_groups[0]["lr"])
            super().optimize(*arguments, **named)
            if by_hand:
                self.scheduler.step()

    return Scheduled(lr=2.0**-10, hidden=4, rollout_steps=8, **settings)


@pytest.mark.parametrize(
    ("form", "by_hand", "halvings"), [("step", False, 8), ("step", True, 8), ("lists", False, 4), ("plateau", False, 3)]
)
def test_a_lightning_scheduler_is_stepped_once_and_resumes(engine, tmp_path, form, by_hand, halvings):
    for frames in (32, 64):
        agent = scheduled(PPO, form, by_hand, epochs=2)
        engine(frames, out=tmp_path, eval_every=16, **SMALL).fit(agent, Counting, resume="auto")
    assert checkpoint_of(tmp_path)["optimizer_states"][0]["param_groups"][0]["lr"] == 2.0 ** (-10 - halvings)


def test_a3cs_workers_follow_a_scheduler(engine):
    engine(64, workers=1, log_every=16, callbacks=[seen := Witness()], **SMALL).fit(scheduled(A3C, "step"), Counting)
    assert [row["stats/rate"] for row in seen.rows[:3]] == [2.0**-10, 2.0**-11, 2.0**-12]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (DQN, {"lr": 0.1, "critic_lr": 0.01}),
        (DQN, {"priority_exponent": 0.1}),
        (SAC, {"importance_exponent": 0.1}),
        (DQN, {"sequence_length": 3}),
        (DQN, {"burn_in": 1}),
        (PPO, {"core_size": 3}),
        (PPO, {"core_inputs": ()}),
        (PPO, {"initial_std": 0.1}),
        (PPO, {"image_layout": "hwc"}),
        (IMPALA, {"policy_cloning_cost": 0.1}),
        (IMPALA, {"warmup_frames": 8}),
    ],
)
def test_a_setting_without_effect_gets_a_note(engine, capsys, method, settings):
    engine(16, num_envs=1, workers=0, console=True).fit(method(**settings), task_for(method))
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines() if "no effect" in line] == [*settings][:1]


def test_a_run_without_an_update_and_a_warm_up_after_training_get_notes(engine, capsys):
    engine(512, workers=0, console=True).fit(IMPALA(replay="uniform"), "CartPole-v1")
    assert "nothing was learned" in capsys.readouterr().out
    first = engine(96, console=True).fit(small(SAC), "Pendulum-v1")
    assert "warm-up" not in capsys.readouterr().out
    engine(96, console=True).fit(SAC.load_from_checkpoint(first["folder"]), "Pendulum-v1")
    assert "first 64 frames are a warm-up" in capsys.readouterr().out


def test_as_many_episodes_are_played_as_were_asked_for_and_a_policy_can_be_evaluated(engine):
    policy = load_policy(engine(16, **SMALL).fit(small(A2C), Counting)["folder"])
    results = Engine(eval_max_steps=10).evaluate(policy, lambda: Counting((5, 50)), episodes=100)
    assert results["episodes"] == 100 and results["cut_episodes"] > 0


def test_an_evaluation_epsilon_takes_random_actions():
    class Paying(Counting):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation * 0, float(action), *rest

    agent = small(A2C)
    assert Engine().evaluate(agent, Paying)["return_std"] == 0
    assert Engine(eval_epsilon=1).evaluate(agent, Paying, episodes=200)["return_mean"] == pytest.approx(2.5, abs=0.3)


def test_impala_scales_the_rewards_that_it_has_clipped(engine):
    def deviation(scale):
        agent = IMPALA(clip_rewards="sign", lr=0)
        engine(256, workers=0, num_envs=4).fit(agent, lambda: gym.wrappers.TransformReward(Counting(), scale.__mul__))
        return agent.scale_rewards(torch.ones(())).item()

    assert deviation(100.0) == deviation(1.0)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"algorithm.{name}=1G" for name in ("frame_stack", "n_step", "sequence_length", "burn_in", "hidden")),
        *("engine.threads=10G", f"engine.seed={'9' * 400}", f"algorithm.lr={'-' * 50_000}1"),
    ],
    ids=lambda setting: setting[:24],
)
def test_sizes_that_no_machine_could_hold_are_refused(setting, tmp_path, capsys):
    assert main(["fit", "--algo=dqn", "--env=CartPole-v1", f"--out={tmp_path}", f"--set={setting}"]) == 2
    assert setting.partition("=")[0].partition(".")[2] in capsys.readouterr().err


def test_another_default_dtype_is_named(engine):
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(UsageError, match=r"default dtype is torch\.float64"):
            engine(16).fit(CMAES(), "CartPole-v1")
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_escape_code_in_an_error_stays_text(capsys):
    assert main(["eval", "\x1b[2Jnowhere"]) == 2 and "\x1b" not in capsys.readouterr().err
