"""Several agents: probe games with known answers, and all that a single agent has."""

import numpy as np
import pytest
import torch
from helpers import StopAt, Witness, checkpoint_of, learning_columns, same_weights
from PIL import Image

pytest.importorskip("pettingzoo")
from games import Hidden, Nim, Relay, perfect

from lightrl import Callback, Engine, Env, Recipe, RunError, UsageError, load_policy
from lightrl.algorithms import IPPO, MAPPO, PPO
from lightrl.cli import main
from lightrl.experiments import export, report, sweep
from lightrl.networks.architecture import CORES

QUICK = {"hidden": (16,), "core_size": 8, "rollout_steps": 8, "batch_size": 64, "epochs": 2, "lr": 1e-2}


def test_agents_that_die_or_come_late_have_exactly_their_own_steps(engine):
    engine(8, num_envs=1, callbacks=[seen := Witness()]).fit(team := IPPO(**QUICK, info_keys="cost"), Relay)
    assert team.policy.agents == {"early_and_late": ["early", "late"], "steady": ["steady"]}
    pair, steady = (seen.rollouts[0]["groups", name][0] for name in team.policy.agents)
    assert pair["weight"].T.tolist() == [[1] * 4 + [0] * 4] * 2 and steady["weight"].all()
    assert pair["is_init"][:4].T.tolist() == [[True, False] * 2] * 2
    assert pair["next", "terminated"][:4].T.tolist() == [[False, True] * 2, [False] * 4]
    assert pair["next", "truncated"][:4].T.tolist() == [[False] * 4, [False, True] * 2]
    assert pair["next", "info", "cost"][:4].T.tolist() == [[1, 2, 1, 2], [3, 4, 3, 4]]
    assert (pair["next", "reward"] == (pair["action"] == pair["observation"]))[:4].all()
    assert steady["next", "observation"][:, 0, 1].tolist() == [1, 2, 3, 4] * 2
    assert team.members["early_and_late"].reward_pipeline.scaler.count == 8  # the absent are in no statistic
    assert [episode.length for episode in seen.episodes] == [4, 4]


@pytest.mark.parametrize("method", [IPPO, MAPPO])
def test_each_agent_learns_its_part_and_a_loaded_policy_acts_by_agent(engine, method):
    (trainer := engine(2400, num_envs=8)).fit(method(**QUICK), Relay)
    results = trainer.evaluate(policy := load_policy(trainer.out), Relay)
    assert [results[f"return/{agent}"] for agent in Relay.possible_agents] == [2, 2, 4]
    assert results["return_mean"] == pytest.approx(8 / 3)
    observations = (env := Relay()).reset(seed=1)[0]
    assert policy.act(observations, reward={"early": 0.0}) == env.cues
    with pytest.raises(UsageError, match="agent: observation"):
        policy.act(observations["steady"])


def test_only_mappos_critic_sees_the_state(engine):
    explained = []
    for method in (IPPO, MAPPO):
        engine(1280, num_envs=8, callbacks=[seen := Witness()], log_every=320).fit(method(**QUICK), Hidden)
        explained.append(seen.rows[-1]["stats/explained_variance"])
    assert explained[0] < 0.1 and explained[1] > 0.9


def test_the_losers_reward_is_credited_to_its_last_move(engine):
    engine(64, num_envs=1, callbacks=[seen := Witness()]).fit(IPPO(**QUICK | {"rollout_steps": 64}, past_share=0), Nim)
    steps = seen.rollouts[0]["groups", "player"][0].apply(lambda leaf: leaf.flatten(0, 1), batch_size=[128])
    steps = steps[steps["weight"] > 0]
    left = steps["observation"] - steps["action"] - 1
    assert (steps["next", "reward"] == 1).tolist() == (left == 0).tolist()
    assert (steps["next", "reward"] == -1).sum() == len(seen.episodes) == (left == 0).sum() > 5
    assert (left[steps["next", "reward"] == -1] <= 2).all()
    assert steps["next", "terminated"].tolist() == (steps["next", "reward"] != 0).tolist()


def test_self_play_finds_the_winning_moves_and_is_scored_against_a_fixed_opponent(engine, capsys):
    trainer = engine(6400, num_envs=16, eval_every=3200, eval_episodes=200, console=True)
    summary = trainer.fit(IPPO(**QUICK, eval_opponent=perfect), Nim)
    policy, results = load_policy(trainer.out), summary["evaluation"]
    moves = [policy.act({"player_0": n}, action_mask={"player_0": [1, 1]})["player_0"] for n in (2, 4, 5, 7)]
    assert moves == [1, 0, 1, 0] and policy.snapshots == 11
    assert not same_weights(policy.pool[1], policy.pool[2]) and same_weights(policy.pool[0], policy.present)
    assert results["wins/player_0"] == pytest.approx(0.75, abs=0.15) and results["wins/player_1"] == pytest.approx(
        0.25, abs=0.15
    )
    assert summary["best_return"] >= results["wins_less_losses"] and "draws 0.0%" in capsys.readouterr().out
    assert trainer.evaluate(policy, Nim)["wins"] == pytest.approx(0.5, abs=0.1)  # a loaded team keeps its opponent
    policy.opponent = None
    assert trainer.evaluate(policy, Nim)["wins"] > 0.75


