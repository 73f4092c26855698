"""A report over several tasks."""

import csv

import numpy as np
import pytest
from scipy import stats
from test_report import DRAWS, fake_run, without_figures  # noqa: F401

from lightrl import UsageError
from lightrl.algorithms import A2C, PPO
from lightrl.experiments import report
from lightrl.experiments.statistics import improvement_over_tasks, iqm_over_tasks

SCORES = {  # by method and task, each seed's
    "ours_a&b 5%": (PPO, {"CartPole-v1": [100, 300, 500], "MountainCar-v0": [-150, -100, -110]}),
    "theirs": (A2C, {"CartPole-v1": [0, 100, 200], "MountainCar-v0": [-200, -120, -100]}),
}
REFERENCES = "task,low,high\nCartPole-v1,0,500\nMountainCar-v0,-200,-100\n"


@pytest.fixture
def runs(tmp_path):
    for name, (method, tasks) in SCORES.items():
        for task, scores in tasks.items():
            for seed, score in enumerate(scores):
                fake_run(tmp_path / name / task / str(seed), seed, score, env=task, method=method)
    return tmp_path


def test_scores_between_references_by_hand_and_the_files_for_a_paper(runs, capsys):
    (runs / "references.csv").write_text(REFERENCES)
    found = report(runs, references=runs / "references.csv")["aggregate"]
    ours = found["methods"][0]  # 0.2, 0.6 and 1, and 0.5, 1 and 0.9
    assert [ours[name] for name in ("iqm", "mean", "optimality_gap", "worst")] == pytest.approx([0.75, 0.7, 0.3, 0.2])
    assert ours["method"] == "ours_a&b 5%" and found["comparisons"][0]["probability"] == pytest.approx((7.5 + 5.5) / 18)
    assert max(map(len, capsys.readouterr().out.splitlines()[:-1])) <= 100
    table = (runs / "report/table.tex").read_text()
    assert r" & ours\_a\&b 5\% & theirs \\" in table and r"Normalised IQM & $\mathbf{0.75} \pm" in table
    assert all((runs / f"report/{name}.pdf").read_bytes().startswith(b"%PDF") for name in ("aggregate", "profiles"))
    with (runs / "report/runs.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["normalized"]) for row in csv.DictReader(file)][:3] == [0.2, 0.6, 1]
    assert len((runs / "report/curves.csv").read_text().splitlines()) == 1 + 12 * 4


def test_by_default_scores_run_from_random_play_to_the_best_setting(runs, without_figures):  # noqa: F811
    fake_run(runs / "theirs/more/0", 0, 1, env="Acrobot-v1", method=A2C)
    found = report(runs, console=False)
    pole, car = found["aggregate"]["tasks"]
    assert 15 < pole["low"] < 30 and pole["high"] == 300 and (car["low"], car["high"]) == (-200, -120)
    assert "Not every method has finished Acrobot-v1" in found["notes"][0]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (("\ufeff" + REFERENCES.replace("\n", "\r\n").replace("task,low", "Task, Low") + ",,\r\n").encode(), None),
        (REFERENCES.replace(",", ";").encode(), "between commas"),
        (REFERENCES.encode("utf-16"), "UTF-8"),
        (REFERENCES.replace("500", "1,500").encode(), "too many cells"),
        (REFERENCES.replace("500", "0").encode(), "below its high"),
        (REFERENCES.replace("Pole", "pole").encode(), "Did you mean"),
    ],
)
def test_references_as_people_save_them(saved, message, runs, without_figures):  # noqa: F811
    (path := runs / "references.csv").write_bytes(saved)
    if message is None:
        assert report(runs, references=path)["aggregate"]["methods"][0]["iqm"] == pytest.approx(0.75)
        return
    with pytest.raises(UsageError, match=message):
        report(runs, references=path)


@pytest.mark.parametrize(("kind", "seeds", "least"), [("normal", 3, 0.92), ("skewed", 5, 0.92), ("failing", 5, 0.87)])
def test_the_intervals_over_tasks_cover(kind, seeds, least, monkeypatch):
    monkeypatch.setattr("lightrl.experiments.statistics._RESAMPLES", 100)
    rng, shifts = np.random.default_rng(0), np.linspace(0, 1, 5)
    truth = stats.trim_mean(DRAWS[kind](rng, (100_000, 5)) + shifts, 0.25, axis=None)
    estimates = [iqm_over_tasks(DRAWS[kind](rng, (seeds, 5)) + shifts) for _ in range(400)]
    assert least < np.mean([each.low < truth < each.high for each in estimates]) < 0.99
    chances = [improvement_over_tasks(*DRAWS[kind](rng, (2, 2, seeds))) for _ in range(20)]
    assert np.mean([each.low < 0.5 < each.high for each in chances]) >= 0.9


def test_the_papers_table_names_a_variant_in_a_shared_folder_and_claims_no_more_than_is_known(tmp_path):
    arms = {"default": (0.1, [-10.123, 0, 9]), "ppo-CartPole-v1": (0.2, [-9, -1.5, 6]), "poor": (0.3, [-91, -90, -89])}
    for name, (lr, scores) in arms.items():
        for seed, score in enumerate(scores):
            fake_run(tmp_path / "paper" / name / str(seed), seed, score, lr=lr)
    report(tmp_path / "paper")
    head, row = [line for line in (tmp_path / "paper/report/table.tex").read_text().splitlines() if "&" in line]
    cells = dict(zip(*(line.removesuffix(r" \\").split(" & ")[1:] for line in (head, row)), strict=True))
    assert cells == {
        "PPO, lr=0.1": r"$\mathbf{0} \pm 24$",
        "PPO, lr=0.2": r"$\mathbf{-2} \pm 19$",
        "poor": r"$-90 \pm 2.5$",
    }
