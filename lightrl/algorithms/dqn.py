"""Deep Q-learning: Mnih et al. (2015), https://doi.org/10.1038/nature14236, and its double and recurrent forms."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.config.serialization import Missing
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.exploration.strategies import EpsilonGreedy
from lightrl.functional import greedy_action, huber_loss, value_loss, value_of
from lightrl.functional.shapes import same_shape
from lightrl.networks.layers import mlp
from lightrl.networks.trunk import PolicyInput, Trunk, checked
from lightrl.networks.values import Dueling, QNetwork
from lightrl.optim.loss import Loss
from lightrl.optim.targets import soft_update, target_copy
from lightrl.policies.q import QPolicy

LONG_RETURNS: dict[str, Any] = {"n_step": 5, "exploration": EpsilonGreedy()}  # what DQN's relatives were tuned with


@has_settings
class QLearning(OffPolicy):
    """Moves Q(s, a) towards R + g max Q'(s', a'), where Q' is the target network.

    R sums `n_step` discounted rewards, and g is gamma to the power of their number, or 0 after a termination. Override
    `td_target` to change this. A batch has B sequences of L steps, where L is 1 without a recurrent `core`.
    The `hidden` layers follow the core. A subclass defines `make_policy`.

    Args:
        double: the online network picks the next action, and the target network values it.
        dueling: values are a state's value plus each action's advantage.
        huber: the error beyond which the loss grows linearly, or None for the squared error.
        target_every: updates between moves of the target network.
        tau: the share of the way that it moves: 1 is a copy, and a small one with `target_every=1` a soft target.
        reward_scale: multiplies the rewards that are learned from.
    """

    capabilities = Capabilities(actions="discrete")
    default_settings = {
        "lr": Linear(2e-3, 0.0, after=0.3),
        "hidden": (128, 128),
        "batch_size": 64,
        "updates_per_frame": 0.125,
        "n_step": 5,
    }
    default_frames = 60_000
    default_num_envs = 8
    outputs_per_action = 1  # of the head

    def loss(self, batch: TensorDict) -> Loss:
        """The term `q`. Outputs `features`, `values` ([B, L, actions]), and the [B, L] `q`, `target` and `error`."""
        features = self.online_features(batch)
        values = self.policy.head(features)
        q = value_of(values, batch["action"])
        with torch.no_grad():
            target = self.td_target(batch)
        same_shape(q=q, target=target)
        self.record("q", q, batch["weight"])
        error = (q.detach() - target).abs()
        outputs = {"features": features, "values": values, "q": q, "target": target, "error": error}
        return Loss({"q": self.td_loss(q, target)}, outputs)

    def td_target(self, batch: TensorDict) -> Tensor:
        """[B, L], what the values of the taken actions move towards."""
        next_values = self.next_values(batch, self.target_network)
        ranking = self.next_values(batch, self.policy) if self.double_q else next_values
        best = greedy_action(ranking, batch.get(("next", MASK_KEY), None))
        return self.reward(batch) + batch["next", "discount"] * value_of(next_values, best)

    def reward(self, batch: TensorDict) -> Tensor:
        """[B, L], R in the units that are learned."""
        return self.reward_scale * self.scale_rewards(batch["next", "reward"])

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """[B, L], the cost of each error."""
        return value_loss(q, target) if self.huber is None else huber_loss(q, target, delta=self.huber)

    def learn(self, batch: TensorDict) -> None:
        super().learn(batch)  # the loss, one gradient step, and new priorities
        if self.clock.updates % self.target_every == 0:
            self.update_targets(self.now(self.tau))

    def online_features(self, batch: TensorDict) -> Tensor:
        """[B, L, _]. With a core, the same pass gives the next features, which the batch keeps for `next_values`."""
        if not self.core:
            return self.policy.trunk.unroll(PolicyInput.of(batch), torch.empty(0))
        features, batch["next", "features"] = self.features(batch)
        return features

    def next_values(self, batch: TensorDict, network: QPolicy | QNetwork) -> Tensor:
        """[B, L, actions], what the `policy` or the `target_network` makes of the next observations."""
        features = batch.get(("next", "features"), None) if network is self.policy else None
        return network.head(self.next_features(batch, network.trunk) if features is None else features)

    double: bool = setting(False, checks.flag, keep_as="double_q")  # type: ignore[assignment]  # a module's method
    dueling: bool = setting(False, checks.flag)
    huber: float | None = setting(None, checks.positive)
    target_every: int = setting(50, checks.whole)
    tau: Rate = setting(1.0, check_rate, 1.0)
    reward_scale: float = setting(1.0, checks.positive)

    def build(self, spaces: Spaces) -> None:
        network = self.make_q_network(spaces)
        self.policy: QPolicy = self.make_policy(spaces, network.trunk, network.head)
        self.target_network = target_copy(network)

    def make_q_network(self, spaces: Spaces) -> QNetwork:
        trunk = Trunk(spaces, self.architecture)
        return QNetwork(trunk, checked(self.make_head, trunk.size, self.outputs_per_action * spaces.actions.size))

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From [B, T, features] to the [B, T, outputs] values of the actions."""
        if self.dueling:
            return Dueling(features, self.hidden, outputs, self.architecture.activation, self.outputs_per_action)
        return mlp(features, self.hidden, outputs, self.architecture.activation)

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> QPolicy:
        raise NotImplementedError

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target_network.trunk, self.policy.trunk), (self.target_network.head, self.policy.head)]

    def update_targets(self, tau: float) -> None:
        for target, online in self.target_pairs():
            soft_update(target, online, tau)

    def _steady_updates(self) -> int:
        before_targets_move = self.target_every - 1 - self.clock.updates % self.target_every
        return before_targets_move if isinstance(self.policy, QPolicy) else 0

    @property
    def _bonus(self) -> float | None:
        return None if self._rnd is None else self.now(self._rnd.scale) / self.reward_scale  # `reward` multiplies it

    def unused_settings(self) -> dict[str, str]:
        idle = {} if self.critic_lr is None else {"lr": "beside critic_lr, which sets the rate of every weight here"}
        if not any(isinstance(each, Dueling) for each in self.policy.head.modules()):
            idle["dueling"] = "with this head"
        return super().unused_settings() | idle


class DQN(QLearning):
    """Acts on its values by an exploration strategy, and learns them from replay.

    Args:
        exploration: a strategy from `lightrl.exploration`, or "epsilon_greedy", "vector_epsilon", "epsilon_z" or
            "rnd" for one with its defaults.
    """

    default_settings = {
        # Long returns over much random play would bias the values for as long as replay holds them.
        "exploration": EpsilonGreedy(Linear(1.0, 0.05, until=0.05)),
        "n_step": 2,
        "huber": 1.0,
        "batch_size": 128,
        "updates_per_frame": 0.25,
    }
    _acts_on_values = True
    exploration: Any

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> QPolicy:
        if isinstance(self.exploration, Missing):  # it may be an RND, whose networks the stored weights then hold
            self.exploration()  # raises, and names the missing code
        return QPolicy(spaces, trunk, head, self.exploration)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        return super().schedules() | ({} if self._explores_little else self.exploration.schedules())


class DDQN(DQN):
    """DQN with the double target: van Hasselt et al. (2016), https://arxiv.org/abs/1509.06461."""

    default_settings = {"double": True}


class DRQN(DQN):
    """DQN with a core: Hausknecht and Stone (2015), https://arxiv.org/abs/1507.06527."""

    default_settings = LONG_RETURNS | {"core": "lstm", "batch_size": 256, "updates_per_frame": 0.125}
