"""The distributional methods, PQN, TQC, CrossQ and discrete SAC against references, and what any method can add."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, Counting, StopAt, Witness, built, collector_for, replayed, same_weights, small
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Categorical
from torchrl.modules import DistributionalQValueActor, ProbabilisticActor
from torchrl.objectives.value.functional import td_lambda_return_estimate

from lightrl import Env, UsageError, load_policy
from lightrl.algorithms import A3C, C51, DQN, IMPALA, PPO, PQN, QRDQN, SAC, TD3, TQC, CrossQ, Rainbow
from lightrl.algorithms.rainbow import NoisyLinear
from lightrl.envs import probes
from lightrl.experiments import export, record_episodes
from lightrl.exploration import RND, CorrelatedNoise, EpsilonZ
from lightrl.functional import categorical_projection, quantile_loss
from lightrl.networks import SimBa
from lightrl.networks.batch_renorm import BatchRenorm

pytestmark = pytest.mark.filterwarnings("ignore")
RAW = {"normalize_observations": False, "n_step": 1, "gamma": 0.9}
SHORT = Env("CartPole-v1", max_episode_steps=15)


def agree(found, expected, parameters, scale=1.0):
    parameters = list(parameters)
    assert_close(found, scale * expected, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(each, parameters) for each in (found, scale * expected)), atol=1e-4, rtol=1e-3)


class Function(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def for_torchrl(batch):
    after = {key: batch["next", key] for key in ("reward", "done", "terminated")}
    after["observation"] = batch["next", "observation"][:, 0]
    return TensorDict(
        {"observation": batch["observation"][:, 0], "action": batch["action"][:, 0], "next": after}, len(batch)
    )


def test_c51_is_torchrls():
    batch = replayed(agent := small(C51, **RAW, double=True, v_min=-3.0, v_max=7.0), SHORT, 64)
    agent.update_targets(1.0)
    head = agent.policy.head
    logits = Function(head, lambda own, x: own.distributions(x).transpose(-1, -2))
    actor = DistributionalQValueActor(logits, support=head.support, spec=Categorical(2), action_space="categorical")
    reference = objectives.DistributionalDQNLoss(actor, gamma=0.9, delay_value=True)
    agree(agent.loss(batch).total(batch["weight"]), reference(for_torchrl(batch))["loss"], head.parameters())


def test_a_projection_keeps_the_mass_and_within_the_support_the_mean():
    support, probs = torch.linspace(-2, 2, 5), torch.rand(50, 7).softmax(-1)
    returns = torch.cat([torch.rand(25, 7) * 4 - 2, torch.randint(-2, 3, (25, 7))])
    projected = categorical_projection(returns, probs, support)
    assert_close(projected.sum(-1), torch.ones(50))
    assert_close(projected @ support, (probs * returns).sum(-1))
    assert_close(categorical_projection(returns + 9, probs, support)[:, -1], torch.ones(50))


def pairwise(quantiles, targets, delta):
    """Dabney et al.'s equation 10, one quantile at a time."""
    losses = []
    for index, quantile in enumerate(quantiles.unbind(-1)):
        u, level = targets - quantile.unsqueeze(-1), (index + 0.5) / quantiles.shape[-1]
        size = u.abs() if delta is None else nn.functional.huber_loss(u, 0 * u.detach(), "none", delta) / delta
        losses.append(((level - (u < 0).float()).abs() * size).mean(-1))
    return torch.stack(losses, -1)


@pytest.mark.parametrize("huber", [None, 1.0, 0.3])
def test_qrdqn_is_the_papers(huber):
    batch = replayed(agent := small(QRDQN, **RAW, huber=huber, double=False), SHORT, 64)
    rows, after = torch.arange(64), batch["next"]
    ours = agent.policy.head.network(batch["observation"]).view(64, 2, 8)[rows, batch["action"][:, 0]]
    theirs = agent.target_network.head.network(after["observation"]).view(64, 2, 8)
    targets = after["reward"] + 0.9 * ~after["terminated"] * theirs[rows, theirs.mean(-1).argmax(-1)]
    agree(
        agent.loss(batch).total(batch["weight"]),
        pairwise(ours, targets, huber).sum(-1).mean(),
        agent.policy.parameters(),
    )


def test_the_quantile_loss_is_sb3_contribs():
    reference = pytest.importorskip("sb3_contrib.common.utils").quantile_huber_loss
    quantiles, targets = torch.randn(6, 2, 5, requires_grad=True), 2 * torch.randn(6, 1, 8)
    agree(
        quantile_loss(quantiles, targets).mean(), reference(quantiles, targets, sum_over_quantiles=False), [quantiles]
    )


