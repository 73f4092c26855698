"""Games as other people write them: agents that wait or fall, states that fail, and misspelt names."""

import os
import shutil
import tempfile

import numpy as np
import pytest
from helpers import StopAt, Witness, checkpoint_of, same_weights

pytest.importorskip("pettingzoo")
from games import Nim, Relay, Round, Scripted
from ledger import learned_and_paid
from pettingzoo.utils.conversions import parallel_to_aec

from lightrl import Engine, Env, UsageError, load_policy
from lightrl.algorithms import IPPO, MAPPO
from lightrl.cli import main
from lightrl.runtime import machine

TINY = {"hidden": (8,), "core_size": 4, "rollout_steps": 4, "epochs": 1}


class NeverCleared(Round):
    def add_up(self, mover):
        self._accumulate_rewards()


class NeverAdded(Round):
    def add_up(self, mover):
        pass


class AddedAtDeadSteps(Round):
    def _clear_rewards(self):
        self._accumulate_rewards()


class Fallen(Scripted):
    """`a` ends at the second of seven steps, and shares all that `b` earns afterwards."""

    def __init__(self):
        super().__init__(lambda rng, time: (time, 10 * time), steps=7)

    def step(self, actions):
        seen, rewards, terminations, *rest = super().step(actions)
        self.agents = [agent for agent in self.agents if agent == "b" or self.time < 2]
        return seen, rewards, terminations | {"a": self.time >= 2}, *rest


class Masked(Scripted):
    """They take turns, and whoever waits has an empty mask. `b` is paid before its first move."""

    def __init__(self):
        super().__init__(lambda rng, time: (time, 10 * time), steps=5)

    def masks(self):
        return {agent: {"action_mask": np.array([0, 1, 1]) * (self.time % 2 == n)} for n, agent in enumerate("ab")}

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.masks()

    def step(self, actions):
        assert [action > 0 for action in actions.values()] == [self.time % 2 == 0, self.time % 2 == 1]
        return *super().step(actions)[:4], self.masks()


class Away(Masked):
    """They take turns, and whoever waits is not in `agents`."""

    def masks(self):
        self.agents = self.agents and ["ab"[self.time % 2]]
        return {}

    def step(self, actions):
        return *Scripted.step(self, actions)[:4], self.masks()


def converted():
    return parallel_to_aec(type("Drawn", (Scripted,), {"render_mode": None})(lambda rng, time: (time, 5), steps=3))


@pytest.mark.parametrize("game", [Round, NeverCleared, NeverAdded, AddedAtDeadSteps, Fallen, Masked, Away])
def test_every_reward_reaches_its_agent(engine, game):
    learned, paid = learned_and_paid(engine, MAPPO(**TINY, core="gru"), game, 44)
    assert learned == paid and all(paid.values())


def test_a_game_that_is_cut_counts_what_waiting_agents_have_earned():
    results = Engine(eval_max_steps=2).evaluate(IPPO(**TINY), converted, episodes=1)
    assert (results["return/a"], results["return/b"]) == (1, 5)
    results = Engine(eval_max_steps=3).evaluate(IPPO(**TINY), Masked, episodes=1)
    assert (results["return/a"], results["return/b"]) == (6, 60)


@pytest.mark.parametrize("game", [Fallen, Round, Masked])
def test_rewards_on_their_way_survive_a_resume(engine, game):
    def fit(**more):
        (trainer := engine(24, num_envs=1, **more)).fit(IPPO(**TINY), game, resume=more.get("out"))
        return trainer.out

    whole, broken = fit(), fit(out=fit(callbacks=[StopAt(8 if game is Round else 4)]))
    assert same_weights(checkpoint_of(whole)["state_dict"], checkpoint_of(broken)["state_dict"])


