"""Learning which exploration strategy to use: Kim et al. (2023), https://arxiv.org/abs/2310.03342."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.dqn import QLearning
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.errors import UsageError
from lightrl.functional import greedy_value, td_target, value_loss, value_of
from lightrl.functional.options import end_probability, termination_loss, value_on_arrival
from lightrl.networks.layers import mlp
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.networks.values import QNetwork
from lightrl.optim.loss import Loss
from lightrl.optim.targets import target_copy
from lightrl.policies.q import OPTIONS, OptionPolicy, option_outputs


@has_settings
class LESSON(QLearning):
    """Q-learning whose data comes from an option-critic. Only the task's values act in evaluation.

    The options act from the first frame, so `warmup_frames` only delays learning.

    Args:
        options: any of "random" (anew each step), "repeat" (one random action throughout), "novelty" (greedy for
            novelty) and "greedy" (for the task).
        rnd_scale: the weight of novelty in the reward by which options are judged.
        novelty_scale: multiplies the novelty that the novelty option's values predict.
        novelty_lr: of the RND predictor that scores novelty.
        inverse_temperature: of the softmax over the options' values; 0 chooses among them evenly.
    """

    _without = ("exploration",)

    def loss(self, batch: TensorDict) -> Loss:
        """Adds the terms `novelty_q`, `option_value` and `termination`."""
        loss = super().loss(batch)
        loss.terms |= {"novelty_q": self.novelty_term(batch), **self.option_terms(batch)}
        return loss

    def novelty_term(self, batch: TensorDict) -> Tensor:
        """Q-learning on novelty alone. Its network's recurrent state follows the task network's."""
        online, target, offset = self.policy.novelty_q, self.target_novelty_q, self.policy.trunk.state_size
        features, next_features = self.features(batch, online.trunk, offset)
        with torch.no_grad():
            next_values = target.head(self.next_features(batch, target.trunk, offset))
            ranking = online.head(next_features) if self.double_q else next_values
            next_value = greedy_value(next_values, ranking, batch.get(("next", MASK_KEY), None))
            wanted = td_target(self.novelty_scale * batch["next", "novelty"], batch["next", "discount"], next_value)
        return self.td_loss(value_of(online.head(features), batch["action"]), wanted)

    def option_terms(self, batch: TensorDict) -> dict[str, Tensor]:
        online, target = self.policy.option_net, self.target_option_net
        now, after = PolicyInput.of(batch), PolicyInput.of(batch["next"])
        option, discount = batch["option"], batch["next", "discount"]
        with torch.no_grad():
            reward = self.reward(batch) + self.now(self.rnd_scale) * batch["next", "novelty"]
            arrival = value_on_arrival(option_outputs(target, after)[0], option_outputs(online, after)[1], option)
            target_values = option_outputs(target, now)[0]
            advantage = value_of(target_values, option) - target_values.amax(-1)
        values, end_logits = option_outputs(online, now)
        ends = value_of(end_logits, option).sigmoid()
        self.record("option_advantage", advantage, batch["weight"])
        return {
            "option_value": value_loss(value_of(values, option), td_target(reward, discount, arrival)) / 2,
            "termination": termination_loss(ends, advantage, discount > 0, batch["weight"] > 0),
        }

    options: Sequence[str] = setting(OPTIONS, checks.each, checks.one_of, OPTIONS, fixed=True)
    rnd_scale: Rate = setting(0.01, check_rate)
    novelty_scale: float = setting(10.0, checks.positive)
    novelty_lr: Rate = setting(1e-4, check_rate)
    inverse_temperature: float = setting(50.0, checks.number)

    def _set_up(self) -> None:
        self.policy: OptionPolicy
        self._novelty_lr = self.novelty_lr
        if not self.options or len(set(self.options)) < len(self.options):
            raise UsageError(f"options must name one or more of {', '.join(OPTIONS)}, each once.")

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> OptionPolicy:
        plan, novelty_q = self.architecture, self.make_q_network(spaces)
        memoryless = Trunk(spaces, replace(plan, core=None))
        option_net = QNetwork(memoryless, mlp(memoryless.size, plan.hidden, 2 * len(self.options), plan.activation))
        memoryless.scaler = novelty_q.trunk.scaler = trunk.scaler
        return OptionPolicy(
            spaces, QNetwork(trunk, head), novelty_q, option_net, self.options, self.inverse_temperature
        )

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        self.target_novelty_q: QNetwork = target_copy(self.policy.novelty_q)
        self.target_option_net: QNetwork = target_copy(self.policy.option_net)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        own = [(self.target_novelty_q, self.policy.novelty_q), (self.target_option_net, self.policy.option_net)]
        return [*super().target_pairs(), *own]

    def annotate(self, rollout: TensorDict) -> TensorDict:
        """Also logs each option's share of the steps, and its chance of ending after one."""
        with torch.no_grad():
            ends = end_probability(option_outputs(self.policy.option_net, PolicyInput.of(rollout["next"]))[1])
        for index, name in enumerate(self.options):
            active = (rollout["option"] == index).float()
            self.record(f"share/{name}", active, rollout["weight"])
            self.record(f"termination/{name}", ends[..., index], active * rollout["weight"])
        return rollout
