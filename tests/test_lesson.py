import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import Strict, Witness, built, collector_for, replay_buffer, replayed, small
from torch import tensor
from torch.testing import assert_close

from lightrl import Env
from lightrl.algorithms import LESSON
from lightrl.functional.options import option_probabilities, termination_loss, value_on_arrival
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.q import OPTIONS


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 0, 0, 0.02], [0.174878] * 3 + [0.475367]),
        ([10, 10, 10, 9.8], [0.296923] * 3 + [0.109232]),
        ([1, 0, 0, 0], [19 / 22] + [1 / 22] * 3),
        ([-20] * 4, [0.25] * 4),
    ],
)
def test_option_probabilities(values, expected):
    assert option_probabilities(tensor(values).float(), 50).tolist() == pytest.approx(expected, abs=1e-5)


def test_the_option_target_and_the_termination_loss_on_worked_examples():
    values, ends = tensor([[[2.0, 4], [2, 4]]]), tensor([[[0.25, 0.5], [0.02, 0.5]]]).logit()
    assert_close(1.05 + 0.99 * value_on_arrival(values, ends, tensor([[0, 0]])), tensor([[3.525, 3.228]]))
    logits, true = tensor([[0.2, 0.6]]).logit().requires_grad_(), torch.ones(1, 2, dtype=torch.bool)
    loss = termination_loss(logits.sigmoid(), tensor([[0.0, -2]]), true, true).mean()
    assert loss.item() == pytest.approx(-0.2)
    assert_close(torch.autograd.grad(loss, logits)[0], tensor([[0.08, -0.12]]))


def test_the_losses_equal_a_sample_by_sample_reference():
    agent = LESSON(hidden=(8,), n_step=1, gamma=0.9, huber=1, reward_scale=10, rnd_scale=0.3, novelty_scale=2)
    batch = replayed(agent, Env("CartPole-v1", max_episode_steps=15), 100)
    policy, rows, gaps = agent.policy, [], []

    def huber(error):
        return error**2 / 2 if abs(error) < 1 else abs(error) - 0.5

    for step in batch.unbind(0):
        now, after = step["observation"][0], step["next", "observation"][0]
        action, option, alive = step["action"].item(), step["option"].item(), step["next", "discount"].item() > 0
        novelty, onward = step["next", "novelty"].item(), 0.9 * alive
        task = policy.head(now)[action] - 10 - onward * agent.target_network.head(after).max()
        novel = policy.novelty_q.head(now)[action] - 2 * novelty - onward * agent.target_novelty_q.head(after).max()
        ends = policy.option_net.head(after)[4 + option].sigmoid().clamp(0.1, 0.9).detach()
        later, present = agent.target_option_net.head(after)[:4], agent.target_option_net.head(now)[:4]
        target = 10 + 0.3 * novelty + onward * ((1 - ends) * later[option] + ends * later.max())
        own = policy.option_net.head(now)
        rows.append([huber(task), huber(novel), (own[option] - target) ** 2 / 2, alive * own[4 + option].sigmoid()])
        gaps.append(present[option] - present.max())
    expected, gaps = torch.stack([torch.stack(row) for row in rows]), torch.stack(gaps)
    expected = expected * torch.stack([*torch.ones(3, 100), gaps - gaps.mean()], 1)
    loss, parameters = agent.loss(batch), list(policy.parameters())
    assert_close(torch.cat(list(loss.terms.values()), 1), expected)
    assert_close(
        torch.autograd.grad(loss.total(batch["weight"]), parameters),
        torch.autograd.grad(expected.sum(1).mean(), parameters),
    )


def test_the_networks_have_the_originals_sizes():
    agent = built(LESSON(hidden=(73, 36, 64, 64)), lambda: Strict(Box(0, 255, (7, 7, 3), np.uint8), Discrete(7)))
    parts = (agent.policy.head, agent.reward_pipeline.novelty.body, agent.reward_pipeline.novelty.predictor)
    assert [sum(parameter.numel() for parameter in part.parameters()) for part in parts] == [20_451, 15_836, 5200]


@pytest.mark.parametrize("core", [None, "lstm"])
def test_each_option_acts_as_it_should(core):
    torch.manual_seed(0)
    np.random.seed(0)
    agent = LESSON(hidden=(8,), core=core, core_size=4)
    collector = collector_for(agent, lambda: Strict(Box(-9, 9, (3,)), Discrete(50)), 64, 60)
    last, policy = agent.policy.option_net.head[-1], agent.policy
    last.weight.data.zero_()
    last.bias.data.copy_(tensor([0, 0, 0, 0.02, -9, -9, -9, -9]))
    batch = collector.rollout()
    option, action, inputs = batch["option"], batch["action"], PolicyInput.of(batch)
    assert np.bincount(option.flatten()) / option.numel() == pytest.approx([0.175] * 3 + [0.475], abs=0.05)
    state = torch.zeros(64, policy.trunk.state_size)
    for index, network in ((3, policy), (2, policy.novelty_q)):  # stepwise, they chose what a whole unroll does
        best = network.head(network.trunk.unroll(inputs, state)).argmax(-1)
        assert torch.equal(action[option == index], best[option == index])
    within, stayed = ~batch["is_init"][:, 1:], option[:, 1:] == option[:, :-1]
    assert stayed[within].float().mean() == pytest.approx(0.9 + 0.1 * 0.318, abs=0.02)
    assert stayed[~within].float().mean() == pytest.approx(0.318, abs=0.06)
    repeats = [(action.diff() == 0)[within & stayed & (option[:, 1:] == index)].float().mean() for index in (0, 1)]
    assert repeats[0] < 0.06 and repeats[1] > 0.95


def test_the_recurrent_novelty_network_replays_from_its_own_state():
    agent = LESSON(hidden=(8,), core="lstm", core_size=4, burn_in=2, sequence_length=3)
    rollout = collector_for(agent, "CartPole-v1", 4, 40).rollout()
    trunk = agent.policy.novelty_q.trunk
    acted = trunk.unroll(PolicyInput.of(rollout), torch.zeros(4, trunk.state_size))
    replay = replay_buffer(160, 4, agent.sample_plan)
    replay.add(rollout)
    assert_close(agent.features(replay.gather(np.arange(160)), trunk, trunk.state_size)[0][:, 0], acted.flatten(0, 1))


@pytest.mark.parametrize("options", [OPTIONS, ("repeat", "greedy")])
def test_shares_and_termination_rates_are_logged(engine, options):
    witness = Witness()
    engine(512, callbacks=[witness]).fit(small(LESSON, options=options), "CartPole-v1")
    (row,) = witness.rows
    chosen = torch.cat([batch["option"].flatten() for batch in witness.rollouts])
    assert [row[f"share/{name}"] for name in options] == pytest.approx(np.bincount(chosen) / 512)
    assert all(0.1 <= row[f"termination/{name}"] <= 0.9 for name in options)