def test_tqc_cuts_the_pool_and_its_actor_climbs_the_mean_of_all():
    batch = replayed(agent := small(TQC, **RAW), "Pendulum-v1", 16)
    s, after, alpha = batch["observation"], batch["next"], agent.log_temperature.exp().item()
    torch.manual_seed(1)
    action, log_prob = agent.policy.gaussian(after["observation"]).sample_squashed()
    pool = torch.cat(list(agent.target_critics(after["observation"], action)), -1).topk(12, largest=False).values
    targets = (after["reward"][..., None] + 0.9 * (pool - alpha * log_prob[..., None])).detach()
    action, log_prob = agent.policy.gaussian(s).sample_squashed()
    torch.manual_seed(1)
    found, actor = agent.loss(batch).total(batch["weight"]), agent.actor_loss(batch, s).terms["actor"].mean()
    agree(found, pairwise(agent.critics(s, batch["action"]), targets, 1.0).mean(), agent.critics.parameters())
    agree(actor, alpha * log_prob.mean() - agent.critics(s, action).mean(), agent.policy.parameters())


@pytest.mark.parametrize("warmup", [100, 1])
def test_batch_renormalisation_is_ioffes(warmup):
    ours, plain = BatchRenorm(3, momentum=0.5, warmup=warmup), nn.BatchNorm1d(3, 1e-3, affine=False)
    ours(1.5 * torch.randn(64, 3) + 1)
    before, x = copy.deepcopy(ours).eval(), torch.randn(64, 3, requires_grad=True)
    expected = plain(x)
    if warmup == 1:  # it then gives what the running moments would, with the batch's gradients
        ratio = ((x.var(0, False) + 1e-3) / (before.var + 1e-3)).sqrt().detach()
        expected = expected * ratio + (before(x) - expected * ratio).detach()
    agree(ours(x).pow(3).mean(), expected.pow(3).mean(), [x])
    assert_close(ours.mean, (before.mean + x.mean(0)).detach() / 2)


def test_crossq_normalises_a_step_and_the_next_together():
    batch = replayed(agent := small(CrossQ, **RAW), "Pendulum-v1", 16)
    after, alpha = batch["next"], agent.log_temperature.exp().item()
    torch.manual_seed(1)
    action, log_prob = copy.deepcopy(agent.policy).eval().gaussian(after["observation"]).sample_squashed()
    x = torch.cat(
        [torch.cat([batch["observation"], batch["action"]], -1), torch.cat([after["observation"], action], -1)]
    )[:, 0]
    values = []
    for critic in agent.critics:
        y = x.detach()
        for layer in critic:
            is_norm = isinstance(layer, BatchRenorm)
            y = (
                nn.functional.batch_norm(y, None, None, layer.weight, layer.bias, True, eps=1e-3)
                if is_norm
                else layer(y)
            )
        values.append(y)
    target = (after["reward"] + 0.9 * (torch.minimum(*values)[16:] - alpha * log_prob)).detach()
    torch.manual_seed(1)
    expected = sum((each[:16] - target).square().mean() for each in values)
    agree(agent.loss(batch).total(batch["weight"]), expected, agent.critics.parameters())
    agent.actor_loss(batch, batch["observation"])
    assert (agent.critics[0][0].batches, agent.policy.head[0].batches) == (1, 1) and not hasattr(
        agent, "target_critics"
    )


def test_discrete_sac_is_torchrls():
    class Separate(SAC):
        critic_count = 1

        def make_critic(self, features):
            return super().make_critic(features)

    batch = replayed(agent := Separate(**SMALL[SAC], **RAW, hidden=8, target_entropy=0.3), SHORT, 64)
    agent.update_targets(1.0)
    logits = TensorDictModule(agent.policy.head, ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=torch.distributions.Categorical)
    critic = TensorDictModule(agent.critics.critics[0], ["observation"], ["action_value"])
    alpha = agent.log_temperature.exp().item()
    reference = objectives.DiscreteSACLoss(
        actor,
        critic,
        action_space="categorical",
        num_actions=2,
        num_qvalue_nets=1,
        alpha_init=alpha,
        loss_function="l2",
        target_entropy=0.3,
    )
    reference.make_value_estimator(gamma=0.9)
    reference.qvalue_network_params.data.update_(TensorDict.from_module(critic).data.unsqueeze(0))
    reference.target_qvalue_network_params.data.update_(reference.qvalue_network_params.data)
    theirs, ours = reference(for_torchrl(batch)), agent.actor_loss(batch, batch["observation"]).terms
    assert_close(agent.loss(batch).total(batch["weight"]), theirs["loss_qvalue"])
    assert_close(ours["temperature"].mean(), theirs["loss_alpha"])
    agree(ours["actor"].mean(), theirs["loss_actor"], agent.policy.parameters())


