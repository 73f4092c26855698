"""Real Atari and MiniGrid."""

import sys
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from helpers import Witness, small

from lightrl import Convolutions, Engine, Env, UsageError
from lightrl.algorithms import DQN
from lightrl.cli import main


@pytest.fixture(params=[("envpool", "envpool"), ("ale", "ale_py")], ids=["envpool", "ale"])
def backend(request):
    pytest.importorskip(request.param[1])
    return request.param[0]


def play(env, steps):
    rng = np.random.default_rng(0)
    with closing(env.make(1, seed=0)) as envs:
        envs.reset(0)
        return [envs.step(rng.integers(envs.spaces.actions.size, size=1)) for _ in range(steps)]


def test_the_learner_sees_signs_and_lives_while_scores_are_raw_and_for_whole_games(engine, backend):
    witness = Witness()
    algorithm = small(DQN, encoder=Convolutions([(1, 21, 21)], 2), frame_stack=4, warmup_frames=2000, n_step=5)
    engine(1400, num_envs=1, callbacks=[witness]).fit(algorithm, Env("atari:SpaceInvaders", backend=backend))
    game = witness.episodes[0]
    rewards, ends, starts = (
        np.concatenate([batch[key][0] for batch in witness.rollouts])[: game.length]
        for key in (("next", "reward"), ("next", "terminated"), "is_init")
    )
    assert witness.rollouts[0]["observation"].shape[2:] == (4, 84, 84)
    assert set(rewards) == {0, 1} and game.total_reward >= 5 * rewards.sum()
    assert (ends.sum(), ends[-1], starts.sum()) == (3, True, 1)
    assert algorithm.replay.gather(np.flatnonzero(ends)[:1] - 2)["next", "discount"].item() == 0


def test_each_atari_setting_has_its_effect(backend):
    def steps(count=40, **settings):
        return play(Env("atari:space_invaders", backend=backend, **settings), count)

    raw = steps(400, clip_rewards=False, life_loss_ends=False)
    assert (
        all(step.learner_signal == (step.reward, step.terminated) for step in raw) and max(s.reward for s in raw) >= 5
    )
    last = raw[39].observation.values
    assert np.array_equal(steps()[-1].observation.values, last)
    assert not np.array_equal(steps(80, sticky_actions=0.9)[-1].observation.values, raw[79].observation.values)
    cut = next(step for step in steps(max_episode_steps=38) if step.truncated)
    assert not cut.learner_signal[1] and not np.array_equal(cut.final_observation.values, cut.observation.values)
    assert Env("ALE/Pong-v5", backend=backend, full_action_space=True).make(1).spaces.actions.size == 18
    with pytest.raises(UsageError, match="Did you mean 'Breakout'"):
        Env("atari:Brakout", backend=backend).make(1)


def test_ale_serves_where_envpool_is_absent(monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert Env("atari:Pong").make(2).reset(0).values.shape == (2, 1, 84, 84)


@pytest.mark.parametrize(("name", "command"), [("atari:Pong", "ale-py"), ("MiniGrid-Empty-8x8-v0", "minigrid")])
def test_a_missing_extra_gives_the_install_command(monkeypatch, name, command):
    for module in ("envpool", "ale_py", "minigrid", "minigrid.wrappers"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"pip install {command}"):
        Env(name).make(1)


def test_minigrid_pays_and_reports_success_and_keeps_both_step_limits():
    pytest.importorskip("minigrid")
    envs = Env("MiniGrid-Empty-8x8-v0", max_episode_steps=100).make(1)
    assert envs.reset(0).values.shape == (1, 7, 7, 3)
    assert set(Env("MiniGrid-Empty-8x8-v0", direction=True).make(1).reset(0).values) == {"image", "direction"}
    last = [envs.step(np.array([action])) for action in [2] * 5 + [1] + [2] * 5][-1]
    assert (last.reward.item(), last.metrics) == (pytest.approx(0.961328), {0: {"success": 1.0}})
    for limits in ({"max_episode_steps": 3}, {"max_episode_steps": 100, "max_steps": 3}):
        assert play(Env("MiniGrid-Empty-8x8-v0", **limits), 3)[-1].metrics == {0: {"success": 0.0}}


@pytest.mark.parametrize("task", ["GoToDoor-5x5", "GoToObject-6x6-N2", "PutNear-6x6-N2", "LockedRoom", "Fetch-5x5-N2"])
def test_a_mission_that_varies_is_shown(task):
    pytest.importorskip("minigrid")
    name = max(each for each in gym.registry if each.startswith(f"MiniGrid-{task}-v"))  # MiniGrid drops old versions
    missions = Env(name).make(12).reset(0).values["mission"]
    assert len(np.unique(missions, axis=0)) > 1
    assert Env(name, mission=False).make(1).reset(0).values.shape == (1, 7, 7, 3)


def test_a_minigrid_run_is_checked_trained_and_evaluated_by_the_commands(tmp_path, capsys):
    pytest.importorskip("minigrid")
    env, out = ["--env", "MiniGrid-Fetch-5x5-N2-v0", "--set", "env.max_episode_steps=9"], str(tmp_path / "run")
    assert main(["fit", "--algo", "lesson", *env, "--frames", "64", "--out", out]) == 0
    assert main(["eval", out, "--episodes", "2", "--json"]) == 0
    assert '"success"' in capsys.readouterr().out
    assert main(["check", "--env", "MiniGrid-Emty-8x8-v0"]) == 2
    assert "Did you mean 'MiniGrid-Empty-8x8-v0'" in capsys.readouterr().err


def test_breakout_is_served_after_a_lost_life_and_a_game_that_stalls_is_counted(backend):
    class Still(DQN):
        def build(self, spaces):
            super().build(spaces)
            self.policy.head[-1].bias.data[0] = 1e6  # no-op, always

    def score(**settings):
        env = Env("BreakoutNoFrameskip-v4", backend=backend, **settings)
        algorithm = Still(encoder=Convolutions([(1, 21, 21)], 2), hidden=())
        return Engine(eval_epsilon=0, eval_max_steps=600).evaluate(algorithm, env, episodes=2)

    served, waiting = score(), score(fire_after_life_loss=False)
    assert served["stalled_games"] == 0 and served["length_mean"] < 600
    assert waiting["stalled_games"] == 2 and waiting["length_mean"] == 600
