"""Stored runs of every method and feature open, act the same and resume. tests/stored/record_features.py made them."""

import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

from lightrl import Callback, Engine, Recipe, load_policy
from lightrl.algorithms import A2C, METHODS
from lightrl.cli import main
from lightrl.config.user_code import run_file
from lightrl.experiments import report, search
from lightrl.loading import StoredRun
from lightrl.rewards.pipeline import returns_in
from lightrl.storage.metrics_file import read_rows

ARCHIVES = sorted((ROOT / "tests/stored").glob("format-*-features.zip"))
ACTIONS = {each: json.loads(zipfile.ZipFile(each).read("expected.json")) for each in ARCHIVES}
NEEDS = dict.fromkeys(("team", "team-state", "team-replay", "self-play", "tictactoe"), "pettingzoo")
NEEDS["iql"] = "minari"
ENGINE = Engine(frames=32, num_envs=2, eval_every=16, eval_episodes=2)
SEARCHED = Recipe(A2C(hidden=(4,), rollout_steps=8), "CartPole-v1", ENGINE)
RANGES = {"algorithm.lr": "1e-4..1e-2:log", "algorithm.activation": ["tanh", "relu"], "algorithm.rollout_steps": "2..4"}


@pytest.fixture
def project(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    yield
    sys.modules.pop("own", None)  # each archive has its own


@pytest.mark.parametrize(
    ("archive", "name"),
    [pytest.param(each, name, id=f"{each.stem}-{name}") for each in ARCHIVES for name in ACTIONS[each]],
)
def test_a_stored_run_acts_as_it_did_and_resumes(project, archive, name, capsys):
    pytest.importorskip(NEEDS.get(name, "lightrl"))
    run = Path("runs", name)
    rows = read_rows(run / "metrics.csv")
    if (expected := ACTIONS[archive][name]) is not None:
        actions_of = run_file(Path("own.py")).actions_of
        np.testing.assert_allclose(actions_of(load_policy(run)), expected, atol=1e-4)
    assert main(["eval", str(run), "--episodes", "1", "--trust"]) == 0

    budget = 2 * int(rows[-1]["frames"])
    assert main(["fit", "--resume", str(run), "--frames", str(budget), "--set", "engine.console=true"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert not re.search("starts empty|with changes|start new episodes", said)
    assert json.loads((run / "config.json").read_text())["experiment"]["changed_at"] == []
    resumed = read_rows(run / "metrics.csv")
    assert resumed[: len(rows)] == rows and resumed[-1]["frames"] >= budget
    assert resumed[-1]["updates"] > rows[-1]["updates"] > 0


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda each: each.stem)
def test_a_stored_search_goes_on_and_is_reported(project, archive):
    pytest.importorskip("optuna")
    trials = search(SEARCHED, out="search", ranges=RANGES, trials=3, seeds=0, parallel=1, console=False)
    assert [each["status"] for each in trials] == ["finished"] * 3
    assert len(list(Path("search").glob("*/*.log"))) == 1  # only the new one ran
    assert len(report("search", console=False)["scores"]) == 3
    search(SEARCHED, out="search", ranges=RANGES, trials=3, seeds=1, console=False)
    assert Recipe.load("search/best.py").algorithm.hidden == (4,)


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda each: each.stem)
def test_a_stored_search_keeps_its_test_and_a_stored_sweep_its_baseline(project, archive):
    pytest.importorskip("optuna")
    found = json.loads(Path("tested-search/search.json").read_text())
    assert Recipe.load("tested-search/best.py").algorithm.hidden == (4,)
    search(SEARCHED, out="tested-search", ranges=RANGES, trials=2, seeds=3, parallel=1, console=False)
    again = json.loads(Path("tested-search/search.json").read_text())
    assert len(list(Path("tested-search").rglob("*.log"))) == 2  # only the new seed ran
    assert all(len(again[arm]) == 3 and again[arm][:2] == found[arm] for arm in ("winner", "given"))

    (stored,) = Path("paper").glob("*.baseline.json")
    (baseline,) = report("paper", console=False)["baselines"]
    assert baseline["score"] == json.loads(stored.read_text())["results"]["return_mean"]


def test_every_method_has_a_stored_run():
    stored = set()
    for archive in map(zipfile.ZipFile, (ROOT / "tests/stored").glob("*.zip")):
        configs = (json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("/config.json"))
        stored |= {config["algorithm"]["$class"].rpartition(":")[2].lower() for config in configs}
    assert stored >= METHODS.keys()


@pytest.mark.parametrize("archive", ARCHIVES[:1], ids=lambda each: each.stem)
@pytest.mark.parametrize("name", ["rnd-ppo", "rnd-sac", "rnd-dqn", "lesson", "team"])
def test_a_run_of_format_2_keeps_its_predictors_moments_and_its_running_returns(project, archive, name):
    pytest.importorskip(NEEDS.get(name, "lightrl"))
    found = {}

    class Look(Callback):
        def on_train_start(self, trainer, algorithm):
            found["steps"] = {int(each["step"]) for each in algorithm.updater.optimizers(algorithm)[-1].state.values()}
            found["returns"] = [each.clone() for each in returns_in(algorithm).values() if len(each)]
            found["updates"] = algorithm.clock.updates

    stored = StoredRun(Path("runs", name), trust=True)
    stored.recipe().override({"engine.frames": 80, "engine.callbacks": [Look()]}).fit(resume=stored.path)
    assert name == "team" or found["steps"] == {found["updates"]}
    if name == "rnd-ppo":  # 32 steps of each environment, in episodes of at most 11
        for each in found["returns"][0].tolist():
            assert any(each == pytest.approx((1 - 0.99**steps) / 0.01) for steps in range(1, 11))
    assert len(found["returns"]) == {"rnd-ppo": 1, "team": 2}.get(name, 0)