def test_pqns_targets_are_torchrls_lambda_returns():
    agent = small(PQN, gamma=0.9, q_lambda=0.6, lr=0.0, normalize_observations=False, normalize_rewards=False)
    agent.learn(batch := collector_for(agent, SHORT, 4, 40).rollout())
    after = batch["next"]
    assert after["truncated"].any() and after["terminated"].any()
    columns = (
        agent.policy.head(after["observation"]).amax(-1).detach(),
        after["reward"],
        after["done"],
        after["terminated"],
    )
    assert_close(
        batch["value_target"], td_lambda_return_estimate(0.9, 0.6, *(each[..., None] for each in columns))[..., 0]
    )


def test_noisy_weights_are_factorised_and_only_explore():
    layer, x = NoisyLinear(nn.Linear(4, 3), 0.5), torch.randn(5, 4)
    torch.manual_seed(1)
    inward, outward = (lambda e: e.sign() * e.abs().sqrt())(torch.randn(7)).split([4, 3])
    weight, bias = layer.mean.weight + 0.25 * outward.outer(inward), layer.mean.bias + 0.25 * outward
    torch.manual_seed(1)
    assert_close(layer(x), x @ weight.T + bias)
    policy = built(Rainbow(), SHORT).policy.eval()
    actions = [{int(policy.act(np.zeros(4), greedy=greedy)) for _ in range(30)} for greedy in (False, True)]
    assert list(map(len, actions)) == [2, 1]


class TwoPeaks(gym.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, "f"), {}

    def step(self, action):
        return np.ones(1, "f"), 10.0 if self.np_random.random() < 0.25 else -2.0, True, False, {}


@pytest.mark.parametrize("method", [C51, QRDQN])
def test_the_defaults_recover_a_two_peaked_distribution(engine, method):
    engine(7000).fit(agent := method(), TwoPeaks)
    seen = record_episodes(agent, TwoPeaks, 1)
    if method is C51:
        for probs in seen["atom_probs"][0, 0]:
            near = [probs[abs(seen["atoms"][0, 0] - peak) < 6].sum() for peak in (-2, 10)]
            assert near == pytest.approx([0.75, 0.25], abs=0.06)
            assert probs @ seen["atoms"][0, 0] == pytest.approx(1, abs=0.7)
    else:
        for quantiles in seen["quantiles"][0, 0]:
            assert quantiles[:21] == pytest.approx(-2, abs=0.3) and quantiles[27:] == pytest.approx(10, abs=0.3)


def test_c51_says_when_returns_leave_its_atoms(engine):
    with pytest.warns(UserWarning, match="Returns reach beyond the atoms"):
        engine(1024).fit(small(C51), TwoPeaks)


@pytest.mark.parametrize("core", [None, "gru"])
def test_sac_learns_discrete_actions(engine, core):
    agent, probe = (
        small(SAC, lr=1e-2, updates_per_frame=0.25, tau=0.3, core=core, temperature=0.1),
        probes.RememberCue if core else probes.MatchCue,
    )
    assert (
        engine(2400 if core else 600, num_envs=8, eval_every=2400).fit(agent, probe)["evaluation"]["return_mean"] == 1
    )


@pytest.mark.parametrize(("env", "kind"), [("CartPole-v1", nn.Tanh), ("Pendulum-v1", nn.ReLU)])
def test_sacs_activation_follows_its_actions_and_stays_with_its_weights(engine, env, kind):
    (first := engine(16)).fit(small(SAC), env)
    engine(16, init_from=first.out).fit(later := small(DQN if kind is nn.Tanh else SAC), env)
    assert type(load_policy(first.out).head[1]) is type(later.policy.head[1]) is kind
    assert type(built(small(SAC, activation="elu"), env).policy.head[1]) is nn.ELU


