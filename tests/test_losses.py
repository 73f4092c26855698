"""Losses and their gradients against torchrl's objectives, on the same batch and the same weights."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from helpers import collector_for, replay_buffer
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import distributions as D
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal

from lightrl import Env
from lightrl.algorithms import A2C, A3C, DDPG, PPO, SAC, TD3, VPG

pytestmark = pytest.mark.filterwarnings("ignore")
RAW = {"normalize_observations": False, "normalize_rewards": False, "hidden": (8, 8), "gamma": 0.9}


def rollout_of(algorithm, env):
    torch.manual_seed(0)
    batch = collector_for(algorithm, env, 4, 40).rollout()
    assert batch["next", "truncated"].any()
    with torch.no_grad():  # so that ratios leave 1, and lagged networks differ from their originals
        for parameter in algorithm.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return batch


def in_torchrl_form(batch):
    after = {key: batch["next", key].unsqueeze(-1) for key in ("reward", "done", "terminated", "truncated")}
    after["observation"] = batch["next", "observation"]
    return TensorDict({**batch.select("observation", "action", "action_log_prob"), "next": after}, batch.batch_size)


def gradients(loss, parameters):
    return torch.autograd.grad(loss, list(parameters), retain_graph=True)


def module(function, inputs, outputs, *owned):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.owned = nn.ModuleList(owned)

        def forward(self, *tensors):
            return function(*self.owned, *tensors)

    return TensorDictModule(Wrapper(), inputs, outputs)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("method", [A2C, A3C, VPG, PPO])
def test_on_policy_losses(method, env):
    extra = {"value_clip": 0.05, "bounds_cost": 0} if method is PPO else {}
    ours = method(**RAW, normalize_advantages=False, value_lambda=None, gae_lambda=0.8, entropy_cost=0.03, **extra)
    batch = rollout_of(ours, Env(env, max_episode_steps=15))
    batch["action_log_prob"] += 0.2 * torch.randn(batch.shape)  # so that some ratios pass the clip
    policy = ours.policy
    if env == "CartPole-v1":
        assert batch["next", "terminated"].any()
        head, kind = TensorDictModule(policy.head, ["observation"], ["logits"]), D.Categorical
    else:
        normal = module(
            lambda p, x: (p.head(x), p.log_std.exp().expand(*x.shape[:-1], 1)),
            ["observation"],
            ["loc", "scale"],
            policy,
        )
        head, kind = normal, IndependentNormal
    actor = ProbabilisticActor(head, list(head.out_keys), distribution_class=kind, return_log_prob=True)
    critic = TensorDictModule(ours.critic, ["observation"], ["state_value"])
    common = {"entropy_coeff": 0.03, "critic_coeff": 0.5, "loss_critic_type": "l2", "functional": False}
    data = in_torchrl_form(batch)
    with torch.no_grad():
        objectives.value.GAE(gamma=0.9, lmbda=0.8, value_network=critic, deactivate_vmap=True)(data)
        ours.add_targets(batch, ours.critic(batch["observation"]).squeeze(-1))
    assert_close(batch["advantage"], data["advantage"].squeeze(-1), atol=1e-4, rtol=1e-4)
    if method is PPO:
        ours.critic[-1].bias.data += 0.1  # past the value clip
        theirs = objectives.ClipPPOLoss(actor, critic, clip_epsilon=0.2, clip_value=0.05, **common)(data)
        assert 0 < theirs["clip_fraction"] < 1
    else:
        theirs = objectives.A2CLoss(actor, critic, **common)(data)
        del batch["advantage"]
    loss = ours.loss(batch)
    for name, their_name in (("policy", "loss_objective"), ("value", "loss_critic"), ("entropy", "loss_entropy")):
        assert_close(loss.terms[name].mean(), theirs[their_name], atol=1e-5, rtol=1e-4)
    total = theirs["loss_objective"] + theirs["loss_critic"] + theirs["loss_entropy"]
    expected = gradients(total, ours.parameters())
    assert_close(gradients(loss.total(batch["weight"]), ours.parameters()), expected, atol=1e-4, rtol=1e-4)


class Acting(gym.Env):
    observation_space = Box(-1, 1, (1,))

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("actions", "settings", "slopes"),
    [
        (Box(0, 50, (3,)), {}, [1, 0, -2]),
        (Tuple([Box(0, 50, (2,)), Discrete(1)]), {}, [0, 0, -2]),  # the choice's logit comes first
        (Box(0, 50, (3,)), {"squash_mean": True}, [0, 0, 0]),
        (Box(-np.inf, np.inf, (3,)), {}, None),
        (Discrete(3), {}, None),
    ],
)
def test_ppo_pulls_back_only_a_mean_that_lies_beyond_its_bounds(actions, settings, slopes):
    ours = PPO(**RAW, bounds_cost=0.5, **settings)
    batch = collector_for(ours, Env(Acting, actions=actions), 2, 4).rollout()
    last = ours.policy.head[-1]
    last.weight.data.zero_()
    last.bias.data.copy_(torch.tensor([2.0, 0.9, -3.0]))
    terms = ours.loss(batch).terms
    assert ("bounds_cost" in ours.unused_settings()) == (not any(slopes or ()))
    if slopes is None:
        assert "bounds" not in terms
    else:
        assert terms["bounds"].mean().item() == pytest.approx(0.5 * sum(each**2 for each in slopes))
        assert gradients(terms["bounds"].mean(), [last.bias])[0].tolist() == pytest.approx(slopes)


@pytest.mark.parametrize(("count", "deviation"), [(1, 1.3), (8, 0.65)])
def test_ppo_starts_with_less_noise_in_each_of_more_actions(count, deviation):
    ours = PPO()
    collector_for(ours, Env(Acting, actions=Box(-1, 1, (count,))), 2, 4)
    assert ours.policy.log_std.exp().tolist() == pytest.approx([deviation] * count)


def critic_alone(ensemble, index):
    """One member of the ensemble as plain torch layers."""
    layers = []
    for layer in ensemble.layers:
        linear = nn.Linear(*layer.weight.shape[1:])
        linear.load_state_dict({"weight": layer.weight[index].T, "bias": layer.bias[index, 0]})
        layers += [linear, nn.ReLU()]
    joined = lambda net, observation, action: net(torch.cat([observation, action], -1))  # noqa: E731
    return module(joined, ["observation", "action"], ["state_action_value"], nn.Sequential(*layers[:-1]))


def stacked_parameters(critics):
    found = [TensorDict.from_module(critic).data for critic in critics]
    return torch.stack(found) if len(found) > 1 else found[0]


def in_layer_order(parameters):
    leaves = dict(parameters.items(True, True))
    return [leaves[key] for key in sorted(leaves, key=lambda key: (key[:-1], key[-1] == "bias"))]


@pytest.mark.parametrize("method", [DDPG, TD3, SAC])
def test_off_policy_losses(method, monkeypatch):
    ours = method(**RAW, n_step=1, **({"target_noise": 0.4} if method is TD3 else {}))
    rollout = rollout_of(ours, Env("Pendulum-v1", max_episode_steps=15))
    rollout["next", "terminated"] = rollout["next", "done"] & (torch.arange(4)[:, None] < 2)
    replay = replay_buffer(160, 4, ours.sample_plan)
    replay.add(rollout)
    batch, data = replay.gather(torch.arange(160).numpy()), in_torchrl_form(rollout).reshape(-1)
    noise = torch.randn(160)  # both sides draw this, in whatever order they sample
    monkeypatch.setattr(torch, "randn_like", lambda like: noise.view(like.shape))
    monkeypatch.setattr(torch, "randn", lambda shape, **_: noise.view(shape))
    monkeypatch.setattr(D.normal, "_standard_normal", lambda shape, **_: noise.view(shape))

    head, bounds = copy.deepcopy(ours.policy.head), Bounded(-1, 1, (1,))
    critics, lagged = (
        [critic_alone(each, i) for i in range(each.count)] for each in (ours.critics, ours.target_critics)
    )
    if method is SAC:
        split = lambda net, x: (net(x)[..., :1], net(x)[..., 1:].clamp(-20, 2).exp())  # noqa: E731
        normal = module(split, ["observation"], ["loc", "scale"], head)
        actor = ProbabilisticActor(normal, ["loc", "scale"], spec=bounds, distribution_class=TanhNormal)
        theirs = objectives.SACLoss(actor, critics, loss_function="l2", alpha_init=ours.log_temperature.exp().item())
    else:
        actor = TensorDictSequential(module(lambda net, x: net(x).tanh(), ["observation"], ["action"], head))
        if method is TD3:
            theirs = objectives.TD3Loss(actor, critics, action_spec=bounds, policy_noise=0.4, loss_function="l2")
        else:
            theirs = objectives.DDPGLoss(actor, critics[0], loss_function="l2", delay_actor=True)
        for target, source in zip(
            in_layer_order(theirs.target_actor_network_params), ours.target_head.parameters(), strict=True
        ):
            target.data.copy_(source)
    name = "value" if method is DDPG else "qvalue"
    getattr(theirs, f"target_{name}_network_params").data.update_(stacked_parameters(lagged))
    theirs.make_value_estimator(gamma=0.9)
    expected = theirs(data)

    critic_loss = ours.loss(batch)
    actor_terms = ours.actor_loss(batch, critic_loss.outputs["features"]).terms
    mine, other = critic_loss.total(batch["weight"]), expected[f"loss_{name}"]
    assert_close(mine, other)
    their_gradients = gradients(other, in_layer_order(getattr(theirs, f"{name}_network_params")))
    for gradient, their_gradient in zip(gradients(mine, ours.critics.parameters()), their_gradients, strict=True):
        assert_close(gradient.mT.flatten(), their_gradient.flatten(), atol=1e-4, rtol=1e-4)
    mine, other = actor_terms["actor"].mean(), expected["loss_actor"]
    assert_close(mine, other, atol=1e-4, rtol=1e-4)
    their_gradients = gradients(other, in_layer_order(theirs.actor_network_params))
    assert_close(gradients(mine, ours.policy.head.parameters()), their_gradients, atol=1e-4, rtol=1e-3)
    if method is SAC:
        mine, other = actor_terms["temperature"].mean(), expected["loss_alpha"]
        assert_close(
            gradients(mine, [ours.log_temperature]), gradients(other, [theirs.log_alpha]), atol=1e-4, rtol=1e-4
        )
