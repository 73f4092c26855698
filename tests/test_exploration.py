import statistics

import numpy as np
import pytest
import torch
from helpers import Counting, StopAt, Witness, built, checkpoint_of, same_weights, small
from hypothesis import given
from hypothesis import strategies as st

from lightrl import Linear, UsageError
from lightrl.algorithms import DQN
from lightrl.exploration import RND, EpsilonGreedy, EpsilonZ, Turn, VectorEpsilon
from lightrl.exploration.state import ExplorationState
from lightrl.networks.trunk import PolicyInput


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def turn_for(habits, starting=False, progress=0.0):
    """Action 0 is the greedy one of four."""
    count = len(habits.rank)
    return Turn(np.tile([1.0, 0, 0, 0], (count, 1)), np.full(count, starting), progress, habits)


def test_epsilon_greedy_follows_its_schedule():
    turn = turn_for(ExplorationState(np.arange(20_000), 20_000), progress=0.6)
    shares = np.bincount(EpsilonGreedy(Linear(1, 0)).choose(turn)) / 20_000
    assert shares == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.01)


def test_vector_epsilon_keeps_its_spread_among_few_environments():
    strategy = VectorEpsilon()
    for total in (2, 62, 63):
        assert strategy.epsilons(np.arange(total), total, 1.0)[-2:] == pytest.approx([0.01, 0.41])
    alone = [strategy.epsilons(np.arange(1), 1, progress).item() for progress in (0, 1)]
    assert alone == pytest.approx([0.81, 0.0356])
    turn = turn_for(ExplorationState(np.repeat([0, 3], 10_000), 4))
    departures = (strategy.choose(turn) != 0).reshape(2, -1).mean(1)
    assert departures == pytest.approx([0.75 * 0.01, 0.75 * 0.61], abs=0.015)


def test_epsilon_z_holds_an_action_for_a_zeta_distributed_time_within_one_episode():
    habits, strategy = ExplorationState(np.arange(20_000), 20_000), EpsilonZ(Linear(1, 0))
    first = strategy.choose(turn_for(habits))
    held = [(strategy.choose(turn_for(habits, progress=1.0)) == first)[first != 0].mean() for _ in range(2)]
    assert held == pytest.approx([1 - 6 / np.pi**2, 1 - 7.5 / np.pi**2], abs=0.015)
    assert not strategy.choose(turn_for(habits, starting=True, progress=1.0)).any()


@given(st.lists(st.lists(st.integers(0, 1000), max_size=6), max_size=6))
def test_novelty_is_standardised_as_if_one_step_at_a_time(batches):
    novelty, seen = built(DQN(hidden=(2,), exploration="rnd"), Counting).reward_pipeline.novelty, []
    for batch in batches:
        expected = []
        for error in batch:
            seen.append(error)
            expected.append((error - statistics.mean(seen)) / (statistics.stdev(seen) + 1e-10) if len(seen) > 1 else 0)
        assert novelty.standardize(np.array(batch, np.float32)) == pytest.approx(expected, abs=1e-5)


def test_rnd_trains_only_its_predictor_and_finds_the_unseen_novel(engine):
    algorithm = built(small(DQN, exploration=RND(0.5, lr=1e-2), n_step=1), Counting)
    frozen = {name: value.clone() for name, value in algorithm.reward_pipeline.novelty.target.state_dict().items()}
    engine(400).fit(algorithm, Counting)
    assert same_weights(frozen, algorithm.reward_pipeline.novelty.target)
    seen, unseen = algorithm.reward_pipeline.novelty.error(PolicyInput(torch.tensor([[[3.0], [30.0]]])))[0]
    assert unseen > 30 * seen
    batch = algorithm.replay.sample(16)
    assert batch["next", "novelty"].any()
    learned_from = algorithm.reward(algorithm.reward_pipeline.finish(batch, algorithm._bonus))
    torch.testing.assert_close(learned_from, 1 + 0.5 * batch["next", "novelty"])


def test_exploration_resumes_exactly_and_its_schedule_goes_on(engine, capsys):
    def fit(frames=256, **settings):
        trainer = engine(frames, num_envs=2, log_every=64, console=True, **settings)
        strategy = RND(acting=EpsilonZ(Linear(1, 0), exponent=1.2))
        trainer.fit(small(DQN, exploration=strategy), "CartPole-v1", resume=settings.get("out"))
        return trainer.out

    witness, whole, broken = Witness(), fit(), fit(callbacks=[StopAt(128)])
    fit(out=broken, callbacks=[witness])
    assert same_weights(checkpoint_of(whole)["state_dict"], checkpoint_of(broken)["state_dict"])
    assert [row["schedule/epsilon"] for row in witness.rows] == [0.25, 0]
    fit(512, out=broken)
    assert "epsilon 0 to 0.5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DQN(exploration="epsilonz"), "Did you mean 'epsilon_z'"),
        (lambda: DQN(exploration=0.1), "must be a strategy"),
        (lambda: EpsilonGreedy(2), "from 0 to 1"),
        (lambda: EpsilonZ(exponent=1), "exponent must be"),
        (lambda: RND(acting="rnd"), "cannot be another RND"),
    ],
)
def test_nonsense_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()
