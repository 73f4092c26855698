import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import checkpoint_of, lightrl_command, same_weights

from lightrl import Recipe, UsageError, load_policy
from lightrl.cli import main

HEADER = "from lightrl import Engine, Recipe\nfrom lightrl.algorithms import A2C, A3C\n"
QUICK = ["--set", "engine.eval_episodes=2", "engine.eval_every=1M", "engine.checkpoint_every=None"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def test_help_and_the_recipe_list_do_not_import_torch():
    for words in (["--help"], ["fit", "--help"], ["recipes"]):
        result = lightrl_command(*words, PYTHONPROFILEIMPORTTIME="1")
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0 and "lightrl.cli" in imported and "torch" not in imported
    assert "harlow_a3c " in result.stdout


def test_the_main_job_from_fit_to_eval():
    fit = lightrl_command(
        "fit", "--recipe", "harlow_a3c", "--frames", "40k", "--out", "my run", *QUICK, FORCE_COLOR="1"
    )
    assert (fit.returncode, fit.stderr) == (0, "")
    assert fit.stdout.isascii() and "\x1b" not in fit.stdout and "\r" not in fit.stdout
    for expected in ("2 workers updating shared weights", "frames/s", "loss/policy", "new best", "trial accuracy  1: "):
        assert expected in fit.stdout
    assert fit.stdout.endswith("Next: lightrl eval 'my run' --episodes 100\n")
    assert Path("my run/trial_accuracy.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads(lightrl_command("eval", "my run", "--episodes", "30", "--json").stdout)
    assert list(results) == ["episodes", "return_mean", "return_std", "length_mean", "trial_accuracy", "returns"]
    assert results["episodes"] == 30 and len(results["trial_accuracy"]) == 6


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fti", "Did you mean 'fit'?"),
        ("fit --recipie harlow_a3c", "Did you mean '--recipe'?"),
        ("fit --recipe harlow_a3c --frame=10", "Did you mean '--frames'?"),
        ("fit --recipe harlow_ac3", "Did you mean 'harlow_a3c'?"),
        ("fit --recipe recipes/harlow_ac3.py", "Did you mean 'harlow_a3c'?"),
        ("fit --algo pop --env CartPole-v1", "Did you mean 'ppo'?"),
        ("fit --algo ppo --env Cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("fit --algo ppo --env CartPole-v7", "Did you mean 'CartPole-v1'?"),
        ("fit --algo ppo --env Harlow1D-v0", "Did you mean 'lightrl/Harlow1D-v0'?"),
        ("fit --algo ppo --env helpers:Countin", "Did you mean 'Counting'?"),
        ("fit --algo ppo --env nowhere:Env", "Cannot import 'nowhere'"),
        ("fit --algo ppo --env missing.py:Env", "There is no file"),
        ("fit --algo ppo", "needs --env"),
        (
            "fit --algo td3 --env CartPole-v1",
            "as it is: a2c, a3c, vpg, ppo, impala, dqn, ddqn, drqn, c51, qrdqn, rainbow, pqn, lesson, sac, cmaes,",
        ),
        ("fit --recipe harlow_a3c --set algorithm.gama=0.5", "Did you mean 'gamma'?"),
        ("fit --recipe harlow_a3c --set gamma=0.5", "Did you mean 'algorithm.gamma'?"),
        ("fit --recipe harlow_a3c --set engin.seed=1", "Did you mean 'engine.seed'?"),
        ("fit --recipe harlow_a3c --set env.recuring=1", "Did you mean 'recurring'?"),
        ("fit --recipe harlow_a3c --set algorithm.lr", "NAME=VALUE"),
        ("fit --recipe harlow_a3c --frames lots", "frames must be a whole number"),
        ("fit --recipe harlow_a3c --accelerator gup", "Did you mean 'gpu'?"),
        ("fit --recipe harlow_a3c --frames 10.000", "frames must be a whole number"),
        ("fit --recipe harlow_a3c --seed none", "seed must be a whole number"),
        ("fit --recipe harlow_a3c --set algorithm.gamma=0.5 --set algorithm.gamma=0.6", "more than once"),
        ("fit --recipe harlow_a3c --frames 5 --set engine.frames=6", "Both --frames and --set"),
        ("fit --algo ppo --env CartPole-v1 --set env.source=Acrobot-v1", "Both --env and --set"),
        ("fit --recipe harlow_a3c --set algorithm.hidden=1,024", "Write 1024 for one number"),
        ("fit --recipe harlow_a3c --set algorithm.hidden=1,536", "Write 1536 for one number"),
        ("fit --recipe harlow_a3c --set algorithm.hidden=512,2,048", "Write 2,048 without its comma"),
        ("fit --recipe harlow_a3c --set algorithm.lr=0,001", "with a point for decimals"),
        ("fit --recipe harlow_a3c --set algorithm.lr=Linear(1,end=0,end=1)", "each argument once"),
        ("fit --algo ppo --env Pendulum-v1 --set env.g=9,81", "with a point for decimals"),
        ("fit --algo ppo --env Pendulum-v1 --set env.g=1/2", "It takes a number"),
        ("fit --algo ppo --env FrozenLake-v1 --set env.is_slippery=nope", "It takes true, false, yes, no"),
        ("fit --algo ppo --env FrozenLake-v1 --set env.desc=[SF,FG", "brackets or quotes"),
        ("fit --recipe harlow_a3c --seed 1 --seed=2", "--seed is given more than once"),
        ("fit --resume nothing", "There is no run at nothing."),
        ("eval .", "is not a run folder"),
        ("fit", "--recipe, --algo and --resume is required"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(command, expected, capsys):
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert expected in output.err and output.err.count("\n") == 1 and output.out == ""
    assert not list(Path().iterdir())


TYPED = """
from typing import Literal
from helpers import Counting
open("imports", "a").write("once ")
class Typed(Counting):
    def __init__(self, wind=True, mode="on", light: Literal["on", "off"] | None = None, level: "str" = "1",
                 steps: int = 5, gravity=10, size=(1, 1), names: list[str] = (), **more):
        super().__init__()
"""


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("env.wind=no", False),
        ("env.wind=ON", True),
        ("env.unlisted=off", False),
        ("env.unlisted='off'", "off"),
        ("env.unlisted=to be, or not", "to be, or not"),
        ('env.unlisted={"a": false}', {"a": False}),
        ("env.mode=off", "off"),
        ("env.light=off", "off"),
        ("env.level=007", "007"),
        ("env.level=a,b", "a,b"),
        ("env.steps=1,024", 1024),
        ("env.steps=1e3", 1000),
        ("env.gravity=-1.5k", -1500),
        ("env.gravity=inf", float("inf")),
        ("env.size=-2,3", (-2, 3)),
        ("env.names=[no,1]", ["no", "1"]),
        ("algorithm.normalize_rewards=off", False),
        ("algorithm.hidden=64,128", (64, 128)),
        ("algorithm.hidden=(8,128)", (8, 128)),
        ("engine.frames=1,000,000", 10**6),
        ("engine.wandb=no", False),
        ("engine.compile=no", False),
        ("engine.out=2024", "2024"),
    ],
)
def test_a_typed_value_is_read_as_its_settings_type(typed, value, monkeypatch):
    Path("typed.py").write_text(TYPED)
    monkeypatch.setattr(Recipe, "fit", lambda recipe, resume: recipes.append(recipe))
    recipes, (part, name) = [], typed.partition("=")[0].split(".")
    assert main(["fit", "--algo=ppo", "--env=typed.py:Typed", "--set", typed]) == 0
    assert repr(getattr(recipes[0], part).settings[name]) == repr(value)


def test_reading_an_environments_types_does_not_run_its_file_again():
    Path("typed.py").write_text(TYPED)
    assert main(["fit", "--algo=a2c", "--env=typed.py:Typed", "--frames=1", *QUICK, "env.wind=no", "env.steps=3"]) == 0
    assert Path("imports").read_text() == "once "


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("recipe = Recipe(A2C(gama=1), 'CartPole-v1')", "mine.py, line 3: A2C has no setting 'gama'"),
        ("def f():\n    return 1 / 0\nf()", "mine.py, line 4: ZeroDivisionError"),
        ("recipe = Recipe(A2C(), 'CartPole-v1'", "mine.py, line 3: SyntaxError"),
        ("recipe = Recipe(A2C, 'CartPole-v1')", "mine.py, line 3: A recipe's algorithm must be an instance"),
        ("x = 1", "must set `recipe = Recipe("),
    ],
)
def test_an_error_in_a_recipe_shows_its_file_and_line(line, expected, capsys):
    Path("mine.py").write_text(HEADER + line)
    assert main(["fit", "--recipe", "mine.py"]) == 2
    assert expected in capsys.readouterr().err


