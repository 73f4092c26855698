"""Who plays with whom is read from the rewards, or stated."""

import numpy as np
import pytest
from helpers import Witness

pytest.importorskip("pettingzoo")
from games import Nim, Scripted

from lightrl import Callback, Env, UsageError, load_policy
from lightrl.algorithms import IPPO

TINY = {"hidden": (8,), "rollout_steps": 8, "epochs": 1, "pool_size": 2}
FOUR = ("red_0", "red_1", "blue_0", "blue_1")
ACROSS = {"even": ["red_0", "blue_0"], "odd": ["red_1", "blue_1"]}


def won_by_either(*shares):
    return lambda rng, time: rng.choice([-1, 1]) * np.array(shares)


def tagging(rng, time):
    """One of a side takes a point from one of the other, so partners' rewards differ."""
    rewards, sign = np.zeros(4), rng.choice([-1, 1])
    rewards[rng.choice([0, 2])], rewards[rng.choice([1, 3])] = sign, -sign
    return rewards


def sides_of(pay, agents="ab", steps=1, **settings):
    spaces = IPPO(**settings).problem.infer_spaces(Env(Scripted, pay=pay, agents=agents, steps=steps))[0]
    return sorted(spaces.sides.values()) if spaces.is_zero_sum else spaces.is_zero_sum


@pytest.mark.parametrize(
    ("pay", "agents", "steps", "sides"),
    [
        (won_by_either(1e-3, -1e-3), "ab", 1, [["a"], ["b"]]),
        (won_by_either(1, -1), "ab", 10**6, [["a"], ["b"]]),
        (lambda rng, time: (1, -1) if rng.random() < 0.002 else (0, 0), "ab", 1, [["a"], ["b"]]),
        (lambda rng, time: (-1, -1) if time == 1 else rng.permutation([2, 0]), "ab", 2, [["a"], ["b"]]),
        (won_by_either(1, -1, 1, -1), FOUR, 1, [["red_0", "blue_0"], ["red_1", "blue_1"]]),
        (won_by_either(1, -1, -1), "abc", 1, [["a"], ["b", "c"]]),
        (lambda rng, time: rng.permutation([3, -1, -1, -1]), FOUR, 1, sorted([agent] for agent in FOUR)),
        (lambda rng, time: (1, 1) if time == 1 else (-1, -1), "ab", 2, False),
        (won_by_either(1, 1, 1, 1), FOUR, 1, False),
        (lambda rng, time: rng.choice([-1, 1], 4), FOUR, 1, False),
        (lambda rng, time: (0, 0), "ab", 1, None),
    ],
    ids=(
        *("small", "endless", "seldom decided", "a pot", "misleading names", "one against two", "each for itself"),
        *("a score taken back", "partners", "unrelated", "nothing"),
    ),
)
def test_the_rewards_show_the_sides(pay, agents, steps, sides):
    assert sides_of(pay, agents, steps) == sides


@pytest.mark.parametrize(
    ("pay", "agents", "settings", "message"),
    [
        (tagging, FOUR, {}, "do not show which of red_0.*sides="),
        (won_by_either(1, 1, 1), "abc", {"self_play": True}, "sides="),
        (lambda rng, time: (0.5, 0.5) if rng.random() < 0.1 else (1, -1), "ab", {}, "Set self_play=True"),
        (won_by_either(1, 1), "ab", {"sides": {"x": "a", "y": "b"}}, "always paid alike"),
        (won_by_either(1, 1), "ab", {"eval_opponent": print}, "eval_opponent needs self-play"),
        (tagging, FOUR, {"sides": ACROSS | {"odd": ["red_1", "blu_1"]}}, "'blu_1'.*Did you mean 'blue_1'"),
        (tagging, FOUR, {"sides": ACROSS | {"odd": ["red_1"]}}, "leaves out blue_1"),
        (tagging, FOUR, {"sides": ACROSS | {"more": ["red_1"]}}, "'red_1' twice"),
        (tagging, FOUR, {"sides": ACROSS | {"more": []}}, "one agent or more"),
        (tagging, FOUR, {"sides": ACROSS, "self_play": False}, "contradicts sides"),
        (won_by_either(1, -1), (0, 1), {"sides": {"x": "0", "y": "1"}}, "Write it as a number"),
    ],
)
def test_what_is_open_or_contradictory_is_refused(pay, agents, settings, message):
    with pytest.raises(UsageError, match=message):
        sides_of(pay, agents, **settings)


def test_stated_sides_are_played_scored_printed_and_stored(engine, capsys):
    env = Env(Scripted, pay=lambda rng, time: (3, -1, 0, -2), agents=FOUR)
    trainer = engine(64, num_envs=1, eval_every=64, console=True, callbacks=[seen := Witness()])
    results = trainer.fit(IPPO(**TINY, sides=ACROSS, past_share=1), env)["evaluation"]
    assert (results["wins/even"], results["losses/odd"], results["wins"]) == (1, 1, 0.5)
    assert {episode.total_reward for episode in seen.episodes[1:]} == {1.5, -1.5}
    assert "even (red_0, blue_0), odd (red_1, blue_1)" in " ".join(capsys.readouterr().out.split())
    assert load_policy(trainer.out).spaces.sides == ACROSS
    with pytest.raises(UsageError, match="sides cannot change"):
        engine(128, out=trainer.out).fit(IPPO(**TINY, sides={"r": FOUR[:2], "b": FOUR[2:]}), env, resume=trainer.out)
    assert sides_of(tagging, FOUR, sides={"all": FOUR}) is False


def test_rivalry_that_only_training_shows_stops_the_run_and_a_setting_goes_on(engine):
    class Skilled(Callback):
        def on_rollout(self, run, batch):
            if run.clock.frames >= 32:
                run.envs.set_attr("pay", won_by_either(1, -1))

    env = Env(Scripted, pay=lambda rng, time: (0, 0))
    trainer = engine(96, num_envs=1, checkpoint_every=16, callbacks=[Skilled()])
    with pytest.raises(UsageError, match="self_play=True, or resume with self_play=False"):
        trainer.fit(IPPO(**TINY), env)
    with pytest.raises(UsageError, match="self_play cannot change"):
        trainer.fit(IPPO(**TINY, self_play=True), env, resume=trainer.out)
    assert trainer.fit(IPPO(**TINY, self_play=False), env, resume=trainer.out)["frames"] == 96


def test_a_resumed_run_keeps_what_was_found(engine, monkeypatch):
    (first := engine(16, num_envs=1)).fit(IPPO(**TINY), Nim)
    monkeypatch.setattr("lightrl.envs.teams.Payoffs", None)
    assert "wins" in engine(32, eval_every=32, out=first.out).fit(IPPO(**TINY), Nim, resume=first.out)["evaluation"]
