"""V-trace against the paper's sum, IMPALA's loss against a slow reference, and the specification's worked numbers."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import Strict, Witness, built, collector_for, same_weights, small
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions
from torch.testing import assert_close

from lightrl import Convolutions, Env, Polynomial
from lightrl.algorithms import IMPALA
from lightrl.cli.parsing import parse_value
from lightrl.functional import vtrace
from lightrl.functional.returns import REWARD_CLIPS
from lightrl.networks.distributions import Categorical, Gaussian, MultiCategorical


def paper_vtrace(ratio, reward, terminated, done, value, next_value, gamma, rho_max, trace_max, trusted):
    """Equation 1 for one trajectory, term by term."""
    steps = len(reward)
    discount = [gamma * (not ended) for ended in terminated]
    targets = []
    for start in range(steps):
        total = value[start]
        for t in range(start, steps):
            if not trusted[t]:
                break
            delta = min(rho_max, ratio[t]) * (reward[t] + discount[t] * next_value[t] - value[t])
            total += gamma ** (t - start) * math.prod(min(trace_max, ratio[i]) for i in range(start, t)) * delta
            if done[t]:
                break
        targets.append(total)
    following = [next_value[t] if done[t] or t == steps - 1 else targets[t + 1] for t in range(steps)]
    gains = [reward[t] + discount[t] * following[t] - value[t] for t in range(steps)]
    return targets, [trusted[t] * min(rho_max, ratio[t]) * gains[t] for t in range(steps)]


def random_steps(seed, steps):
    rng = np.random.default_rng(seed)
    reward, value, next_value, log_ratio = rng.normal(size=(4, 3, steps)).astype(np.float32)
    terminated, truncated = rng.random((2, 3, steps)) < 0.15
    done = terminated | truncated
    next_value[:, :-1] = np.where(done[:, :-1], next_value[:, :-1], value[:, 1:])
    return log_ratio, reward, terminated, done, value, next_value, rng.random((3, steps)) < 0.9


@given(st.integers(0, 2**31), st.integers(1, 21), st.sampled_from([(1, 1), (2, 0.7), (0.5, 1.2)]), st.booleans())
def test_vtrace_equals_the_papers_sum(seed, steps, limits, masked):
    log_ratio, reward, terminated, done, value, next_value, trusted = random_steps(seed, steps)
    tensors = map(torch.tensor, (log_ratio, reward, np.float32(0.9) * ~terminated, value, next_value, done))
    ours = vtrace(*tensors, rho_max=limits[0], trace_max=limits[1], trusted=torch.tensor(trusted) if masked else None)
    for row in range(3):
        given_row = [each[row].tolist() for each in (np.exp(log_ratio), reward, terminated, done, value, next_value)]
        expected = paper_vtrace(*given_row, 0.9, *limits, trusted[row] | (not masked))
        assert_close([part[row] for part in ours], [torch.tensor(part).float() for part in expected], atol=1e-5, rtol=0)


@given(st.integers(0, 2**31), st.integers(1, 21))
def test_on_policy_vtrace_is_the_n_step_return(seed, steps):
    _, reward, terminated, done, value, next_value, _ = map(torch.tensor, random_steps(seed, steps))
    discount, returns = 0.9 * ~terminated, torch.zeros_like(reward)
    for t in reversed(range(steps)):
        onward = next_value[:, t] if t == steps - 1 else next_value[:, t].where(done[:, t], returns[:, t + 1])
        returns[:, t] = reward[:, t] + discount[:, t] * onward
    assert_close(vtrace(0 * reward, reward, discount, value, next_value, done)[0], returns, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("ends", "settings", "targets", "advantages"),
    [
        ([0, 0, 0], {}, [4.168, 3.52, 5.6], [3.168, 1.52, 2.6]),
        ([0, 0, 0], {"trace_max": 0.5}, [3.484, 3.52, 5.6], [3.168, 1.52, 2.6]),
        ([0, 1, 0], {}, [1.9, 1, 5.6], [0.9, -1, 2.6]),
        ([0, 0, 0], {"trusted": torch.tensor([[True, False, True]])}, [2.8, 2, 5.6], [1.8, 0, 2.6]),
    ],
)
def test_worked_examples(ends, settings, targets, advantages):
    ratio, reward, value, next_value = torch.tensor([[2, 0.5, 1], [1, 0, 2], [1, 2, 3], [2, 3, 4]]).split(1)
    done = torch.tensor([ends]).bool()
    result = vtrace(ratio.log(), reward, 0.9 * ~done, value, next_value, done, **settings)
    assert torch.cat(result)[:].tolist() == [pytest.approx(targets, abs=1e-5), pytest.approx(advantages, abs=1e-5)]


def test_kl_matches_torch_in_both_directions():
    policy, behaviour = (Categorical(torch.tensor(each).log()) for each in ([0.5, 0.5], [0.9, 0.1]))
    assert (policy.kl(behaviour).item(), behaviour.kl(policy).item()) == pytest.approx((0.510826, 0.368064), abs=1e-5)
    a, b, c, d = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))
    normals = distributions.Normal(a, b.exp()), distributions.Normal(c, d.exp())
    assert_close(Gaussian(a, b).kl(Gaussian(c, d)), distributions.kl_divergence(*normals).sum(-1))
    parts = [[distributions.Categorical(logits=each[:, part]) for each in (a, b)] for part in (slice(2), slice(2, 5))]
    expected = sum(distributions.kl_divergence(*pair) for pair in parts)
    assert_close(MultiCategorical(a, (2, 3)).kl(MultiCategorical(b, (2, 3))), expected)


def stale_batch(algorithm, env):
    """Played by earlier weights than the algorithm now has. The last two of its four rows count as replayed."""
    torch.manual_seed(0)
    built(algorithm, env).policy.recorded = ("behaviour", "state_value", "features")
    batch = collector_for(algorithm, env, 4, 30).rollout()
    batch["replayed"] = (torch.arange(4) >= 2)[:, None].expand(4, 30)
    for parameter in algorithm.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return batch


EVERYTHING = {"trust_region": 0.15, "policy_cloning_cost": 0.7, "value_cloning_cost": 0.3, "normalize_rewards": False}


def test_the_loss_and_its_gradient_equal_a_slow_reference_on_the_actions_taken():
    algorithm = small(IMPALA, gamma=0.9, rho_max=1.2, trace_max=0.8, value_cost=0.4, entropy_cost=0.1, **EVERYTHING)
    batch = stale_batch(algorithm, Env("CartPole-v1", max_episode_steps=17))
    after, expected, kept = batch["next"], 0, 0
    assert after["terminated"].any() and after["truncated"].any()
    for row in range(4):
        policy = distributions.Categorical(logits=algorithm.policy.head(batch["observation"][row]))
        behaviour = distributions.Categorical(logits=batch["behaviour"][row])
        value, next_value = (algorithm.critic(each["observation"][row])[:, 0] for each in (batch, after))
        log_prob = policy.log_prob(batch["action"][row])
        ratio = (log_prob - behaviour.log_prob(batch["action"][row])).exp()
        trusted = distributions.kl_divergence(policy, behaviour) < 0.15
        steps = (ratio, *(after[key][row] for key in ("reward", "terminated", "done")), value, next_value)
        target, advantage = torch.tensor(
            paper_vtrace(*(each.tolist() for each in steps), 0.9, 1.2, 0.8, trusted.tolist())
        )
        cloning = 0.7 * distributions.kl_divergence(behaviour, policy) + 0.3 * (value - batch["state_value"][row]) ** 2
        terms = -advantage * log_prob + trusted * (0.4 * (target - value) ** 2 + (row >= 2) * cloning)
        expected, kept = expected + (terms - 0.1 * policy.entropy()).sum() / 120, kept + trusted.sum()
    ours, parameters = algorithm.loss(batch).total(batch["weight"]), list(algorithm.parameters())
    assert 10 < kept < 110
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(expected, parameters))


@pytest.mark.parametrize("core", [None, "lstm", "episodic"])
@pytest.mark.parametrize("actions", [Discrete(3), MultiDiscrete([2, 3]), Box(-1, 1, (2,))])
def test_what_actors_record_is_what_the_learner_recomputes_on_any_device(core, actions):
    algorithm = small(IMPALA, core=core, feature_size=5, clip_rewards="soft_asymmetric", **EVERYTHING)
    env = Env(Strict, observation_space=Box(-1, 1, (3,)), action_space=actions)
    built(algorithm, env).policy.recorded = ("behaviour", "state_value", "features")
    batch = collector_for(algorithm, env, 2, 9).rollout()
    batch["replayed"] = torch.ones(2, 9, dtype=torch.bool)
    loss = algorithm.loss(batch)
    assert_close(algorithm.present_features(batch), batch["features"])
    assert_close(loss.outputs["log_prob"], batch["action_log_prob"])
    assert max(loss.terms[name].abs().max() for name in ("policy_cloning", "value_cloning")) < 1e-6
    batch = batch.to("meta")
    assert algorithm.to("meta").loss(batch).total(batch["weight"]).is_meta


def test_reward_clips_the_learning_rate_and_the_originals_network():
    clipped = {name: clip(torch.tensor([-10, 0.5])).tolist() for name, clip in REWARD_CLIPS.items()}
    soft = pytest.approx([-1.5 * math.tanh(2), 5 * math.tanh(0.1)])
    assert clipped == {"sign": [-1, 1], "clamp": [-1, 0.5], "soft_asymmetric": soft}
    assert Polynomial(8e-4, 1e-5)(0.5) == parse_value("Polynomial(8e-4, 1e-5)")(0.5) == pytest.approx(2.075e-4)
    torso = Convolutions([(64, 3, 3), (64, 3, 2), (128, 3, 2)])(Box(0, 255, (4, 84, 84), np.uint8))
    assert torso[-2].in_features == 4608


def test_by_default_workers_run_ahead_and_the_lag_is_logged(engine):
    witness = Witness()
    summary = engine(4096, callbacks=[witness]).fit(IMPALA(), "CartPole-v1")
    assert summary["updates"] == 16 and 0 < witness.rows[-1]["stats/policy_lag"] < 8
    assert witness.rows[-1]["stats/rho"] < 1


def test_synchronous_workers_make_it_repeatable_and_compression_changes_nothing(engine):
    runs = [small(IMPALA, compress=compress) for compress in (False, True)]
    for algorithm in runs:
        engine(512, num_envs=4, asynchronous=False).fit(algorithm, "CartPole-v1")
    plain, compressed = (sum(map(len, algorithm.mixture.rings[0].records)) for algorithm in runs)
    assert same_weights(*runs) and compressed < plain
