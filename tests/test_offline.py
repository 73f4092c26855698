"""Data sets, the offline methods, and going on online."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers import StopAt, Strict, checkpoint_of, learning_columns, same_weights, small
from torch.testing import assert_close

from lightrl import Dataset, Env, UsageError, load_policy
from lightrl.algorithms import BC, DQN, IQL, PPO, SAC, TD3BC
from lightrl.cli import main
from lightrl.envs import probes
from lightrl.experiments import export, record_episodes
from lightrl.replay.logged import LoggedReplay

QUICK = {"hidden": (32,), "batch_size": 64, "lr": 5e-3}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def flat(name="log.npz", count=400, continuous=True, teacher=None, **changes):
    """Play of MatchCue, at random or by a teacher, as D4RL lays it out."""
    rng = np.random.default_rng(0)
    cue = rng.choice([-1.0, 1.0], (count, 1))
    move = rng.uniform(-1, 1, (count, 1)) if teacher is None else teacher(cue)
    move = move if continuous else np.sign(move)
    arrays = {"observations": cue, "actions": move if continuous else (move[:, 0] > 0).astype(int)}
    arrays |= {"rewards": (cue * move)[:, 0], "terminals": np.ones(count, bool), "timeouts": np.zeros(count, bool)}
    np.savez(name, **{key: each for key, each in (arrays | changes).items() if each is not None})
    return name


def everything(source, algorithm=None):
    algorithm, dataset = algorithm or BC(hidden=4), Dataset(source)
    algorithm.ensure_built(dataset.spaces)
    logged = LoggedReplay(dataset, algorithm.policy, algorithm.sample_plan)
    return logged.gather(np.arange(len(logged)))


@pytest.mark.parametrize(
    ("method", "continuous", "least", "most"),
    [(BC, True, -0.2, 0.2), (IQL, True, 0.5, 1), (IQL, False, 1, 1), (TD3BC, True, 0.8, 1)],
)
def test_values_improve_on_random_data_and_cloning_does_not(engine, method, continuous, least, most):
    trainer = engine(64 * 400, eval_every=64 * 400, eval_env=Env(probes.MatchCue, continuous=continuous))
    assert least <= trainer.fit(method(**QUICK), flat(continuous=continuous))["evaluation"]["return_mean"] <= most


@pytest.mark.parametrize("continuous", [False, True])
def test_without_an_environment_it_is_scored_on_held_out_episodes(engine, capsys, continuous):
    data = flat(continuous=continuous, teacher=lambda cue: 0.5 * cue)
    results = engine(64 * 200, eval_every=6400, out="run").fit(agent := BC(**QUICK), data)["evaluation"]
    assert results["held_out_steps"] == 40 and results["action_error"] < 1e-3 and len(agent._slots) == 360
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["action_error"] == pytest.approx(results["action_error"])


@pytest.mark.parametrize(
    ("method", "core"), [(BC, "gru"), (BC, "transformer"), (partial(IQL, reward_scale=1.0), "gru")]
)
def test_a_core_learns_from_logs_that_have_no_states(engine, method, core):
    cue = np.random.default_rng(0).choice([-1.0, 1.0], 60)
    seen = np.zeros((60, 7, 2))
    seen[:, 0, 0], seen[:, 5, 1] = cue, 1
    last = np.tile(np.arange(6) == 5, (60, 1))
    episodes = {"observation": seen[:, :-1], "next_observation": seen[:, 1:], "action": last * (cue[:, None] > 0) * 1}
    np.savez("cues.npz", **episodes, reward=last * 1.0, terminated=last, valid=last | True)
    agent = method(**QUICK, core=core, core_size=16, sequence_length=8, burn_in=6)
    trainer = engine(64 * 250, eval_every=10**6, eval_env=probes.RememberCue)
    assert trainer.fit(agent, "cues.npz")["evaluation"]["return_mean"] == 1


def test_iqls_losses_are_the_papers():
    agent = IQL(hidden=8, expectile=0.8, inverse_temperature=2.0, reward_scale=3.0, gamma=0.9)
    batch = everything(flat(terminals=np.arange(400) % 3 == 2), agent)
    for parameter in agent.parameters():
        parameter.data.add_(0.5 * torch.randn_like(parameter))
    s, a, after = batch["observation"], batch["action"], batch["next"]
    u = agent.target_critics(s, a).min(0).values - agent.value(s)[..., 0]
    y = 3 * after["reward"] + 0.9 * ~after["terminated"] * agent.value(after["observation"])[..., 0].detach()
    log_prob = torch.distributions.Normal(agent.policy.head(s).tanh(), agent.policy.log_std.exp()).log_prob(a).sum(-1)
    expected = ((0.8 - (u < 0).float()).abs() * u**2).mean() - ((2 * u.detach()).exp().clamp(max=100) * log_prob).mean()
    expected = expected + sum(((q - y) ** 2).mean() for q in agent.critics(s, a))
    trained = [each for each in agent.parameters() if each.requires_grad]
    found = agent.loss(batch).total(batch["weight"])
    assert_close(torch.autograd.grad(found, trained), torch.autograd.grad(expected, trained), atol=1e-4, rtol=1e-4)


def test_td3bcs_actor_loss_is_the_papers():
    batch = everything(flat(), agent := TD3BC(hidden=8))
    action = agent.policy.head(s := batch["observation"]).tanh()
    q = agent.critics(s, action)[0]
    expected = -2.5 / q.abs().mean().detach() * q.mean() + torch.nn.functional.mse_loss(action, batch["action"])
    found, actor = agent.actor_loss(batch, s).total(batch["weight"]), agent.actor_parameters()
    assert_close(torch.autograd.grad(found, actor), torch.autograd.grad(expected, actor))


@pytest.mark.parametrize("method", [BC, IQL, TD3BC])
def test_it_resumes_exactly_compiles_and_exports(engine, capsys, method):
    def fit(**more):
        trainer = engine(64 * 48, eval_every=1024, log_every=1024, **more)
        trainer.fit(method(**QUICK), flat(), resume=more.get("out"))
        return trainer.out

    whole, broken = fit(), fit(callbacks=[StopAt(1024)])
    fit(out=broken)
    assert same_weights(checkpoint_of(whole)["state_dict"], checkpoint_of(broken)["state_dict"])
    assert learning_columns(whole) == learning_columns(broken)
    assert_close(
        checkpoint_of(fit(compile=True, console=True))["state_dict"],
        checkpoint_of(whole)["state_dict"],
        atol=2e-3,
        rtol=2e-3,
    )
    assert "eagerly" not in capsys.readouterr().out
    export(whole, "policy.pt2")
    exported = torch.export.load("policy.pt2").module()(torch.ones(1, 1))
    assert exported.item() == pytest.approx(load_policy(whole).act([1.0]).item(), abs=1e-5)


def test_a_time_limit_is_never_a_termination():
    steps = np.arange(9.0)[:, None]
    flags = {"terminals": steps[:, 0] == 2, "timeouts": steps[:, 0] == 5}
    after = everything(flat(count=9, observations=steps, **flags))["next"]
    assert after["observation"].flatten().tolist() == [1, 2, 2, 4, 5, 7, 8]  # two steps led to what was not logged
    assert after["discount"].flatten().tolist() == pytest.approx([0.99, 0.99, 0, 0.99, 0.99, 0.99, 0.99])
    assert after["truncated"].flatten().tolist() == [False] * 4 + [True, False, True]
    jumps = steps + 1 + 10 * (steps == 3)  # a reset that no flag marks
    batch = everything(flat(count=9, observations=steps, next_observations=jumps, terminals=np.zeros(9), timeouts=None))
    assert batch["observation"].flatten().tolist() == list(range(9)) and not batch["next", "terminated"].any()
    assert batch["next", "observation"].flatten().tolist() == jumps.ravel().tolist()


def spoilt(value, dtype=float):
    column = np.zeros((400, 1), dtype)
    column[7] = value
    return column


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": spoilt(np.nan)}, "episode 7, step 0, the observation is nan"),
        ({"rewards": spoilt(np.inf)}, "episode 7, step 0, the reward is inf"),
        ({"actions": spoilt(3)}, "episode 7, step 0, the action is 3.0. That is outside the bounds"),
        ({"observations": np.zeros((400, 2))}, r"the observation has shape \(2,\), not \(1,\)"),
        ({"rewards": np.zeros(399)}, "rewards has the length 399, and actions 400"),
        ({"actions": None}, "no array 'action' or 'actions'"),
        ({"terminals": None, "timeouts": None, "dones": np.ones(400)}, "does not tell terminations from time limits"),
        ({"observations": spoilt({}, object)}, "Cannot read observations"),
        ({"count": 0}, "is empty"),
    ],
)
def test_bad_data_is_named(engine, changes, message):
    with pytest.raises(UsageError, match=message):
        engine(64, out="run", eval_env=Env(probes.MatchCue, continuous=True)).fit(BC(), flat(**changes))


def test_what_cannot_work_is_refused(engine, monkeypatch):
    for method, env, message in [
        (BC(), "CartPole-v1", "learns from a data set"),
        (SAC(), flat(), "Use BC, IQL"),
        (BC(), "none.npz", "Cannot read"),
    ]:
        with pytest.raises(UsageError, match=message):
            engine(64).fit(method, env)
    with pytest.raises(UsageError, match="collects nothing"):
        engine(64, workers=2).fit(BC(), flat())
    monkeypatch.setattr("lightrl.config.checks.machine.total_memory", lambda: 1000)
    with pytest.raises(UsageError, match=r"data set log\.npz"):
        engine(64).fit(BC(), flat())


NESTED = partial(
    Strict,
    Dict(
        {
            "eye": Box(0, 255, (32, 32, 3), np.uint8),
            "arm": Tuple([Box(-1, 1, (2,), np.float64), Discrete(3, start=1)]),
            "on": MultiBinary(2),
        }
    ),
    Box(0, 4, (2,)),
)


@pytest.mark.parametrize("out", ["minari:me/demo-v0", "demo.npz"])
@pytest.mark.parametrize("env", [NESTED, "Taxi-v4", "Pendulum-v1"], ids=["nested", "masked", "plain"])
def test_what_is_recorded_is_what_an_agent_would_have_seen(engine, env, out):
    if out.startswith("minari"):
        minari = pytest.importorskip("minari")
    teacher = small(PPO, encoder=None)
    engine(16, num_envs=1, out="run").fit(teacher, env)
    assert main(["record", "run", "--trust", "--episodes", "3", "--sample", "--out", out]) == 0
    recorded = record_episodes("run", episodes=3, greedy=False, trust=True)
    batch, valid = everything(out), recorded["valid"]
    assert batch["next", "reward"].flatten().tolist() == pytest.approx(recorded["reward"][valid].tolist())
    assert batch["next", "truncated"].flatten().tolist() == recorded["truncated"][valid].tolist()
    actions = teacher.spaces.actions.to_env(batch["action"][:, 0].numpy())
    np.testing.assert_allclose(actions, recorded["action"][valid], atol=1e-6)
    if env is NESTED:
        assert (
            batch["next", "observation", "eye"][:, 0].permute(0, 2, 3, 1).numpy()
            == recorded["next_observation/eye"][valid]
        ).all()
        assert (batch["observation", "arm.1"].flatten().numpy() + 1 == recorded["observation/arm.1"][valid]).all()
    if env == "Taxi-v4":
        assert (batch["next", "action_mask"][:, 0].numpy() == recorded["next_action_mask"][valid]).all()
    results = engine(64, eval_every=64, eval_episodes=1).fit(IQL(**QUICK), out)["evaluation"]
    assert ("loss" if env is NESTED else "return_mean") in results
    if out.startswith("minari"):
        assert main(["record", "run", "--trust", "--out", out]) == 2
        episode = minari.load_dataset("me/demo-v0")[0]
        assert len(episode.rewards) == valid[0].sum()
        if env is NESTED:
            exact = episode.observations["arm"][0]
            assert (exact[:-1] == recorded["observation/arm.0"][0]).all() and (exact != exact.astype("f")).any()


def collected(name="me/own-v0", wrap=lambda env: env):
    """By Minari's own collector, whose buffers need JAX. Returns the transitions."""
    minari, steps = pytest.importorskip("minari"), []
    pytest.importorskip("jax")
    env = minari.DataCollector(wrap(gym.make("CartPole-v1", max_episode_steps=15)))
    env.action_space.seed(0)
    seen = env.reset(seed=0)[0]
    for _ in range(100):
        reached, *rest, _ = env.step(action := env.action_space.sample())
        steps.append((seen, action, reached, *rest))
        seen = env.reset(seed=len(steps))[0] if any(rest[1:]) else reached
    with pytest.warns(UserWarning):
        env.create_dataset(name)
    return [np.array(each) for each in zip(*steps, strict=True)]


