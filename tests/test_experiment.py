"""Resuming, `--resume auto`, sweeps and reports agree on what the same experiment is."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import Witness, checkpoint_of, small

from lightrl import Engine, Env, Recipe, UsageError
from lightrl.algorithms import A2C, A3C, DQN
from lightrl.cli import main
from lightrl.experiments import report, sweep

TASK = """
import gymnasium as gym, numpy as np
class Task(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(2, np.float32), {}
    def step(self, action):
        self.t += 1
        return np.zeros(2, np.float32), PAY, self.t == 4, False, {}
"""
RECIPE = """
from lightrl import Engine, Recipe
from lightrl.algorithms import A2C
class Mine(A2C):
    def scale_rewards(self, reward):
        return SIGN * reward
recipe = Recipe(Mine(hidden=4, rollout_steps=4), "CartPole-v1", Engine(frames=16, num_envs=2, eval_episodes=1))
"""
FIT = ["fit", "--algo=a2c", "--env=task.py:Task", "--set", "engine.num_envs=1", "engine.eval_episodes=1"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary_of(run):
    return json.loads(Path(run, "summary.json").read_text())


def test_a_resumed_run_takes_the_edited_file_and_a_new_best(capsys):
    Path("task.py").write_text(TASK.replace("PAY", "1.0"))
    assert main([*FIT, "--frames=64", "--out=run"]) == 0
    Path("task.py").write_text("# Only a comment.\n" + TASK.replace("PAY", "1.0"))
    assert main(["fit", "--resume=run", "--frames=96"]) == 0
    assert "changes" not in (said := capsys.readouterr().out) and "gamma" not in said
    Path("task.py").write_text(TASK.replace("PAY", "-5.0"))
    assert main(["fit", "--resume=run", "--frames=160"]) == 0
    assert "the environment's code" in capsys.readouterr().out
    assert [summary_of("run")[name] for name in ("train_return", "best_return")] == [-20, -20]
    assert checkpoint_of("run", "best-until-0000000096.ckpt")["lightrl"]["run"]["evaluation"]["best_score"] == 4


def test_a_changed_task_empties_replay(engine):
    engine(128, out="run", num_envs=1).fit(small(DQN), Env("CartPole-v1"))
    engine(160, out="run", num_envs=1).fit(agent := small(DQN), Env("CartPole-v1", max_episode_steps=5), resume="run")
    assert len(agent.replay) == 32


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_project_goes_on_with_its_own_files_wherever_it_is(how, monkeypatch, tmp_path, capsys):
    Path("laptop").mkdir()
    Path("laptop/task.py").write_text(TASK.replace("PAY", "1.0"))
    monkeypatch.chdir("laptop")
    assert main([*FIT, "--frames=32", "--resume=auto"]) == 0
    how(tmp_path / "laptop", tmp_path / "cluster")
    monkeypatch.chdir(tmp_path / "cluster")
    assert main([*FIT, "--frames=64", "--resume=auto"]) == 0
    (run,) = Path("runs").iterdir()
    assert "resuming at 32" in (said := capsys.readouterr().out) and "changes" not in said
    how(tmp_path / "cluster", tmp_path / "third")
    monkeypatch.chdir(tmp_path / "third")
    Path("task.py").write_text(TASK.replace("PAY", "2.0"))
    assert main(["eval", str(run), "--json"]) == 0 and json.loads(capsys.readouterr().out)["return_mean"] == 8
    assert main(["fit", f"--resume={run}", "--frames=96"]) == 0 and summary_of(run)["train_return"] == 8


def test_settings_that_are_not_given_keep_their_stored_values(capsys):
    Engine(frames=32, out="run", seed=3, num_envs=2, eval_episodes=3).fit(A2C(gamma=0.5, hidden=4), "CartPole-v1")
    summary = Engine(frames=64, callbacks=[seen := Witness()]).fit(agent := A2C(), "CartPole-v1", resume="run")
    assert (agent.gamma, agent.hidden, len(seen.rollouts[0]), summary["evaluation"]["episodes"]) == (0.5, (4,), 2, 3)
    assert "changes" not in capsys.readouterr().out
    Engine(frames=96, out="run").fit(A2C(gamma=0.99), "CartPole-v1", resume="auto")
    assert "algorithm.gamma was 0.5 and is now 0.99" in capsys.readouterr().out
    Engine(out="run").fit(A2C(gamma=0.7), "CartPole-v1", resume="auto")
    assert "results are from before these changes" in capsys.readouterr().out


def pendulum(g):
    return gym.make("Pendulum-v1", g=g, max_episode_steps=4)


@pytest.mark.parametrize("task", [lambda g: lambda: pendulum(g), lambda g: partial(pendulum, g)])
def test_what_a_closure_or_a_partial_holds_tells_experiments_apart(task):
    for g, seed in [(1, 0), (1, 1), (30, 0), (30, 1), (30, 1)]:
        engine = Engine(frames=16, seed=seed, num_envs=1, eval_episodes=1, console=False)
        engine.fit(A2C(hidden=4), task(g), resume="auto")
    assert len(list(Path("runs").iterdir())) == 4
    made = report("runs", console=False)
    assert [row["seeds"] for row in made["scores"]] == [2, 2] and not made["comparisons"]


def test_what_an_eval_env_holds_tells_evaluations_apart():
    def recipe(g, seed=0, **settings):
        engine = Engine(frames=16, seed=seed, num_envs=1, eval_episodes=1, eval_every=16, console=False)
        return Recipe(
            A2C(hidden=4, **settings), partial(pendulum, 1), engine.replace(eval_env=g and partial(pendulum, g))
        )

    for each in (recipe(1), recipe(1, seed=1), recipe(30, seed=2), recipe(None, gamma=0.5)):
        each.fit()
    made = report("runs", console=False)
    assert sorted(row["seeds"] for row in made["scores"]) == [1, 1, 2] and len(made["comparisons"]) == 1
    for _ in range(2):
        assert sweep(recipe(1), seeds=1, out="sweep", console=False)[0]["status"] == "finished"
    with pytest.raises(UsageError, match=r"the code of engine\.eval_env, or a value that it uses, differs"):
        sweep(recipe(30), seeds=1, out="sweep", console=False)


def test_a_sweep_refuses_the_folder_of_another_experiment():
    Path("mine.py").write_text(RECIPE.replace("SIGN", "1"))
    sweep("mine.py", seeds=1, out="sweep", console=False)
    Path("mine.py").write_text(RECIPE.replace("SIGN", "1") + "# Only a comment.\n")
    assert sweep("mine.py", seeds=1, out="sweep", console=False)[0]["status"] == "finished"
    recipe = Recipe.load("mine.py")
    other_class = Recipe(A3C(hidden=4, rollout_steps=4), recipe.env, recipe.engine)
    other_class._origin = recipe._origin
    Path("mine.py").write_text(RECIPE.replace("SIGN", "-1"))
    others = {"A3C": other_class, "num_envs was 2": recipe.override({"engine.num_envs": 4}), "code": "mine.py"}
    for difference, other in others.items():
        with pytest.raises(UsageError, match=f"another experiment: .*{difference}"):
            sweep(other, seeds=1, out="sweep", console=False)


def test_the_copy_of_a_recipe_says_when_the_original_has_changed(capsys):
    Path("mine.py").write_text(RECIPE.replace("SIGN", "1"))
    assert main(["fit", "--recipe=mine.py", "--out=run"]) == 0
    Path("mine.py").write_text(RECIPE.replace("SIGN", "-1"))
    assert main(["fit", "--resume=run", "--frames=32"]) == 0
    assert "has changed since this run copied it" in capsys.readouterr().out
    assert main(["fit", "--recipe=mine.py", "--out=run", "--resume=auto", "--frames=48"]) == 0
    assert "the code of algorithm" in capsys.readouterr().out
