"""Looking inside an agent, changing its task, and the meta-learning tasks with their figures."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import Counting, StopAt, Witness, built, checkpoint_of, same_weights, small
from matplotlib.figure import Figure
from tasks import Mixed, Windy

from lightrl import RL2, Env, UsageError, load_policy
from lightrl.algorithms import A2C, CEM, DQN, LESSON, PPO, SAC
from lightrl.cli import main
from lightrl.envs.batched import EnvList
from lightrl.envs.probes import MatchCue
from lightrl.experiments import analyses, analyze, export, record_episodes

BANDIT, TWO_STEP, HARLOW = (f"lightrl/{name}-v0" for name in ("Bandit", "TwoStep", "Harlow1D"))


def shaken(algorithm, env):
    for parameter in built(algorithm, env).parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return algorithm


def part(arrays, name, place):
    """One step's value, with a Dict's parts nested again."""
    tree = {}
    for key in (key for key in arrays if key.startswith(f"{name}/")):
        *outer, last = key.removeprefix(f"{name}/").split(".")
        (tree.setdefault(outer[0], {}) if outer else tree)[last] = arrays[key][place]
    return tree or arrays[name][place]


@pytest.mark.parametrize(
    ("algorithm", "env", "layer", "keys"),
    [
        (small(PPO, core="lstm", frame_stack=2), "CartPole-v1", "trunk.core", "state value probs"),
        (small(A2C, core="transformer", privileged_keys="state"), Windy, "critic.0", "state value"),
        (small(SAC, core="mingru"), Env("Pendulum-v1", max_episode_steps=7), "critics.layers.0", "state value"),
        (small(DQN), "CartPole-v1", "head.1", "value probs"),
        (small(LESSON, core="gru"), "CartPole-v1", "encoder", "state value probs"),
        (CEM(core="rgu"), Env(TWO_STEP, trials=9), "policy.head", "state probs"),
    ],
)
def test_a_recording_replays_through_act_and_act_batch(algorithm, env, layer, keys):
    arrays, policy = record_episodes(shaken(algorithm, env), env, 5, [layer]), algorithm.policy
    valid, steps = arrays["valid"], arrays["valid"].shape[1]
    assert arrays.keys() & {"state", "value", "probs"} == set(keys.split()) and arrays[f"layer/{layer}"].any()
    assert all(each.shape[:2] == (5, steps) and not each[~valid].any() for each in arrays.values())
    assert ((arrays["terminated"] | arrays["truncated"]).argmax(1) == valid.sum(1) - 1).all()
    rewards = np.pad(arrays["reward"], ((0, 0), (1, 0)))
    for time in range(steps):
        actions, rows = policy.act_batch(part(arrays, "observation", np.s_[:, time]), rewards[:, time]), valid[:, time]
        assert np.allclose(actions[rows], arrays["action"][rows, time], atol=1e-4)
        assert "state" not in arrays or np.allclose(policy.state[rows], arrays["state"][rows, time], atol=1e-4)
    policy.reset()
    for time in range(valid[3].sum()):
        action = policy.act(part(arrays, "observation", (3, time)), rewards[3, time])
        assert np.allclose(action, arrays["action"][3, time], atol=1e-4)
    assert "probs" not in arrays or (arrays["probs"].argmax(-1) == arrays["action"]).all()


def test_a_recording_has_whole_episodes_with_their_info_and_nested_actions():
    arrays = record_episodes(built(A2C(), Windy), Windy, 70, info_keys=["cost"])
    assert (
        arrays["info/cost"].tolist() == [[0, 0, 3, 0, 0, 6]] * 70
        and (arrays["next_observation/seen"][:, -1] == 1).all()
    )
    assert record_episodes(built(A2C(), Counting), Counting, 70, max_steps=3)["truncated"].tolist() == [[0, 0, 1]] * 70
    arrays = record_episodes(built(A2C(), Mixed), Mixed, 20, greedy=False)
    assert set(arrays["action/tool"].flat) == {1, 2} and not arrays["probs"][~arrays["action_mask"]].any()
    with pytest.raises(UsageError, match=r"no layer 'haed'. Did you mean 'head'"):
        record_episodes(built(A2C(), Counting), Counting, layers="haed")


def test_each_row_has_a_state_that_can_be_read_set_and_restarted():
    policy, seen = built(A2C(core="gru", core_inputs="action"), "Pendulum-v1").policy, np.ones((3, 3))
    first, state = policy.act_batch(seen), policy.state
    second = policy.act_batch(seen, episode_start=[False, True, False])
    assert np.allclose(second[1], first[1]) and not np.allclose(second[0], first[0])
    policy.reset()
    policy.act_batch(seen)
    policy.state = state * [[1], [1], [0]]
    assert np.isclose(policy.act_batch(seen), second).ravel().tolist() == [True, False, False]
    with pytest.raises(UsageError, match="states of 3 episodes, not of 2"):
        policy.act_batch(seen[:2])


@pytest.mark.parametrize(("core", "suffix"), [("transformer", "pt2"), ("mingru", "onnx"), ("episodic", "pt2")])
def test_an_export_takes_any_number_of_rows(tmp_path, core, suffix):
    policy, file = shaken(small(A2C, core=core, frame_stack=2), "Pendulum-v1").policy, tmp_path / f"policy.{suffix}"
    runtime = pytest.importorskip("onnxscript") and pytest.importorskip("onnxruntime") if suffix == "onnx" else None
    inputs = export(policy, file)["inputs"]
    loaded = runtime.InferenceSession(file) if runtime else torch.export.load(file).module()
    for rows in (1, 5):
        state = np.zeros((rows, inputs["state"][0][1]), np.float32)
        for step in range(3):
            seen, reward = np.float32(np.random.randn(rows, 3)), np.float32(np.random.randn(rows))
            given = seen, np.asarray(state), (starts := np.full(rows, step == 0)), reward
            with torch.no_grad():
                action, state = (
                    loaded.run(None, dict(zip(inputs, given, strict=True)))
                    if runtime
                    else loaded(*map(torch.tensor, given))
                )
            assert np.allclose(np.asarray(action), policy.act_batch(seen, reward, starts), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [(BANDIT, {"arms": 3}), (BANDIT, {"dependent": True}), (TWO_STEP, {}), (HARLOW, {"reversal": 2, "objects": 5})],
)
def test_the_batched_form_equals_single_environments(name, options):
    check_env(gym.make(name, **options).unwrapped, skip_render_check=True)
    batched, singles = (
        Env(name, trials=3, **options).make(4),
        EnvList([gym.make(name, trials=3, **options) for _ in range(4)]),
    )
    batched.info_keys = singles.info_keys = (
        "regret",
        "common",
        *analyses._ANALYSES[gym.make(HARLOW).unwrapped.__class__][1],
    )
    np.testing.assert_equal(batched.reset(7), singles.reset(7))
    for actions in np.random.default_rng(0).integers(2, size=(300, 4)):
        np.testing.assert_equal(tuple(batched.step(actions)), tuple(singles.step(actions)))


def test_the_baselines_have_their_known_regret():
    chances = np.random.default_rng(1).random((4000, 2))
    found = [analyses.regret_of(rule, chances, 100)[-1] for rule in (analyses.thompson, analyses.ucb)]
    assert found == pytest.approx([2.8, 5.6], abs=0.2)
    results = analyze(built(A2C(), BANDIT), BANDIT, 2000, greedy=False)
    assert results["regret"][-1] == pytest.approx(100 / 6, abs=0.8)


@pytest.mark.parametrize(("plans", "interaction"), [(True, 2), (False, 0)])
def test_stay_probabilities_tell_a_planner_from_a_habit(plans, interaction):
    envs, steps, action = gym.make_vec(TWO_STEP, 50), [], np.zeros(50, int)
    envs.reset(seed=0)
    for _ in range(99):
        seen, reward, _, _, info = envs.step(action)
        steps.append((action, reward, info["common"]))
        credited = seen.argmax(1) if plans else action
        action = np.where(reward, credited, 1 - credited)
    recording = dict(zip(("action", "reward", "info/common"), np.transpose(steps, (1, 2, 0)), strict=True))
    assert analyses._stays(recording, Figure())["interaction"] == interaction
    assert (
        recording["info/common"].mean() == pytest.approx(0.8, abs=0.02) and (recording["reward"].mean() > 0.63) == plans
    )


def test_decoding_finds_what_is_there_and_nothing_else():
    states = np.random.default_rng(0).normal(size=(400, 30))
    assert analyses.decoding_accuracy(states, states[:, 3] > states[:, 4]) > 0.85
    assert analyses.decoding_accuracy(np.random.randn(400, 500), states[:, 0] > 0) < 0.58


@pytest.mark.parametrize(("draw", "cues"), [(None, 1), (lambda env, rng: None, 2)])
def test_rl2_plays_each_draw_several_times(draw, cues):
    env, played = RL2(MatchCue(), episodes=8, draw=draw), []
    for seed in (0, None, None, None, None, None):
        first, steps = env.reset(seed=seed)[0], [env.step(1) for _ in range(8)]
        seen = [first, *(step[0] for step in steps)]
        assert [step[2] for step in steps] == [False] * 7 + [True] and [each[1] for each in seen] == [1] * 8 + [0]
        played.append(steps[-1][4]["metrics"]["episode_returns"])
    assert max(len(set(each)) for each in played) == cues and {each[0] for each in played} == {-1, 1}


def test_init_from_takes_what_fits_and_acts_with_it(engine, capsys):
    first = engine(200)
    first.fit(small(SAC, normalize_observations=True, updates_per_frame=0.1), "Pendulum-v1")
    second = engine(32, init_from=first.out, console=True, callbacks=[StopAt(16)])
    for resume in (None, "auto"):
        second.fit(algorithm := small(SAC, normalize_observations=True), Env("Pendulum-v1", g=3), resume=resume)
        assert not algorithm.policy.warming_up and same_weights(algorithm.policy.head, load_policy(first.out).head)
        second = engine(32, out=second.out)
    assert algorithm.policy.trunk.scaler.moments[0].count == 232 and "did not fit" not in capsys.readouterr().out
    engine(8, init_from=first.out, console=True).fit(small(SAC, hidden=(32, 32)), "Pendulum-v1")
    assert "did not fit, and start afresh: policy.head.2, policy.head.4" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(UsageError, match="None of the weights"):
        engine(8, init_from=first.out).fit(small(DQN, hidden=8), "CartPole-v1")


def test_q_learning_from_trained_weights_explores_little(engine):
    (first := engine(128)).fit(small(DQN), "CartPole-v1")
    engine(512, init_from=first.out, callbacks=[witness := Witness()]).fit(
        small(DQN, warmup_frames=1000), "CartPole-v1"
    )
    batch = witness.rollouts[0].flatten()
    assert (load_policy(first.out).act_batch(batch["observation"].numpy()) == batch["action"].numpy()).mean() > 0.9
    assert checkpoint_of(first.out)["lightrl"]["clock"]["updates"]


def test_the_commands_follow_a_changed_task(engine, tmp_path):
    (trainer := engine(64)).fit(small(A2C, core="lstm"), HARLOW)
    words = [str(trainer.out), "--set=env.trials=3", "--sample", "--episodes=30"]
    assert main(["record", *words, f"--out={tmp_path}/r.npz", "--info-keys", "trial"]) == main(["analyze", *words]) == 0
    assert np.load(tmp_path / "r.npz")["info/trial"].max() == 3 and (trainer.out / "analysis.png").is_file()
    assert len(analyze(trainer.out, Env(HARLOW, trials=4), 20, greedy=False)["rewarded_object"]) == 4
    assert main(["analyze", str(trainer.out), "--env=CartPole-v1"]) == 2
