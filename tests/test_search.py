"""A search's stages, with made-up scores in place of training; and the recipe that it writes."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import Counting, checkpoint_of, same_weights
from torch import nn

from lightrl import Engine, Env, Linear, Recipe
from lightrl.algorithms import A2C, DQN, METHODS, PPO
from lightrl.cli import main
from lightrl.cli.fit import named_method
from lightrl.config.serialization import as_text, encode
from lightrl.experiments import search
from lightrl.experiments.best_recipe import write_recipe
from lightrl.experiments.board import Board
from lightrl.experiments.ranges import default_ranges

pytest.importorskip("optuna")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def searched(monkeypatch, score):
    """`score` takes a run's gamma and a generator of its own. Returns search.json, and each stage's seeds."""
    seeds = {}

    def run(board, next_entry, watch):
        for entry in iter(next_entry, None):
            gamma, seed = entry.recipe.algorithm.gamma, entry.recipe.engine.seed
            seeds.setdefault(board.stage, []).append(seed)
            value = score(gamma, np.random.default_rng([seed, int(gamma * 1e9)]))
            entry.status, entry.frames, entry.scores = "finished", 10, [(10, value)] * bool(np.isfinite(value))
            watch(entry)

    monkeypatch.setattr(Board, "run", run)
    search(Recipe(A2C(gamma=0.5), "CartPole-v1"), out="s", ranges={"algorithm.gamma": "0..1"}, trials=18)
    return json.loads(Path("s/search.json").read_text()), seeds


def test_the_winner_is_tested_on_seeds_that_nothing_was_chosen_on(monkeypatch, capsys):
    found, seeds = searched(monkeypatch, lambda gamma, rng: np.nan if gamma < 0.2 else 10 * gamma + rng.normal())
    assert [len(each) for each in seeds.values()] == [18, 7 * 2 + 3 * 4, 20]
    assert len(set(seeds["trials: "])) == 18 and len({seed for each in seeds.values() for seed in each}) == 18 + 6 + 10
    assert found["verdict"] == "better" and found["seeds"] * 2 == seeds["confirm: "]
    assert found["difference"]["value"] == pytest.approx(np.mean(found["winner"]) - np.mean(found["given"]))
    best = Recipe.load("s/best.py")
    assert best.algorithm.gamma == found["winner_changes"]["algorithm.gamma"] > 0.85 and best.engine.seed == 2000
    assert "diverged" in Path("s/trials.csv").read_text() and "Runs" not in capsys.readouterr().out


def by_luck(gamma, rng):
    """Every run is perfect, but for one of the given recipe's in each stage."""
    return 500 - 100 * (gamma == 0.5 and rng.bit_generator.seed_seq.entropy[0] in (1000, 2000))


@pytest.mark.parametrize(
    "score", [lambda gamma, rng: rng.normal() + 5 * (gamma == 0.5), lambda gamma, rng: 500, by_luck]
)
def test_a_recipe_that_nothing_beats_is_returned(score, monkeypatch, capsys):
    found, _ = searched(monkeypatch, score)
    assert found["best"] == "given" and len(found["winner"]) == 10 and Recipe.load("s/best.py").algorithm.gamma == 0.5
    assert "No trial clearly beat the given recipe" in capsys.readouterr().out


def test_best_py_repeats_a_confirming_run_and_a_second_call_trains_nothing():
    words = "sweep --algo=a2c --env=CartPole-v1 --frames=256 --set=engine.eval_every=256 --trials=2 --seeds=1 --out=s"
    assert main(words.split()) == 0
    logs = {path: path.read_text() for path in Path("s").rglob("*.log")}
    assert main(words.split()) == 0 and len(logs) == 4 and logs == {path: path.read_text() for path in logs}
    assert main(["fit", "--recipe=s/best.py", "--out=again"]) == 0
    confirming = Path("s/confirm", json.loads(Path("s/search.json").read_text())["best"], "2000")
    assert same_weights(*(checkpoint_of(run)["state_dict"] for run in (confirming, Path("again"))))


@pytest.mark.parametrize("name", METHODS)
def test_every_method_has_default_ranges(name):
    method = METHODS[name]()
    assert (
        len(
            default_ranges(
                Recipe(
                    method,
                    np.zeros((4, 4)) if "vae" in name else "a.npz" if method.capabilities.is_offline else "CartPole-v1",
                )
            )
        )
        >= 2
    )


def test_default_ranges_keep_a_schedule_and_go_with_the_other_settings():
    assert {"algorithm.lr.start", "algorithm.exploration.epsilon.end"} < default_ranges(Recipe(DQN(), Counting)).keys()
    ranges = default_ranges(Recipe(PPO(lr=lambda _: 1e-3, core="gru", sequence_length=128), Counting))
    assert "algorithm.lr" not in ranges and ranges["algorithm.rollout_steps"] == (128, 256, 512)


MINE = """
from lightrl import Recipe
from lightrl.algorithms import PPO
class Mine(PPO): pass
recipe = Recipe(Mine(lr=lambda progress: 1e-3), "CartPole-v1")
"""


@pytest.mark.parametrize(
    ("make", "mark"),
    [
        (lambda: Recipe(PPO(lr=Linear(1e-3), activation=nn.ELU, hidden=(4,)), Env(Counting, lengths=(3,))), "ELU"),
        (lambda: Recipe.load("mine.py"), "read_recipe"),
        (lambda: Recipe(named_method("mine.py:Mine")(), "CartPole-v1"), "load_named"),
        (lambda: Recipe(PPO(), partial(Counting, lengths=(3,)), Engine(frames=9)), "pickle"),
    ],
)
def test_any_recipe_can_be_written(make, mark):
    Path("mine.py").write_text(MINE + f"# {mark}")
    recipe = make().override({"algorithm.epochs": 2, "engine.seed": 4})
    write_recipe(recipe, Path("best.py"), "The best.")
    if mark == "read_recipe":
        Path("mine.py").unlink()
    before, after = (
        as_text(encode([each.algorithm, each.env, each.engine])) for each in (recipe, Recipe.load("best.py"))
    )
    assert before == after and mark in Path("best.py").read_text() and len(Path("best.py").read_text()) < 600
