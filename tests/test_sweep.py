import errno
import json
import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import Counting, checkpoint_of, same_weights

from lightrl import Callback, Engine, Linear, Recipe, RunError, UsageError, experiments
from lightrl.algorithms import A2C, CEM
from lightrl.cli import main
from lightrl.cli.parsing import parse_list
from lightrl.distributed import processes
from lightrl.experiments import report, search, sweep
from lightrl.storage import files

QUICK = {"eval_episodes": 1, "checkpoint_every": None, "eval_every": 10**6}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("last.ckpt")}


def test_seeds_times_a_grid_to_the_harlow_figure_and_again_for_only_what_is_missing(capsys):
    words = [
        "sweep",
        "--recipe",
        "harlow_a3c",
        "--workers",
        "0",
        "--out",
        "s",
        "--grid",
        "algorithm.hidden=(8,8),4",
        "--frames",
    ]
    quick = ["--set", "engine.num_envs=4", "engine.eval_episodes=1", "engine.eval_every=1M", "engine.callbacks=none"]
    assert main([*words, "1200", "--seeds", "1", *quick]) == 0
    first = stamps("s")
    assert main([*words, "1200", "--seeds", "2", *quick]) == 0
    assert capsys.readouterr().out.endswith("Next: lightrl report s\n")
    assert len(first) == 2 and len(stamps("s")) == 4 and first.items() <= stamps("s").items()
    assert json.loads(Path("s/hidden=4/1/config.json").read_text())["engine"]["settings"]["seed"] == 1
    assert [row["seeds"] for row in report("s")["scores"]] == [2, 2] and Path(
        "s/report/trial-accuracy-hidden-4.svg"
    ).is_file()
    assert main([*words, "1200", "--seeds", "2", *quick, "algorithm.gamma=0.5"]) == 2
    assert "algorithm.gamma was 0.8 and is now 0.5" in capsys.readouterr().err


class Picky(A2C):
    def on_rollout(self, run, batch):
        if self.gamma == 0.1 and not Path("mended").exists():
            raise KeyError("[red]no")
        if self.gamma == 0.2 and not Path("mended").exists():
            os._exit(5)
        if self.gamma == 0.4 and not Path("mended").exists():
            with files.writing(run.folder / "metrics.csv"):
                raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_run_stops_no_other_and_is_tried_again(capsys):
    def go(frames):
        recipe = Recipe(Picky(), Counting, Engine(frames=frames, **QUICK))
        return sweep(recipe, out="s", seeds=[7], grid={"algorithm.gamma": [0.1, 0.2, 0.3, 0.4]})

    runs = go(256)
    assert [run["status"] for run in runs] == ["failed", "failed", "finished", "failed"] and runs[2]["score"] == 5
    assert runs[3]["error"].endswith("No space left on device. Make room, then give the same command again.")
    assert "KeyError: '[red]no'" in capsys.readouterr().out and "exit code 5" in runs[1]["error"]
    assert "in on_rollout" in Path("s/gamma=0.1/7.log").read_text()
    Path("mended").touch()
    assert [checkpoint_of(run["folder"])["lightrl"]["clock"]["frames"] for run in go(512)] == [512] * 4


class Stall(Callback):
    """Holds seed 1 just after its first checkpoint, until the test has killed the sweep."""

    def on_checkpoint(self, run, path):
        if run.folder.name == "1" and not Path("killed").exists():
            Path("stalled").write_text(str(os.getpid()))
            time.sleep(100)


def three_seeds(out):
    engine = Engine(frames=1024, callbacks=[Stall()], **QUICK | {"checkpoint_every": 256})
    return sweep(Recipe(A2C(lr=Linear(1e-2)), "CartPole-v1", engine), out=out, seeds=3, parallel=1, console=False)


def test_a_sweep_killed_halfway_redoes_nothing_and_ends_as_an_unbroken_one():
    with processes.spawning([]) as context:
        (process := context.Process(target=three_seeds, args=("s",))).start()
    while process.is_alive() and not (Path("stalled").exists() and Path("stalled").read_text()):
        time.sleep(0.05)
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int(Path("stalled").read_text())).wait(20)
    Path("killed").touch()
    before = stamps("s/default/0")
    for broken, whole in zip(three_seeds("s"), three_seeds("whole"), strict=True):
        assert same_weights(*(checkpoint_of(run["folder"])["state_dict"] for run in (broken, whole)))
    assert before and before == stamps("s/default/0")


class Tuned(CEM):
    """Scores its own `sigma`. A poor one lingers, to be pruned."""

    def evaluate(self, *args, **kwargs):
        time.sleep(0.7 * (Path("linger").exists() and self.clock.frames > 56))
        return {"cost": abs(self.sigma - 1) + 9 * Path("linger").exists()}


