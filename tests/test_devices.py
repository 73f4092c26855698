"""Every method on a stand-in for an accelerator."""

import json
import subprocess
import sys
from pathlib import Path

from lightrl.algorithms import METHODS


def test_every_method_trains_evaluates_saves_and_resumes_on_a_device_as_on_the_cpu(tmp_path):
    program = Path(__file__).with_name("stand_in_device.py")
    done = subprocess.run([sys.executable, program, tmp_path], capture_output=True, text=True, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    left_out = {"convvae", "ippo", "mappo"}  # the last two read a batch, to drop its padding
    assert {name.lower() for name in found} >= METHODS.keys() - left_out
    for name, case in found.items():
        assert case["status"] == "finished", f"{name}: {case['status']}"
        assert case["difference"] < 1e-4 and case["reads_in_updates"] == case.get("reads_in_steps", 0) == 0, name
        # Novelty is scored on the device, so each key of such a rollout comes back to be stored.
        # Of a simulator's rollout, replay reads the rewards and the flags.
        most = {"LESSON": 25, "DQN-episodic": 25, "Rainbow": 4}.get(name, 15 if "simulator" in name else 2)
        least = 0 if name in ("BC", "IQL", "TD3BC") else 1
        assert least <= case["reads_in_a_batch"] <= most, name