def test_a_loaded_policy_lets_an_agent_wait_and_keeps_its_rewards(engine):
    engine(8, num_envs=1, callbacks=[seen := Witness()]).fit(
        team := IPPO(**TINY, core="gru", lr=0.0, normalize_observations=False), Masked
    )
    env, rewards, remembered = Masked(), {}, []
    observations, infos = env.reset(0)
    for _ in range(4):
        masks = {agent: info["action_mask"] * [0, 1, 0] for agent, info in infos.items()}
        observations, rewards, *_, infos = env.step(team.policy.act(observations, rewards, action_mask=masks))
        remembered.append(dict(team.policy._earned))
    assert remembered == [{}, {"a": 1}, {"b": 20}, {"a": 3}]
    steps = seen.rollouts[0]["groups", "a_and_b"][0]
    assert np.sinh(steps["next", "feedback"][0, :, -1].numpy()) == pytest.approx([1 + 2, 20 + 30])


def critics_states(engine, game, group, frames=8):
    """Before and after each step of the group's last agent."""
    team = MAPPO(**TINY | {"rollout_steps": frames})
    engine(frames, num_envs=1, callbacks=[seen := Witness()]).fit(team, game)
    steps = seen.rollouts[0]["groups", group][0]
    real = steps["weight"][:, -1] > 0
    return [each["observation", "global_state"][:, -1][real].tolist() for each in (steps, steps["next"])]


@pytest.mark.parametrize(
    ("later", "seen"),
    [
        (lambda: 1 / 0, [1, 9]),
        (lambda: None, [1, 9]),
        (lambda: np.array([5.0]), [5, 0]),
        (lambda: np.array([np.nan, 5]), [0, 5]),
        (lambda: {"a": None, "b": [5, 6]}, [5, 6]),
    ],
    ids=["raises", "none", "shrinks", "nan", "a dict"],
)
def test_mappo_copes_with_the_state_once_an_agent_has_fallen(engine, later, seen):
    class Failing(Fallen):
        def state(self):
            return np.array([self.time, 9]) if self.time < 2 else later()

    before, after = critics_states(engine, Failing, "a_and_b", 7)
    assert before == [[0, 9], [1, 9], *[seen] * 5] and after[-1] == seen


def test_a_state_that_never_works_is_named_and_a_screen_is_shrunk(engine, capsys):
    engine(4, num_envs=1, console=True).fit(MAPPO(**TINY), type("Shadowed", (Scripted,), {"state": {}}))
    assert "observations of all agents, since state() raised TypeError" in " ".join(capsys.readouterr().out.split())
    screen = type("Screen", (Scripted,), {"state": lambda self: np.full((320, 640, 3), 7, np.uint8)})
    assert critics_states(engine, screen, "a_and_b", 1)[0] == [[7] * (32 * 64 * 3)]


@pytest.mark.parametrize("given", [lambda: None, lambda: 1 / 0, lambda: np.zeros(5), lambda: np.array([np.nan])])
def test_mappo_copes_with_what_those_who_wait_or_have_ended_observe(engine, given):
    class Blind(Round):
        def observe(self, agent):
            return super().observe(agent) if agent == self.agent_selection and self.time < 6 else given()

    before, after = critics_states(engine, Blind, "north_and_east_and_south", 6)
    assert [state[2] for state in before] == [2, 5] and np.isfinite(after).all()


def misspelling(place, name):
    class Misspelt(Scripted):
        def step(self, actions):
            results = list(super().step(actions))
            results[place] = {name if agent == "player_1" else agent: each for agent, each in results[place].items()}
            return results

    return Env(Misspelt, agents=("player_0", "player_1"), steps=2)


class MisspeltInTurns(Round):
    def __init__(self, where):
        self.where = where

    def add_up(self, mover):
        vars(self)[self.where]["suoth"] = 1
        super().add_up(mover)


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (misspelling(0, "plyer_1"), "no observation for 'player_1'"),
        (misspelling(1, "plyer_1"), "'plyer_1'.*rewards.*Did you mean 'player_1'"),
        (misspelling(1, 1), "1 has appeared in the game's rewards"),
        (misspelling(2, "Player_1"), "terminations"),
        (misspelling(3, "player1"), "truncations"),
        (misspelling(4, "player1"), "infos"),
        (Env(MisspeltInTurns, where="rewards"), "rewards.*Did you mean 'south'"),
        (Env(MisspeltInTurns, where="terminations"), "terminations.*Did you mean 'south'"),
    ],
)
def test_a_game_that_misspells_an_agent_is_refused(engine, game, message):
    with pytest.raises(UsageError, match=message):
        engine(8).fit(IPPO(**TINY), game)


