"""Exported policies must pick the original's actions over whole episodes; and films."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import Counting, Strict, built, small
from PIL import Image

from lightrl import Env, UsageError
from lightrl.algorithms import A2C, CEM, DQN, IMPALA, LESSON, PPO, SAC, TD3
from lightrl.cli import main
from lightrl.envs.spaces import follow_path, walk
from lightrl.experiments import export, record_video
from lightrl.experiments.exporting import Standalone


def nested():
    parts = {"picture": Box(0, 255, (8, 8, 3), np.uint8), "pair": Tuple([Discrete(19, start=2), Box(-1, 1, (2,))])}
    return Strict(Dict(parts), Discrete(3, start=-1))


class Masked(Strict):
    def __init__(self):
        super().__init__(Dict(action_mask=MultiBinary(4), x=MultiDiscrete([3, 4], start=[1, -1])), Discrete(4))

    def step(self, action):
        observation, *rest = super().step(action)
        return observation | {"action_mask": observation["action_mask"] | np.int8([1, 0, 0, 0])}, *rest


def odd_actions():
    return Strict(Box(-30, 30, (2,)), MultiDiscrete([[2, 3]], start=[[5, -1]]))


SWING = Env("Pendulum-v1", max_episode_steps=25)
CASES = {
    "feed-forward": (small(PPO), Env("CartPole-v1")),
    "recurrent and continuous": (small(SAC, core="lstm", normalize_observations=True), SWING),
    "nested": (small(DQN, core="gru", frame_stack=2, time_aware=True, dueling=True), Env(nested)),
    "episodic": (small(A2C, core="episodic"), Env("lightrl/Harlow1DRecurring-v0", max_episode_steps=20)),
    "masked": (small(LESSON, core="rgu"), Env(Masked)),
    "several choices": (small(IMPALA, core="stacked", core_size=48, core_inputs=("action",)), Env(odd_actions)),
    "stacked frames": (small(TD3, frame_stack=3), SWING),
    "grey": (CEM(frame_stack=2, core="gru", core_inputs=()), Env("lightrl/Catch-v0")),
}


def played(name):
    """The policy, with shaken weights and normalisers, and every input and action of four episodes."""
    torch.manual_seed(0)
    algorithm, env = CASES[name]
    policy, single, steps = built(algorithm.replace(), env).policy, env.make_one(), []
    for tensor in (*policy.parameters(), *(each.mean for each in policy.trunk.scaler.moments)):
        tensor.data.add_(0.3 * torch.randn_like(tensor) * min(1, 30 / tensor.numel() ** 0.5))
    wanted = Standalone(policy).example_inputs()
    for seed in range(4):
        policy.reset()
        observation, reward, done, start = single.reset(seed=seed)[0], 0.0, False, True
        while not done:
            action = policy.act(observation, reward)
            given = {
                ".".join(map(str, ("observation", *path))): follow_path(observation, path)
                for path, _ in walk(single.observation_space)
            }
            given |= {"reward": reward, "episode_start": start, "action_mask": given.get("observation.action_mask")}
            steps.append(
                (
                    {key: np.array([given[key]], each.numpy().dtype) for key, each in wanted.items() if key != "state"},
                    action,
                )
            )
            observation, reward, *ends, _ = single.step(action)
            done, start = any(ends), False
    assert len({action.tobytes() for _, action in steps}) > 1
    return policy, steps


def check(module, names, state, steps):
    for inputs, action in steps:
        results = module(*(state if name == "state" else torch.tensor(inputs[name]) for name in names))
        chosen, state = results if isinstance(results, tuple) else (results, None)
        np.testing.assert_allclose(chosen[0].detach(), action, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_standalone_module_acts_as_the_policy(name):
    policy, steps = played(name)
    inputs = (module := Standalone(policy)).example_inputs()
    check(module, inputs, inputs.get("state"), steps)


def test_torch_export(tmp_path):
    policy, steps = played("several choices")
    inputs = export(policy, tmp_path / "policy.pt2")["inputs"]
    check(torch.export.load(tmp_path / "policy.pt2").module(), inputs, torch.zeros(inputs["state"][0]), steps)


RUNTIME = """
import pathlib, pickle, sys
import numpy as np, onnxruntime

