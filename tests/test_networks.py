import numpy as np
import pytest
import torch
from helpers import collector_for
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D
from torch.testing import assert_close

from lightrl.algorithms import A2C
from lightrl.networks.architecture import CORES
from lightrl.networks.cores import RGU, CoreInput, CoreSizes, Episodic
from lightrl.networks.distributions import Categorical, Gaussian, MultiCategorical

SIZES = CoreSizes(features=5, feedback=3, cue=2, units=4)


def random_input(is_init):
    return CoreInput(*(torch.randn(*is_init.shape, width) for width in (5, 3)), is_init, torch.randn(*is_init.shape, 2))


def part(inputs, rows=slice(None), steps=slice(None)):
    return CoreInput(*(field[rows, steps] for field in inputs[:4]))


@pytest.mark.parametrize("name", CORES)
@given(seed=st.integers(0, 10**6), reset_rate=st.sampled_from([0.0, 0.2, 0.7]))
def test_a_sequence_equals_its_steps_taken_singly(name, seed, reset_rate):
    torch.manual_seed(seed)
    core, inputs = CORES[name](SIZES), random_input(torch.rand(3, 7) < reset_rate)
    _, start = core(random_input(torch.rand(3, 4) < 0.5), torch.zeros(3, sum(core.widths)))
    start, rows = start.detach(), []
    for row in range(3):
        state, outputs = start[row, None], []
        for step in range(7):
            output, state = core(part(inputs, slice(row, row + 1), slice(step, step + 1)), state)
            outputs.append(output)
        rows.append(torch.cat(outputs, 1))
    singly, whole = torch.cat(rows), core(inputs._replace(needs_state=False), start)[0]
    assert_close(whole, singly)
    assert_close(core(inputs, start)[1][-1:], state)
    gradients = [torch.autograd.grad(each.square().sum(), list(core.parameters())) for each in (whole, singly)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in CORES if name != "episodic"])
def test_nothing_crosses_a_reset(name):
    core, inputs = CORES[name](SIZES), random_input(torch.arange(5).expand(2, 5) == 3)
    after_history = core.unroll(inputs, torch.randn(2, sum(core.widths)))[:, 3:]
    assert_close(after_history, core.unroll(part(inputs, steps=slice(3, 5)), torch.zeros(2, sum(core.widths))))


def test_rgu_follows_its_equations():
    core, inputs, state = RGU(SIZES), random_input(torch.zeros(2, 1, dtype=torch.bool)), torch.randn(2, 8)
    h, c = state.chunk(2, -1)
    w_h, w_c = core.drive(inputs.joined()[:, 0]).chunk(2, -1)
    (b_h, a_h), (b_c, a_c) = core.gates_from_h(h).chunk(2, -1), core.gates_from_c(c).chunk(2, -1)
    next_h = torch.tanh((1 - a_c.sigmoid()) * w_h + (1 - b_h.sigmoid()) * h)
    next_c = torch.tanh((1 - a_h.sigmoid()) * w_c + (1 - b_c.sigmoid()) * c)
    assert_close(core(inputs, state)[1], torch.cat([next_h, next_c], -1))


def test_episodic_recalls_the_final_cell_of_the_episode_with_the_nearest_cue():
    core = Episodic(SIZES)
    state, finals, recalls = torch.zeros(1, sum(core.widths)), [], []
    for cue in ([0.0, 0.0], [5.0, 5.0], [-9.0, 0.0], [4.0, 5.0], [0.0, 0.0], [0.0, 0.0]):
        inputs = random_input(torch.tensor([[True, False, False]]))._replace(cue=torch.tensor(cue).expand(1, 3, 2))
        state = core(inputs, state)[1]
        _, cell, recalled, *_ = state.split(core.widths, -1)
        finals.append(cell)
        recalls.append(recalled)
    assert_close(recalls, [torch.zeros(1, 4), finals[0], finals[0], finals[1], finals[0], finals[4]])


def test_a_core_reads_the_previous_action_and_reward_of_its_own_episode_only():
    batch = collector_for(A2C(core="lstm"), "CartPole-v1", 4, 80).rollout()
    expected = torch.cat([torch.eye(2)[batch["action"]], batch["next", "reward"].asinh()[..., None]], -1)
    assert batch["is_init"][:, 1:].any()
    assert_close(batch["next", "feedback"], expected)
    assert_close(batch["feedback"][:, 1:], expected[:, :-1] * ~batch["is_init"][:, 1:, None])
    assert not batch["feedback"][:, 0].any()


def test_distributions_match_torch():
    torch.manual_seed(0)
    logits, mean, log_std = torch.randn(3, 6, 5, dtype=torch.float64)
    pairs = [
        (Categorical(logits), [D.Categorical(logits=logits)]),
        (MultiCategorical(logits, (2, 3)), [D.Categorical(logits=some) for some in logits.split((2, 3), -1)]),
        (Gaussian(mean, log_std), [D.Normal(m, s.exp()) for m, s in zip(mean.T, log_std.T, strict=True)]),
    ]
    for ours, parts in pairs:
        action = ours.sample()
        columns = action.reshape(6, -1).T
        assert_close(ours.log_prob(action), sum(p.log_prob(a) for p, a in zip(parts, columns, strict=True)))
        assert_close(ours.entropy(), sum(p.entropy() for p in parts))
    action, log_prob = Gaussian(mean, log_std / 3).sample_squashed()
    squashed = D.TransformedDistribution(D.Normal(mean, (log_std / 3).exp()), D.TanhTransform())
    assert_close(log_prob, squashed.log_prob(action).sum(-1))


def test_samples_follow_the_masked_probabilities():
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.5, 0.1, 0.3]).log().expand(40_000, 4)
    distribution = Categorical(logits, torch.tensor([True, False, True, True]))
    shares = np.bincount(distribution.sample(), minlength=4) / 40_000
    assert shares[1] == 0
    assert shares == pytest.approx([0.2, 0, 0.2, 0.6], abs=0.01)
    assert distribution.entropy()[0].item() == pytest.approx(0.9503, abs=1e-4)
