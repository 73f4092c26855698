"""The replay loop: store each rollout, then take the updates that are due on samples from the store."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.cycles import take_cycles
from lightrl.algorithms.gradient_method import GradientMethod
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.episodes import Episode
from lightrl.collect.rollouts import LocalRollouts
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.data.dataset import Dataset
from lightrl.distributed import collectives
from lightrl.envs import simulators
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.fast.batches import Minibatches, split_batch
from lightrl.networks.memory import require_batch_fits
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.optim.loss import Loss
from lightrl.policies.base import Policy
from lightrl.policies.q import QPolicy
from lightrl.replay.allocator import Allocator
from lightrl.replay.buffer import ReplayBuffer
from lightrl.replay.demonstrations import mixed_sample
from lightrl.replay.hindsight import Hindsight
from lightrl.replay.logged import LoggedReplay
from lightrl.replay.samplers import PrioritizedSampler, UniformSampler
from lightrl.replay.samples import SamplePlan
from lightrl.replay.storage import Key, Storage
from lightrl.replay.traced import TracedReplay
from lightrl.rewards.scalers import RewardRMS
from lightrl.runtime import devices, text
from lightrl.runtime.seeding import derive_seed

_SIZE_WORTH_SAYING = 10**8
_DRAWN_BYTES = 2**18  # of observations, at once: small samples share the cost of a draw


@has_settings
class OffPolicy(GradientMethod):
    """Learns from replay. A subclass defines `build`, which makes its `policy`, and `loss`.

    Args:
        buffer_size: the frames that replay holds, shared equally among the environments.
        batch_size: frames in an update. With a core they come as `batch_size / sequence_length` sequences.
        warmup_frames: frames before the first update, in which lightrl's own policies act at random.
        updates_per_frame: updates for each frame after that. Asynchronous workers wait for a slower learner, and it
            for them; with None neither waits, and the hardware decides the ratio.
        n_step: rewards summed before a target bootstraps.
        prioritized: draw samples in proportion to their error (Schaul et al. 2016).
        priority_exponent: how strongly; 0 is uniform.
        importance_exponent: how much of the resulting bias to correct; 1 is all of it.
        sequence_length: with a core, the steps that gradients flow through.
        burn_in: with a core, earlier steps replayed first to refresh the stored state (Kapturowski et al. 2019).
        replay_device: where replay is kept: "cpu", or a GPU such as "cuda:0". None is the CPU, but for a
            simulator on the learner's device.
        replay_folder: keep replay in files there instead of in memory. They vanish when the process ends.
        hindsight: give four samples in five a goal that their episode went on to achieve (Andrychowicz et al. 2017).
            The environment needs Gymnasium's three goal keys, and `compute_reward`.
        demonstrations: a data set, as "minari:ID" or the path of an .npz or HDF5 file. It is kept apart from replay.
        demonstration_share: of each batch that is drawn from it, on average (Ball et al. 2023).
    """

    default_frames = 20_000
    default_num_envs = 1
    summed_keys: ClassVar[Sequence[str | Key]] = ()  # under `next`, those that are summed over `n_step` as rewards are
    _is_asynchronous = False
    _traced_replay: TracedReplay | None = None

    buffer_size: int = setting(1_000_000, checks.whole)
    batch_size: int = setting(256, checks.whole)
    warmup_frames: int = setting(1000, checks.whole, 0)
    updates_per_frame: float | None = setting(1.0, checks.positive)
    n_step: int = setting(1, checks.whole, 1, checks.LONGEST_HISTORY)
    prioritized: bool = setting(False, checks.flag)
    priority_exponent: float = setting(0.6, checks.fraction)
    importance_exponent: Rate = setting(Linear(0.4, 1.0), check_rate, 1.0)
    sequence_length: int = setting(16, checks.whole, 1, checks.LONGEST_HISTORY)
    burn_in: int = setting(4, checks.whole, 0, checks.LONGEST_HISTORY)
    replay_device: str | None = setting(None, checks.device)
    replay_folder: str | os.PathLike[str] | None = setting(None, checks.path)
    hindsight: bool = setting(False, checks.flag, fixed=True, keep_as="_relabels")
    demonstrations: str | os.PathLike[str] | Dataset | None = setting(None, keep_as="_dataset")
    demonstration_share: Rate = setting(0.5, check_rate, 1.0)

    def _set_up(self) -> None:
        self._dataset: Dataset | None
        if not isinstance(self._dataset, Dataset | None):
            self._dataset = Dataset(self._dataset)
            if "demonstrations" in self._given:
                self._given["demonstrations"] = self._dataset.source
        self._hindsight = Hindsight() if self._relabels else None
        if self._relabels and self.core:
            raise UsageError(
                "hindsight cannot go with a core, whose stored states and rewards belong to the real goal. For a "
                "short memory, use frame_stack."
            )
        if self.buffer_size < self.batch_size and not self.capabilities.is_offline:
            raise UsageError(f"buffer_size ({self.buffer_size}) must be at least batch_size ({self.batch_size}).")
        if self.replay_folder is not None and self.replay_device not in (None, "cpu"):
            raise UsageError("Replay is either on a GPU or on disk. Set one of replay_device and replay_folder.")
        length, burn_in = (self.sequence_length, self.burn_in) if self.core else (1, 0)
        every = max(n for n in range(1, length + 1) if self.rollout_steps % n == 0)
        summed = ("reward", "novelty", *self.summed_keys)
        self.sample_plan = SamplePlan(self.gamma, self.n_step, length, burn_in, summed, every)
        self._was_trained = False
        self._unread_errors: list[tuple[Tensor, Tensor]] = []
        self._local_source: weakref.ref[LocalRollouts] | None = None

    def configure_optimizers(self) -> Any:
        """One, for every parameter that takes a gradient."""
        return self.make_optimizer(critic=[each for each in self.parameters() if each.requires_grad])

    def make_replay(self, storage: Storage) -> ReplayBuffer:
        """The replay buffer of a run. `storage` is an empty one, as the settings describe it."""
        sampler = PrioritizedSampler(self.priority_exponent) if self.prioritized else UniformSampler()
        return ReplayBuffer(storage, sampler, self.sample_plan)

    # Learning from a rollout.

    def update(self, batch: TensorDict) -> None:
        self._around_updates(self._measure, batch)
        if self._hindsight is not None:
            self._hindsight.study(batch, self._first_env_layers())
            self.track_observations(self._hindsight.with_goals_swapped(batch))  # so that both are scaled alike
        self._store(self.annotate(self.reward_pipeline.scored(batch)))
        samples = max(self.batch_size // self.replay.plan.sequence_length, 1)
        for updates in self._updates_due():
            for sample in self._draw(samples, updates):
                self.learn(sample)
        if self._unread_errors:
            self._pass_on_errors(*(torch.cat(each) for each in zip(*self._unread_errors, strict=True)))
            self._unread_errors.clear()
        if self._is_asynchronous and (frames := self.clock.frames - self.warmup_frames) > 0:
            self.record("samples_per_frame", self.clock.updates * samples * self.replay.plan.sequence_length / frames)
        self._frames_learned, self._was_trained = self.clock.frames, True
        self.set_exploration()

    def _measure(self, rollout: TensorDict) -> None:
        self.track_observations(rollout)
        self.reward_pipeline.track(rollout, self.gamma)

    def _store(self, rollout: TensorDict) -> None:
        graphs, traced = self.updater.graphs, self._traced_replay
        is_traced = traced is not None and traced.stands_for(self.replay)
        if is_traced and (graph := graphs.find(self._store_on_tensors, rollout, is_update=False)) is not None:
            graph.step()
            self.replay.storage.written += rollout.batch_size[1]
            return
        self.replay.add(rollout)
        if traced is None and graphs is not None and self._has_small_rollouts and self.device.type == "cpu":
            self._traced_replay = TracedReplay.of(self.replay)

    def _store_on_tensors(self, rollout: TensorDict) -> None:
        assert self._traced_replay is not None
        self._traced_replay.write(rollout)

    def _first_env_layers(self) -> list[Any]:
        source = self._local_source and self._local_source()
        return source.collector.envs.layers() if source and source.collector else []

    def annotate(self, rollout: TensorDict) -> TensorDict:
        """The rollout as replay is to store it. Keys that it adds reach the samples."""
        return rollout

    def learn(self, batch: TensorDict) -> None:
        """One update on a sample; `ReplayBuffer` lists its keys."""
        self.prioritize(batch, self.run_update(self._gradient_step, batch))

    def _gradient_step(self, batch: TensorDict) -> Tensor | None:
        loss = self.loss(batch)
        self.optimize(loss, batch, max_grad_norm=self.max_grad_norm)
        return loss.outputs.get("error")

    def loss(self, batch: TensorDict) -> Loss:
        """Its output `error`, of [B, L], is what a prioritised sampler goes by."""
        raise NotImplementedError

    def prioritize(self, batch: TensorDict, error: Tensor | None) -> None:
        """Takes the [B, L] errors of a sample's steps."""
        if not ("replay" in vars(self) and self.replay.sampler.uses_errors):
            return
        real = batch["weight"] > 0
        if error is None or error.shape != real.shape:
            raise UsageError(f"This sampler goes by errors. Give the Loss an output 'error' of {tuple(real.shape)}.")
        errors = (error.detach().abs() * real).sum(1) / real.sum(1).clamp(min=1)
        if errors.is_cpu:
            self._pass_on_errors(batch["slot"], errors)
        else:  # they are read together, once the rollout's updates are queued
            self._unread_errors.append((batch["slot"], errors))

    def _pass_on_errors(self, slots: Tensor, errors: Tensor) -> None:
        if self._dataset is None or (slots >= 0).any():  # a batch may be all demonstrations
            self.replay.prioritize(slots, errors)

    def set_exploration(self) -> None:
        """Writes the present exploration settings into the policy's buffers, which travel with its weights."""
        policy = self.policy
        if (warming_up := getattr(policy, "warming_up", None)) is not None:
            warming_up.fill_(self.clock.frames < self.warmup_frames and not self.starts_trained)
        if isinstance(policy, QPolicy):
            policy.progress.fill_(self._exploring_progress)

    def features(self, batch: TensorDict, trunk: Trunk | None = None, offset: int = 0) -> tuple[Tensor, Tensor]:
        """[B, L, _] features of the sample's steps, and without gradient those of the observations they lead to.

        Args:
            trunk: if not the policy's.
            offset: where its recurrent state begins within the policy's.
        """
        now, after = self._own_features(batch, trunk or self.policy.trunk, offset)
        if not self.privileged_keys:
            return now, after
        with torch.no_grad():
            after = self.with_privileged(after, batch["next"])
        return self.with_privileged(now, batch), after

    def _own_features(self, batch: TensorDict, trunk: Trunk, offset: int) -> tuple[Tensor, Tensor]:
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
    def next_features(self, batch: TensorDict, trunk: Trunk | None = None, offset: int = 0) -> Tensor:
        """The second of `features`, which costs less alone."""
        trunk = trunk or self.policy.trunk
        if trunk.core is None:
            return self.with_privileged(_memoryless_next(batch, trunk), batch["next"])
        return self.features(batch, trunk, offset)[1]

    def _updates_due(self) -> Iterator[int]:
        """In groups to draw together. Counters pace them, not clocks, so the ratio holds whichever side is slower."""
        if self.replay.drops_padding and not all(collectives.gather(len(self.replay))):  # a group has yet to act
            return
        if (ratio := self.updates_per_frame) is not None:
            done, due = (int(max(n - self.warmup_frames, 0) * ratio) for n in (self._frames_learned, self.clock.frames))
            most = self._updates_at_once if self.replay.draws_are_independent else 1
            yield from (min(most, due - start) for start in range(done, due, most))
        elif self.clock.frames > self.warmup_frames:
            yield 1
            while not self._source.is_ready():
                yield 1

    def _draws_in_graphs(self) -> bool:
        """Under a seal `learn` is lightrl's own, which only hands a sample on. It need then not be made yet."""
        traced, graphs = self._traced_replay, self.updater.graphs
        if traced is None or switch.state.seal is None or graphs.changed or graphs.refused:
            return False
        is_as_stored = self._dataset is None and self._rnd is None and self.reward_pipeline.clip is None
        return is_as_stored and traced.stands_for(self.replay) and self.replay.draws_are_independent

    def _draw(self, samples: int, updates: int) -> Sequence[TensorDict]:
        if self._draws_in_graphs():
            slots = self.replay.sampler.draw(samples * updates).reshape(updates, 1, samples)
            return [Minibatches(self._traced_replay, (rows,)) for rows in slots]
        exponent = self.now(self.importance_exponent)
        switch.break_seal()  # the sampler or a transform may be a user's
        if self._dataset is None:
            drawn = self.replay.sample(samples * updates, exponent)
        else:
            drawn = mixed_sample(
                self.replay, self._logged, self.now(self.demonstration_share), samples, updates, exponent
            )
        is_on_host = self.replay.storage.allocator.device.type == "cpu"
        drawn = devices.batch_to(drawn, self.device) if is_on_host else drawn.to(self.device)
        if self._hindsight is not None and isinstance(size := self.reward_pipeline.scaler, RewardRMS):
            # Until a real goal is reached, relabelled steps may be the only ones that pay.
            size.add(drawn["next", "reward"], (drawn["weight"] > 0) & (size.count == 0))
        drawn = self.reward_pipeline.finish(drawn, self._bonus)
        return split_batch(drawn, samples) if updates > 1 else [drawn]

    # What the Engine asks.

    def rollout_plan(self) -> RolloutPlan:
        every = self.sample_plan.state_every
        return RolloutPlan(self.rollout_steps, info_keys=self.info_keys, sequence_length=every, is_for_replay=True)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        if not self._works_on_rollouts:
            return batch if batch.device is None else devices.batch_to(batch, self.device)
        own = batch.clone() if batch.is_locked else batch  # a collector will overwrite that
        return devices.batch_to(own, self.device)

    @property
    def _works_on_rollouts(self) -> bool:
        """Otherwise a rollout is only stored, and a copy on the learner's device would come straight back."""
        names = "update", "annotate", "training_step"
        return any(getattr(type(self), name) is not getattr(OffPolicy, name) for name in names)

    def _steady_updates(self) -> int:
        """How many of the next updates are a `_gradient_step` and nothing else."""
        return 0

    def _take_cycles(self, source: Source, frames: float) -> list[Episode]:
        if not self._draws_in_graphs():
            return []
        episodes = take_cycles(self, source, frames, self._steady_updates())
        self._frames_learned = self.clock.frames
        return episodes

    def make_source(self, setup: Setup) -> Source:
        source = super().make_source(setup)
        if self.updates_per_frame is None:
            self._source = weakref.proxy(source)
        if self._hindsight is not None and isinstance(source, LocalRollouts):
            self._local_source = weakref.ref(source)
        return source

    def expected_updates(self, setup: Setup) -> float:
        return max(self.clock.budget - self.warmup_frames, 0) * (self.updates_per_frame or 0)

    def begin_run(self, setup: Setup) -> list[str]:
        self._refuse_misfit(setup)
        self._traced_replay = None
        place = devices.find_near(self.replay_device or "cpu", setup.learner_device)
        arrives_on_device = simulators.device_in_use() == setup.learner_device and setup.backend != "ray"
        if arrives_on_device and not (self.replay_device or self.replay_folder):
            place = setup.learner_device
        allocator = Allocator(place, None if self.replay_folder is None else Path(self.replay_folder))
        step_bytes, held = (
            _bytes_per_step(self.policy, self.sample_plan.state_every) + 32 * self.prioritized,
            min(self.buffer_size, self.clock.budget),
        )
        allocator.require(step_bytes * self.buffer_size, step_bytes * held)
        stacks = self.policy.trunk.history.depths.items()
        depths: dict[Key, int] = {("observation", name) if name else ("observation",): depth for name, depth in stacks}
        self.replay = self.make_replay(Storage(self.buffer_size, setup.num_envs, depths, allocator))
        if not isinstance(self.replay, ReplayBuffer):
            raise UsageError(f"make_replay must return a lightrl.replay.ReplayBuffer, got {self.replay!r}.")
        self.replay.seed(derive_seed(setup.seed, "replay", self.clock.frames))
        if self._hindsight is not None:
            ahead = 2 * setup.workers if setup.asynchronous else 0
            self._hindsight.connect(setup.env, self.policy, self.info_keys, setup.env_changes, ahead)
            self.replay.transforms.insert(
                0, partial(self._hindsight.relabel, plan=self.replay.plan, rng=self.replay.rng)
            )
        if self._dataset is not None:
            self._logged = LoggedReplay(self._dataset, self.policy, self.replay.plan, setup.env)
            if not self.clock.frames:
                self._logged.track_observations(self, np.arange(len(self._logged)))
            if not self.clock.frames and isinstance(size := self.reward_pipeline.scaler, RewardRMS):
                rewards = torch.from_numpy(self._logged.storage.read(("next", "reward"), np.arange(len(self._logged))))
                size.add(rewards, torch.tensor(True))
        sample_bytes = self.batch_size * self.architecture.observation_size(self.policy.spaces)
        self._updates_at_once = max(_DRAWN_BYTES // sample_bytes, 1)
        self._frames_learned, self._is_asynchronous = self.clock.frames, setup.asynchronous
        self.set_exploration()

        notices = super().begin_run(setup)
        if self._dataset is not None:
            notices.append(f"Batches also draw from the {len(self._logged):,} steps of {self._dataset}.")
            notices += self._logged.notices
        if step_bytes * held >= _SIZE_WORTH_SAYING:
            notices.append(
                f"Replay will grow to {text.size(step_bytes * held)} {allocator}, and so will its checkpoint."
            )
        if self._was_trained and not self.starts_trained and self.warmup_frames > self.clock.frames == 0:
            notices.append(
                f"These weights are trained, but the first {self.warmup_frames:,} frames are a warm-up with "
                "random actions. Set warmup_frames to 0 to act with the policy from the start."
            )
        if self.clock.budget <= self.warmup_frames:
            notices.append(
                f"The budget ends within warmup_frames ({self.warmup_frames:,}), so nothing will be learned."
            )
        return notices

    def _refuse_misfit(self, setup: Setup) -> None:
        if self.buffer_size < setup.num_envs * self.rollout_steps:
            rollout = f"{setup.num_envs} environments x {self.rollout_steps} rollout_steps"
            raise UsageError(f"buffer_size ({self.buffer_size}) cannot hold one rollout ({rollout}). Raise it.")
        if self.updates_per_frame is None and not setup.asynchronous:
            raise UsageError("updates_per_frame=None needs an Engine with asynchronous=True. Or give it a number.")
        if self.updates_per_frame is None and setup.learners > 1:
            raise UsageError("Several learners must take the same updates. Give updates_per_frame a number.")
        self.architecture.require_memory(self.policy.spaces, max(setup.num_envs * self.rollout_steps, self.batch_size))
        require_batch_fits(self, self.batch_size, setup.learner_device)

    def schedules(self) -> dict[str, Callable[[float], float]]:
        is_weighted = self.replay.sampler.uses_importance if "replay" in vars(self) else self.prioritized
        return {
            name: rate for name, rate in super().schedules().items() if is_weighted or name != "importance_exponent"
        }

    def unused_settings(self) -> dict[str, str]:
        idle, sampler = super().unused_settings(), self.replay.sampler
        reason = f"with a {type(sampler).__name__}" if self.prioritized else "without prioritized=True"
        if not isinstance(sampler, PrioritizedSampler):
            idle |= dict.fromkeys(("prioritized", "priority_exponent"), reason)
        if not sampler.uses_importance:
            idle["importance_exponent"] = reason
        if self._dataset is None:
            idle["demonstration_share"] = "without demonstrations"
        return idle | ({} if self.core else dict.fromkeys(("sequence_length", "burn_in"), "without a core"))

    def saved_replay(self) -> ReplayBuffer:
        return self.replay

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._was_trained = True


@torch.no_grad()
def _memoryless_next(batch: TensorDict, trunk: Trunk) -> Tensor:
    return trunk.unroll(PolicyInput.of(batch["next"]), torch.empty(0))


def _bytes_per_step(policy: Policy, steps_between_states: int = 1) -> int:
    """What replay holds of a step, but for the first frame of each episode and any keys of the user's."""
    history, actions = policy.trunk.history, policy.spaces.actions
    leaves = (history.leaves | policy.preprocessor.privileged.leaves).items()
    frames = sum(np.zeros(s.shape or (), s.dtype).nbytes // history.depths.get(name, 1) + 4 for name, s in leaves)
    action = 4 * actions.size if actions.continuous else 8 + 2 * actions.size * policy.spaces.masked
    state = policy.state_size // (steps_between_states if policy.trunk.has_large_state else 1)
    recurrent = 4 * (state + 2 * policy.trunk.feedback_size)
    return frames + recurrent + action + 32  # for the reward, the weight, flags and counts
