"""The reward that a loss sees, against worked values."""

import statistics

import pytest
import torch
from gymnasium.wrappers import TransformReward
from helpers import SMALL, Counting, StopAt, same_weights, small, uses_replay

from lightrl import Env
from lightrl.algorithms import A2C, DQN, IMPALA, LESSON, PPO, PQN, SAC
from lightrl.exploration import RND
from lightrl.functional.returns import running_returns

REWARD, NOVELTY = ("next", "reward"), ("next", "novelty")


def paying(amount, **settings):
    return Env(lambda: TransformReward(Counting(**settings), lambda _: amount))


def learned_from(engine, method, env, edit=None, frames=96, **settings):
    """The algorithm, and for each loss its batch and the rewards as that loss scales them."""
    seen = []

    class Watched(method):
        def update(self, batch):
            if edit is not None:
                batch[REWARD] = edit(batch[REWARD])
            super().update(batch)

        def loss(self, batch):
            is_q_learning = isinstance(self, DQN | LESSON)
            seen.append((batch, self.reward(batch) if is_q_learning else self.scale_rewards(batch[REWARD])))
            return super().loss(batch)

    algorithm = Watched(**SMALL[method] | {"hidden": (8,)} | ({"n_step": 1} if uses_replay(method) else {}) | settings)
    engine(frames, num_envs=2, workers=0).fit(algorithm, env)
    return algorithm, seen


def test_a_running_return_starts_anew_with_each_episode_and_passes_over_padding():
    reward, before = torch.tensor([[1.0, 2, 99, 4, 8]]), torch.tensor([10.0])
    is_init, counted = (
        torch.tensor([[False, False, True, False, True]]),
        torch.tensor([[True, True, False, True, True]]),
    )
    assert running_returns(reward, is_init, counted, before, gamma=0.5).tolist() == [[6, 5, 5, 6.5, 8]]


@pytest.mark.parametrize("method", [A2C, PPO, IMPALA, PQN, DQN, SAC])
@pytest.mark.parametrize("factor", [1, 1000])
def test_rewards_are_divided_by_the_deviation_of_the_return_after_a_subclass_has_edited_them(engine, method, factor):
    settings = {"normalize_rewards": True, "gamma": 0.5, "edit": lambda reward: factor * reward, "frames": 128}
    algorithm, _ = learned_from(engine, method, Env(Counting, lengths=(4,)), **settings)
    deviation = statistics.pstdev([1, 1.5, 1.75, 1.875])
    assert algorithm.scale_rewards(torch.tensor(float(factor))).item() == pytest.approx(1 / deviation, rel=1e-4)


def test_the_running_return_goes_on_from_one_rollout_to_the_next(engine):
    env = Env(Counting, lengths=(4,))
    algorithm, _ = learned_from(engine, A2C, env, normalize_rewards=True, gamma=0.5, rollout_steps=3)
    assert algorithm.reward_pipeline.unit.item() == pytest.approx(statistics.pstdev([1, 1.5, 1.75, 1.875]), rel=1e-4)


@pytest.mark.parametrize("method", [A2C, PPO, IMPALA, PQN, DQN, SAC])
@pytest.mark.parametrize(("normalize", "paid"), [("rms", 1), (False, 50)])
def test_the_bonus_has_its_scale_beside_the_rewards_that_are_learned_from(engine, method, normalize, paid):
    _, seen = learned_from(engine, method, paying(50.0), normalize_rewards=normalize, exploration=RND(0.25))
    batch, reward = seen[-1]
    assert batch[NOVELTY].abs().max() > 0.1
    torch.testing.assert_close(reward, paid + 0.25 * batch[NOVELTY], atol=1e-4, rtol=0)


def test_reward_scale_multiplies_the_tasks_rewards_and_not_the_bonus(engine):
    batch, reward = learned_from(engine, DQN, paying(50.0), reward_scale=8.0, exploration=RND(0.25))[1][-1]
    torch.testing.assert_close(reward, 8 + 0.25 * batch[NOVELTY])


def test_lesson_reads_novelty_and_adds_no_bonus(engine):
    batch, reward = learned_from(engine, LESSON, paying(50.0))[1][-1]
    assert batch[NOVELTY].any() and (reward == 1).all()


@pytest.mark.parametrize(("paid", "clipped"), [(0.0, 0), (-7.0, -1)])
def test_the_bonus_joins_rewards_after_they_are_clipped(engine, paid, clipped):
    settings = {"clip_rewards": "sign", "normalize_rewards": False, "exploration": RND(0.01)}
    for batch, reward in learned_from(engine, IMPALA, paying(paid), **settings)[1]:
        torch.testing.assert_close(reward, clipped + 0.01 * batch[NOVELTY])


@pytest.mark.parametrize("method", [PPO, DQN])
def test_the_predictor_learns_and_resumes_beside_a_users_own_optimizer(engine, method):
    class Own(method):
        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.0)

    def fit(**settings):
        algorithm = Own(**SMALL[method], hidden=(8,), exploration=RND(0.1, lr=0.01))
        (trainer := engine(192, num_envs=2, **settings)).fit(algorithm, Counting, resume=settings.get("out"))
        return algorithm, trainer.out

    (cut, folder), (whole, _) = fit(callbacks=[StopAt(96)]), fit()
    assert not same_weights(cut.reward_pipeline.novelty.predictor, whole.reward_pipeline.novelty.predictor)
    assert same_weights(fit(out=folder)[0], whole)


@pytest.mark.parametrize("core", [None, "gru"])
def test_the_target_of_dqn_is_one_override(engine, core):
    class Mellow(DQN):
        def td_target(self, batch):
            softened = self.next_values(batch, self.target_network).logsumexp(-1)
            return self.reward(batch) + batch["next", "discount"] * softened

    engine(128, num_envs=2).fit(algorithm := Mellow(**SMALL[DQN], hidden=(8,), core=core, gamma=0.5), Counting)
    batch = algorithm.replay.sample(8)
    for each in algorithm.target_network.head.parameters():
        each.zero_()
    expected = batch[REWARD] + batch["next", "discount"] * torch.tensor(2.0).log()
    torch.testing.assert_close(algorithm.loss(batch).outputs["target"], expected)


def test_double_q_learning_passes_through_a_core_only_once(engine):
    engine(96, num_envs=2).fit(algorithm := small(DQN, core="gru", double=True, burn_in=0), Counting)
    calls = []
    algorithm.policy.trunk.core.register_forward_hook(lambda *_: calls.append(1))
    algorithm.loss(algorithm.replay.sample(4))
    assert len(calls) == 1
