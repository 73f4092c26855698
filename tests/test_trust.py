"""Opening a stranger's run must execute nothing that came with it, and call nothing that it merely names."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import lightrl_command
from hypothesis import given
from hypothesis import strategies as st

from lightrl import Engine, UsageError, load_policy
from lightrl.algorithms import A2C
from lightrl.cli import main

MARKING = "from pathlib import Path\nPath('ran').touch()\ndef f(*a, **k): pass\nclass E: pass\n"
OWN_CODE = """
import gymnasium as gym
from torch import nn

class Encoder(nn.Linear):
    def __init__(self, space):
        super().__init__(4, 3)

def make_encoder(space):
    return nn.Linear(4, 3)

def make_env():
    return gym.make("CartPole-v1")
"""
DANGEROUS = [
    *(
        "subprocess:call",
        "subprocess:run",
        "subprocess:Popen",
        "os:system",
        "os:mkdir",
        "builtins:exec",
        "pathlib:Path",
    ),
    *("shutil:rmtree", "torch:load", "numpy:load", "torch.hub:load", "lightrl.cli:main", "lightrl.cli:os.system"),
    *("helpers:subprocess.run", "helpers:os.system", "antigravity:fly", "this:s", "lightrl.__main__:main"),
    *("runs.a.recipe:f", "runs.a.extra:f", "runs.beside:f", "runs/beside.py:f", "runs/a/extra.py:E"),
]


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    Engine(frames=16, num_envs=1, out=home / "runs/a", eval_every=None, console=False).fit(A2C(), "CartPole-v1")
    for name in ("a/recipe.py", "a/extra.py", "beside.py"):
        (home / "runs" / name).write_text(MARKING)
    shutil.copy(home / "runs/a/checkpoints/last.ckpt", home / "original.ckpt")
    return home


def edit(home, change):
    checkpoint = torch.load(home / "original.ckpt", weights_only=True)
    change(checkpoint["lightrl"])
    torch.save(checkpoint, home / "runs/a/checkpoints/last.ckpt")


PLACES = {
    "encoder": lambda stored, name: stored["algorithm"]["settings"].update(encoder={"$code": name}),
    "named core": lambda stored, name: stored["algorithm"]["settings"].update(core=name),
    "named optimizer": lambda stored, name: stored["algorithm"]["settings"].update(optimizer=name),
    "lr": lambda stored, name: stored["algorithm"]["settings"].update(lr={"$code": name}),
    "nested": lambda stored, name: stored["algorithm"]["settings"].update(lr={"$class": name, "settings": {}}),
    "algorithm": lambda stored, name: stored["algorithm"].update({"$class": name}),
    "env class": lambda stored, name: stored["env"].update({"$class": name}),
    "env name": lambda stored, name: stored["env"]["settings"].update(source=name),
    "env code": lambda stored, name: stored["env"]["settings"].update(source={"$code": name}),
    "env with arguments": lambda stored, name: stored["env"]["settings"].update(source=name, args=["touch", "ran"]),
    "package": lambda stored, name: stored.update(env_package=name.partition(":")[0]),
}


watching = []


def audit(event, arguments):
    if watching and event in ("subprocess.Popen", "os.system", "os.mkdir", "shutil.rmtree"):
        watching[0].append(event)


sys.addaudithook(audit)


@given(place=st.sampled_from(sorted(PLACES)), name=st.sampled_from(DANGEROUS))
def test_no_stored_name_runs_anything(strangers, place, name):
    edit(strangers, lambda stored: PLACES[place](stored, name))
    called = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(strangers)
        patch.syspath_prepend(strangers)
        watching.append(called)
        try:
            with suppress(UsageError):
                load_policy("runs/a")
            status = main(["eval", "runs/a", "--episodes", "1"])
        finally:
            watching.clear()
    assert not {"antigravity", "this"} & set(sys.modules)
    assert not called and not (strangers / "ran").exists()
    assert status == (0 if place in ("lr", "nested", "package") else 2)  # evaluation needs none of those


def test_a_command_hidden_in_the_spaces_is_not_run(strangers, monkeypatch, capsys):
    monkeypatch.chdir(strangers)
    edit(strangers, lambda stored: PLACES["encoder"](stored, "subprocess:call"))
    assert main(["export", "runs/a", "--out", "policy.pt2"]) == 2
    assert "subprocess:call" in (said := capsys.readouterr().err) and "--trust" in said
    with pytest.raises(UsageError, match="subprocess:call"):
        A2C.load_from_checkpoint("runs/a")


def test_a_report_imports_nothing(strangers, monkeypatch):
    monkeypatch.chdir(strangers)
    config = json.loads(Path("runs/a/config.json").read_text())
    config["algorithm"]["$class"] = "runs.a.extra:E"
    Path("runs/a/config.json").write_text(json.dumps(config))
    assert main(["report", "runs"]) == 0 and not Path("ran").exists()


@pytest.mark.parametrize("encoder", ["Encoder", "make_encoder"])
def test_the_classes_and_factories_of_the_users_own_project_load(tmp_path, monkeypatch, encoder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path(f"own_{encoder}.py").write_text(OWN_CODE)
    own = __import__(f"own_{encoder}")
    Engine(frames=16, out="runs/a", eval_every=None, console=False).fit(
        A2C(encoder=getattr(own, encoder)), own.make_env
    )
    done = lightrl_command("eval", "runs/a", "--episodes", "1", "--json")
    assert json.loads(done.stdout)["episodes"] == 1, done.stderr
