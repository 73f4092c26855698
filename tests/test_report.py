"""Statistics over seeds, and the report, mostly on run folders with made-up metrics."""

import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightrl import Engine, Env, UsageError
from lightrl.algorithms import PPO
from lightrl.cli import main
from lightrl.config import serialization
from lightrl.experiments import interquartile_mean, probability_of_improvement, report
from lightrl.experiments.figures import band

scores = st.lists(st.integers(-9, 9), min_size=1, max_size=12)


@given(scores, scores)
def test_point_estimates_match_their_definitions(ours, theirs):
    cut = len(ours) // 4
    assert interquartile_mean(ours, resamples=9).value == pytest.approx(np.mean(sorted(ours)[cut : len(ours) - cut]))
    wins = stats.mannwhitneyu(ours, theirs, method="asymptotic").statistic / len(ours) / len(theirs)
    assert probability_of_improvement(ours, theirs, resamples=9).value == pytest.approx(wins)


def test_intervals_match_a_bootstrap_by_hand():
    rng = np.random.default_rng(1)
    ours, theirs = rng.normal(size=(2, 12))
    drawn, others = rng.choice(ours, (20_000, 12)), rng.choice(theirs, (20_000, 12))
    middles, wins = np.sort(drawn)[:, 3:9].mean(1), stats.mannwhitneyu(drawn, others, axis=1).statistic / 144
    assert interquartile_mean(ours)[1:] == pytest.approx(np.percentile(middles, [2.5, 97.5]), abs=0.03)
    assert probability_of_improvement(ours, theirs)[1:] == pytest.approx(np.percentile(wins, [2.5, 97.5]), abs=0.02)
    assert interquartile_mean([500] * 5) == (500, 500, 500) and np.isnan(interquartile_mean([1]).low)


@pytest.mark.parametrize(("seeds", "least"), [(5, 0.87), (10, 0.91), (20, 0.92)])
def test_the_interval_covers_the_truth_about_as_often_as_it_claims(seeds, least):
    estimate = interquartile_mean(np.random.default_rng(0).normal(size=(seeds, 1000)), resamples=500)
    assert least < np.mean((estimate.low < 0) & (estimate.high > 0)) < 0.97


def test_a_band_never_extends_a_short_run():
    frames, estimate = band([[(10, 0), (20, 0)], [(10, 2), (20, 2), (30, 2), (40, 2)]])
    assert (frames.tolist(), estimate.value.tolist()) == ([10, 20, 30, 40], [1, 1, 2, 2])
    assert np.isnan(estimate.low).tolist() == [False, False, True, True]


def test_a_curve_passes_through_uneven_evaluations():
    frames, estimate = band([[(10, 0), (11, 1), (40, 1)]] * 2)
    assert (frames.tolist(), estimate.value.tolist()) == ([10, 11, 40], [0, 1, 1])


def fake_run(folder, seed, score, *, finished=True, env="CartPole-v1", **settings):
    folder.mkdir(parents=True)
    parts = {"algorithm": PPO(**settings), "env": Env(env), "engine": Engine(seed=seed, frames=200, out=folder)}
    (folder / "config.json").write_text(json.dumps({"format_version": 1, **serialization.encode(parts)}))
    rows = "" if score is None else f"100,1,0\n200,2,{score}\n300,"  # the last line was cut short
    (folder / "metrics.csv").write_text(f"frames,train/return_mean,eval/return_mean\n{rows}")
    if finished:
        (folder / "summary.json").write_text(json.dumps({"status": "finished", "budget": 200, "evaluation": None}))


def test_groups_scores_comparisons_and_files(tmp_path, capsys):
    for seed in range(5):
        fake_run(tmp_path / "slow" / str(seed), seed, [1, 2, 3, 4, 100][seed], lr=0.1)
        fake_run(tmp_path / "fast" / str(seed), seed, 200 + seed, lr=0.2, finished=seed > 0)
    fake_run(tmp_path / "fast/5", 5, None, lr=0.2, finished=False)
    fake_run(tmp_path / "elsewhere", 0, -7, env="Pendulum-v1", lr=0.1)
    fake_run(tmp_path / "twin", 0, None, env="Pendulum-v1", lr=0.1, finished=False)
    (tmp_path / "broken/checkpoints").mkdir(parents=True)
    (tmp_path / "broken/config.json").write_text("{")
    found = report(tmp_path, tmp_path / "slow")
    rows = {row["setting"]: (row["seeds"], row["unfinished"], row["iqm"]) for row in found["scores"]}
    assert rows == {"slow": (5, 0, 3), "fast": (5, 2, 202), "elsewhere": (1, 0, -7)}
    assert [list(row.values()) for row in found["comparisons"]] == [["fast", "slow", 1, 1, 1, "better"]]
    said, page = capsys.readouterr().out, found["page"].read_text()
    for words in (
        "Too few seeds to conclude, for elsewhere.",
        "Unfinished runs: 2",
        "same settings and seed",
        "cannot be read",
        "algorithm.lr",
    ):
        assert words in said and words in page
    names = {
        f"{kind}-{task}.{form}"
        for kind in ("training", "evaluation", "scores")
        for task in (1, 2)
        for form in ("png", "svg")
    }
    assert {path.name for path in (tmp_path / "report").iterdir()} == names | {"scores.csv", "comparisons.csv"}


def test_sweeps_without_a_grid_are_told_apart_by_their_own_folders(tmp_path):
    for epochs, name in enumerate(["ppo/default", "dqn/default", "old/recipe", "new/recipe"], 1):
        fake_run(tmp_path / name / "0", 0, 1, epochs=epochs)
    assert {row["setting"] for row in report(tmp_path)["scores"]} == {"ppo", "dqn", "old/recipe", "new/recipe"}


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("src", "href") or name.startswith("on"))

        def handle_data(self, data):
            texts.append(data)

    names, tags, links, texts = ['"><img src=x onerror=alert(1)><script>', "=cmd|' calc'!A0 $\\frac$ 学"], set(), [], []
    for number, name in enumerate(names):
        fake_run(tmp_path / name, 0, -number - 1, epochs=number + 1)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "new")]) == 0
    Reader().feed((tmp_path / "new/report.html").read_text(encoding="utf-8"))
    assert set(names) <= set(texts) and "script" not in tags and "too few seeds" in texts
    assert len(links) == 3 and all(link.startswith("data:image/svg+xml") for link in links)
    with (tmp_path / "new/report/scores.csv").open(encoding="utf-8-sig") as file:
        assert [(row["setting"], row["iqm"]) for row in csv.DictReader(file)] == [
            (names[0], "-1.0"),
            (f"'{names[1]}", "-2.0"),
        ]


def test_a_folder_without_runs_is_refused(tmp_path):
    for folder, message in ((tmp_path, "There is no run in"), (tmp_path / "absent", "There is no folder")):
        with pytest.raises(UsageError, match=message):
            report(folder)
