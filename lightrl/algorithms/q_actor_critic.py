"""What DDPG, TD3 and SAC share: Q critics with target networks, and an actor that climbs them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.functional import td_target
from lightrl.networks.layers import mlp
from lightrl.networks.modes import frozen
from lightrl.networks.trunk import PolicyInput, Trunk, checked
from lightrl.networks.values import Critics, DiscreteCritics, QEnsemble
from lightrl.optim.loss import Loss
from lightrl.optim.targets import soft_update, target_copy
from lightrl.policies.base import Policy

CRITIC, ACTOR = 0, 1  # the optimisers


@has_settings
class QActorCritic(OffPolicy):
    """Q critics with target networks, and an actor that climbs them.

    A subclass defines `make_policy`, `next_value` and `actor_loss`. Actions run from -1 to 1 here, and are rescaled to
    the environment's bounds.

    The actor and the critics share the encoder and the core. Only the critics' loss trains those, and they have no
    target network (as in Yarats et al. 2022). Without either, the networks share nothing.

    Args:
        tau: the share by which target networks approach their originals at each move.
        privileged_keys: keys of a Dict observation that only critics see.
        action_bound: act from minus to plus this where the action space has no bounds. None is 1 for a simulator
            that gives tensors, and refuses such a space otherwise.
    """

    capabilities = Capabilities(actions="bounded")
    default_settings = {"hidden": (256, 256)}
    critic_count: ClassVar[int] = 2
    has_target_critics: ClassVar[bool] = True
    outputs_per_action: ClassVar[int] = 1  # of the head
    outputs_per_critic = 1
    policy_delay = 1

    tau: Rate = setting(0.005, check_rate, 1.0)
    privileged_keys: Sequence[str] = setting((), checks.names, fixed=True)
    action_bound: float | None = setting(None, checks.positive, fixed=True)

    def _as_read(self, spaces: Spaces, *, whole: bool = False) -> Spaces:
        bound = self.action_bound or (1.0 if spaces.on_device else None)
        return replace(super()._as_read(spaces, whole=whole), action_bound=bound)

    @property
    def _has_own_bounds(self) -> bool:
        return replace(self.policy.spaces, action_bound=None).actions.bounded

    def begin_run(self, setup: Setup) -> list[str]:
        is_assumed = self.action_bound is None and not self._has_own_bounds
        notice = "The action space has no bounds, so actions run from -1 to 1. action_bound changes that."
        return super().begin_run(setup) + ([notice] if is_assumed else [])

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | (
            {"action_bound": "on actions that have bounds"} if self._has_own_bounds else {}
        )

    def build(self, spaces: Spaces) -> None:
        trunk, actions = Trunk(spaces, self.architecture), spaces.actions.size
        is_discrete = not spaces.actions.continuous  # the critics then take no action, and give the values of all
        head = checked(self.make_head, trunk.size, actions if is_discrete else self.outputs_per_action * actions)
        head, features = self.add_privileged_trunk(spaces, trunk, head)
        self.policy: Any = self.make_policy(spaces, trunk, head)
        inputs, outputs = (features, actions) if is_discrete else (features + actions, self.outputs_per_critic)
        self.outputs_per_critic, count = outputs, self.critic_count
        self.critics: nn.Module
        if type(self).make_critic is QActorCritic.make_critic:  # the same networks, side by side in one product
            self.critics = QEnsemble(count, inputs, self.hidden, self.architecture.activation, outputs)
        else:
            self.critics = Critics(checked(self.make_critic, inputs, width=outputs) for _ in range(count))
        self.critics = DiscreteCritics(self.critics) if is_discrete else self.critics
        if self.has_target_critics:
            self.target_critics = target_copy(self.critics)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """The actor, from [B, T, features] to [B, T, outputs]."""
        return mlp(features, self.hidden, outputs, self.architecture.activation)

    def make_critic(self, features: int) -> nn.Module:
        """One of the critics, from [B, T, features], which end with any continuous action, to `outputs_per_critic`."""
        return mlp(features, self.hidden, self.outputs_per_critic, self.architecture.activation)

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> Policy:
        raise NotImplementedError

    def actor_parameters(self) -> list[Tensor]:
        """Every other parameter, a subclass's own included, is trained by `loss`."""
        return list(self.policy.head.parameters())

    def configure_optimizers(self) -> list[Optimizer]:
        """The critics', and then the actor's."""
        actor = self.actor_parameters()
        others = [p for p in self.parameters() if p.requires_grad and all(p is not own for own in actor)]
        return [self.make_optimizer(critic=others), self.make_optimizer(actor)]

    def learn(self, batch: TensorDict) -> None:
        is_actors_turn = (self.clock.updates + 1) % self.policy_delay == 0
        step = self._step_critics_and_actor if is_actors_turn else self._gradient_step
        self.prioritize(batch, self.run_update(step, batch))

    def _step_critics_and_actor(self, batch: TensorDict) -> Tensor | None:
        loss = self.loss(batch)
        self.optimize(loss, batch, CRITIC, max_grad_norm=self.max_grad_norm)
        with frozen(self.critics):
            actor_loss = self.actor_loss(batch, loss.outputs["features"].detach())
        self.optimize(actor_loss, batch, ACTOR, max_grad_norm=self.max_grad_norm)
        self.update_targets(self.now(self.tau))
        return loss.outputs.get("error")

    def loss(self, batch: TensorDict) -> Loss:
        """The term `critic`, summed over critics. Outputs `features`, `q` ([critics, B, L]), `target` and `error`."""
        features, next_features = self.features(batch)
        with torch.no_grad():
            reward = self.scale_rewards(batch["next", "reward"])
            target = td_target(reward, batch["next", "discount"], self.bootstrap(batch, next_features))
        q = self.critics(features, batch["action"])
        error = q - target
        self.record("q", q.detach()[0], batch["weight"])
        outputs = {"features": features, "q": q, "target": target, "error": error.detach().abs().mean(0)}
        return Loss({"critic": error.square().sum(0)}, outputs)

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        return {"value": self.critics(self.with_privileged(features, inputs), action).amin(0)}

    def bootstrap(self, batch: TensorDict, next_features: Tensor) -> Tensor:
        """`next_value`, for a subclass that needs the batch too."""
        return self.next_value(next_features)

    def next_value(self, next_features: Tensor) -> Tensor:
        """[B, L], the value that targets bootstrap from."""
        raise NotImplementedError

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        raise NotImplementedError

    def update_targets(self, tau: float) -> None:
        if self.has_target_critics:
            soft_update(self.target_critics, self.critics, tau)
