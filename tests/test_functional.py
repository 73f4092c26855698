import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightrl import Linear
from lightrl import functional as F
from lightrl.networks.normalizers import RunningMoments


def slow_advantages(reward, value, next_value, terminated, done, gamma, gae_lambda):
    """The sum of the paper's equation 16, term by term."""
    advantages = np.zeros(reward.shape)
    for row, start in np.ndindex(*reward.shape):
        for t in range(start, reward.shape[1]):
            error = reward[row, t] + (0 if terminated[row, t] else gamma * next_value[row, t]) - value[row, t]
            advantages[row, start] += (gamma * gae_lambda) ** (t - start) * error
            if done[row, t]:
                break
    return advantages


@given(st.integers(0, 10**6), st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
def test_advantages_equal_the_direct_sum(seed, steps, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, 4, steps))
    terminated, truncated = rng.random((2, 4, steps)) < 0.1
    done = terminated | truncated
    tensors = map(torch.as_tensor, (reward, gamma * ~terminated, value, next_value, done))
    expected = slow_advantages(reward, value, next_value, terminated, done, gamma, gae_lambda)
    np.testing.assert_allclose(F.generalized_advantages(*tensors, gae_lambda=gae_lambda), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("last_discount", "gae_lambda", "expected"),
    [(0.0, 0.5, [1.47875, 1.175, 0.5]), (0.0, 1.0, [2.21, 1.4, 0.5]), (0.9, 1.0, [3.668, 3.02, 2.3])],
)
def test_advantages_worked_by_hand(last_discount, gae_lambda, expected):
    discount, next_value = torch.tensor([[0.9, 0.9, last_discount]]), torch.tensor([[0.5, 0.5, 2.0]])
    done = torch.tensor([[False, False, True]])
    advantages = F.generalized_advantages(
        torch.ones(1, 3), discount, torch.full((1, 3), 0.5), next_value, done, gae_lambda=gae_lambda
    )
    assert_close(advantages, torch.tensor([expected]))


def test_clipped_policy_loss_is_pessimistic():
    log_prob = torch.full((1, 2), 1.5).log().requires_grad_()
    loss = F.clipped_policy_loss(log_prob, torch.zeros(1, 2), torch.tensor([[1.0, -1.0]]), clip=0.2)
    assert_close(loss, torch.tensor([[-1.2, 1.5]]))
    assert_close(torch.autograd.grad(loss.sum(), log_prob)[0], torch.tensor([[0.0, 1.5]]))


def test_clipped_value_loss_takes_the_worse_error():
    value, target = torch.tensor([[1.0, 1.0]]), torch.tensor([[1.0, -1.0]])
    assert_close(F.value_loss(value, target, old_value=torch.zeros(1, 2), clip=0.2), torch.tensor([[0.64, 4.0]]))


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"log_prob \(2, 3\), advantage \(2, 3, 1\)"):
        F.policy_gradient_loss(torch.zeros(2, 3), torch.zeros(2, 3, 1))


def test_statistics_ignore_steps_of_no_weight():
    values, weight = torch.tensor([[1.0, 3.0, 99.0]]), torch.tensor([[1.0, 1.0, 0.0]])
    assert F.weighted_mean(values, weight) == 2
    assert_close(F.standardize(values, weight)[0, :2], torch.tensor([-1.0, 1.0]))
    assert_close(F.explained_variance(torch.tensor([[1.5, 2.5, 0.0]]), values, weight), torch.tensor(0.75))
    assert F.standardize(torch.tensor([[5.0]]), torch.ones(1, 1)) == 5


@given(st.integers(0, 10**6), st.lists(st.integers(0, 30), min_size=1, max_size=6))
def test_running_moments_equal_those_of_all_the_data(seed, sizes):
    chunks = [np.random.default_rng(seed + i).normal(100 + i, 3, (size, 2)) for i, size in enumerate([2, *sizes])]
    moments = RunningMoments((2,))
    for chunk in chunks:
        moments.update(torch.as_tensor(chunk))
    np.testing.assert_allclose(moments.mean, np.concatenate(chunks).mean(0), rtol=1e-5)
    np.testing.assert_allclose(moments.var, np.concatenate(chunks).var(0), rtol=1e-3, atol=1e-4)


def test_linear_schedule_holds_at_both_ends():
    schedule = Linear(3.0, 1.0, after=0.5, until=0.9)
    assert [schedule(progress) for progress in (0, 0.5, 0.7, 0.9, 1)] == pytest.approx([3, 3, 2, 1, 1])
