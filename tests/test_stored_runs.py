"""Runs that earlier releases stored must open whole. tests/stored/record.py made them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT

from lightrl import Convolutions, Data, Engine, Env, Linear, Recipe, algorithms, load_policy
from lightrl.algorithms import A2C, DQN, IMPALA, METHODS, PPO, VAE
from lightrl.cli import main
from lightrl.experiments import report, sweep
from lightrl.experiments.sweeps import with_stored_defaults
from lightrl.exploration import RND
from lightrl.replay import EliteReplay
from lightrl.storage.folder import name_by_settings
from lightrl.storage.metrics_file import read_rows

RELEASED_FORMATS = (1, 2, 3, "3b")  # 3b is format 3 with the final defaults of 0.3.0


@pytest.mark.parametrize(
    "name", ["ppo", "td3", "sac", "dqn", "lesson", "impala", "cmaes", "cem", "openaies", "convvae"]
)
@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_a_stored_run_acts_as_it_did_and_resumes(version, name, tmp_path, capsys):
    shutil.unpack_archive(ROOT / f"tests/stored/format-{version}.zip", tmp_path)
    run = tmp_path / name
    recorded, rows = json.loads((run / "acting.json").read_text()), read_rows(run / "metrics.csv")
    if "codes" in recorded:
        decoded = VAE.load_from_checkpoint(run).decode(torch.tensor(recorded["codes"]))
        np.testing.assert_allclose(decoded, recorded["decoded"], atol=1e-5)
    else:
        policy = load_policy(run)
        policy.reset()
        actions = [policy.act(np.array(observation), reward=1.0) for observation in recorded["observations"]]
        np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5)

    assert main(["fit", "--resume", str(run), "--frames", "128"]) == 0
    assert not re.search("Replay starts empty|start new episodes", capsys.readouterr().out)
    resumed = read_rows(run / "metrics.csv")
    assert resumed[: len(rows)] == rows and resumed[-1]["frames"] == 128
    assert resumed[-1]["updates"] > rows[-1]["updates"] > 0


@pytest.mark.parametrize(("archive", "name"), [("format-1", "ppo"), ("format-2-features", "runs/array-pendulums")])
def test_a_stored_ppo_goes_on_without_what_it_did_not_have(archive, name, tmp_path, capsys):
    shutil.unpack_archive(ROOT / f"tests/stored/{archive}.zip", tmp_path)
    run = Path(shutil.move(tmp_path / name, tmp_path / "sweep/default/0"))
    further_seed = with_stored_defaults(Recipe(PPO(), "Pendulum-v1", Engine()), tmp_path / "sweep").algorithm
    loaded, resumed = PPO.load_from_checkpoint(run), PPO()
    Engine(frames=256, out=run).fit(resumed, "Pendulum-v1", resume=run)
    assert not re.search("no effect|loss/bounds", capsys.readouterr().out)
    for each in (further_seed, loaded, resumed, PPO.load_from_checkpoint(run)):
        assert (each.bounds_cost, each.entropy_cost, each.center_values) == (0, 0, archive != "format-1")


@pytest.fixture(params=RELEASED_FORMATS)
def project(request, tmp_path, monkeypatch):
    """tests/stored/record_project.py made it, in another folder."""
    shutil.unpack_archive(ROOT / f"tests/stored/format-{request.param}-project.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


NEEDS = {"minigrid": "minigrid", "atari": "ale_py", "raw-atari": "ale_py", "mujoco": "mujoco"}
OTHERS = ["cartpoles", "pendulums", "harlow", "single-harlow", "catch", "probe", "file", "objects", "held", "objective"]


@pytest.mark.parametrize("name", [*NEEDS, *OTHERS, "workers", "hogwild"])
def test_a_stored_projects_run_is_evaluated_and_resumes_in_mid_episode(project, name, capsys):
    pytest.importorskip(NEEDS.get(name, "lightrl"))
    trust = ["--trust"] * (name in ("raw-atari", "objects", "held", "objective"))
    assert main(["eval", f"runs/{name}", "--episodes", "1", *trust]) == 0
    assert main(["fit", "--resume", f"runs/{name}", "--frames", "144"]) == 0
    said = capsys.readouterr().out
    assert ("start new episodes" in said) == (name == "hogwild") and not re.search("starts empty|with changes", said)
    assert read_rows(Path("runs", name, "metrics.csv"))[-1]["frames"] >= 144


def test_a_requeued_job_finds_its_folder_after_an_upgrade(project):
    names = dict(Convolutions=Convolutions, Data=Data, Env=Env, Linear=Linear, RND=RND, EliteReplay=EliteReplay)  # noqa: C408
    names |= {"METHODS": METHODS, "DQN": DQN, "IMPALA": IMPALA, "PPO": PPO, "VAE": VAE}
    for command, name in json.loads(Path("automatic-names.json").read_text()).items():
        assert name_by_settings("name", *eval(command, names), 3).name == name, command
    before = set(Path("runs").iterdir())
    for env in ("CartPole-v1", "task.py:Walk"):
        summary = Engine(frames=96, console=False).fit(A2C(hidden=(2,), rollout_steps=8), env, resume="auto")
        assert summary["updates"] == 4 and set(Path("runs").iterdir()) == before


def test_a_stored_sweep_goes_on_and_is_reported_with_its_new_seeds(project):
    engine = Engine(frames=48, num_envs=3, eval_every=24, checkpoint_every=None, eval_episodes=2)
    recipe, grid = Recipe(A2C(hidden=(2,), rollout_steps=8), "CartPole-v1", engine), {"algorithm.lr": [0.001, 0.01]}
    for _ in range(2):
        runs = sweep(recipe, seeds=3, grid=grid, out="runs/sweep", console=False)
        assert all(run["status"] == "finished" and run["score"] for run in runs)
    assert len(list(Path("runs/sweep").glob("*/*.log"))) == 2  # only the new ones ran
    assert [row["seeds"] for row in report("runs/sweep", console=False)["scores"]] == [3, 3]


@pytest.mark.parametrize("project", [1, 2], indirect=True)
def test_a_stored_normaliser_keeps_its_epsilon(project):
    """These formats added 1e-8 to each variance, which matters for a feature that hardly varied."""
    path = Path("runs/objects/checkpoints/last.ckpt")
    stored = torch.load(path, weights_only=True)
    stored["state_dict"]["policy.trunk.scaler.moments.0.var"].zero_()
    torch.save(stored, path)
    moments = load_policy("runs/objects", trust=True).trunk.scaler.moments[0]
    assert moments.rescale(torch.full((4,), 2e-4)).tolist() == pytest.approx([2] * 4)


def test_a_subclass_that_hides_its_settings_keeps_the_normalisers_of_its_run(tmp_path):
    class SAC(algorithms.SAC):
        def __init__(self):
            super().__init__(hidden=(4,), batch_size=16, warmup_frames=16)

    shutil.unpack_archive(ROOT / "tests/stored/format-2.zip", tmp_path)
    stored = torch.load(path := tmp_path / "sac/checkpoints/last.ckpt", weights_only=True)
    stored["lightrl"]["algorithm"]["settings"] = {}
    torch.save(stored, path)
    recorded = json.loads((tmp_path / "sac/acting.json").read_text())
    loaded = SAC.load_from_checkpoint(path)
    np.testing.assert_allclose(
        loaded.policy.act_batch(np.array(recorded["observations"])), recorded["actions"], atol=1e-5
    )
    assert loaded.scale_rewards(torch.tensor(7.0)) == 7 and loaded.reward_pipeline.scaler is None
