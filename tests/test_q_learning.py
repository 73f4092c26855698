"""DQN and its relatives: the maths, the networks, masks and targets."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import Counting, Strict, built, replayed, same_weights, small
from tensordict import TensorDict
from torch import nn, tensor
from torch.testing import assert_close
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from lightrl import Convolutions, Env, Recipe, UsageError, load_policy
from lightrl.algorithms import DDQN, DQN, DRQN, LESSON
from lightrl.envs.probes import RememberCue
from lightrl.functional import greedy_value, huber_loss, td_target
from lightrl.networks.trunk import PolicyInput
from lightrl.networks.values import Dueling


def test_targets_and_the_huber_loss_on_worked_examples():
    online, lagged, one = tensor([[[1.0, 3, 2]]]), tensor([[[5.0, 0.5, 4]]]), torch.ones(1, 1)
    assert td_target(one, 0.99 * one, greedy_value(lagged, online)).item() == pytest.approx(1.495)
    assert td_target(one, 0.99 * one, greedy_value(lagged, lagged)).item() == pytest.approx(5.95)
    assert greedy_value(lagged, online, tensor([[[True, False, True]]])).item() == 4
    assert greedy_value(lagged, lagged, tensor([[[False] * 3]])).item() == 5
    assert_close(huber_loss(tensor([[1.48, 2]]), tensor([[1.98, 5]]), delta=1), tensor([[0.125, 2.5]]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("huber", "distance"), [(None, "l2"), (1.0, "smooth_l1")])
@pytest.mark.parametrize("method", [DQN, DDQN])
def test_the_loss_and_its_gradient_equal_torchrls(method, huber, distance):
    algorithm = method(hidden=(8, 8), n_step=1, gamma=0.9, huber=huber)
    batch = replayed(algorithm, Env("CartPole-v1", max_episode_steps=15), 128)
    head = copy.deepcopy(algorithm.policy.head)
    theirs = DQNLoss(
        QValueActor(head, in_keys=["observation"], action_space="categorical"),
        action_space="categorical",
        loss_function=distance,
        double_dqn=method is DDQN,
    )
    theirs.make_value_estimator(gamma=0.9)
    for name, target in theirs.target_value_network_params.items(True, True):
        target.data.copy_(algorithm.target_network.head.get_parameter(".".join(name[-2:])))
    ended = batch["next", "discount"] == 0
    assert ended.any()
    after = {"observation": batch["next", "observation"][:, 0], "reward": batch["next", "reward"]}
    steps = {key: batch[key][:, 0] for key in ("observation", "action")}
    expected = theirs(TensorDict({**steps, "next": after | {"done": ended, "terminated": ended}}, [128]))["loss"]
    ours = algorithm.loss(batch).total(batch["weight"])
    assert_close(ours, expected)
    assert_close(
        torch.autograd.grad(ours, list(algorithm.policy.parameters())),
        torch.autograd.grad(expected, list(head.parameters())),
    )


def test_a_recurrent_target_comes_from_the_lagged_network_stepping_through_the_window():
    algorithm = DRQN(hidden=(8,), core_size=4, n_step=1, gamma=0.9, sequence_length=4, burn_in=0)
    batch = replayed(algorithm, "CartPole-v1", 6)
    target, state = algorithm.loss(batch).outputs["target"], batch["state"]
    for step in range(5):
        inputs = PolicyInput.of(batch["window"]).map(lambda leaf, step=step: leaf[:, step : step + 1])
        features, state = algorithm.target_network.trunk(inputs, state)
        if step:
            value, real = algorithm.target_network.head(features)[:, 0].amax(-1), batch["weight"][:, step - 1] > 0
            assert_close(target[real, step - 1], (1 + batch["next", "discount"][:, step - 1] * value)[real])


def test_dueling_values_average_to_the_state_value():
    head, features = Dueling(3, (5, 4), 6, "relu"), torch.randn(2, 7, 3)
    assert_close(head(features).mean(-1, keepdim=True), head.value(head.shared(features)))


@pytest.mark.parametrize(("tau", "every", "moved"), [(1.0, 2, [0, 1, 0, 1]), (0.25, 1, [0.25] * 4)])
def test_hard_and_soft_targets(tau, every, moved):
    algorithm = DQN(hidden=(4,), tau=tau, target_every=every)
    assert same_weights(built(algorithm, Counting).target_network.head, algorithm.policy.head)
    batch = replayed(algorithm, Counting, 8)
    for share in moved:
        before = algorithm.target_network.head[0].weight.clone()
        algorithm.learn(batch)
        assert_close(algorithm.target_network.head[0].weight, before.lerp(algorithm.policy.head[0].weight, share))


def test_the_atari_recipe_has_the_originals_network_and_schedules():
    algorithm = Recipe.load("atari_ddqn").algorithm
    built(algorithm, lambda: Strict(Box(0, 255, (1, 84, 84), np.uint8), Discrete(18)))
    assert sum(parameter.numel() for parameter in algorithm.policy.parameters()) == 1_693_362
    assert [algorithm.lr(n / 5e7) for n in (0, 7.5e6, 2e7)] == pytest.approx([6.25e-5, 4.166667e-5, 2.083333e-5])
    ranks = np.arange(128)
    shares = (algorithm.exploration.exploring_share((t + 15e4) / 5e7) for t in (0, 25e4, 5e5))
    start, middle, end = (algorithm.exploration.epsilons(ranks, 128, share) for share in shares)
    assert [start[0], start[127], middle[127]] == pytest.approx([0.01, 0.80375, 0.797879])
    assert end[-5:] == pytest.approx([0.01, 0.01, 0.21, 0.41, 0.61])


class Forbidden(gym.Env):
    """Two steps that pay 1, and a changing action that raises."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def show(self):
        self.mask = np.array([False, *(np.arange(3) != self.np_random.integers(3))])
        return np.float32([self.time / 2]), {"action_mask": self.mask & (self.time < 2)}

    def step(self, action):
        assert self.mask[action - 1]
        self.time += 1
        observation, info = self.show()
        return observation, 1.0, self.time == 2, False, info


