"""`MultiAgent` turns any of these methods into one for a team."""

from functools import partial

import lightning
import numpy as np
import pytest
import torch
from helpers import SMALL, StopAt, checkpoint_of, learning_columns, same_weights

pytest.importorskip("pettingzoo")
from games import Nim, Relay, Steer, perfect

from lightrl import UsageError, load_policy
from lightrl.algorithms import A2C, BC, C51, CMAES, DQN, DRQN, IMPALA, IPPO, LESSON, MAPPO, PQN, SAC, TD3, MultiAgent
from lightrl.cli import main
from lightrl.experiments import record_episodes


def team(method, **settings):
    kind = type(f"Team{method.__name__}", (MultiAgent, method), {})
    return kind(**{"hidden": (32,), "core_size": 8, **SMALL[method], **settings})


@pytest.mark.parametrize("method", [A2C, PQN, DQN, C51, SAC])
def test_each_agent_learns_its_part(engine, method):
    trainer = engine(2400, num_envs=8)
    trainer.fit(algorithm := team(method, lr=1e-2, gamma=0.5), Relay)
    results = trainer.evaluate(algorithm.policy, Relay)
    assert [results[f"return/{agent}"] for agent in Relay.possible_agents] == [2, 2, 4]


@pytest.mark.parametrize(
    ("method", "settings"), [(SAC, {"lr": 1e-2}), (TD3, {"lr": 3e-3, "critic_lr": 1e-2, "exploration_noise": 0.5})]
)
def test_each_agent_learns_its_own_continuous_action(engine, method, settings):
    trainer = engine(1200, num_envs=4)
    trainer.fit(algorithm := team(method, groups="separate", updates_per_frame=0.25, **settings), Steer)
    actions = algorithm.policy.act(Steer().reset()[0])
    assert [actions[agent].item() for agent in Steer.possible_agents] == pytest.approx([-0.5, 0.5], abs=0.15)


class IDQN(MultiAgent, DQN):
    pass


def test_self_play_with_q_learning_beats_perfect_play_where_it_can(engine):
    (trainer := engine(4000, num_envs=8)).fit(IDQN(hidden=(32,), warmup_frames=200, n_step=1), Nim)
    policy, mask = load_policy(trainer.out, trust=True), {"player_0": [1, 1]}
    for stones in (2, 4, 5, 7):
        assert policy.act({"player_0": stones}, action_mask=mask) == {"player_0": perfect("player_0", stones, None)}


def test_replay_holds_each_agents_own_steps_in_order_and_no_padding(engine):
    engine(60, num_envs=1).fit(algorithm := team(DQN, rollout_steps=3, n_step=2, gamma=0.5), Relay)
    pair, steady = (member.replay for member in algorithm.members.values())
    assert pair.storage.written.tolist() == [30, 30] and steady.storage.written.tolist() == [60]
    sample = pair.gather(np.arange(30))
    assert sample["weight"].all() and not sample["next", "truncated"].any()
    assert sample["is_init"].flatten().tolist() == [True, False] * 15
    paid = (sample["action"] == sample["observation"]).float().view(15, 2)
    assert sample["next", "reward"][::2, 0].tolist() == (paid[:, 0] + 0.5 * paid[:, 1]).tolist()


def test_each_groups_target_network_follows_its_own_updates(engine):
    settings = {"warmup_frames": 0, "rollout_steps": 8, "updates_per_frame": 0.5, "target_every": 8}
    summary = engine(64, num_envs=1).fit(algorithm := team(DQN, **settings), Relay)
    assert summary["updates"] == 64
    for member in algorithm.members.values():
        assert same_weights(member.target_network.head.state_dict(), member.policy.head.state_dict())