def test_a_failure_while_running_exits_with_1_and_its_traceback(capsys):
    Path("bad.py").write_text(
        "from helpers import Counting\nclass Bad(Counting):\n    def step(self, action):\n        1 / 0\n"
    )
    assert main(["fit", "--algo", "a2c", "--env", "bad.py:Bad"]) == 1
    assert 'bad.py", line 4' in capsys.readouterr().err


def test_a_moved_run_resumes_from_its_folder_alone_with_its_overrides():
    Path("mine.py").write_text(
        HEADER + "import gymnasium as gym\nclass Mine(A2C):\n    pass\n"
        "recipe = Recipe(Mine(entropy_cost=lambda progress: 0.1), lambda: gym.make('CartPole-v1'))\n"
    )
    for out, frames in (("whole", "1024"), ("half", "512")):
        assert (
            main(["fit", "--recipe", "mine.py", "--frames", frames, "--out", out, *QUICK, "algorithm.gamma=0.5"]) == 0
        )
    Path("mine.py").unlink()
    Path("half").rename("moved")
    assert lightrl_command("fit", "--resume", "moved", "--frames", "1024").returncode == 0
    assert same_weights(checkpoint_of("whole")["state_dict"], checkpoint_of("moved")["state_dict"])


def test_opening_a_run_executes_none_of_its_code_without_trust(capsys):
    source = "open('executed', 'w').close()\nclass Mine(A2C):\n    pass\nrecipe = Recipe(Mine(), 'CartPole-v1')\n"
    Path("mine.py").write_text(HEADER + source)
    assert main(["fit", "--recipe", "mine.py", "--frames", "1", "--out", "run", *QUICK]) == 0
    assert capsys.readouterr().out.endswith("Next: lightrl eval run --episodes 100 --trust\n")
    Path("executed").unlink()
    for name in [name for name in sys.modules if name.startswith("lightrl_file_")]:  # as in a new process
        del sys.modules[name]
    with pytest.raises(UsageError, match=r"Mine from its recipe.*importable.*--trust"):
        load_policy("run")
    assert main(["eval", "run"]) == 2 and not Path("executed").exists()
    assert main(["eval", "run", "--trust"]) == 0 and Path("executed").exists()


