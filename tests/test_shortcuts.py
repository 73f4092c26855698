"""Each faster route must give what the plain one does."""

import copy

import gymnasium as gym
import lightning
import numpy as np
import pytest
import torch
from helpers import built, collector_for, same_weights, small
from tensordict import TensorDict
from torch import nn
from torch.optim import Adam
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightrl import Env
from lightrl.algorithms import DQN, DRQN, IMPALA, PPO
from lightrl.envs.batched import EnvList
from lightrl.fast import onednn, switch
from lightrl.fast.batches import split_batch
from lightrl.fast.classic import fastest_form
from lightrl.fast.networks import with_fast_paths
from lightrl.fast.numpy_policy import draw_categorical, draw_gaussian, numpy_policy_of
from lightrl.fast.updates import norm_on_host, step_on_host
from lightrl.networks import Categorical, Gaussian, mlp
from lightrl.networks.modes import frozen
from lightrl.networks.values import QEnsemble
from lightrl.runtime import noise
from lightrl.runtime.seeding import fork_rng


@pytest.fixture(autouse=True)
def fast_paths():
    with switch.fast_paths(True), fork_rng(0):
        yield


@pytest.fixture
def through_onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn, "MKL_IS_SLOW", True)


def derivatives(network, x):
    """The output, its gradients, and those of a gradient penalty."""
    given = [x, *(each for each in network.parameters() if each.requires_grad)]
    with with_fast_paths(network):
        output, again = network(x).mul_(2), network(x)  # a caller may write to it
    first = torch.autograd.grad(output.square().mean(), given)
    (slope,) = torch.autograd.grad(again.square().sum(), x, create_graph=True)
    return [output, *first, *torch.autograd.grad(slope.square().mean(), given)]


def assert_close(ours, exact):
    for one, other in zip(ours, exact, strict=True):
        assert (one - other).abs().max() <= 2e-4 * other.abs().max()


@pytest.mark.usefixtures("through_onednn")
def test_large_layers_agree_with_double_precision_torch_to_the_second_derivative():
    torch.manual_seed(0)
    network, x = mlp(7, (200, 200), 3, "tanh", None), torch.randn(128, 2, 7, requires_grad=True)
    assert_close(derivatives(network, x), derivatives(copy.deepcopy(network).double(), x.double()))


@pytest.mark.usefixtures("through_onednn")
@pytest.mark.parametrize("first", [None, 1])
def test_large_critics_agree_with_the_batched_product(first):
    class Given(nn.Module):
        def __init__(self):
            super().__init__()
            self.critics = QEnsemble(2, 8, (200, 200), "relu")

        def forward(self, x):
            return self.critics(x[..., :5], x[..., 5:], first=first)

    torch.manual_seed(0)
    network, x = Given(), torch.randn(128, 1, 8, requires_grad=True)
    assert_close(derivatives(network, x), derivatives(copy.deepcopy(network).double(), x.double()))
    with frozen(network):
        assert_close(derivatives(network, x), derivatives(copy.deepcopy(network).double(), x.double()))


def test_a_hook_on_a_layer_is_called_in_acting_and_in_learning():
    algorithm, rows = built(small(PPO), "CartPole-v1"), []
    algorithm.policy.head[0].register_forward_hook(lambda _, given, output: rows.append(len(output)))
    with with_fast_paths(algorithm):
        algorithm.loss(collector_for(algorithm, "CartPole-v1", 3, 2).rollout())
    assert rows == [3, 3, 6]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (PPO, {}),
        (PPO, {"core": "lstm", "frame_stack": 2}),
        (DQN, {}),
        (DRQN, {}),
        (IMPALA, {"normalize_observations": True}),
    ],
)
def test_the_numpy_policy_computes_what_the_policy_does(method, settings):
    torch.manual_seed(0)
    collector = collector_for(small(method, **settings), "CartPole-v1", 6, 1)
    policy, actor = collector.policy, collector.actor
    policy.trunk.scaler.moments[0].update(0.01 * torch.randn(9, *actor.inputs.observation.shape[1:]) + 0.02)
    restarts = 0
    for _ in range(30):
        collector.rollout()
        restarts += actor.inputs.is_init.sum()
        noise.seed(step := int(restarts))
        action, extras, state = policy(actor.inputs.map(lambda array: torch.tensor(array[:, None])), actor.state, True)
        noise.seed(step)
        fast = numpy_policy_of(policy, actor.state)
        its_action, its_extras = fast.explore(actor.inputs)
        assert its_action.tolist() == action[:, 0].tolist() and extras.keys() == its_extras.keys()
        for name in extras:
            np.testing.assert_allclose(its_extras[name], extras[name][:, 0].detach(), atol=1e-5)
        np.testing.assert_allclose(fast.core, state["core"].detach(), atol=1e-5)
    assert restarts


