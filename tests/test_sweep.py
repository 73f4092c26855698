import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import Counting, checkpoint_of, same_weights

from lightrl import Callback, Engine, Linear, Recipe, UsageError
from lightrl.algorithms import A2C, CEM
from lightrl.cli import main
from lightrl.cli.parsing import parse_list
from lightrl.distributed import processes
from lightrl.experiments import report, search, sweep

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
    assert [row["seeds"] for row in report("s")["scores"]] == [2, 2] and Path("s/report/trial-accuracy-2.svg").is_file()
    assert main([*words, "1200", "--seeds", "2", *quick, "algorithm.gamma=0.5"]) == 2
    assert "algorithm.gamma was 0.8 and is now 0.5" in capsys.readouterr().err


class Picky(A2C):
    def on_rollout(self, run, batch):
        if self.gamma == 0.1 and not Path("mended").exists():
            raise KeyError("[red]no")
        if self.gamma == 0.2 and not Path("mended").exists():
            os._exit(5)


def test_a_failed_run_stops_no_other_and_is_tried_again(capsys):
    def go(frames):
        recipe = Recipe(Picky(), Counting, Engine(frames=frames, **QUICK))
        return sweep(recipe, out="s", seeds=[7], grid={"algorithm.gamma": [0.1, 0.2, 0.3]})

    runs = go(256)
    assert [run["status"] for run in runs] == ["failed", "failed", "finished"] and runs[2]["score"] == 5
    assert "KeyError: '[red]no'" in capsys.readouterr().out and "exit code 5" in runs[1]["error"]
    assert "in on_rollout" in Path("s/gamma=0.1/7.log").read_text()
    Path("mended").touch()
    assert [checkpoint_of(run["folder"])["lightrl"]["clock"]["frames"] for run in go(512)] == [512] * 3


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
        time.sleep(0.7 * Path("linger").exists())
        return {"cost": abs(self.sigma - 1) + 9 * Path("linger").exists()}


def test_a_search_stays_in_range_goes_on_and_prunes():
    pytest.importorskip("optuna")
    recipe = Recipe(Tuned(start=[0], population=4), sum, Engine(frames=400, eval_every=4, checkpoint_every=None))
    ranges = {"algorithm.sigma": "0.1..10:log", "algorithm.episodes": "1..3", "algorithm.hidden": [(2, 2), (3,)]}
    first = search(recipe.override({"engine.frames": 24}), out="s", ranges=ranges, trials=5, prune=False)
    sigmas = [run["changes"]["algorithm.sigma"] for run in first]
    assert sigmas == sorted(sigmas, key=lambda sigma: abs(sigma - 1)) and len(set(sigmas)) == 5
    assert 0.1 <= min(sigmas) < max(sigmas) <= 10 and {run["changes"]["algorithm.episodes"] for run in first} <= {
        1,
        2,
        3,
    }
    Path("linger").touch()
    before, again = stamps("s"), search(recipe, out="s", ranges=ranges, trials=6)
    assert again[:5] == first and again[5]["status"] == "pruned" and before.items() <= stamps("s").items()
    assert checkpoint_of(again[5]["folder"])["lightrl"]["clock"]["frames"] < 100
    with pytest.raises(UsageError, match="other ranges"):
        search(recipe, out="s", ranges=ranges | {"algorithm.episodes": "1..4"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grid algorithm.gama=0.5,0.6", "Did you mean 'gamma'"),
        ("--grid algorithm.gamma=0.5,1.5", "gamma must be"),
        ("--grid algorithm.gamma", "at least one value"),
        ("--grid engine.seed=1,2", "sets engine.seed itself"),
        ("--seeds 0", "seeds must be"),
        ("--trials 3", "need --search"),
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