@pytest.mark.parametrize(
    ("method", "settings", "game", "workers"),
    [
        (DQN, {"exploration": "rnd", "prioritized": True, "buffer_size": 64}, Relay, 0),
        (DQN, {"exploration": "epsilon_z"}, Nim, 1),
        (DRQN, {"core": "transformer"}, Relay, 0),
        (LESSON, {}, Relay, 0),
        (PQN, {}, Nim, 0),
        (TD3, {"groups": "separate", "exploration": "correlated_noise"}, Steer, 0),
    ],
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(engine, method, settings, game, workers):
    def fit(**more):
        trainer = engine(192, workers=workers, num_envs=2, checkpoint_every=32, log_every=32, **more)
        trainer.fit(team(method, **settings), game, resume=more.get("out"))
        return trainer.out

    whole, broken = fit(), fit(callbacks=[StopAt(128)])
    fit(out=broken)
    assert same_weights(checkpoint_of(whole)["state_dict"], checkpoint_of(broken)["state_dict"])
    assert learning_columns(whole) == learning_columns(broken)


def test_a_warm_start_takes_the_teams_weights(engine):
    (first := engine(64, num_envs=2)).fit(trained := IDQN(**SMALL[DQN]), Relay)
    engine(16, num_envs=2, init_from=first.out).fit(later := IDQN(), Relay)
    for before, after in zip(trained.members.values(), later.members.values(), strict=True):
        assert same_weights(before.policy.head.state_dict(), after.target_network.head.state_dict())
        assert not after.policy.warming_up


def test_what_does_not_fit_a_team_is_refused(engine):
    for bases in [(MultiAgent, IMPALA), (MultiAgent, BC), (MultiAgent, CMAES), (MultiAgent,), (A2C, MultiAgent)]:
        with pytest.raises(UsageError, match="needs a method after MultiAgent"):
            type("Team", bases, {})()
    with pytest.raises(UsageError, match="Leave out hindsight"):
        IDQN(hindsight=True)
    with pytest.raises(UsageError, match="IDQN needs Discrete actions"):
        engine(64).fit(IDQN(), Steer)


@pytest.mark.parametrize("make", [lambda: MAPPO(core="gru", rollout_steps=8), lambda: team(DQN, frame_stack=2)])
def test_a_recording_has_each_agents_own_moves(engine, make):
    engine(64, num_envs=2).fit(algorithm := make(), Relay)
    seen = record_episodes(algorithm, Relay, 3, layers=["head"], info_keys=["cost"])
    assert seen["early/valid"].tolist() == [[1, 1, 0, 0]] * 3 and seen["steady/valid"].all()
    assert seen["late/info/cost"].tolist() == [[3, 4, 0, 0]] * 3
    assert seen["steady/next_observation"][..., 1].tolist() == [[1, 2, 3, 4]] * 3
    assert seen["early/terminated"][:, 1].all() and seen["late/truncated"][:, 1].all()
    assert (seen["steady/reward"] == (seen["steady/action"] == seen["steady/observation"][..., 0])).all()
    for agent in Relay.possible_agents:
        assert (seen[f"{agent}/layer/head"].argmax(-1) == seen[f"{agent}/action"]).all()
        assert (seen[f"{agent}/value"] != 0).tolist() == seen[f"{agent}/valid"].tolist()


def test_the_command_records_a_game_of_turns(engine, tmp_path, capsys):
    (trainer := engine(64, num_envs=2)).fit(IPPO(rollout_steps=8), Nim)
    assert main(["record", str(trainer.out), "--trust", "--episodes", "5", "--out", str(tmp_path / "nim.npz")]) == 0
    seen = np.load(tmp_path / "nim.npz")
    returns = [seen[f"{agent}/reward"].sum(1) for agent in Nim.possible_agents]
    assert (abs(returns[0]) == 1).all() and (returns[0] == -returns[1]).all()
    assert main(["fit", "--algo", "bc", "--env", str(tmp_path / "nim.npz"), "--out", str(tmp_path / "bc")]) != 0
    assert "no array 'observation'" in capsys.readouterr().err


class Guest(Relay):
    """`steady` takes part in one episode in three, so a learner's batch may hold none of its steps."""

    def reset(self, seed=None, options=None):
        seen, infos = super().reset(seed)
        if self.rng.random() < 2 / 3:
            self.agents = ["early"]
        return {agent: seen[agent] for agent in self.agents}, infos


class SaveEachLearner(lightning.Callback):
    def on_train_end(self, trainer, module):
        torch.save(module.state_dict(), f"{trainer.default_root_dir}/{trainer.global_rank}.pt")


@pytest.mark.parametrize(
    ("algorithm", "game"),
    [
        (partial(MAPPO, batch_size=2, epochs=1), Guest),
        (partial(IDQN, warmup_frames=0, batch_size=8, normalize_rewards=True), Guest),
        (partial(IPPO, batch_size=3, epochs=1, pool_size=4), Nim),
    ],
)
def test_two_learners_whose_agents_act_unequally_keep_equal_weights(engine, algorithm, game):
    trainer = engine(128, learners=2, num_envs=1, callbacks=[SaveEachLearner()])
    summary = trainer.fit(algorithm(hidden=(8,), rollout_steps=4), game)
    first, second = (torch.load(trainer.out / f"{rank}.pt") for rank in (0, 1))
    assert summary["updates"] > 16 and same_weights(first, second)