def test_a_search_stays_in_range_goes_on_and_prunes():
    pytest.importorskip("optuna")
    recipe = Recipe(Tuned(start=[0], population=4), sum, Engine(frames=120, eval_every=4, checkpoint_every=None))
    ranges = {"algorithm.sigma": "1..2:log", "algorithm.episodes": "1..3", "algorithm.hidden": [(2, 2), (3,)]}
    search = partial(experiments.search, seeds=0)
    first = search(recipe, out="s", ranges=ranges, trials=5, prune=False)
    sigmas, episodes = ([run["changes"][f"algorithm.{name}"] for run in first] for name in ("sigma", "episodes"))
    assert sigmas == sorted(set(sigmas)) and 1 < min(sigmas) < max(sigmas) < 2 and set(episodes) <= {1, 2, 3}
    with Path("s/optuna.journal").open("a") as journal:
        journal.write('{"op_co')  # as a full disk leaves it
    Path("linger").touch()
    before, again = stamps("s"), search(recipe, out="s", ranges=ranges, trials=6)
    assert again[:5] == first and again[5]["status"] == "pruned" and before.items() <= stamps("s").items()
    assert checkpoint_of(again[5]["folder"])["lightrl"]["clock"]["frames"] < 120
    with pytest.raises(UsageError, match="other ranges"):
        search(recipe, out="s", ranges=ranges | {"algorithm.episodes": "1..4"})
    others = {"frames": (60, 240, None), "eval_max_steps": (5,), "seed": (1,)}
    for name, value in ((name, value) for name, values in others.items() for value in values):
        with pytest.raises(UsageError, match=name):
            search(recipe.override({f"engine.{name}": value}), out="s", ranges=ranges, trials=7)
    assert search(recipe, out="s", ranges=ranges, trials=6) == again


def test_new_seeds_cannot_have_less_than_the_budget_of_the_finished_ones():
    recipe = Recipe(A2C(rollout_steps=4), Counting, Engine(frames=64, num_envs=2, **QUICK))
    sweep(recipe, out="s", seeds=np.arange(1), console=False)
    for frames in (32, None):
        with pytest.raises(UsageError, match="its budget is 64 frames"):
            sweep(recipe.override({"engine.frames": frames}), out="s", seeds=2)


@pytest.fixture
def planned(monkeypatch):
    """The recipes that a sweep or a search would run."""
    recipes = []

    def plan(board, next_entry, watch):
        recipes.extend(entry.recipe for entry in iter(next_entry, None))

    monkeypatch.setattr("lightrl.experiments.board.Board.run", plan)
    return recipes


@pytest.mark.parametrize(
    ("typed", "seeds"),
    [
        ("2", [0, 1]),
        ("3-5", [3, 4, 5]),
        ("3..4,9", [3, 4, 9]),
        ("3,", [3]),
        ("[7]", [7]),
        ("42,123,456", [42, 123, 456]),
    ],
)
def test_seeds_as_people_type_them(typed, seeds, planned):
    assert main(["sweep", "--algo=a2c", "--env=CartPole-v1", "--seeds", typed]) == 0
    assert [recipe.engine.seed for recipe in planned] == seeds


def test_a_grids_values_have_their_settings_types(planned):
    grid = ["env.is_slippery=no,yes", "algorithm.hidden=8,128"]
    assert main(["sweep", "--algo=a2c", "--env=FrozenLake-v1", "--seeds=1", "--grid", *grid]) == 0
    found = [(recipe.env.arguments["is_slippery"], recipe.algorithm.hidden) for recipe in planned]
    assert found == [(False, (8,)), (False, (128,)), (True, (8,)), (True, (128,))]


def test_a_range_has_its_settings_type(planned):
    pytest.importorskip("optuna")
    ranges = ["algorithm.gamma=0..1", "algorithm.lr.start=0..2", "algorithm.batch_size=1e2..1k:log", "env.g=8..9"]
    words = ["--algo=ppo", "--env=Pendulum-v1", "--eval-env=Pendulum-v1", "--set=algorithm.lr=Linear(1)", "--trials=6"]
    assert main(["sweep", *words, "--search", *ranges]) == 0 and len(planned) == 6
    for recipe in planned:
        settings = recipe.algorithm.settings
        assert 0 < settings["gamma"] < 1 and settings["lr"].start % 1 and 8 < recipe.env.arguments["g"] < 9
        assert type(settings["batch_size"]) is int and 100 <= settings["batch_size"] <= 1000


@pytest.mark.parametrize(
    "size", [{"seeds": range(10**30)}, {"grid": {"env.x": range(10**9)}}, {"seeds": 10**5, "parallel": 10**9}]
)
def test_an_absurd_sweep_is_refused(size, monkeypatch):
    monkeypatch.setattr("lightrl.runtime.machine.total_memory", lambda: 10**11)
    with pytest.raises(UsageError, match=r"at most 100,000|Lower parallel"):
        sweep("cartpole_ppo", out="s", **size)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("start", [sweep, lambda recipe, out: search(recipe, out=out, ranges={"algorithm.lr": "0..1"})])
