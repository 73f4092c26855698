"""Data sets as people store them, in any units, and what a stop or a full disk leaves of a written file."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, Sequence, Text, Tuple
from helpers import ROOT, Strict, built, small

from lightrl import Dataset, Engine, Env, UsageError
from lightrl.algorithms import BC, DQN, IQL, PPO, SAC, TD3BC
from lightrl.cli import main
from lightrl.data.environments import time_limit
from lightrl.experiments import record_episodes, report

TINY = {"hidden": (8,), "batch_size": 16}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def counting(**changes):
    """Episodes of 5, 3, 5 and 5 steps, of which the second terminates. An observation is the row's number."""
    rows = np.arange(18.0)
    arrays = {"observations": rows[:, None], "actions": np.sin(rows)[:, None], "rewards": np.cos(rows)}
    arrays |= {"terminals": rows == 7, "timeouts": np.isin(rows, (4, 12, 17))}
    return {key: each for key, each in (arrays | changes).items() if each is not None}


def saved(name="log.npz", **changes):
    np.savez(name, **counting(**changes))
    return name


def held(agent):
    return agent._logged.gather(np.arange(len(agent._logged)))


def pairs(agent):
    batch = held(agent)
    return list(
        zip(batch["observation"].flatten().tolist(), batch["next", "observation"].flatten().tolist(), strict=True)
    )


WITHIN_EPISODES = [(row, row + (row != 7)) for row in range(18) if row not in (4, 12, 17)]


class Cut(Strict):
    """It has a time limit, and does not declare it."""

    def __init__(self, limit=5):
        super().__init__(Box(-99, 99, (1,)), Box(-1, 1, (1,)))
        self.limit = limit

    def step(self, action):
        return *super().step(action)[:3], self.time == self.limit, {}


@pytest.mark.parametrize("has_next", [False, True])
def test_d4rls_hdf5_is_read(engine, has_next):
    h5py = pytest.importorskip("h5py")
    with h5py.File("log.hdf5", "w") as file:
        file.update(counting(next_observations=np.arange(18.0)[:, None] + 1 if has_next else None))
        file.update({"infos/qpos": np.ones((18, 3)), "metadata/algorithm": "SAC", "metadata/policy/fc0/bias": [1.0]})
    engine(16).fit(agent := IQL(**TINY), "log.hdf5")
    assert pairs(agent) == ([(row, row + 1) for row in range(18)] if has_next else WITHIN_EPISODES)
    assert held(agent)["next", "terminated"].sum() == 1
    Path("short.h5").write_bytes(Path("log.hdf5").read_bytes()[:900])
    with pytest.raises(UsageError, match=r"Cannot read .*short\.h5"):
        engine(16).fit(IQL(), "short.h5")


def test_arrays_without_timeouts_are_cut_at_a_known_limit_or_refused(engine):
    data, declared = saved(timeouts=None), Env(Cut, limit=None).wrap(gym.wrappers.TimeLimit, max_episode_steps=5)
    dones = saved("dones.npz", timeouts=None, terminals=None, dones=np.isin(np.arange(18), (4, 7, 12, 17)))
    for source, env in [
        (data, declared),
        (data, Cut),
        *((Dataset(each, max_episode_steps=5), None) for each in (data, dones)),
    ]:
        engine(16, eval_env=env).fit(agent := IQL(**TINY), source)
        assert pairs(agent) == WITHIN_EPISODES and held(agent)["next", "terminated"].sum() == 1
    engine(16).fit(agent := small(SAC, demonstrations=data, n_step=1), Cut)
    assert pairs(agent) == WITHIN_EPISODES
    for method in IQL(**TINY), BC(core="gru"):
        with pytest.raises(UsageError, match="max_episode_steps"):
            engine(16).fit(method, data)


@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 500), ("Pendulum-v1", 200)])
def test_a_time_limit_is_found_though_random_play_may_never_reach_it(name, limit):
    assert time_limit(Env(name), built(small(PPO), name).spaces) == limit