@pytest.mark.parametrize(
    "algorithm",
    [small(DQN, exploration=name) for name in ("epsilon_greedy", "vector_epsilon", "epsilon_z", "rnd")]
    + [small(DRQN), small(LESSON)],
)
def test_masks_hold_in_collection_evaluation_and_a_loaded_policy(engine, algorithm):
    trainer = engine(256, eval_every=128)
    assert trainer.fit(algorithm, Forbidden)["evaluation"]["return_mean"] == 2
    policy = load_policy(trainer.out)
    for greedy in (True, False) * 10:
        assert policy.act([0.0], 0, action_mask=[0, 0, 1, 0], greedy=greedy) == 3


@pytest.mark.parametrize("method", [DQN, DDQN])
def test_a_target_ignores_the_value_of_a_forbidden_action(method):
    algorithm = method(hidden=(4,), n_step=1)
    batch = replayed(algorithm, Forbidden, 32)
    before = algorithm.loss(batch).outputs["target"]
    for network in (algorithm.policy, algorithm.target_network):
        network.head[-1].bias.data[0] = 1e3
    assert_close(algorithm.loss(batch).outputs["target"], before)


def test_without_a_core_a_cue_is_forgotten(engine):
    trainer, algorithm = engine(1400), small(DQN)
    trainer.fit(algorithm, RememberCue)
    assert abs(trainer.evaluate(algorithm, RememberCue, episodes=400)["return_mean"]) < 0.2


def test_convolutions_can_be_sized_and_are_stored_as_settings(engine):
    trainer, env = engine(80), Env(lambda: Strict(Box(0, 255, (12, 12, 3), np.uint8), Discrete(2)))
    trainer.fit(small(DQN, encoder=Convolutions([(4, 3, 3)], width=5), frame_stack=2), env)
    layers = [layer for layer in load_policy(trainer.out).trunk.encoder if isinstance(layer, nn.Conv2d | nn.Linear)]
    assert [tuple(layer.weight.shape) for layer in layers] == [(4, 6, 3, 3), (5, 64)]
    with pytest.raises(UsageError, match="too small for these layers"):
        built(DQN(encoder=Convolutions()), env)


@pytest.mark.parametrize("actions", [Box(-1, 1, (1,)), MultiDiscrete([2, 2])])
def test_other_actions_are_refused_with_the_methods_that_fit(actions):
    with pytest.raises(UsageError, match=r"DQN needs Discrete actions.*ppo"):
        built(DQN(), lambda: Strict(Discrete(2), actions))
