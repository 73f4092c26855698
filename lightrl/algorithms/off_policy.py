"""The replay loop: store each rollout, then take the updates that are due on samples from the store."""

import copy
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl import checks
from lightrl.algorithms.agent import Agent
from lightrl.collect.source import Setup
from lightrl.errors import UsageError
from lightrl.networks.trunk import Percept
from lightrl.randomness import derive_seed
from lightrl.replay.buffer import Replay, SamplePlan
from lightrl.schedules import Linear, Rate, check_rate


class OffPolicy(Agent):
    """A subclass defines `learn`, and `set_exploration` if its policy's exploration changes over the run.

    Args:
        buffer_size: the frames that replay holds, shared equally among the environments.
        batch_size: frames in an update. With a core they come as `batch_size / sequence_length` sequences.
        warmup_frames: frames of uniformly random actions before the first update.
        updates_per_frame: updates for each frame after that.
        n_step: rewards summed before a target bootstraps.
        prioritized: draw samples in proportion to their error (Schaul et al. 2016).
        priority_exponent: how strongly; 0 is uniform.
        importance_exponent: how much of the resulting bias to correct; 1 is all of it.
        sequence_length: with a core, the steps that gradients flow through.
        burn_in: with a core, earlier steps replayed first to refresh the stored state (Kapturowski et al. 2019).
        **settings: those of `Agent`.
    """

    default_frames = 20_000
    default_num_envs = 1

    def __init__(
        self,
        *,
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        warmup_frames: int = 1000,
        updates_per_frame: float = 1.0,
        n_step: int = 1,
        prioritized: bool = False,
        priority_exponent: float = 0.6,
        importance_exponent: Rate = Linear(0.4, 1.0),  # noqa: B008 (it is never changed)
        sequence_length: int = 16,
        burn_in: int = 4,
        rollout_steps: int = 8,
        **settings: Any,
    ) -> None:
        super().__init__(rollout_steps=rollout_steps, **settings)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.buffer_size = checks.whole("buffer_size", buffer_size)
        if self.buffer_size < self.batch_size:
            raise UsageError(f"buffer_size ({self.buffer_size}) must be at least batch_size ({self.batch_size}).")
        self.warmup_frames = checks.whole("warmup_frames", warmup_frames, 0)
        self.updates_per_frame = checks.positive("updates_per_frame", updates_per_frame)
        self.prioritized = checks.flag("prioritized", prioritized)
        self.priority_exponent = checks.fraction("priority_exponent", priority_exponent)
        self.importance_exponent = check_rate("importance_exponent", importance_exponent, 1.0)
        sequences = checks.whole("sequence_length", sequence_length), checks.whole("burn_in", burn_in, 0)
        self.sample_plan = SamplePlan(self.gamma, checks.whole("n_step", n_step), *(sequences if self.core else ()))

    def begin_run(self, setup: Setup) -> str | None:
        if self.buffer_size < setup.num_envs * self.rollout_steps:
            rollout = f"{setup.num_envs} environments x {self.rollout_steps} rollout_steps"
            raise UsageError(f"buffer_size ({self.buffer_size}) cannot hold one rollout ({rollout}). Raise it.")
        exponent = self.priority_exponent if self.prioritized else None
        seed = derive_seed(setup.seed, "replay", self.clock.frames)
        self.replay = Replay(self.buffer_size, setup.num_envs, self.sample_plan, exponent, seed)
        self._frames_learned = self.clock.frames
        self.set_exploration()
        notice = super().begin_run(setup)
        if self.clock.budget <= self.warmup_frames:
            return f"The budget ends within warmup_frames ({self.warmup_frames:,}), so nothing will be learned."
        return notice

    def update(self, batch: TensorDict) -> None:
        self.replay.add(batch)
        self.track_rewards(batch)
        self.track_observations(batch)
        samples = max(self.batch_size // self.sample_plan.sequence_length, 1)
        for _ in range(self._updates_due(self.clock.frames) - self._updates_due(self._frames_learned)):
            sample = self.replay.sample(samples, self.now(self.importance_exponent))
            self.learn(self.transfer_batch_to_device(sample, self.device, 0))
        self._frames_learned = self.clock.frames
        self.set_exploration()

    def learn(self, batch: TensorDict) -> None:
        """One update on a sample; `Replay` lists its keys."""
        raise NotImplementedError

    def set_exploration(self) -> None:
        """Writes the present exploration settings into the policy's buffers, which travel with its weights."""

    def features(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """[B, L, _] features of the sample's steps, and without gradient those of the observations they lead to."""
        trunk = self.policy.trunk
        if not self.core:
            with torch.no_grad():
                next_features = trunk.unroll(Percept.of(batch["next"]), torch.empty(0))
            return trunk.unroll(Percept.of(batch), torch.empty(0)), next_features
        state = batch["state"]
        if (before := batch.get("burn_in", None)) is not None:
            with torch.no_grad():
                state = trunk(Percept.of(before), before["state"])[1].where(before["held"], state)
        window, index = trunk.unroll(Percept.of(batch["window"]), state), batch["next", "index"]
        return window[:, : index.shape[1]], window.detach().take_along_dim(index.unsqueeze(-1), 1)

    def prioritize(self, batch: TensorDict, error: Tensor) -> None:
        """Takes the [B, L] absolute errors of a sample's steps."""
        if self.prioritized:
            real = batch["weight"] > 0
            self.replay.prioritize(batch["slot"], (error * real).sum(1) / real.sum(1).clamp(min=1))

    def bulk_state(self) -> dict[str, Any]:
        return self.replay.state_dict()

    def load_bulk_state(self, state: dict[str, Any]) -> None:
        self.replay.load_state_dict(state)

    def _updates_due(self, frames: int) -> int:
        return int(max(frames - self.warmup_frames, 0) * self.updates_per_frame)


def lagged_copy(module: nn.Module) -> Any:
    return copy.deepcopy(module).requires_grad_(False)


@torch.no_grad()
def follow(lagged: nn.Module, online: nn.Module, tau: float) -> None:
    """Moves a lagged copy the share `tau` of the way to its original."""
    torch._foreach_lerp_(list(lagged.parameters()), list(online.parameters()), tau)
