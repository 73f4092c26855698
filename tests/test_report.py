"""Statistics over seeds, and the report, mostly on run folders with made-up metrics."""

import csv
import errno
import json
from functools import partial
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightrl import Engine, Env, UsageError
from lightrl.algorithms import IPPO, PPO
from lightrl.cli import main
from lightrl.config import serialization
from lightrl.experiments import interquartile_mean, probability_of_improvement, report
from lightrl.experiments.figures import band
from lightrl.experiments.statistics import verdicts

scores = st.lists(st.integers(-9, 9), min_size=1, max_size=12)


@given(scores, scores)
def test_point_estimates_match_their_definitions(ours, theirs):
    cut = len(ours) // 4
    assert interquartile_mean(ours).value == pytest.approx(np.mean(sorted(ours)[cut : len(ours) - cut]))
    wins = np.mean([(one > other) + (one == other) / 2 for one in ours for other in theirs])
    assert probability_of_improvement(ours, theirs).value == pytest.approx(wins)


def test_intervals_by_hand():
    assert interquartile_mean([1, 2, 6])[1:] == pytest.approx(stats.ttest_1samp([1, 2, 6], 0).confidence_interval())
    margin = 4.3027 * (4 / 6) ** 0.5 * 10 / 9  # the clipped scores are 2, 2, 3, 4, 4
    assert interquartile_mean([1, 2, 3, 4, 100]) == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)
    assert interquartile_mean([500, 500, 500, 100]) == pytest.approx((500, 500 - 318.24, 500 + 318.24), abs=0.01)
    assert interquartile_mean([500] * 5) == (500, 500, 500) and np.isnan(interquartile_mean([1]).low)


def sometimes_failing(rng, shape):
    return np.where(rng.random(shape) < 0.2, 0, rng.normal(100, 10, shape))


DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 0.5, shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape),
    "failing": sometimes_failing,
}
TIED = {
    "capped": lambda rng, shape: np.minimum(rng.normal(480, 60, shape), 500),
    "all or nothing": lambda rng, shape: rng.integers(2, size=shape) * 500.0,
}


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("seeds", [3, 4, 5, 6, 7, 8, 10, 20])
def test_the_interval_covers_the_true_iqm_as_often_as_it_claims(seeds, kind):
    draw = partial(DRAWS[kind], np.random.default_rng(0))
    truth, estimate = stats.trim_mean(draw(400_000), 0.25), interquartile_mean(draw((seeds, 40_000)))
    assert 0.93 < np.mean((estimate.low < truth) & (truth < estimate.high)) < 0.97


@pytest.mark.parametrize("seeds", [(3, 3), (5, 5), (10, 10), (3, 20)])
@pytest.mark.parametrize("shift", [0, 1, 3])
def test_the_interval_of_a_chance_covers_the_truth(seeds, shift):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(shift / 2**0.5)
    estimate = probability_of_improvement(rng.normal(shift, size=(seeds[0], 4000)), rng.normal(size=(seeds[1], 4000)))
    assert np.mean((estimate.low <= truth) & (truth <= estimate.high)) > 0.945
    assert np.mean(estimate.high - estimate.low) < 1.5 / min(seeds) ** 0.5


@pytest.mark.parametrize(
    ("kind", "seeds"),
    [
        ("normal", (3, 3)),
        ("normal", (5, 5)),
        ("normal", (5, 5, 5, 5)),
        ("failing", (3, 20)),
        ("capped", (5, 5)),
        ("all or nothing", (4, 4)),
        ("all or nothing", (3, 3, 3)),
    ],
)
def test_equal_settings_are_seldom_called_different(kind, seeds):
    draw, pairs = partial((DRAWS | TIED)[kind], np.random.default_rng(0)), list(combinations(range(len(seeds)), 2))
    found = [set(verdicts([draw(count) for count in seeds], pairs)) for _ in range(600)]
    assert np.mean([each != {"not settled"} for each in found]) <= 0.05


def test_settings_that_differ_are_told_apart():
    rng = np.random.default_rng(0)
    found = [verdicts([rng.normal(2, size=10), rng.normal(size=10)], [(0, 1), (1, 0)]) for _ in range(100)]
    assert found.count(["better", "worse"]) > 90
    one_stands_out = [rng.normal(20, size=5), *rng.normal(size=(11, 5))]
    assert verdicts(one_stands_out, [(0, other) for other in range(1, 12)]) == ["better"] * 11
    assert verdicts([[500] * 3, [9] * 3, [1, 2]], [(0, 1), (0, 2)]) == ["better", "too few seeds"]
    assert verdicts([[0.1] * 5, [0.1] * 7], [(0, 1)]) == ["not settled"]


@pytest.mark.parametrize("shape", [(1,), (5,), (2, 3)])
@pytest.mark.parametrize("seeds", [1, 2, 5])
def test_each_function_works_along_the_seeds_axis(seeds, shape):
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(4, size=(seeds, *shape)), rng.integers(4, size=(7, *shape))
    for function, samples in ((interquartile_mean, [ours]), (probability_of_improvement, [ours, theirs])):
        together = np.array(function(*samples))
        assert together.shape == (3, *shape)
        for place in np.ndindex(shape):
            np.testing.assert_allclose(together[:, *place], function(*(each[:, *place] for each in samples)))


@pytest.mark.parametrize("others", [[], 3, [1, np.nan], [[1, 2], [3]], [[1, 2], [3, 4]]])
def test_scores_that_cannot_be_compared_are_refused(others):
    with pytest.raises(UsageError, match="Scores m"):
        probability_of_improvement([1, 2], others)


