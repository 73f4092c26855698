import statistics
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import Counting, StopAt, Strict, Witness, built, checkpoint_of, same_weights, small
from hypothesis import given
from hypothesis import strategies as st

from lightrl import Linear, UsageError
from lightrl.algorithms import DQN
from lightrl.exploration import RND, EpsilonGreedy, EpsilonZ, Turn, VectorEpsilon
from lightrl.exploration.strategies import ExplorationState
from lightrl.networks.trunk import PolicyInput
from lightrl.policies import QPolicy, StepInput
from lightrl.runtime import noise


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.fixture(params=[np.asarray, torch.as_tensor], ids=["arrays", "tensors"])
def convert(request):
    return request.param


def habits_of(convert, rank, total):
    return ExplorationState(rank=convert(rank), total=total, action=convert(0 * rank), steps_left=convert(0 * rank))


def turn_for(convert, habits, starting=False, progress=0.0, q=(1, 0, 0, 0)):
    """Action 0 is the greedy one of four."""
    count = len(habits.rank)
    return Turn(convert(np.tile(np.float32(q), (count, 1))), convert(np.full(count, starting)), progress, habits)


def test_epsilon_greedy_follows_its_schedule(convert):
    habits, strategy = habits_of(convert, np.arange(20_000), 20_000), EpsilonGreedy(Linear(1, 0))
    shares = np.bincount(strategy.choose(turn_for(convert, habits, progress=0.6))) / 20_000
    assert shares == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.01)
    shares = np.bincount(strategy.choose(turn_for(convert, habits, progress=0.4, q=(1, -np.inf, 0, 0)))) / 20_000
    assert shares == pytest.approx([0.6, 0, 0.2, 0.2], abs=0.01) and shares[1] == 0


def test_vector_epsilon_keeps_its_spread_among_few_environments(convert):
    def epsilons(total, progress):
        strategy = VectorEpsilon()
        return strategy.epsilons(convert(np.arange(total)), total, strategy.exploring_share(progress)).tolist()

    for total in (2, 62, 63):
        assert epsilons(total, 1.0)[-2:] == pytest.approx([0.01, 0.41])
    assert epsilons(1, 0) + epsilons(1, 1) == pytest.approx([0.81, 0.0356])
    turn = turn_for(convert, habits_of(convert, np.repeat([0, 3], 10_000), 4))
    departures = (np.asarray(VectorEpsilon().choose(turn)) != 0).reshape(2, -1).mean(1)
    assert departures == pytest.approx([0.75 * 0.01, 0.75 * 0.61], abs=0.015)


def test_epsilon_z_holds_an_action_for_a_zeta_distributed_time_within_one_episode(convert):
    habits, strategy = habits_of(convert, np.arange(20_000), 20_000), EpsilonZ(Linear(1, 0))
    first, *later = (np.asarray(strategy.choose(turn_for(convert, habits, progress=each))) for each in (0, 1, 1))
    held = [(each == first)[first != 0].mean() for each in later]
    assert held == pytest.approx([1 - 6 / np.pi**2, 1 - 7.5 / np.pi**2], abs=0.015)
    assert not strategy.choose(turn_for(convert, habits, starting=True, progress=1.0)).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exponent", [1.01, 1.2, 2, 5, 400])
def test_epsilon_zs_durations_have_the_tails_of_hurwitzs_zeta_function(convert, exponent):
    durations = np.asarray(EpsilonZ(exponent=exponent).durations(convert(np.arange(2**17, dtype=np.float32) / 2**17)))
    least = torch.tensor([1, 2, 3, 10, 64, 65, 66, 67, 1000, 1e9], dtype=torch.float64)
    tails = torch.special.zeta(exponent, least)
    assert [(durations >= each).mean() for each in least.tolist()] == pytest.approx(tails / tails[0], abs=2e-5)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_policy_explores_at_its_schedules_rate_and_at_random_in_the_warm_up(is_given):
    def shares():
        inputs = StepInput(torch.zeros(20_000, 1), torch.ones(20_000, dtype=torch.bool), torch.zeros(20_000))
        step = partial(policy.step, inputs, policy.initial_state(20_000), True)
        with noise.given([each.sample() for each in noise.draws_of(step)]) if is_given else nullcontext():
            return np.sort(np.bincount(step()[0])) / 20_000

    policy = built(small(DQN, exploration=EpsilonGreedy(Linear(1, 0))), lambda: Strict(Box(0, 1), Discrete(4))).policy
    policy.progress.fill_(0.6)
    with policy.acting():
        assert shares() == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.01)
    policy.load_state_dict(policy.state_dict() | {"progress": torch.tensor(0.8)})
    assert shares() == pytest.approx([0.05, 0.05, 0.05, 0.85], abs=0.01)
    policy.warming_up.fill_(True)
    assert shares() == pytest.approx([0.25] * 4, abs=0.01)


class Alternating(EpsilonGreedy):
    def choose(self, turn):
        assert type(turn.q) is np.ndarray and type(turn.progress) is float and type(turn.habits.total) is int
        turn.habits.turns = getattr(turn.habits, "turns", turn.rng.integers(2, size=len(turn.q))) + 1
        return np.where(turn.is_init, super().choose(turn).astype(int), turn.habits.turns % 2)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("strategy", [Alternating(), RND(acting=Alternating())], ids=["alone", "in RND"])
def test_a_subclass_of_a_shipped_strategy_gets_arrays(engine, strategy, fast):
    trainer = engine(32, num_envs=2, fast_paths=fast, callbacks=[seen := Witness()])
    trainer.fit(small(DQN, exploration=strategy, warmup_frames=0), lambda: Counting((99,)))
    assert torch.cat(seen.rollouts, 1)["action"][:, 1:].diff().all()


def test_a_policys_own_explore_gets_arrays():
    class Contrary(QPolicy):
        def explore(self, turn):
            return 1 - super().explore(turn).astype(int)

    stock = built(small(DQN), Counting).policy
    policy = Contrary(stock.spaces, stock.trunk, stock.head, EpsilonGreedy(0))
    assert policy.act(np.ones(1), greedy=False) == 1 - stock.act(np.ones(1))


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
