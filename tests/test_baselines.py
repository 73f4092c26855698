"""A plain function as a policy."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counting, Strict

from lightrl import Engine, Env, UsageError
from lightrl.algorithms import PPO
from lightrl.cli import main
from lightrl.experiments import evaluate_baseline, report
from lightrl.experiments.baselines import read_baselines


def balance(observation):
    return int(observation[2] + observation[3] > 0)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "lightrl/CartPole-v1", "Pendulum-v1", "Blackjack-v1", "lightrl/Bandit-v0"]
)
def test_a_function_plays_the_episodes_that_an_agent_does(env):
    engine, algorithm = Engine(eval_episodes=10, eval_max_steps=40, seed=3), PPO()
    agents = engine.evaluate(algorithm, env)
    assert len(agents["returns"]) == 10 and np.mean(agents["returns"]) == pytest.approx(agents["return_mean"])
    assert engine.evaluate(algorithm.policy.act, env)["returns"] == pytest.approx(agents["returns"], rel=1e-4)


class Lottery(Counting):
    """It pays a number that the seed draws, and action 1 ends an episode if that is large."""

    def reset(self, **kwargs):
        start, self.prize = super().reset(**kwargs), self.np_random.random()
        return start

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        return observation, self.prize * (observation[0] == 1), action and self.prize > 0.5, truncated, info


def test_returns_are_in_an_order_that_pairs_them():
    slow, quick = (Engine().evaluate(lambda _, action=action: action, Lottery) for action in (0, 1))
    assert slow["returns"] == quick["returns"] and slow["length_mean"] > quick["length_mean"]


@pytest.mark.parametrize("is_vector", [False, True])
def test_it_works_in_the_environments_own_spaces(is_vector):
    parts = {"at": gym.spaces.Discrete(3, start=5), "pair": gym.spaces.Tuple([gym.spaces.Box(0, 1, (2,), np.float64)])}
    seen, acts = gym.spaces.Dict(parts), parts["at"]

    def echo(observation):
        assert observation in seen
        return observation["at"]

    def make():
        return gym.vector.SyncVectorEnv([lambda: Strict(seen, acts)] * 2) if is_vector else Strict(seen, acts)

    assert Engine().evaluate(echo, make)["episodes"] == 20


def test_masks_memory_and_bad_actions():
    class Counter:
        calls = 0

        def __call__(self, observation):
            assert observation[0] == self.calls
            self.calls += 1
            return 0

    assert Engine().evaluate(Counter, Counting)["return_mean"] == 5
    taxi = Env("Taxi-v4", max_episode_steps=10)
    assert Engine().evaluate(lambda _, action_mask: action_mask.argmax(), taxi)["return_mean"] == -10
    for action in (2, 0.5, [0, 1], None, "left"):
        with pytest.raises(UsageError, match=r"not an action of Discrete\(2\)"):
            Engine().evaluate(lambda _, action=action: action, Counting)


def test_a_baseline_is_kept_and_drawn(engine, tmp_path, capsys):
    words = ["eval", "test_baselines:balance", "--env=CartPole-v1", "--episodes=2", f"--out={tmp_path}", "--json"]
    assert main(words) == 0
    score = json.loads(capsys.readouterr().out)["return_mean"]
    assert main(["eval", "random", "--env=FrozenLake-v1", f"--out={tmp_path}"]) == 0
    engine(64, eval_every=64, eval_episodes=1).fit(PPO(rollout_steps=8), "CartPole-v1")
    found = report(tmp_path)
    assert (
        found["baselines"][0] == {"baseline": "balance", "task": "CartPole-v1", "episodes": 2, "score": score}
        and score > 200
    )
    assert all("balance" in (tmp_path / "report" / name).read_text() for name in ("evaluation.svg", "table.tex"))
    assert "The baseline random is in no figure" in found["notes"][0]


def test_neither_another_function_of_that_name_nor_fewer_episodes_replace_a_score(tmp_path):
    for function, episodes in ((lambda _: 0, 8), (lambda _: 0, 1), (lambda seen: balance(seen), 1)):
        evaluate_baseline(function, "CartPole-v1", out=tmp_path, engine=Engine(eval_episodes=episodes))
    baselines, _ = read_baselines(tmp_path.iterdir())
    assert sorted((each.episodes, each.score > 20) for each in baselines) == [(1, True), (8, False)]
    assert len({each.name for each in baselines}) == 2
