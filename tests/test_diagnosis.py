"""The signs of a run that does not learn: each rule on made-up metrics, and a few on real runs."""

import json
import pydoc

import pytest

from lightrl import Engine
from lightrl.algorithms import DQN, PPO, SAC
from lightrl.cli import main
from lightrl.diagnosis import findings_in
from lightrl.experiments import report

RISING, FLAT = (lambda t: 100 * t), (lambda t: 0.1 * t)


def signs(returns, columns=(), settings=(), vitals=(), engine=(), spread=5):
    """A column is a number, or a function of progress."""
    rows = []
    for step in range(1, 41):
        row = {"frames": 100 * step} | {k: v(step / 40) if callable(v) else v for k, v in dict(columns).items()}
        train = {"episodes": 10, "return_mean": returns and returns(step / 40), "return_std": spread, "length_mean": 50}
        rows.append(row | {f"train/{name}": value for name, value in train.items() if returns})
    settings = {"gamma": 0.99, "lr": 1e-3, "normalize_rewards": "rms"} | dict(settings)
    config = {"algorithm": {"settings": settings}, "engine": {"settings": {"frames": 4000} | dict(engine)}}
    return [each["sign"] for each in findings_in(rows, config, {"frames": 4000, "vitals": dict(vitals)})]


@pytest.mark.parametrize(
    ("sign", "case"),
    [
        ("steps too large", {"columns": {"stats/kl": lambda t: 30 * (t < 0.03)}}),
        ("steps too large", {"columns": {"stats/kl": lambda t: 0.5 if t > 0.5 else 0.01}}),
        ("runaway values", {"columns": {"stats/q": lambda t: 10 ** (5 * t)}}),
        ("frozen policy", {"columns": {"stats/kl": 1e-8}}),
        ("frozen values", {"columns": {"stats/q": 1}, "settings": {"lr": 1e-7}}),
        ("no exploration", {"columns": {"stats/entropy": -6.4}, "vitals": {"continuous_actions": 2}}),
        ("dead units", {"columns": {"stats/q": 1}, "vitals": {"dead_units": 1}}),
        ("clipped values", {"columns": {"stats/clipped": 0.05}}),
        ("large rewards", {"settings": {"normalize_rewards": False, "reward_scale": 1000}}),
        ("large observations", {"vitals": {"largest_input": 500}}),
        ("high temperature", {"columns": {"stats/temperature": 1000}}),
        ("short horizon", {"settings": {"gamma": 0.1}}),
        ("forgetting", {"columns": {"eval/return_mean": lambda t: 400 * t * (1 - t)}}),
    ],
)
def test_a_clear_fault_is_named_even_if_the_return_rises(sign, case):
    assert signs(RISING, **case) == [sign]


@pytest.mark.parametrize(
    ("sign", "case"),
    [
        ("steps too large", {"columns": {"stats/kl": 0.1}}),
        ("no exploration", {"columns": {"stats/entropy": 0.01}, "vitals": {"most_entropy": 0.7}}),
        ("no exploration", {"settings": {"exploration": {"settings": {"epsilon": 0.0}}}}),
        ("frozen policy", {"columns": {"stats/entropy": 0.699}, "vitals": {"most_entropy": 0.7}}),
        ("blind critic", {"columns": {"stats/explained_variance": -0.4}}),
        ("dead units", {"vitals": {"dead_units": 0.9}}),
        ("stale rollouts", {"columns": {"stats/rho": 0.2}}),
    ],
)
def test_what_healthy_runs_show_too_counts_only_without_progress(sign, case):
    assert signs(RISING, **case) == [] and signs(FLAT, **case) == [sign, "no progress"]


def test_progress_is_judged_only_where_it_can_be():
    assert signs(lambda t: -200, spread=0) == ["no reward signal"]
    assert signs(FLAT, engine={"init_from": "run"}) == signs(FLAT, engine={"frames": 10**6}) == []
    assert signs(FLAT, {"eval/return_mean": RISING}) == []
    assert signs(RISING, {"stats/q": 1}, {"gamma": {"$tuple": [0.9, 0.99]}, "lr": None}) == []  # a user's own method
    assert signs(None, {"loss/cloning": 0.7}) == signs(None, {"stats/cost": RISING}) == ["no progress"]
    assert signs(None, {"loss/reconstruction": lambda t: 2 - t, "loss/kl": 1e-3}, {"beta": 1}) == ["posterior collapse"]
    assert signs(None, {"loss/cloning": lambda t: 2 - t}) == []


def test_a_fault_is_told_at_once_and_is_then_in_the_summary_the_command_and_the_report(tmp_path, capsys, monkeypatch):
    summary = Engine(frames=4096, out=tmp_path, eval_every=None).fit(PPO(lr=0.3), "CartPole-v1")
    lines = [line for line in capsys.readouterr().out.splitlines() if "Steps too large" in line]
    assert len(lines) == 1 and lines[0].startswith(" 1.02k") and "Lower lr from 0.3" in lines[0]
    assert main(["diagnose", str(tmp_path), "--json"]) == 0
    stored = json.loads((tmp_path / "summary.json").read_text())
    assert json.loads(capsys.readouterr().out)["findings"] == summary["findings"] == stored["findings"]
    assert summary["findings"][0].keys() == {"sign", "evidence", "remedy"}
    monkeypatch.setattr("lightrl.experiments.figures.draw_all", lambda *_: [])
    assert "steps too large" in report(tmp_path)["page"].read_text()
    assert main(["diagnose", str(tmp_path / "absent")]) == 2


def test_a_rate_that_kills_units_is_told_from_one_that_does_not(engine):
    def dead(lr):
        algorithm = DQN(lr=lr, hidden=(32, 32), batch_size=32, warmup_frames=100)
        return engine(1600).fit(algorithm, "CartPole-v1")["vitals"]["dead_units"]

    assert dead(0.5) > 0.8 and dead(1e-3) < 0.5


def test_each_setting_stands_beside_its_default_and_its_meaning(capsys):
    assert main(["settings", "sac"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert set(SAC().settings) <= {line.split()[0] for line in lines} and max(map(len, lines)) <= 100
    assert ["gamma", "0.99", "the", "discount."] in map(str.split, lines)
    page = pydoc.render_doc(SAC, renderer=pydoc.plaintext)
    assert "n_step (2): rewards summed" in page and len(page.splitlines()) < 140 and "parameters" in dir(SAC())