def test_a_band_is_the_interval_at_each_point_and_starts_no_run_early():
    frames, estimate = band([[(10, 1), (20, 1)], [(10, 3), (20, 2)], [(20, 6)]])
    assert frames.tolist() == [10, 20]
    np.testing.assert_allclose(np.transpose(estimate), [interquartile_mean([1, 3]), interquartile_mean([1, 2, 6])])


def test_a_band_never_extends_a_short_run():
    frames, estimate = band([[(10, 0), (20, 0)], [(10, 2), (20, 2), (30, 2), (40, 2)]])
    assert (frames.tolist(), estimate.value.tolist()) == ([10, 20, 30, 40], [1, 1, 2, 2])
    assert np.isnan(estimate.low).tolist() == [False, False, True, True]


def test_a_curve_passes_through_uneven_evaluations():
    frames, estimate = band([[(10, 0), (11, 1), (40, 1)]] * 2)
    assert (frames.tolist(), estimate.value.tolist()) == ([10, 11, 40], [0, 1, 1])


def fake_run(folder, seed, score, *, finished=True, env="CartPole-v1", method=PPO, engine=None, **settings):
    """An unfinished one is halfway."""
    folder.mkdir(parents=True)
    engine = Engine(seed=seed, out=folder, **{"frames": 200} | (engine or {}))
    parts = {"algorithm": method(**settings), "env": Env.of(env), "engine": engine}
    (folder / "config.json").write_text(json.dumps({"format_version": 1, **serialization.encode(parts)}))
    end = engine.frames if finished else engine.frames // 2
    rows = "" if score is None else f"50,1,0\n{end},2,{score}\n300,"  # the last line was cut short
    (folder / "metrics.csv").write_text(f"frames,train/return_mean,eval/return_mean\n{rows}")
    if finished:
        (folder / "summary.json").write_text(json.dumps({"status": "finished", "budget": end, "evaluation": None}))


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
    assert rows == {"slow": (5, 0, 3), "fast": (4, 2, 202.5), "elsewhere": (1, 0, -7)}
    (row,) = found["comparisons"]
    assert list(row.values()) == ["fast", "slow", 1, pytest.approx(0.57, abs=0.03), 1, "better"]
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
        f"{kind}-{task}-v1.{form}"
        for kind in ("training", "evaluation", "scores")
        for task in ("cartpole", "pendulum")
        for form in ("png", "svg", "pdf")
    }
    names |= {"scores.csv", "comparisons.csv", "runs.csv", "curves.csv", "table.tex"}
    assert {path.name for path in (tmp_path / "report").glob("[!.]*")} == names


def first_move(agent, observation, mask):
    return 0


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr("lightrl.experiments.figures.draw_all", lambda *_: [])


def two_settings(folder, first, second):
    for seed in range(4):
        fake_run(folder / "high" / str(seed), seed, 100 + seed, lr=0.1, **first)
        fake_run(folder / "low" / str(seed), seed, seed, lr=0.2, **second)
    return report(folder, console=False)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"engine": {"frames": 400}}, "engine.frames"),
        ({"engine": {"eval_env": Env("CartPole-v1", max_episode_steps=5)}}, "task"),
        ({"engine": {"eval_epsilon": 0.5}}, "engine.eval_epsilon"),
        ({"engine": {"eval_max_steps": 5}}, "engine.eval_max_steps"),
        ({"engine": {"eval_episodes": 1}}, "engine.eval_episodes"),
        ({"method": IPPO, "eval_opponent": first_move}, "algorithm.eval_opponent"),
        ({"finished": False}, "low. The table has the scores so far"),
    ],
)
def test_settings_with_another_budget_or_evaluation_are_not_compared(other, named, tmp_path, without_figures):
    found = two_settings(tmp_path, {}, other)
    assert not found["comparisons"] and found["notes"][-1].endswith(f" {named}.")


@pytest.mark.parametrize(
    "other",
    [
        {"engine": {"eval_every": 50, "num_envs": 3}},
        {"method": IPPO},
        {"env": Env("CartPole-v1", max_episode_steps=5), "engine": {"eval_env": "CartPole-v1"}},
    ],
)
def test_settings_that_train_otherwise_but_are_scored_alike_are_compared(other, tmp_path, without_figures):
    assert [row["verdict"] for row in two_settings(tmp_path, {}, other)["comparisons"]] == ["better"]


def test_unfinished_runs_are_scored_where_all_have_been(tmp_path, without_figures):
    for seed, rows in enumerate(["50,4\n", "50,6\n100,90\n"]):
        fake_run(tmp_path / str(seed), seed, None, finished=False)
        (tmp_path / str(seed) / "metrics.csv").write_text(f"frames,eval/return_mean\n{rows}")
    (row,) = report(tmp_path, console=False)["scores"]
    assert (row["frames"], row["iqm"], row["unfinished"]) == (50, 5, 2)


def test_an_old_report_survives_a_failed_one_and_leaves_nothing_in_the_next(tmp_path, monkeypatch, capsys):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    def fill_up(path, content):
        if "scores.csv" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    fake_run(tmp_path / "a", 0, 1)
    fake_run(tmp_path / "b", 0, 2, lr=0.1)
    report(tmp_path, out=tmp_path / "out")
    (tmp_path / "out/report/mine.png").write_text("kept")
    before, write_bytes, words = files(), Path.write_bytes, ["report", str(tmp_path / "a"), f"--out={tmp_path}/out"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        assert main(words) == 1
    assert "No space left" in capsys.readouterr().err and files() == before
    assert main(words) == 0 and before.keys() - files().keys() == {"comparisons.csv"}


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