def test_act_refuses_a_misspelt_agent():
    team = IPPO(**TINY)
    team.ensure_built(team.problem.infer_spaces(Env(Relay))[0])
    for arguments in (
        {"observation": {"early": 0, "stedy": np.zeros(2)}},
        {"observation": {"early": 0, "bob": np.zeros(2)}},
        {"observation": {"early": 0}, "reward": {"erly": 1.0}},
        {"observation": {"early": 0}, "action_mask": {"erly": [1, 0, 0]}},
    ):
        with pytest.raises(UsageError, match="which is not an agent"):
            team.policy.act(**arguments)
    assert list(team.policy.act({"early": 0, "referee": "no agent"})) == ["early"]


def test_epsilon_makes_a_team_act_at_random_within_its_masks(engine, capsys):
    (trainer := engine(1200, num_envs=8)).fit(IPPO(**TINY, lr=2e-2), Relay)
    policy = load_policy(trainer.out)
    scores = [Engine(eval_epsilon=each).evaluate(policy, Relay, episodes=200)["return/steady"] for each in (0, 0.5, 1)]
    assert scores == pytest.approx([4, 3, 2], abs=0.2)
    assert main(["eval", str(trainer.out), "--epsilon=1", "--json", "--trust"]) == 0
    assert '"return/steady": 4' not in capsys.readouterr().out
    assert Engine(eval_epsilon=1).evaluate(IPPO(**TINY, core="gru"), Nim)["draws"] == 0  # Nim asserts legal moves


@pytest.mark.parametrize(("as_text", "reason"), [(str, "is gone"), (lambda path: path.encode(), "failed to go on")])
def test_a_team_whose_scratch_folder_is_gone_resumes_with_new_episodes(engine, tmp_path, capsys, as_text, reason):
    class Scratch(Scripted):
        def __init__(self):
            super().__init__(steps=3)
            self.folder = as_text(tempfile.mkdtemp(dir=tmp_path))

        def step(self, actions):
            os.utime(self.folder)
            return super().step(actions)

        def close(self):
            shutil.rmtree(self.folder)

    (first := engine(8, num_envs=2)).fit(IPPO(**TINY), Scratch)
    assert engine(16, out=first.out, console=True).fit(IPPO(**TINY), Scratch, resume=first.out)["frames"] == 16
    assert reason in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (MAPPO, {}, "A batch of 1,024 frames of 200 agents would take"),
        (IPPO, {"rollout_steps": 1024}, "A batch of 32,768 frames of 200 agents"),
        (MAPPO, {"groups": "separate", "hidden": 1024}, "The critics of 200 groups"),
        (IPPO, {"groups": "separate", "hidden": (512, 512)}, "The networks of 200 groups"),
        (IPPO, {"sides": {"x": list(range(199)), "y": 199}, "hidden": (512, 512), "pool_size": 999}, "snapshots"),
        (IPPO, {"pool_size": 10**7}, "pool_size can be at most"),
    ],
)
def test_the_memory_check_counts_agents_groups_and_snapshots(engine, monkeypatch, method, settings, message):
    monkeypatch.setattr(machine, "total_memory", lambda: 4 * 10**8)
    with pytest.raises(UsageError, match=message):
        engine(64).fit(method(**settings), Env(Scripted, pay=lambda rng, time: range(200), agents=range(200)))


def test_a_simulator_and_a_shared_game_are_refused(engine):
    with pytest.raises(UsageError, match="not a PettingZoo environment"):
        engine(8).fit(MAPPO(), type("Simulator", (), {}))
    game = Scripted()
    with pytest.raises(UsageError, match="the same environment on each call"):
        engine(8).fit(IPPO(), lambda: game)