def test_a_stored_environment_cannot_name_just_any_function(capsys):
    assert main(["fit", "--algo", "a2c", "--env", "CartPole-v1", "--frames", "1", "--out", "run", *QUICK]) == 0
    checkpoint = checkpoint_of("run")
    checkpoint["lightrl"]["env"]["settings"] = {"source": "os:makedirs", "name": "executed"}
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    assert main(["eval", "run"]) == 2 and "--trust" in capsys.readouterr().err and not Path("executed").exists()


def test_a_script_with_no_main_guard_runs_workers_once_and_can_be_resumed_by_the_command():
    Path("script.py").write_text(
        HEADER + "import gymnasium as gym\nfrom helpers import Counting\nprint('script ran')\n"
        "class Mine(A2C):\n    pass\nclass Own(Counting):\n    pass\ngym.register('Own-v0', '__main__:Own')\n"
        "Engine(frames=512, workers=1, out='run', console=False).fit(Mine(), 'Own-v0')\n"
    )
    variables = {"PYTHONPATH": str(Path(__file__).parent)}
    script = subprocess.run([sys.executable, "script.py"], env=os.environ | variables, capture_output=True, text=True)
    assert (script.returncode, script.stdout, script.stderr) == (0, "script ran\n", "")
    assert main(["fit", "--resume", "run", "--frames", "768", "--workers", "0"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["frames"] == 768


def test_eval_imports_the_package_that_registers_the_runs_environment(capsys):
    source = (
        "import gymnasium as gym, helpers\nclass Maze(helpers.Counting):\n    pass\ngym.register('Maze-v0', Maze)\n"
    )
    Path("mazes.py").write_text(source)
    Path("mine.py").write_text(HEADER + "import mazes\nrecipe = Recipe(A2C(), 'Maze-v0')\n")
    assert main(["fit", "--recipe", "mine.py", "--frames", "1", "--out", "run", *QUICK, "engine.console=False"]) == 0
    del sys.modules["mazes"], gym.registry["Maze-v0"]
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return_mean"] == 5


def group_is_gone(process):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True).stdout
        if not re.search(rf"^ *{process.pid} +[^Z ]", listing, re.MULTILINE):
            return True
        time.sleep(0.1)
    return False


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize(("algo", "name"), [("a3c", "SIGINT"), ("a2c", "SIGTERM"), ("a3c", "SIGKILL")])
def test_a_signal_leaves_a_checkpoint_and_no_process(algo, name):
    command = [sys.executable, "-m", "lightrl", "fit", "--algo", algo, "--env", "CartPole-v1", "--frames", "100M"]
    command += ["--workers", "2", "--out", "run", "--set", "engine.checkpoint_every=2000", "engine.compile=False"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            next(line for line in process.stdout if "last.ckpt" in line)
            number = getattr(signal, name)
            (os.kill if name == "SIGKILL" else os.killpg)(process.pid, number)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert group_is_gone(process) and checkpoint_of("run")["lightrl"]["clock"]["frames"] >= 2000
    if name != "SIGKILL":
        assert (process.returncode, err) == (128 + number, "")
        assert out.endswith("Next: lightrl fit --resume run\n")
