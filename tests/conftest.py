import gc
import itertools
import re
import socket

import pytest
import torch
from hypothesis import settings

from lightrl import Engine
from lightrl.runtime import noise
from lightrl.runtime.seeding import seed_everything

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("ray") and [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("run these as: .ci/with-local-ray pytest -m ray")


@pytest.fixture(autouse=True)
def _seeded():
    seed_everything(0)
    noise.load_state_dict(None)  # as outside a run


@pytest.fixture
def engine(tmp_path):
    """Makes quiet Engines, each with a folder of its own, that neither evaluate nor number checkpoints unless told."""
    numbers = itertools.count()

    def make(frames, **settings):
        quiet = {"console": False, "eval_every": None, "checkpoint_every": None, "log_every": frames}
        return Engine(frames=frames, **{"out": tmp_path / f"run{next(numbers)}", **quiet, **settings})

    return make


# These start few processes and train little, and so get the mark `quick`.
QUICK = (
    "aggregates baselines check collection console data diagnosis engine env_access evolution experiment exploration "
    "frames functional harlow impala lesson losses masks mixed_replay native public_api q_learning replay rewards "
    "shortcuts sides staggering takes_effect user_code vae"
)
# These learn or drill at length what shorter tests cover, so only `.ci/run --all` has time for them.
SLOW = re.compile(
    r"test_a_short_fault_drill|test_the_defaults_recover_a_two_peaked|test_the_core_learns_to_remember"
    r"|test_a_core_remembers_a_cue\[(Rainbow|CrossQ|TQC|C51|DDQN|DRQN|QRDQN|DDPG|VPG)\]"
)


def pytest_itemcollected(item):
    if SLOW.match(item.name):
        item.add_marker("slow")
    if item.path.stem.removeprefix("test_") in QUICK.split() and not item.get_closest_marker("ray"):
        item.add_marker("quick")