def test_a_rivals_moves_are_not_learned_from(engine):
    engine(640, num_envs=1, callbacks=[seen := Witness()]).fit(
        IPPO(**QUICK | {"rollout_steps": 640}, past_share=1), Nim
    )
    by_seat = seen.rollouts[0]["groups", "player", "weight"][0].sum(0)
    assert by_seat.sum() == pytest.approx(320, rel=0.15) and by_seat.min() > 80


@pytest.mark.parametrize("game", [Relay, Nim])
@pytest.mark.parametrize("core", CORES)
def test_every_core_starts_at_a_ratio_of_one(engine, core, game):
    team = MAPPO(
        **QUICK | {"lr": 0.0}, core=core, sequence_length=4, frame_stack=2, normalize_observations=False, past_share=0
    )
    engine(96, num_envs=3, callbacks=[seen := Witness()], log_every=1).fit(team, game)
    assert max(row["stats/kl"] for row in seen.rows) < 1e-7


@pytest.mark.parametrize(
    ("game", "workers", "settings"),
    [
        (Relay, 2, {"core": "gru", "groups": "separate"}),
        (Nim, 0, {"core": "lstm", "exploration": "rnd"}),
        (Hidden, 0, {"exploration": "correlated_noise", "critic_lr": 1e-3}),
        ("mpe2.simple_speaker_listener_v4:parallel_env", 0, {}),
        ("pettingzoo.classic.tictactoe_v3:env", 2, {}),
    ],
    ids=str,
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(engine, game, workers, settings):
    def fit(**more):
        trainer = engine(192, workers=workers, num_envs=2, eval_every=96, eval_episodes=2, log_every=32, **more)
        trainer.fit(MAPPO(**QUICK, **settings), game, resume=more.get("out"))
        return trainer.out

    whole, broken = fit(), fit(callbacks=[StopAt(96)])
    fit(out=broken)
    assert same_weights(checkpoint_of(whole)["state_dict"], checkpoint_of(broken)["state_dict"])
    assert learning_columns(whole) == learning_columns(broken)


def test_a_subclass_is_written_as_for_one_agent(engine):
    class Calm(IPPO):
        def loss(self, batch):
            loss = super().loss(batch)
            loss.terms["size"] = loss.outputs["logits"].square().mean(-1)
            return loss

    class Stingy(Callback):
        def on_start(self, run):
            run.envs.set_attr("pay", 0.0)

    team = Calm(**QUICK, groups={"first": ["early"]})
    engine(32, num_envs=2, callbacks=[Stingy(), seen := Witness()]).fit(team, Relay)
    assert list(team.policy.groups) == ["first", "late", "steady"] and "loss/size" in seen.rows[-1]
    assert seen.rows[-1]["train/return/steady"] == 0


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--env", "games:Nim"]) == 0
    assert "ippo, mappo" in capsys.readouterr().out
    assert main(["check", "--env", "games:Relay", "--set", "env.pay=nan"]) == 2
    assert main(["fit", "--algo=mappo", "--env=games:Relay", "--frames=1024", "--out=run"]) == 0
    assert "return/late" in capsys.readouterr().out
    assert main(["eval", "run", "--video", "team.gif"]) == 0 and Image.open("team.gif").n_frames == 5
    written = export("run", "team.pt2")
    assert list(written["team-steady.pt2"]["inputs"]) == ["observation"]
    assert list(written) == ["team-early_and_late.pt2", "team-steady.pt2"]
    seen = np.array([1, 2], "f")
    chosen = torch.export.load("team-steady.pt2").module()(torch.from_numpy(seen)[None])
    assert chosen.item() == load_policy("run").act({"steady": seen})["steady"]
    sweep(
        Recipe(IPPO(**QUICK), Nim, Engine(frames=64, num_envs=2, eval_episodes=2)), seeds=2, out="sweep", console=False
    )
    assert report("sweep", console=False)["scores"][0]["seeds"] == 2


class Abrupt(Nim):
    def step(self, action):
        super().step(action)
        self.agents = self.agents if self.stones else []


@pytest.mark.parametrize(
    ("method", "env", "message"),
    [
        (IPPO(), Abrupt, "without a last turn"),
        (PPO(), Relay, "several agents. Use IPPO or MAPPO"),
        (IPPO(), "CartPole-v1", "not a PettingZoo environment.*PPO"),
        (IPPO(groups={"all": ["early", "steady"]}), Relay, "needs equal spaces"),
        (IPPO(groups={"all": ["erly"]}), Relay, "Did you mean 'early'"),
        (IPPO(), type("Unlisted", (Relay,), {"possible_agents": ["early", "steady"]}), "'late' has appeared"),
    ],
)
def test_mistakes_are_refused(engine, method, env, message):
    with pytest.raises(UsageError, match=message):
        engine(64).fit(method, env)


def test_a_nan_is_named(engine):
    with pytest.raises(RunError, match="NaN or infinite reward for early_and_late"):
        engine(64).fit(IPPO(), Env(Relay, pay=np.nan))
