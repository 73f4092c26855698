"""The replay loop: store each rollout, then take the updates that are due on samples from the store."""

import copy
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl import _compat
from lightrl.algorithms.agent import Agent
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.optim.stepping import split_batch
from lightrl.replay.allocator import Allocator
from lightrl.replay.buffer import Replay, SamplePlan
from lightrl.replay.storage import Key
from lightrl.runtime import devices, text
from lightrl.runtime.seeding import derive_seed

__getattr__ = partial(_compat.old_name_in, __name__)
_SIZE_WORTH_SAYING = 10**8
_DRAWN_BYTES = 2**18  # of observations, at once: small samples share the cost of a draw


class OffPolicy(Agent):
    """A subclass defines `learn`, and `set_exploration` if its policy's exploration changes over the run.

    Args:
        buffer_size: the frames that replay holds, shared equally among the environments.
        batch_size: frames in an update. With a core they come as `batch_size / sequence_length` sequences.
        warmup_frames: frames of uniformly random actions before the first update.
        updates_per_frame: updates for each frame after that. Asynchronous workers wait for a slower learner, and it
            for them; with None neither waits, and the hardware decides the ratio.
        n_step: rewards summed before a target bootstraps.
        prioritized: draw samples in proportion to their error (Schaul et al. 2016).
        priority_exponent: how strongly; 0 is uniform.
        importance_exponent: how much of the resulting bias to correct; 1 is all of it.
        sequence_length: with a core, the steps that gradients flow through.
        burn_in: with a core, earlier steps replayed first to refresh the stored state (Kapturowski et al. 2019).
        replay_device: where replay keeps its observations: "cpu", or a GPU such as "cuda:0".
        replay_folder: keep replay in files there instead of in memory. They vanish when the process ends.
        **settings: those of `Agent`.
    """

    default_frames = 20_000
    default_num_envs = 1
    _was_trained = False

    def __init__(
        self,
        *,
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        warmup_frames: int = 1000,
        updates_per_frame: float | None = 1.0,
        n_step: int = 1,
        prioritized: bool = False,
        priority_exponent: float = 0.6,
        importance_exponent: Rate = Linear(0.4, 1.0),  # noqa: B008 (it is never changed)
        sequence_length: int = 16,
        burn_in: int = 4,
        replay_device: str = "cpu",
        replay_folder: str | os.PathLike[str] | None = None,
        rollout_steps: int = 8,
        **settings: Any,
    ) -> None:
        super().__init__(rollout_steps=rollout_steps, **settings)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.buffer_size = checks.whole("buffer_size", buffer_size)
        if self.buffer_size < self.batch_size:
            raise UsageError(f"buffer_size ({self.buffer_size}) must be at least batch_size ({self.batch_size}).")
        self.warmup_frames = checks.whole("warmup_frames", warmup_frames, 0)
        self.updates_per_frame = (
            None if updates_per_frame is None else checks.positive("updates_per_frame", updates_per_frame)
        )
        self.replay_device = checks.device("replay_device", replay_device)
        self.replay_folder = None if replay_folder is None else Path(str(replay_folder)).expanduser()
        if self.replay_folder is not None and self.replay_device != "cpu":
            raise UsageError("Replay is either on a GPU or on disk. Set one of replay_device and replay_folder.")
        self.prioritized = checks.flag("prioritized", prioritized)
        self.priority_exponent = checks.fraction("priority_exponent", priority_exponent)
        self.importance_exponent = check_rate("importance_exponent", importance_exponent, 1.0)
        most = checks.LONGEST_HISTORY
        sequences = checks.whole("sequence_length", sequence_length, 1, most), checks.whole("burn_in", burn_in, 0, most)
        self.sample_plan = SamplePlan(
            self.gamma, checks.whole("n_step", n_step, 1, most), *(sequences if self.core else ())
        )

    def begin_run(self, setup: Setup) -> list[str]:
        if self.buffer_size < setup.num_envs * self.rollout_steps:
            rollout = f"{setup.num_envs} environments x {self.rollout_steps} rollout_steps"
            raise UsageError(f"buffer_size ({self.buffer_size}) cannot hold one rollout ({rollout}). Raise it.")
        if self.updates_per_frame is None and not setup.asynchronous:
            raise UsageError("updates_per_frame=None needs an Engine with asynchronous=True. Or give it a number.")
        if self.updates_per_frame is None and setup.learners > 1:
            raise UsageError("Several learners must take the same updates. Give updates_per_frame a number.")
        allocator = Allocator(devices.find(self.replay_device), self.replay_folder)
        step_bytes = self._bytes_per_step()
        held = min(self.buffer_size, self.clock.budget)
        allocator.require(step_bytes * self.buffer_size, step_bytes * held)
        exponent = self.priority_exponent if self.prioritized else None
        seed = derive_seed(setup.seed, "replay", self.clock.frames)
        stacks = self.policy.trunk.history.depths.items()
        depths: dict[Key, int] = {("observation", name) if name else ("observation",): depth for name, depth in stacks}
        self.replay = Replay(self.buffer_size, setup.num_envs, self.sample_plan, exponent, seed, depths, allocator)
        self._frames_learned = self.clock.frames
        self.set_exploration()
        notices = super().begin_run(setup)
        if step_bytes * held >= _SIZE_WORTH_SAYING:
            notices.append(
                f"Replay will grow to {text.size(step_bytes * held)} {allocator}, and so will its checkpoint."
            )
        if self._was_trained and self.warmup_frames > self.clock.frames == 0:
            notices.append(
                f"These weights are trained, but the first {self.warmup_frames:,} frames are a warm-up with "
                "random actions. Set warmup_frames to 0 to act with the policy from the start."
            )
        if self.clock.budget <= self.warmup_frames:
            notices.append(
                f"The budget ends within warmup_frames ({self.warmup_frames:,}), so nothing will be learned."
            )
        return notices

    def make_source(self, setup: Setup) -> Source:
        source = super().make_source(setup)
        if self.updates_per_frame is None:
            self._source = weakref.proxy(source)
        return source

    def update(self, batch: TensorDict) -> None:
        self.track_rewards(batch)
        self.track_observations(batch)
        self.replay.add(self.annotate(batch))
        self.track_lag(batch)
        samples = max(self.batch_size // self.sample_plan.sequence_length, 1)
        for updates in self._updates_due():
            for sample in self._draw(samples, updates):
                self.learn(sample)
        if self._lagging and (frames := self.clock.frames - self.warmup_frames) > 0:
            self.record("samples_per_frame", self.clock.updates * samples * self.sample_plan.sequence_length / frames)
        self._frames_learned, self._was_trained = self.clock.frames, True
        self.set_exploration()

    def annotate(self, rollout: TensorDict) -> TensorDict:
        """The rollout as replay is to store it."""
        return rollout

    def learn(self, batch: TensorDict) -> None:
        """One update on a sample; `Replay` lists its keys."""
        raise NotImplementedError

    def set_exploration(self) -> None:
        """Writes the present exploration settings into the policy's buffers, which travel with its weights."""

    def features(self, batch: TensorDict, trunk: Trunk | None = None, offset: int = 0) -> tuple[Tensor, Tensor]:
        """[B, L, _] features of the sample's steps, and without gradient those of the observations they lead to.

        Args:
            trunk: if not the policy's.
            offset: where its recurrent state begins within the policy's.
        """
        trunk = trunk or self.policy.trunk
        if trunk.core is None:
            return trunk.unroll(PolicyInput.of(batch), torch.empty(0)), _memoryless_next(batch, trunk)
        own = slice(offset, offset + trunk.state_size)
        state = batch["state"][:, own]
        if (before := batch.get("burn_in", None)) is not None:
            with torch.no_grad():
                state = trunk(PolicyInput.of(before), before["state"][:, own])[1].where(before["held"], state)
        window, index = trunk.unroll(PolicyInput.of(batch["window"]), state), batch["next", "index"]
        return window[:, : index.shape[1]], window.detach().take_along_dim(index.unsqueeze(-1), 1)

    @torch.no_grad()
    def next_features(self, batch: TensorDict, trunk: Trunk, offset: int = 0) -> Tensor:
        """The second of `features`, which costs less alone."""
        return _memoryless_next(batch, trunk) if trunk.core is None else self.features(batch, trunk, offset)[1]

    def prioritize(self, batch: TensorDict, error: Tensor) -> None:
        """Takes the [B, L] absolute errors of a sample's steps."""
        if self.prioritized:
            real = batch["weight"] > 0
            self.replay.prioritize(batch["slot"], (error * real).sum(1) / real.sum(1).clamp(min=1))

    def schedules(self) -> dict[str, Callable[[float], float]]:
        idle = () if self.prioritized else ("importance_exponent",)
        return {name: rate for name, rate in super().schedules().items() if name not in idle}

    def idle_settings(self) -> dict[str, str]:
        idle = () if self.prioritized else ("priority_exponent", "importance_exponent")
        return super().idle_settings() | dict.fromkeys(idle, "without prioritized=True")

    def saved_replay(self) -> Replay:
        return self.replay

    def take_weights(self, spaces: Spaces, state_dict: dict[str, Any]) -> None:
        super().take_weights(spaces, state_dict)
        self._was_trained = True

    def _updates_due(self) -> Iterator[int]:
        """In groups to draw together. Counters pace them, not clocks, so the ratio holds whichever side is slower."""
        if (ratio := self.updates_per_frame) is not None:
            done, due = (int(max(n - self.warmup_frames, 0) * ratio) for n in (self._frames_learned, self.clock.frames))
            most = 1 if self.prioritized else max(_DRAWN_BYTES // (self.batch_size * self._least_step_bytes), 1)
            yield from (min(most, due - start) for start in range(done, due, most))
        elif self.clock.frames > self.warmup_frames:
            yield 1
            while not self._source.is_ready():
                yield 1

    def _draw(self, samples: int, updates: int) -> Sequence[TensorDict]:
        drawn = self.replay.sample(samples * updates, self.now(self.importance_exponent))
        drawn = self.to_learner(drawn) if self.replay.store.allocator.device.type == "cpu" else drawn.to(self.device)
        return split_batch(drawn, samples) if updates > 1 else [drawn]

    def _bytes_per_step(self) -> int:
        """What replay holds of a step, but for the first frame of each episode."""
        history, actions = self.policy.trunk.history, self.policy.spaces.actions
        leaves = history.leaves.items()
        frames = sum(np.zeros(s.shape or (), s.dtype).nbytes // history.depths.get(name, 1) + 4 for name, s in leaves)
        recurrent = 4 * (self.policy.state_size + 2 * self.policy.trunk.feedback_size) if self.core else 0
        action = 4 * actions.size if actions.continuous else 8 + 2 * actions.size * self.policy.spaces.masked
        return frames + recurrent + action + 10 + 32 * self.prioritized  # 10: reward, weight and two flags


@torch.no_grad()
def _memoryless_next(batch: TensorDict, trunk: Trunk) -> Tensor:
    return trunk.unroll(PolicyInput.of(batch["next"]), torch.empty(0))


def target_copy(module: nn.Module) -> Any:
    return copy.deepcopy(module).requires_grad_(False)


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Moves a target network the share `tau` of the way to its original (Polyak averaging). Buffers are copied."""
    parameters: list[Tensor] = list(target.parameters())
    if parameters:
        torch._foreach_lerp_(parameters, list(online.parameters()), tau)
    for buffer, original in zip(target.buffers(), online.buffers(), strict=True):
        buffer.copy_(original)