def test_only_cloning_goes_without_rewards(engine):
    bare = saved("bare.npz", rewards=None, terminals=None, timeouts=None)
    assert engine(64, eval_every=64).fit(BC(**TINY), bare)["evaluation"]["held_out_steps"] == 1
    engine(64).fit(without := BC(**TINY), saved("without.npz", rewards=None))
    engine(64).fit(whole := BC(**TINY), saved())
    assert without.policy.act([3.0]) == whole.policy.act([3.0])
    for method, env in (IQL(), "without.npz"), (TD3BC(), "without.npz"), (SAC(demonstrations="without.npz"), Cut):
        with pytest.raises(UsageError, match="no array 'reward'"):
            engine(16).fit(method, env)
    with pytest.raises(UsageError, match="core_inputs"):
        engine(16).fit(BC(core="gru"), "without.npz")


@pytest.mark.parametrize("method", [BC, IQL, TD3BC])
def test_the_units_of_a_data_set_do_not_matter(engine, method):
    actions, usual = [], counting()
    for gain, offset, pay in (1, 0, 1), (1000, 1e4, 1e-3), (1e-2, -1e-2, 1000):
        seen = gain * usual["observations"] + offset
        engine(16 * 40).fit(agent := method(**TINY, lr=0.01), saved(observations=seen, rewards=pay * usual["rewards"]))
        actions.append(agent.policy.act_batch(seen))
    assert actions[0].std() > 0.02
    np.testing.assert_allclose(actions[1:], [actions[0]] * 2, atol=1e-3)


@pytest.mark.parametrize("method", [IQL, TD3BC])
def test_a_shift_reaches_each_reward_of_a_sum(engine, method):
    agent = method(**TINY, reward_shift=-1, reward_scale=2.0, n_step=2, gamma=0.5)
    engine(16).fit(agent, saved(rewards=np.zeros(18)))
    assert agent.scale_rewards(held(agent)["next", "reward"])[:4, 0].tolist() == [-3, -3, -3, -2]


def test_absurd_sizes_are_refused_by_their_own_names(engine):
    assert IQL(batch_size=2_000_000).batch_size == 2_000_000
    for method in IQL(batch_size=10**9), BC(batch_size=10**12), TD3BC(core="gru", burn_in=10**5, batch_size=10**6):
        with pytest.raises(UsageError, match="Lower batch_size"):
            engine(16).fit(method, saved())


class Told(gym.Env):
    """It pays for the action that the cue names."""

    observation_space = Dict([("cue", Discrete(2)), ("more", Tuple([Text(3), Box(0, 1, (2,))])), ("arm", Box(0, 1))])
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.see(), {}

    def see(self):
        return {"cue": self.cue, "more": ("abc", np.zeros(2, np.float32)), "arm": np.ones(1, np.float32)}

    def step(self, action):
        return self.see(), float(action == self.cue), True, False, {}


def minari_set(observations, space, env, actions=(0, 1), **more):
    """Episodes of one step. `observations` gives both of an episode's, for its action."""
    minari = pytest.importorskip("minari")
    steps = {"rewards": np.ones(1), "terminations": np.ones(1, bool), "truncations": np.zeros(1, bool)}
    episodes = [
        minari.data_collector.EpisodeBuffer(number, observations=observations(each), actions=np.array([each]), **steps)
        for number, each in enumerate(actions)
    ]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("me/set-v0", episodes, env=env, observation_space=space, **more)
    return "minari:me/set-v0"


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("keys", [("cue",), ("cue", "more", "arm")])
def test_a_minari_set_with_text_or_part_of_the_observation_is_played(engine, monkeypatch, keys, is_named):
    def observations(cue):
        whole = {"cue": np.array([cue] * 2), "more": (["abc"] * 2, np.zeros((2, 2))), "arm": np.ones((2, 1))}
        return {key: whole[key] for key in keys}

    monkeypatch.setitem(gym.registry, "Told-v0", gym.envs.registration.EnvSpec("Told-v0", "test_datasets:Told"))
    data = minari_set(observations, Dict({key: Told.observation_space[key] for key in keys}), "Told-v0")
    trainer = engine(16 * 60, eval_every=10**4, eval_env="Told-v0" if is_named else None)
    assert trainer.fit(BC(**TINY, lr=0.02), data)["evaluation"]["return_mean"] == 1
    recorded = record_episodes(trainer.out, episodes=4, trust=True)
    assert (recorded["action"] == recorded["observation/cue"]).all()


