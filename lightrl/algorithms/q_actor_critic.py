"""What DDPG, TD3 and SAC share: Q critics with target networks, and an actor that climbs them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightrl.algorithms.base import Loss
from lightrl.algorithms.off_policy import OffPolicy, soft_update, target_copy
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.functional import td_target
from lightrl.networks.layers import QEnsemble
from lightrl.optim.stepping import frozen
from lightrl.policies.heads import BoundedPolicy

CRITIC, ACTOR = 0, 1  # the optimisers


class QActorCritic(OffPolicy):
    """Actions run from -1 to 1 here, and are rescaled to the environment's bounds.

    The actor and the critics share the encoder and the core. Only the critics' loss trains those, and they have no
    target network (as in Yarats et al. 2022). Without either, the networks share nothing.

    Args:
        tau: the share by which target networks approach their originals at each move.
        **settings: those of `OffPolicy` and `Agent`.
    """

    policy: BoundedPolicy
    critic_count: ClassVar[int] = 2
    policy_delay = 1

    def __init__(self, *, tau: Rate = 0.005, hidden: Sequence[int] = (256, 256), **settings: Any) -> None:
        super().__init__(hidden=hidden, **settings)
        self.tau = check_rate("tau", tau, 1.0)

    @classmethod
    def unsupported_reason(cls, spaces: Spaces) -> str | None:
        if not spaces.actions.continuous:
            return f"needs continuous (Box) actions, and this environment's are {spaces.action}."
        if not spaces.actions.bounded:
            return (
                f"needs finite action bounds of a real size, and this environment's are {spaces.action}. Give its "
                "action_space the range that the task can use, such as Box(-1, 1)."
            )
        return None

    def build(self, spaces: Spaces) -> None:
        self.policy = self.make_policy(spaces)
        inputs = self.policy.trunk.size + spaces.actions.size
        self.critics = QEnsemble(self.critic_count, inputs, self.hidden, self.architecture.activation)
        self.target_critics: QEnsemble = target_copy(self.critics)

    def make_policy(self, spaces: Spaces) -> BoundedPolicy:
        raise NotImplementedError

    def actor_parameters(self) -> list[Tensor]:
        """Every other parameter, a subclass's own included, is trained by `loss`."""
        return list(self.policy.head.parameters())

    def configure_optimizers(self) -> list[Optimizer]:
        actor = self.actor_parameters()
        others = [p for p in self.parameters() if p.requires_grad and all(p is not own for own in actor)]
        return [self.make_optimizer(critic=others), self.make_optimizer(actor)]

    def learn(self, batch: TensorDict) -> None:
        loss = self.loss(batch)
        self.optimize(loss, batch, CRITIC, max_grad_norm=self.max_grad_norm)
        self.prioritize(batch, loss.outputs["error"])
        if self.clock.updates % self.policy_delay == 0:
            with frozen(self.critics):
                actor_loss = self.actor_loss(batch, loss.outputs["features"].detach())
            self.optimize(actor_loss, batch, ACTOR, max_grad_norm=self.max_grad_norm)
            self.update_targets(self.now(self.tau))

    def loss(self, batch: TensorDict) -> Loss:
        """The term `critic`, summed over critics. Outputs `features`, `q` ([critics, B, L]), `target` and `error`."""
        features, next_features = self.features(batch)
        with torch.no_grad():
            reward = self.scale_rewards(batch["next", "reward"])
            target = td_target(reward, batch["next", "discount"], self.next_value(next_features))
        q = self.critics(features, batch["action"])
        error = q - target
        self.record("q", q.detach()[0], batch["weight"])
        outputs = {"features": features, "q": q, "target": target, "error": error.detach().abs().mean(0)}
        return Loss({"critic": error.square().sum(0)}, outputs)

    def next_value(self, next_features: Tensor) -> Tensor:
        """[B, L], the value that targets bootstrap from."""
        raise NotImplementedError

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        raise NotImplementedError

    def update_targets(self, tau: float) -> None:
        soft_update(self.target_critics, self.critics, tau)

    def set_exploration(self) -> None:
        self.policy.warming_up.fill_(self.clock.frames < self.warmup_frames)