def test_minaris_own_collector_loads_with_every_transition_equal():
    seen, action, reached, reward, terminated, truncated = collected()
    truncated[-1] = True
    batch = everything("minari:me/own-v0")
    keys = (
        "observation",
        "action",
        ("next", "observation"),
        ("next", "reward"),
        ("next", "terminated"),
        ("next", "truncated"),
    )
    for key, values in zip(keys, (seen, action, reached, reward, terminated, truncated & ~terminated), strict=True):
        assert (batch[key][:, 0].numpy() == values).all(), key
    assert terminated.any() and truncated[:-1].any()


@pytest.mark.parametrize("has_spaces", [True, False])
def test_a_data_set_imports_nothing_without_trust(engine, tmp_path, monkeypatch, has_spaces):
    pytest.importorskip("minari")
    engine(16, num_envs=1, out="run").fit(small(PPO), "CartPole-v1")
    main(["record", "run", "--out", "minari:me/demo-v0"])
    module = f"named_{has_spaces}"
    (tmp_path / f"{module}.py").write_text("open('ran', 'w').close()\nfrom gymnasium.envs.classic_control import *")
    monkeypatch.syspath_prepend(tmp_path)
    metadata = json.loads((file := tmp_path / "minari/me/demo-v0/data/metadata.json").read_text())
    spec = json.loads(metadata["env_spec"]) | {"id": "Theirs-v0", "entry_point": f"{module}:CartPoleEnv"}
    kept = {key: each for key, each in metadata.items() if has_spaces or not key.endswith("_space")}
    file.write_text(json.dumps(kept | {"env_spec": json.dumps(spec)}))
    words = ["fit", "--algo=bc", "--env=minari:me/demo-v0", "--frames=256"]
    assert main(words) == (0 if has_spaces else 2) and not (tmp_path / "ran").exists()
    assert main([*words, "--trust"]) == 0 and (tmp_path / "ran").exists()


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("method", [PPO, SAC])
def test_a_clone_goes_on_online_with_the_same_actions(engine, capsys, method, continuous):
    env = Env(probes.MatchCue, continuous=continuous)
    engine(6400, out="clone", eval_env=env).fit(
        clone := BC(**QUICK), flat(continuous=continuous, teacher=lambda cue: 0.9 * cue)
    )
    engine(8, init_from="clone", console=True).fit(agent := method(lr=0.0, rollout_steps=1), env)
    for cue in ([-1.0], [1.0]):
        assert agent.policy.act(cue) == pytest.approx(clone.policy.act(cue), abs=0.02)
    assert "policy" not in capsys.readouterr().out.partition("start afresh")[2].splitlines()[0]


