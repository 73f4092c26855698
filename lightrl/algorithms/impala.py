"""IMPALA: Espeholt et al. (2018), https://arxiv.org/abs/1802.01561, with the mixed replay of CLEAR and LASER."""

from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.on_policy import OnPolicy
from lightrl.aliases import StateDict
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate, schedules_in
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.errors import UsageError
from lightrl.functional import explained_variance, policy_gradient_loss, value_loss, vtrace
from lightrl.functional.returns import REWARD_CLIPS
from lightrl.networks.trunk import Trunk
from lightrl.optim.loss import Loss
from lightrl.policies.heads import RecordingPolicy
from lightrl.replay.trajectories.mixture import Mixture, check_shares
from lightrl.replay.trajectories.sampling import UniformReplay, as_buffers
from lightrl.runtime.devices import batch_to
from lightrl.runtime.seeding import derive_seed


@has_settings
class IMPALA(OnPolicy):
    """Workers act with slightly old weights, and V-trace corrects for it. `asynchronous=False` makes it repeatable.

    Args:
        batch_size: frames in an update, which come as `batch_size / rollout_steps` trajectories.
        rho_max: V-trace's limit on the probability ratio in each step's error and policy gradient.
        trace_max: its limit on the ratio by which errors pass to earlier steps.
        replay: a buffer from `lightrl.replay` or a list of them, each of which fills its share of every batch. The rest
            is fresh. "uniform", "attentive" or "elite" is one with its defaults.
        warmup_frames: what every buffer holds before the first update. None is a fifth of it, or ten batches if more.
        compress: keep replay LZ4-compressed, which suits images.
        feature_size: project the features that replay compares to this many, by a fixed random map.
        policy_cloning_cost: on replayed steps, the weight of KL(behaviour || policy) (CLEAR, Rolnick et al. 2019).
        value_cloning_cost: on those, the weight of the squared change in value since acting.
        trust_region: leave out steps whose KL(policy || behaviour) reaches this (LASER, Schmitt et al. 2020).
        clip_rewards: learn from the rewards' "sign", their "clamp" to -1..1, or their "soft_asymmetric" squashing.
        sum_losses: sum each step's loss over the batch, as the paper does, and not average it.
    """

    default_frames = 500_000
    default_num_envs = 32
    default_workers = 2
    default_asynchronous = True
    default_settings = {"lr": 1e-3, "activation": "tanh", "normalize_rewards": True}
    _without = ("gae_lambda", "value_lambda", "normalize_advantages")  # V-trace takes the place of GAE
    _instance_settings = ("replay",)

    def loss(self, batch: TensorDict) -> Loss:
        """Terms `policy`, `value`, `entropy`, `policy_cloning` and `value_cloning`. Outputs as in `OnPolicy`."""
        policy, outputs = self.evaluate_actions(batch)
        log_prob, value = outputs["log_prob"], outputs["value"]
        mask, weight = batch.get(MASK_KEY, None), batch["weight"]
        behaviour = self.policy.recorded_distribution(batch["behaviour"], mask) if "behaviour" in batch else None
        trusted = torch.ones_like(weight, dtype=torch.bool)
        if behaviour is not None and self.trust_region is not None:
            trusted = policy.kl(behaviour) < self.trust_region
            self.record("trusted", trusted, weight)
        target, advantage = self.targets(batch, log_prob - batch["action_log_prob"], value, trusted)
        batch["value_target"], batch["advantage"] = target, advantage
        terms = {
            "policy": self.policy_loss(batch, log_prob),
            "value": self.now(self.value_cost) * trusted * self.value_loss(batch, value),
        }
        if self.entropy_cost:
            terms["entropy"] = -self.now(self.entropy_cost) * outputs["entropy"]
        if self.policy_cloning_cost and behaviour is not None and self.replays:
            cost = self.now(self.policy_cloning_cost) * (trusted & batch["replayed"])
            terms["policy_cloning"] = cost * behaviour.kl(policy)
        if self.value_cloning_cost and "state_value" in batch and self.replays:
            cost = self.now(self.value_cloning_cost) * (trusted & batch["replayed"])
            terms["value_cloning"] = cost * value_loss(value, batch["state_value"])
        return Loss(terms, outputs)

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        return policy_gradient_loss(log_prob, batch["advantage"])

    @torch.no_grad()
    def targets(self, batch: TensorDict, log_ratio: Tensor, value: Tensor, trusted: Tensor) -> tuple[Tensor, Tensor]:
        """The [B, T] value targets and advantages."""
        after, weight = batch["next"], batch["weight"]
        steps = (
            self.scale_rewards(after["reward"]),
            self.gamma * ~after["terminated"],
            value,
            self.bootstrap_values(batch, value),
        )
        target, advantage = vtrace(
            log_ratio, *steps, after["done"], trusted=trusted, rho_max=self.rho_max, trace_max=self.trace_max
        )
        self.record("explained_variance", explained_variance(value, target, weight > 0))
        self.record("rho", log_ratio.exp().clamp(max=self.rho_max), weight)
        return target, advantage

    def update(self, batch: TensorDict) -> None:
        self.mixture.add(self.reward_pipeline.take_in(batch, self.gamma), self.present_features)
        for sample in self.mixture.batches(self.present_features):
            self.learn(self.reward_pipeline.finish(batch_to(sample, self.device), self._bonus))
        self.track_observations(batch)

    def learn(self, batch: TensorDict) -> None:
        if self.sum_losses:
            batch["weight"] = batch["weight"] * batch["weight"].count_nonzero()
        super().learn(batch)

    batch_size: int = setting(256, checks.whole)
    rho_max: float = setting(1.0, checks.positive)
    trace_max: float = setting(1.0, checks.number)
    replay: UniformReplay | str | Sequence[UniformReplay | str] = setting((), as_buffers, keep_as="replays")
    warmup_frames: int | None = setting(None, checks.whole, 0)
    compress: bool = setting(False, checks.flag)
    feature_size: int | None = setting(None, checks.whole)
    policy_cloning_cost: Rate = setting(0.0, check_rate)
    value_cloning_cost: Rate = setting(0.0, check_rate)
    trust_region: float | None = setting(None, checks.positive)
    clip_rewards: str | None = setting(None, checks.one_of, REWARD_CLIPS)
    sum_losses: bool = setting(False, checks.flag)

    def _set_up(self) -> None:
        self.policy: RecordingPolicy
        self.trajectories = max(self.batch_size // self.rollout_steps, 1)
        check_shares(self.replays, self.trajectories)
        if self.value_cloning_cost and self.privileged_keys:
            raise UsageError("value_cloning_cost needs actors to record values, and they lack the privileged_keys.")
        self.reward_pipeline.clip = None if self.clip_rewards is None else REWARD_CLIPS[self.clip_rewards]

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> RecordingPolicy:
        return RecordingPolicy(spaces, trunk, head, float(self.initial_std))

    def add_critic(self, critic: nn.Module) -> None:
        """It travels with the policy, for actors to record its values."""
        self.policy.critic = critic
        if self.feature_size is not None:
            self.policy.project_features(self.feature_size)

    @property
    def critic(self) -> nn.Module:  # type: ignore[override]
        return self.policy.critic

    def present_features(self, trajectories: TensorDict) -> Tensor:
        """What an actor with the present weights would record as `features`, on the CPU."""
        with self.policy.acting(), torch.inference_mode():
            features = self.features(batch_to(trajectories.exclude("next"), self.device))
            return self.policy.compared(features[..., : self.policy.trunk.size]).cpu()

    # What the Engine asks.

    def expected_updates(self, setup: Setup) -> float:
        return self.clock.budget / (self.rollout_steps * (self.mixture.fresh or self.trajectories))

    def begin_run(self, setup: Setup) -> list[str]:
        self.policy.recorded = tuple(name for name, needed in self._recordable().items() if needed)
        self.mixture = Mixture(
            self.replays,
            trajectories=self.trajectories,
            steps=self.rollout_steps,
            warmup_frames=self.warmup_frames,
            compress=self.compress,
            seed=derive_seed(setup.seed, "replay", self.clock.frames),
            clock=self.clock,
        )
        self.architecture.require_memory(self.policy.spaces, self.batch_size)
        return super().begin_run(setup)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return batch if batch.device is None else batch_to(batch, self.device)  # the host's goes to the queue first

    def schedules(self) -> dict[str, Callable[[float], float]]:
        rates = super().schedules()
        for number, buffer in enumerate(self.replays, 1):
            suffix = f"_{number}" if len(self.replays) > 1 else ""
            rates |= {name + suffix: rate for name, rate in schedules_in(buffer, buffer.settings).items()}
        return rates

    def unused_settings(self) -> dict[str, str]:
        idle = () if self.replays else ("policy_cloning_cost", "value_cloning_cost", "warmup_frames", "compress")
        compares = any(buffer.needs_features for buffer in self.replays)
        unused = {} if compares else {"feature_size": "unless replay compares features"}
        return super().unused_settings() | dict.fromkeys(idle, "without replay") | unused

    def saved_replay(self) -> "IMPALA":
        return self

    def take_part(self, number: int, *, whole: bool) -> tuple[StateDict, list[int]]:
        return self.mixture.take_part(number, whole=whole)

    def load_parts(self, parts: dict[int, StateDict]) -> None:
        """Actors go on recording what the stored trajectories hold."""
        self.mixture.load_parts(parts)
        if self.mixture.is_empty:
            return
        stored = tuple(name for name in self._recordable() if self.mixture.holds(name))
        if missing := [name for name in self.policy.recorded if name not in stored]:
            raise UsageError(
                f"These settings need actors' {missing[0]}, which this run never recorded. Start a new run."
            )
        self.policy.recorded = stored

    def _recordable(self) -> dict[str, object]:
        """What actors can record, and whether these settings need it."""
        return {
            "behaviour": self.trust_region or (self.replays and self.policy_cloning_cost),
            "state_value": self.replays and self.value_cloning_cost,
            "features": any(buffer.needs_features for buffer in self.replays),
        }