def test_minigrids_own_observations_serve_for_cloning_and_as_demonstrations(engine):
    pytest.importorskip("minigrid")
    env = gym.make("MiniGrid-Empty-5x5-v0", max_steps=7)
    image = env.reset(seed=0)[0]["image"]
    seen = {"image": np.stack([image] * 2), "direction": np.zeros(2, int), "mission": ["go"] * 2}
    data = minari_set(lambda _: seen, Dict({**env.observation_space.spaces, "mission": Text(9)}), env)
    assert engine(16, eval_every=16, eval_episodes=1).fit(BC(**TINY), data)["evaluation"]["length_mean"] == 7
    engine(16, num_envs=1).fit(agent := small(DQN, demonstrations=data), "MiniGrid-Empty-5x5-v0")
    assert (held(agent)["observation"][0, 0].numpy() == image).all()


@pytest.mark.parametrize("trust", [False, True])
def test_minaris_evaluation_environment_is_preferred(engine, capsys, trust):
    collected, intended = gym.spec("CartPole-v1"), gym.make("CartPole-v1").spec
    intended.max_episode_steps = 3.0
    data = minari_set(lambda _: np.zeros((2, 4), np.float32), None, collected, eval_env=intended)
    results = engine(16, eval_every=16, console=True).fit(BC(**TINY), Dataset(data, trust=trust))["evaluation"]
    assert results["length_mean"] == 3 and "names for evaluation" in " ".join(capsys.readouterr().out.split())


def test_a_part_that_cannot_be_placed_is_scored_on_held_out_episodes(engine):
    data = minari_set(lambda _: np.zeros((2, 2), np.float32), Box(-1, 1, (2,)), "CartPole-v1")
    assert engine(16, eval_every=16).fit(BC(**TINY), data)["evaluation"]["held_out_steps"] == 1


def crowds():
    return Strict(Dict(people=Sequence(Box(0, 1, (2,))), roads=Graph(Discrete(3), Box(0, 1, (1,)))), Discrete(2))


def test_recorded_sets_and_graphs_are_cloned_under_other_limits(engine):
    engine(16, num_envs=1, out="run").fit(small(PPO, max_elements=100), crowds)
    assert main(["record", "run", "--trust", "--episodes", "3", "--out", "log.npz"]) == 0
    recorded = np.load("log.npz")
    for limit in (64, 128):
        engine(16).fit(agent := BC(**TINY, max_elements=limit, max_edges=300), "log.npz")
        for key in ("people.elements", "roads.nodes", "roads.edge_links"):
            ours = held(agent)["next", "observation", key][:, 0]
            theirs = torch.from_numpy(recorded[f"next_observation/{key}"][recorded["valid"]])
            assert torch.equal(ours[:, :64], theirs[:, :64]) and ours.sum() == pytest.approx(theirs.sum())
    with pytest.raises(UsageError, match="max_elements is 1"):
        engine(16).fit(BC(max_elements=1), "log.npz")


def test_a_recording_keeps_spaces_too_long_for_the_archives_comment(engine):
    space = Box(0, np.random.default_rng(0).uniform(1, 2, 5000).astype(np.float32))
    engine(16, num_envs=1, out="run").fit(small(PPO), lambda: Strict(space, Box(0, 4, (1,))))
    assert main(["record", "run", "--trust", "--episodes", "1", "--out", "log.npz"]) == 0
    assert Dataset("log.npz").spaces.action == Box(0, 4, (1,))


