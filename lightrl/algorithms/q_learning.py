"""What DQN and LESSON share: action values trained towards a target network's, and a novelty bonus if one is wanted."""

from typing import Unpack

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.algorithms.settings import OffPolicySettings
from lightrl.config import checks
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.exploration.novelty import Novelty
from lightrl.functional import greedy_value, huber_loss, td_target, value_loss, value_of
from lightrl.networks.layers import mlp
from lightrl.networks.trunk import PolicyInput, Trunk, checked
from lightrl.networks.values import Dueling, QNetwork
from lightrl.optim.loss import Loss
from lightrl.optim.optimizers import Optimization
from lightrl.optim.targets import soft_update, target_copy
from lightrl.policies.q import QPolicy

NOVELTY = 1  # the index of its optimiser


class QLearning(OffPolicy):
    """Action values trained towards a target network's. A subclass defines `make_policy`.

    The `hidden` layers follow the core.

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
    policy: QPolicy
    outputs_per_action = 1  # of the head
    novelty_lr: Rate | None = None  # a subclass that sets it gets `next.novelty` in its samples

    def __init__(
        self,
        *,
        double: bool = False,
        dueling: bool = False,
        huber: float | None = None,
        target_every: int = 50,
        tau: Rate = 1.0,
        reward_scale: float = 1.0,
        **settings: Unpack[OffPolicySettings],
    ) -> None:
        super().__init__(**settings)
        self.double_q = checks.flag("double", double)  # `double` is a method of torch's modules
        self.dueling = checks.flag("dueling", dueling)
        self.huber = None if huber is None else checks.positive("huber", huber)
        self.target_every = checks.whole("target_every", target_every)
        self.tau = check_rate("tau", tau, 1.0)
        self.reward_scale = checks.positive("reward_scale", reward_scale)

    def build(self, spaces: Spaces) -> None:
        network = self.make_q_network(spaces)
        self.policy = self.make_policy(spaces, network.trunk, network.head)
        self.target_network = target_copy(network)
        if self.novelty_lr is not None:
            self.novelty = Novelty(spaces, self.architecture)
            self.novelty.trunk.scaler = network.trunk.scaler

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

    def configure_optimizers(self) -> list[Optimizer]:
        """The values', and then that of any predictor of novelty."""
        predictor = [] if self.novelty_lr is None else list(self.novelty.predictor.parameters())
        others = [p for p in self.parameters() if p.requires_grad and all(p is not own for own in predictor)]
        optimizers = [self.make_optimizer(critic=others)]
        if predictor:
            optimizers.append(Optimization().make([{"params": predictor, "rate": "novelty_lr"}]))
        return optimizers

    def annotate(self, rollout: TensorDict) -> TensorDict:
        """Novelty is scored once, on arrival, and never refreshed."""
        if self.novelty_lr is None:
            return rollout
        return rollout.copy().set(("next", "novelty"), self.novelty.score(rollout))

    def learn(self, batch: TensorDict) -> None:
        super().learn(batch)
        if self.clock.updates % self.target_every == 0:
            self.update_targets(self.now(self.tau))

    def _descend(self, batch: TensorDict) -> Tensor | None:
        error = super()._descend(batch)
        if self.novelty_lr is not None:
            self.optimize(Loss({"rnd": self.novelty.error(PolicyInput.of(batch["next"]))}), batch, NOVELTY)
        return error

    def loss(self, batch: TensorDict) -> Loss:
        """The term `q`. Outputs `features`, `values` ([B, L, actions]), and the [B, L] `q`, `target` and `error`."""
        outputs = self.backup(batch, self.reward(batch), self.policy, self.target_network)
        self.record("q", outputs["q"], batch["weight"])
        return Loss({"q": self.td_loss(outputs["q"], outputs["target"])}, outputs)

    def reward(self, batch: TensorDict) -> Tensor:
        """[B, L], what the task's values are to predict."""
        return self.reward_scale * self.scale_rewards(batch["next", "reward"])

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """[B, L], the cost of each error."""
        return value_loss(q, target) if self.huber is None else huber_loss(q, target, delta=self.huber)

    def backup(
        self, batch: TensorDict, reward: Tensor, online: QPolicy | QNetwork, target_network: QNetwork, offset: int = 0
    ) -> dict[str, Tensor]:
        """The outputs of `loss` for any pair of networks, whose recurrent state starts at `offset` in the policy's."""
        features, next_features = self.online_features(batch, online.trunk, offset)
        with torch.no_grad():
            next_values = target_network.head(self.next_features(batch, target_network.trunk, offset))
            chooser = online.head(next_features) if self.double_q else next_values
            next_value = greedy_value(next_values, chooser, batch.get(("next", MASK_KEY), None))
            target = td_target(reward, batch["next", "discount"], next_value)
        values = online.head(features)
        q = value_of(values, batch["action"])
        return {"features": features, "values": values, "q": q, "target": target, "error": (q.detach() - target).abs()}

    def online_features(self, batch: TensorDict, trunk: Trunk, offset: int = 0) -> tuple[Tensor, Tensor | None]:
        """`features`, but without those of the next observations where only `double` would need them."""
        if self.double_q or self.core:
            return self.features(batch, trunk, offset)
        return trunk.unroll(PolicyInput.of(batch), torch.empty(0)), None

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target_network.trunk, self.policy.trunk), (self.target_network.head, self.policy.head)]

    def update_targets(self, tau: float) -> None:
        for target, online in self.target_pairs():
            soft_update(target, online, tau)

    @property
    def _works_on_rollouts(self) -> bool:
        return self.novelty_lr is not None or super()._works_on_rollouts

    def idle_settings(self) -> dict[str, str]:
        idle = {} if self.critic_lr is None else {"lr": "beside critic_lr, since all is critic"}
        if not any(isinstance(each, Dueling) for each in self.policy.head.modules()):
            idle["dueling"] = "with this head"
        return super().idle_settings() | idle