@pytest.mark.parametrize(
    ("method", "settings"), [(SAC, {}), (DQN, {"prioritized": True, "frame_stack": 2}), (SAC, {"core": "mingru"})]
)
def test_demonstrations_take_their_share_stay_apart_and_resume_exactly(engine, method, settings):
    batches = []

    class Watched(method):
        def learn(self, batch):
            batches.append(batch)
            super().learn(batch)

    def fit(**more):
        data = flat(continuous=method is SAC, rewards=np.full(400, 7.0))
        agent = Watched(**small(method, demonstrations=data, demonstration_share=0.25, **settings)._given)
        (trainer := engine(128, num_envs=2, **more)).fit(
            agent, Env(probes.MatchCue, continuous=method is SAC), resume=more.get("out")
        )
        return agent, trainer.out

    whole, broken = fit()[0], fit(callbacks=[StopAt(96)])[1]
    assert same_weights(whole, fit(out=broken)[0]) and len(whole.replay) == 128
    assert {(batch["next", "reward"][:, 0] == 7).float().mean().item() for batch in batches} == {0.25}


def test_demonstrations_must_fit(engine):
    with pytest.raises(UsageError, match="does not fit the environment"):
        engine(64).fit(SAC(demonstrations=flat()), "Pendulum-v1")


def test_cloning_names_the_settings_that_it_has_no_use_for(engine, capsys):
    engine(128, console=True).fit(BC(**QUICK, gamma=0.5, buffer_size=10), flat())
    said = capsys.readouterr().out
    assert "gamma has no effect in BC" in said and "buffer_size has no effect in BC" in said