@pytest.mark.parametrize("kind", ["npz", "hdf5", "minari", "demonstrations"])
def test_data_is_known_by_its_contents(kind):
    def store(name, action):
        if kind == "minari":
            shutil.rmtree("minari/me/set-v0", ignore_errors=True)
            minari_set(lambda _: np.zeros((2, 4), np.float32), None, "CartPole-v1", actions=(action, 1))
            shutil.copytree("minari/me/set-v0", f"minari/me/{name}-v0", dirs_exist_ok=True)
            return f"minari:me/{name}-v0"
        if kind == "hdf5":
            with pytest.importorskip("h5py").File(f"{name}.h5", "w") as file:
                file.update(counting(actions=np.full((18, 1), action / 2)))
            return f"{name}.h5"
        return saved(f"{name}.npz", actions=np.full((18, 1), action / 2))

    def fit(data, **more):
        trainer = Engine(frames=16, eval_every=16, eval_episodes=1, console=False, **more)
        parts = (small(SAC, demonstrations=data), Cut) if kind == "demonstrations" else (BC(**TINY), data)
        return trainer.fit(*parts, resume="auto")["folder"]

    first = fit(store("old", 0))
    assert fit(store("new", 0)) == first == fit(store("new", 0), out=first)
    fit(store("new", 0), seed=1)
    assert fit(store("old", 1)) != first
    assert sorted(row["seeds"] for row in report("runs", console=False)["scores"]) == [1, 2]


@pytest.mark.parametrize("name", ["bc", "iql", "td3bc", "demonstrations"])
def test_a_run_of_format_2_still_knows_its_data(name):
    pytest.importorskip("minari")
    shutil.unpack_archive(ROOT / "tests/stored/format-2-features.zip", ".")
    assert main(["fit", "--resume", f"runs/{name}", "--frames", "600", "--trust"]) == 0
    assert json.loads(Path("runs", name, "config.json").read_text())["experiment"]["changed_at"] == []


WITH_LITTLE_ROOM = """
import resource, sys
import lightrl.experiments.exporting
from lightrl.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
print([main(line.split()) for line in sys.argv[1:]])
"""


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_gets_a_clear_error_and_leaves_what_was_there(engine):
    pytest.importorskip("minari")
    pytest.importorskip("pygame")
    engine(16, num_envs=1, out="run").fit(small(PPO), "CartPole-v1")
    Path("out").mkdir()
    for name in ("log.npz", "policy.pt2", "play.gif"):
        Path("out", name).write_text("before")
    lines = ["record run --out out/log.npz", "record run --out minari:me/demo-v0", "export run --out out/policy.pt2"]
    command = [sys.executable, "-c", WITH_LITTLE_ROOM, *lines, "eval run --video out/play.gif"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[1, 1, 1, 1]"
    assert done.stderr.count("Make room") == 4 and "resume" not in done.stderr and "Traceback" not in done.stderr
    assert [each.read_text() for each in Path("out").iterdir()] == ["before"] * 3
    assert not list(Path("minari/me").iterdir())


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_recording_that_is_stopped_leaves_its_id_free(engine, name):
    minari = pytest.importorskip("minari")
    engine(16, num_envs=1, out="run").fit(small(PPO), "CartPole-v1")
    words = ["record", "run", "--out", "minari:me/demo-v0", "--episodes"]
    with subprocess.Popen([sys.executable, "-m", "lightrl", *words, "600"]) as process:
        while process.poll() is None and not any(Path().rglob("*.hdf5")):
            time.sleep(0.01)
        process.send_signal(getattr(signal, name))
    assert process.returncode == (143 if name == "SIGTERM" else -9) and not minari.list_local_datasets()
    assert name == "SIGKILL" or not list(Path("minari/me").iterdir())
    assert main([*words, "40"]) == 0 and minari.load_dataset("me/demo-v0").total_episodes == 40
    assert sorted(each.name for each in Path("minari/me").iterdir()) == ["demo-v0", "namespace_metadata.json"]
