import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lightrl import Env
from lightrl.envs.batched import EnvList
from lightrl.envs.spaces import named_leaves
from lightrl.experiments.harlow import accuracy_by_fifth

IDS = ["lightrl/Harlow1D-v0", "lightrl/Harlow1DRecurring-v0"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IDS)
def test_gymnasium_accepts_it(name):
    check_env(gym.make(name).unwrapped)


@pytest.mark.parametrize("name", IDS)
def test_the_batched_form_equals_single_environments(name):
    batched, singles = Env(name).make(5), EnvList([gym.make(name) for _ in range(5)])
    assert type(batched.env).__name__ == "BatchedHarlow"
    np.testing.assert_equal(batched.reset(11), singles.reset(11))
    rng, endings = np.random.default_rng(0), np.zeros(2)
    for _ in range(3000):
        actions = rng.integers(2, size=5)
        step = batched.step(actions)
        np.testing.assert_equal(tuple(step), tuple(singles.step(actions)))
        endings += step.terminated.sum(), step.truncated.sum()
    assert endings.min() > 5


def play_perfectly(env, seed=None, paying=None):
    """Walks to the mark, then to the object that is known or guessed to pay. Returns what was learned and paid."""
    view, rewards, seen, done = named_leaves(env.reset(seed=seed)[0]), [], set(), False
    while not done:
        cells = view.get("view", view.get(""))
        if (cells == 1).any():
            action = int(cells.argmax() > 4)
        elif cells[1] and cells[7]:
            left, right = cells[1], cells[7]
            seen |= {left, right}
            action = int(right == paying)
        observation, reward, terminated, truncated, info = env.step(action)
        view, done = named_leaves(observation), terminated or truncated
        rewards.append(reward)
        if abs(reward) == 1:
            paying = (left, right)[action if reward > 0 else 1 - action]
    return rewards, seen, paying, info["metrics"]["trial_accuracy"]


def test_perfect_play_guesses_once_and_earns_the_stated_return():
    env = gym.make(IDS[0])
    rewards, pairs, _, accuracy = zip(*(play_perfectly(env, seed) for seed in range(1000)), strict=True)
    assert np.mean([sum(each) for each in rewards]) == pytest.approx(6.2, abs=0.1)
    assert {len(each) for each in rewards} == {34, 35, 36}
    assert np.mean(accuracy, 0) == pytest.approx([0.5, 1, 1, 1, 1, 1], abs=0.05)
    assert np.all(np.array(accuracy)[:, 1:] == 1)
    assert all(len(pair) == 2 and min(pair) > 0 and max(pair) < 1 for pair in pairs)


def test_dithering_is_truncated_not_terminated():
    env = gym.make(IDS[0])
    env.reset(seed=0)
    steps = [env.step(step % 2) for step in range(250)]
    assert [step[3] for step in steps] == [False] * 249 + [True]
    assert not any(step[2] for step in steps)
    assert not steps[-1][4]["metrics"]["trial_accuracy"].any()


def test_recurring_pairs_come_back_with_the_same_winner():
    env, winners, repeats = gym.make(IDS[1]), {}, 0
    env.reset(seed=0)
    for _ in range(400):
        _, pair, paying, _ = play_perfectly(env)
        repeats += frozenset(pair) in winners
        assert winners.setdefault(frozenset(pair), paying) == paying
    assert repeats / 400 == pytest.approx(0.75, abs=0.06)


def test_fifths_are_weighted_by_episodes(tmp_path):
    header = ",".join(["frames", "train/episodes", *(f"train/trial_accuracy_{trial}" for trial in range(1, 7))])
    (tmp_path / "metrics.csv").write_text(f"{header}\n1,30{',0' * 6}\n2,{',' * 6}\n3,70{',1' * 6}\n")
    assert accuracy_by_fifth(tmp_path)[:, 0] == pytest.approx([0, 0.5, 1, 1, 1])