def test_draws_on_arrays_follow_their_distributions():
    np.random.seed(0)
    logits, mask = torch.tensor([[0.5, 9.0, -1.0, 1.0]]).repeat(20_000, 1), torch.tensor([True, False, True, True])
    action, log_prob = draw_categorical(logits.numpy(), mask.expand_as(logits).numpy())
    truth = Categorical(logits, mask)
    np.testing.assert_allclose(np.bincount(action) / len(action), truth.log_probs[0].exp(), atol=0.01)
    np.testing.assert_allclose(log_prob, truth.log_prob(torch.tensor(action)), atol=1e-5)

    log_std = torch.tensor([-1.0, 0.0, 0.3, -2.0])
    action, log_prob = draw_gaussian(logits.numpy(), log_std.numpy())
    np.testing.assert_allclose(action.std(0), log_std.exp(), rtol=0.02)
    np.testing.assert_allclose(log_prob, Gaussian(logits, log_std).log_prob(torch.tensor(action)), atol=1e-3)


@pytest.mark.parametrize(
    "env",
    [
        Env("CartPole-v1", max_episode_steps=20),
        Env("Pendulum-v1", g=6.0),
        Env("lightrl/CartPoleNoVelocity-v0"),
        Env("lightrl/PendulumNoVelocity-v0", max_episode_steps=70),
    ],
    ids=str,
)
def test_classic_control_on_arrays_is_gymnasiums_to_the_bit(env):
    ours, theirs = fastest_form(env.make(5), env), EnvList([env.make_one() for _ in range(5)])
    assert type(ours) is not EnvList
    assert np.array_equal(ours.reset(3).values, theirs.reset(3).values)
    space = gym.vector.utils.batch_space(ours.spaces.action, 5)
    space.seed(0)
    for _ in range(1000):
        actions = space.sample()
        np.testing.assert_equal(ours.step(actions), theirs.step(actions))


def test_a_users_own_cartpole_is_stepped_as_it_is():
    for env in (Env(lambda: gym.make("CartPole-v1")), Env("CartPole-v1", sutton_barto_reward=True)):
        assert type(fastest_form(env.make(5), env)) is EnvList


@pytest.mark.parametrize("more", [{}, {"weight_decay": 0.5, "decoupled_weight_decay": True}, {"amsgrad": True}])
def test_adam_the_norm_and_the_pieces_equal_the_libraries_own(more):
    torch.manual_seed(0)
    networks = [network := nn.Linear(3, 2), copy.deepcopy(network)]
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, **more}
    optimizers = [Adam(network.parameters(), fused=True, **settings), Adam(networks[1].parameters(), **settings)]
    for step, x in enumerate(torch.randn(6, 4, 3)):
        for each, optimizer in zip(networks, optimizers, strict=True):
            each.zero_grad()
            each(x).square().sum().backward(inputs=list(each.parameters())[: 1 + step % 2])
            step_on_host(optimizer)
    assert_close(*(list(each.parameters()) for each in networks))
    gradients = [each.grad for each in network.parameters()]
    assert norm_on_host(gradients) == pytest.approx(nn.utils.get_total_norm(gradients).item())

    batch, order = TensorDict({"a": torch.randn(7, 2, 3), "next": {"b": torch.randn(7, 2)}}, [7, 2]), torch.randperm(7)
    for ours, theirs in zip(split_batch(batch, 3, order), batch[order].split(3), strict=True):
        assert ours.shape == ours["next"].shape == theirs.shape and (ours == theirs).all()


@pytest.mark.parametrize(
    "watch", [Adam.register_step_pre_hook, lambda _, hook: register_optimizer_step_post_hook(hook)]
)
def test_a_step_moves_once_and_calls_torchs_hooks(watch):
    weight, calls = nn.Parameter(torch.zeros(1)), []
    weight.grad, optimizer = torch.ones(1), Adam([weight], lr=1.0, fused=True)
    step_on_host(optimizer)
    with watch(optimizer, lambda *_: calls.append(None)):
        step_on_host(optimizer)
    step_on_host(optimizer)
    assert len(calls) == 1 and weight.item() == pytest.approx(-3)


@pytest.mark.parametrize("hook", ["on_before_backward", "on_after_backward", "on_before_optimizer_step"])
def test_a_lightning_hook_sees_every_step_and_changes_nothing(engine, hook):
    calls, plain, watched = [], small(PPO), small(PPO)
    watcher = type("Watcher", (lightning.Callback,), {hook: lambda *_: calls.append(hook)})
    engine(256).fit(plain, "CartPole-v1")
    engine(256, callbacks=[watcher()]).fit(watched, "CartPole-v1")
    assert len(calls) == watched.clock.updates == 8 and same_weights(plain, watched)