def test_a_folder_that_cannot_be_written_gets_one_clear_error(start, code, monkeypatch):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    pytest.importorskip("optuna")
    recipe = Recipe.load("cartpole_ppo")
    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(RunError, match=f"Cannot write in .*{os.strerror(code)}"):
        start(recipe, out="s")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grid algorithm.gama=0.5,0.6", "Did you mean 'gamma'"),
        ("--grid algorithm.gamma=0.5,1.5", "gamma must be"),
        ("--grid algorithm.gamma", "needs NAME=VALUE"),
        ("--grid algorithm.gamma=", "at least one value"),
        ("--grid algorithm.gamma=0.5,0.6 algorithm.gamma=0.7", "more than once"),
        ("--search algorithm.gamma=0..1 --search algorithm.gamma=0.7", "more than once"),
        ("--grid algorithm.gamma=0.5,0.6 --set algorithm.gamma=0.7", "Both --set and --grid give algorithm.gamma"),
        ("--grid algorithm.lr=0.5,0.6 --set algorithm.lr.end=0.1", "Both --set and --grid give algorithm.lr.end"),
        ("--grid engine.frames=1k,2k --frames 5k", "Both --frames and --grid"),
        ("--grid algorithm.batch_size=512,1,024", "Write 1,024 without its comma"),
        ("--grid algorithm.entropy_cost=0,1,0,5", "has a value twice"),
        ("--grid env.x=1..5", "A range is for --search"),
        ("--set engine.seed=3", "Use --seeds"),
        ("--seeds 5-3", "Cannot read --seeds"),
        ("--seeds 1,000", "without its comma"),
        ("--seeds none", "seeds must be"),
        ("--seeds 1G", "at most 100,000"),
        ("--seeds 0-1G", "at most 100,000"),
        ("--seeds 50k --grid algorithm.epochs=1,2,3", "at most 100,000"),
        ("--search algorithm.gamma=0..1 --trials 1G", "at most 100,000"),
        ("--search algorithm.epochs=1.5..4", "needs whole ends"),
        ("--search algorithm.gamma=0,1..0,9", "Cannot read the range"),
        ("--search algorithm.gamma=0...1", "Cannot read the range"),
        ("--search algorithm.gamma=0..1:log", "must start above 0"),
        ("--search algorithm.normalize_rewards=0..1", "not a number"),
        ("--search engine.frames=1k..5k", "cannot be ranked"),
        ("--search engine.eval_epsilon=0..1", "cannot be ranked"),
        ("--search env.max_episode_steps=5..500", "different tasks"),
        ("--grid engine.seed=1,2", "sets engine.seed itself"),
        ("--seeds 0", "seeds must be"),
        ("--no-prune", "needs --trials"),
        ("--trials 3 --list", "chooses its own runs"),
        ("--trials 3 --env CartPole-v1,Acrobot-v1", "one method on one task"),
        ("--seeds 2 --index 2", "at most 1"),
        ("--search algorithm.gamma=0.9..0.1", "Cannot read the range"),
        ("--search algorithm.gamma=0.1..2", "gamma must be"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message, capsys):
    if "--search" in words:
        pytest.importorskip("optuna")
    assert main(["sweep", "--recipe", "cartpole_ppo", *words.split()]) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_lists_on_the_command_line():
    assert parse_list("(64,64),[1],lstm,none,1e-3,") == [(64, 64), [1], "lstm", None, 1e-3]
    assert [each(0.5) for each in parse_list("Linear(1, 0),Linear(2, 0)")] == [0.5, 1]


def test_methods_by_tasks_are_listed_and_get_one_budget(planned, capsys):
    words = ["sweep", "--algo=ppo,dqn", "--env=CartPole-v1,helpers:Counting", "--seeds=3-4", "--out=s"]
    assert main([*words, "--list"]) == 0 and not planned and not Path("s").exists()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 8 and lines[5] == "5  dqn-CartPole-v1  seed 4  waiting"
    assert main([*words, "--index=5"]) == 0
    assert [(type(each.algorithm).__name__, each.engine.seed, each.engine.frames) for each in planned] == [
        ("DQN", 4, 10**5)
    ]


def one_cell(index, out):
    tasks = {"pole": "CartPole-v1", "count": Counting}
    recipes = {name: Recipe(A2C(), task, Engine(frames=256, **QUICK)) for name, task in tasks.items()}
    return sweep(recipes, out=out, seeds=2, index=index, console=False)


def test_cells_that_run_apart_make_the_folder_of_one_sweep():
    whole, apart = one_cell(None, "whole"), [one_cell(index, "apart")[0] for index in (3, 0, 2, 1)]
    names = [{path.relative_to(out) for path in Path(out).rglob("*")} for out in ("whole", "apart")]
    assert names[0] == names[1] and any(path.name.startswith("random-") for path in names[0])
    assert same_weights(*(checkpoint_of(run["folder"])["state_dict"] for run in (whole[3], apart[0])))


def test_a_setting_that_only_one_method_has_gets_a_way_to_give_it(capsys):
    assert main(["sweep", "--algo=ppo,dqn", "--env=CartPole-v1", "--set=algorithm.epochs=2", "--list"]) == 2
    assert "sweep that one by itself" in " ".join(capsys.readouterr().err.split())
