"""Runs that earlier releases stored must open whole. tests/stored/record.py made them."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT

from lightrl import load_policy
from lightrl.algorithms import VAE
from lightrl.cli import main
from lightrl.engine.metrics import read_rows
from lightrl.storage import FORMAT_VERSION


@pytest.mark.parametrize(
    "name", ["ppo", "td3", "sac", "dqn", "lesson", "impala", "cmaes", "cem", "openaies", "convvae"]
)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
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
