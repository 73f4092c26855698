"""The manual's four examples are short, use public names alone, learn, and work with the rest of the library."""

import ast
import importlib
import re

import pytest
from helpers import ROOT, StopAt, checkpoint_of, same_weights

from lightrl.config.user_code import load_named, run_file
from lightrl.envs.probes import RememberCue
from lightrl.experiments import export

PAGE = (ROOT / "docs" / "algorithms.md").read_text(encoding="utf-8")
FILES = {name: code for code, name in re.findall(r"(?ms)^```python\n(# (\w+\.py)\n.*?)^```", PAGE)}
METHODS = ["quantile_dqn.py:QuantileDQN", "recent_replay.py:RecentDQN", "soft_q.py:SoftQ"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)


@pytest.mark.parametrize("name", ["quantile_dqn.py", "minimal_gate.py", "recent_replay.py", "soft_q.py"])
def test_it_is_under_sixty_lines_of_public_names(name):
    assert len(FILES[name].splitlines()) < 60 and not re.search(r"\._[a-z]", FILES[name])
    for node in ast.walk(ast.parse(FILES[name])):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightrl"):
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)


@pytest.mark.parametrize("name", METHODS)
def test_it_learns_cartpole(engine, name):
    summary = engine(16_000, num_envs=8, eval_every=2000, eval_episodes=8).fit(load_named(name)(), "CartPole-v1")
    assert summary["best_return"] > 100  # random play gets 22, and a slow seed about 150


@pytest.mark.parametrize(("name", "frames"), [("on_policy", 10_000), ("off_policy", 5000)])
def test_the_core_learns_to_remember(engine, tmp_path, name, frames):
    algorithm, trainer = getattr(run_file(tmp_path / "minimal_gate.py"), name), engine(frames)
    trainer.fit(algorithm, RememberCue)
    assert trainer.evaluate(algorithm, RememberCue)["return_mean"] == 1


@pytest.mark.parametrize("name", METHODS)
def test_it_takes_the_core_and_priorities_resumes_exactly_and_exports(engine, name):
    def make():
        small = {"hidden": (8,), "core_size": 4, "batch_size": 32, "warmup_frames": 32, "prioritized": True}
        return load_named(name)(core="minimal_gate.py:MinimalGate", **small)

    whole, stopped = (engine(192, num_envs=2, workers=1) for _ in range(2))
    whole.fit(make(), "CartPole-v1")
    stopped.replace(callbacks=[StopAt(96)]).fit(make(), "CartPole-v1")
    stopped.fit(make(), "CartPole-v1", resume=stopped.out)
    assert same_weights(*(checkpoint_of(each.out)["state_dict"] for each in (whole, stopped)))
    assert export(whole.out, "policy.pt2")["inputs"]["state"] == ((1, 6), "float32")