@pytest.mark.parametrize("method", [SAC, Rainbow, QRDQN, PQN])
def test_masks_hold_and_the_export_agrees(engine, tmp_path, method):
    engine(160, num_envs=2, callbacks=[seen := Witness()]).fit(agent := small(method), "Taxi-v4")
    for batch in seen.rollouts:
        assert batch["action_mask"].gather(-1, batch["action"][..., None]).all()
    export(agent.policy, tmp_path / "policy.pt2")
    given = batch["observation"][0], batch["action_mask"][0]
    actions = agent.policy.act_batch(given[0].numpy(), action_mask=given[1].numpy())
    assert torch.export.load(tmp_path / "policy.pt2").module()(*given).tolist() == actions.tolist()


@pytest.mark.parametrize(
    ("method", "warmup"),
    [(PPO, {}), (TD3, {"warmup_frames": 10**4}), (SAC, {"warmup_frames": 0, "updates_per_frame": 1e-6})],
)
def test_correlated_noise_drifts_with_an_unchanged_spread(engine, method, warmup):
    def actions(**more):
        agent = small(method, lr=0.0, **warmup, **more)
        engine(4096, num_envs=16, callbacks=[seen := Witness()]).fit(
            agent, Env(Counting, lengths=(4,), continuous=True)
        )
        return torch.cat([batch["action"] for batch in seen.rollouts], 1).view(-1, 4).numpy()

    white, drifting = actions(), actions(exploration=CorrelatedNoise(0.8))
    assert drifting.std(0) == pytest.approx(white.std(0), rel=0.12)
    assert np.corrcoef(drifting[:, 1], drifting[:, 2])[0, 1] == pytest.approx(0.8, abs=0.06)
    assert abs(np.corrcoef(drifting[:-1, 3], drifting[1:, 0])[0, 1]) < 0.12  # an episode starts afresh


@pytest.mark.parametrize("method", [PPO, IMPALA, A3C, SAC, TD3, PQN])
def test_the_bonus_is_learned_from_and_all_resumes_exactly(engine, method):
    def fit(scale, **more):
        acting = {} if method is PQN else {"acting": "correlated_noise"}
        agent = small(method, exploration=RND(scale, lr=1e-2, **acting), encoder="simba")
        trainer = engine(192, num_envs=2, workers=0, log_every=32, **more)
        trainer.fit(agent, "CartPole-v1" if method is PQN else "Pendulum-v1", resume=more.get("out"))
        return agent, trainer.out

    whole, run = fit(1.0, callbacks=[seen := Witness()])
    assert same_weights(whole, fit(1.0, out=fit(1.0, callbacks=[StopAt(96)])[1])[0])
    assert not same_weights(whole.policy.head, fit(0.0)[0].policy.head) and same_weights(load_policy(run), whole.policy)
    assert seen.rows[-1]["loss/rnd"] > 0 and "novelty" not in seen.rollouts[0]["next"]
    predictor = set(whole.reward_pipeline.novelty.predictor.parameters())
    whole.updater.set_rates(whole, whole.updater.optimizers(whole)[-1])
    (group,) = [each for each in whole.updater.optimizers(whole)[-1].param_groups if predictor & set(each["params"])]
    assert group["lr"] == 1e-2 and set(group["params"]) == predictor


def test_a_strategy_for_other_actions_is_refused(engine):
    for make, message in [
        (lambda: DQN(exploration="correlated_noise"), "EpsilonZ repeats"),
        (lambda: SAC(exploration=EpsilonZ()), "for methods such as DQN"),
    ]:
        with pytest.raises(UsageError, match=message):
            make()
    with pytest.raises(UsageError, match="needs continuous actions"):
        engine(8).fit(PPO(exploration="correlated_noise"), "CartPole-v1")


def test_simba_standardises_and_is_stored(engine):
    (trainer := engine(96)).fit(agent := small(SAC, encoder=SimBa(16, blocks=2)), "Pendulum-v1")
    assert agent.policy.trunk.size == 16 and agent.policy.trunk.scaler.moments[0].count == 96
    assert same_weights(load_policy(trainer.out), agent.policy)


class Costly(probes.TimeLimited):
    def pay(self, direction):
        return -2.0 + self.time % 2


@pytest.mark.parametrize(
    ("center", "task", "value"), [(True, Costly, -160), (False, Costly, 0), (True, probes.TimeLimited, 0)]
)
def test_ppo_centres_its_values_at_once_unless_all_steps_pay_alike(engine, center, task, value):
    agent = small(PPO, center_values=center, normalize_rewards=False, normalize_observations=False, lr=1e-9)
    engine(64, num_envs=4).fit(agent, task)
    assert agent.critic(torch.ones(1)).item() == pytest.approx(value, abs=4)
