"""Every method, and workers with simulators, on a stand-in for an accelerator. The latter also on GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import workers_on_device

from lightrl.algorithms import METHODS

STAYING = ["PPO-spawned", "PPO-asynchronous", "IMPALA-resume", "IMPALA-asynchronous", "SAC", "SAC-asynchronous"]


def findings(program, folder, *cases):
    command = [sys.executable, Path(__file__).with_name(program), folder, *cases]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_every_method_trains_evaluates_saves_and_resumes_on_a_device_as_on_the_cpu(tmp_path):
    found = findings("stand_in_device.py", tmp_path)
    left_out = {"convvae", "ippo", "mappo"}  # the last two read a batch, to drop its padding
    assert {name.lower() for name in found} >= METHODS.keys() - left_out
    for name, case in found.items():
        assert case["status"] == "finished", f"{name}: {case['status']}"
        assert case["difference"] < 1e-4 and case["reads_in_updates"] == case.get("reads_in_steps", 0) == 0, name
        # Novelty is scored on the device, so each key of such a rollout comes back to be stored.
        # Of a simulator's rollout, replay reads the rewards and the flags.
        most = {"LESSON": 25, "DQN-episodic": 25, "Rainbow": 4, "DQN-functional": 20}.get(
            name, 15 if "simulator" in name else 2
        )
        least = 0 if name in ("BC", "IQL", "TD3BC") else 1
        assert least <= case["reads_in_a_batch"] <= most, name


def test_workers_batches_stay_on_the_device_unless_it_cannot_be_shared(tmp_path):
    others = "PPO-crash", "PPO-mixed", "PPO-unlent", "PPO-unborrowed"
    found = findings("workers_on_device.py", tmp_path, *STAYING, *others)
    for name, case in found.items():
        assert "error" not in case, case["error"]
        is_shared = name not in ("PPO-unlent", "PPO-unborrowed")
        assert (case["reads"] == 0) == is_shared and case["warned"] != is_shared, name
        assert case["devices"] == ["remote" if is_shared else "cpu"], name
        assert case["breaks"] == (2 if name == "PPO-crash" else 0), name  # the lost worker had two environments
        assert case.get("difference", 0) < 1e-4, name
    assert found["IMPALA-resume"]["updates"] == 40 // 3  # so the two trajectories in its queue were saved


@pytest.mark.gpu
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("mode", ["synchronous", "asynchronous", "crash"])
@pytest.mark.parametrize("method", workers_on_device.METHODS)
def test_workers_batches_stay_on_gpus(tmp_path, method, mode, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip("needs two CUDA devices")
    settings = {"worker_devices": ("cuda:0", f"cuda:{gpus - 1}"), "asynchronous": mode == "asynchronous"}
    rollouts = workers_on_device.train(method, tmp_path / "run", "cuda:0", crash=mode == "crash", **settings)
    assert {batch.device for batch in rollouts} == {torch.device("cuda:0")}  # one from the host has no device
    assert workers_on_device.count_breaks(rollouts) == (2 if mode == "crash" else 0)