onnxruntime.disable_telemetry_events()
for path in pathlib.Path().glob("*.onnx"):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    state = {each.name: np.zeros((1, each.shape[1]), "f") for each in session.get_inputs() if each.name == "state"}
    for inputs, action in pickle.loads(path.with_suffix(".steps").read_bytes()):
        chosen, *next_state = session.run(None, inputs | state)
        state = dict(zip(["state"], next_state))
        np.testing.assert_allclose(chosen[0], action, atol=1e-4, err_msg=path.stem, strict=True)
    print(path.stem)
assert not {"torch", "lightrl"} & sys.modules.keys()
"""


def test_onnxruntime_alone_picks_the_same_actions(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    pytest.importorskip("onnxscript")
    names = list(CASES)[:5]
    for name in names:
        policy, steps = played(name)
        export(policy, tmp_path / f"{name}.onnx")
        (tmp_path / f"{name}.steps").write_bytes(pickle.dumps(steps))
    result = subprocess.run([sys.executable, "-c", RUNTIME], cwd=tmp_path, capture_output=True, text=True)
    assert sorted(result.stdout.splitlines()) == sorted(names) and result.returncode == 0, result.stderr


def test_the_commands(engine, tmp_path, capsys):
    (trainer := engine(1)).fit(A2C(), "lightrl/Harlow1D-v0")
    run, film = str(trainer.out), tmp_path / "a film.GIF"
    assert main(["export", run, "--out", str(tmp_path / "p.pt2")]) == 0
    assert "observation: float32 [1, 9]" in capsys.readouterr().out
    assert main(["eval", run, "--episodes", "1", "--sample", "--video", str(film)]) == 0
    assert Image.open(film).size == (360, 120) and Image.open(film).n_frames > 10
    for words, message in [
        (["export", run, "--out", "p.zip"], "End it with .onnx"),
        (["eval", run, "--video", "x.avi"], "End it with .gif"),
        (["eval", run, "--env", "CartPole-v1"], "The policy was made for"),
    ]:
        assert main(words) == 2 and message in capsys.readouterr().err


def longer():
    return Counting(lengths=(9,))


def test_eval_on_another_environment(engine, capsys):
    (trainer := engine(1)).fit(A2C(), Counting)
    assert main(["eval", str(trainer.out), "--json", "--env", "test_export:longer"]) == 0
    assert '"return_mean": 9.0' in capsys.readouterr().out


def test_films_fall_back_on_observations_or_say_why_not(tmp_path):
    record_video(built(A2C(), "lightrl/Catch-v0").policy, "lightrl/Catch-v0", tmp_path / "x.gif", episodes=2)
    assert (Image.open(tmp_path / "x.gif").size, Image.open(tmp_path / "x.gif").n_frames) == ((160, 160), 12)
    with pytest.raises(UsageError, match="no pictures for a video"):
        record_video(built(A2C(), Counting).policy, Counting, tmp_path / "y.gif")


@pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs ffmpeg")
def test_an_mp4_has_every_frame(tmp_path):
    film, env = tmp_path / "x.mp4", "lightrl/Harlow1D-v0"
    record_video(built(A2C(), env).policy, env, film, max_frames=9)
    probe = ["ffprobe", "-v", "error", "-show_entries", "stream=nb_frames", "-of", "csv=p=0", film]
    assert subprocess.run(probe, capture_output=True, text=True).stdout.strip() == "9"


class ByLength(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(3, 8)

    def forward(self, x):
        return super().forward(x.reshape(len(x), -1))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_encoder_that_calls_len_takes_any_number_of_rows(tmp_path, suffix):
    policy, seen = built(small(PPO, encoder=ByLength), SWING).policy, torch.randn(5, 3)
    runtime = pytest.importorskip("onnxruntime") if suffix == "onnx" else None
    export(policy, path := tmp_path / f"policy.{suffix}")
    if runtime is None:
        actions = torch.export.load(path).module()(seen).detach()
    else:
        (actions,) = runtime.InferenceSession(path).run(None, {"observation": seen.numpy()})
    np.testing.assert_allclose(actions, policy.act_batch(seen.numpy()), atol=1e-6)
