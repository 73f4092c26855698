"""Turns a replay method into one that learns from a data set alone. A frame is one transition drawn from it."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.algorithms.problems import Problem
from lightrl.aliases import Results, StateDict
from lightrl.collect.examples import Draws
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.data.dataset import Dataset
from lightrl.data.environments import seen_as
from lightrl.envs.factory import Env, Task
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.errors import UsageError
from lightrl.fast.batches import split_batch
from lightrl.functional import weighted_mean
from lightrl.networks.modes import eval_mode
from lightrl.optim.metrics import MetricAccumulator
from lightrl.replay.logged import LoggedReplay
from lightrl.runtime import scopes
from lightrl.runtime.devices import batch_to
from lightrl.runtime.seeding import fork_rng

NOTHING_TO_COLLECT = dict.fromkeys(
    ("workers", "num_envs"), "{name} learns from a data set, and collects nothing. Leave out workers and num_envs."
)
_MOST_UPDATES_AT_ONCE, _DRAWN_BYTES, _MOST_SCORED = 16, 2**20, 2**14


class _LoggedData(Problem):
    def task(self, env: Any) -> Dataset | Env:
        if isinstance(env, Dataset):
            return env
        return Dataset(env) if Dataset.is_named_by(env) else Env.of(env)

    def infer_spaces(self, task: Dataset | Env, eval_task: Task | None = None) -> tuple[Spaces, int | None]:
        if not isinstance(task, Dataset):
            return super().infer_spaces(self.algorithm.as_logged(task))
        if task.log.are_spaces_guessed and self.algorithm.spaces is not None:
            return self.algorithm.spaces, None
        if task.log.are_spaces_guessed and isinstance(eval_task, Env):
            return super().infer_spaces(eval_task)[0], None
        return task.spaces, None

    def score(self, results: Results) -> float:
        return results["return_mean"] if "return_mean" in results else -results["action_error"]


class Offline(OffPolicy):
    """Learns from a data set. It is evaluated in an environment if there is one, and otherwise on held-out episodes."""

    capabilities = Capabilities("any", NOTHING_TO_COLLECT, is_offline=True)
    default_frames = 256 * 20_000
    default_settings = {"lr": 1e-3, "hidden": (256, 256), "normalize_observations": True, "burn_in": 16}
    _without: ClassVar[tuple[str, ...]] = (
        *("rollout_steps", "normalize_rewards", "buffer_size", "warmup_frames", "updates_per_frame", "info_keys"),
        *("prioritized", "priority_exponent", "importance_exponent", "replay_device", "replay_folder", "hindsight"),
        *("demonstrations", "demonstration_share", "exploration", "exploration_noise"),
    )
    _needs_rewards: ClassVar[bool] = True
    _eval_env: Env | None = None
    _is_scaled = False
    scale: Tensor
    _source_name: str | None = None

    def ensure_built(self, spaces: Spaces) -> None:
        self.reward_pipeline.scaler = None  # there are no rollouts to track, whatever the online method's default
        super().ensure_built(spaces)

    def _transform_rewards(self) -> None:
        """For a method with critics. They then learn from `scale * (reward + reward_shift)`, whatever the units."""
        self.register_buffer("scale", torch.tensor(self.reward_scale or 1.0))
        self._is_scaled = True

    def _reward_unit(self) -> float:
        """What rewards are divided by if `reward_scale` is None. It grows in proportion to them."""
        return float(np.sqrt(np.square(self._rewards, dtype=float).mean()))

    def scale_rewards(self, reward: Tensor) -> Tensor:
        return self.scale * reward if self._is_scaled else reward

    def update(self, batch: TensorDict) -> None:
        """Takes the samples of several updates."""
        for sample in split_batch(batch, self._samples):
            self.learn(sample)

    def episode_returns(self) -> np.ndarray:
        """Those of the data set's episodes."""
        return np.add.reduceat(self._rewards.astype(float), self._logged.starts)

    @property
    def _rewards(self) -> np.ndarray:
        return self._logged.storage.fields["next", "reward"][: len(self._logged)]

    def action_error(self, batch: TensorDict) -> Tensor:
        """[B, L]. Whether the greedy action differs from the logged one, or if continuous their squared error."""
        chosen, _ = self.policy.choose(self.features(batch)[0], batch.get(MASK_KEY, None), False)
        logged = batch["action"]
        error = (chosen - logged).square() if self.policy.spaces.actions.floats else (chosen != logged).float()
        return error.reshape(*batch["weight"].shape, -1).mean(-1)

    def evaluate(self, env: Dataset | Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
        if isinstance(env, Env):
            return super().evaluate(self.as_logged(env), episodes, seed, greedy=greedy, max_steps=max_steps)
        if isinstance(env.playable, Env):
            return super().evaluate(env.playable, episodes, seed, greedy=greedy, max_steps=max_steps)
        logged = self._logged if self._source_name == env.source else self._load(env)
        slots = _split(logged, env.held_out)[1]
        stride = len(slots) * self.sample_plan.sequence_length // _MOST_SCORED + 1
        with scopes.attribute(self, "_records", MetricAccumulator()), fork_rng(seed), eval_mode(self), torch.no_grad():
            sums = torch.stack(list(self._held_out_sums(logged, slots[::stride])))
        count, loss, error = sums.sum(0).tolist()
        return {"held_out_steps": len(slots), "loss": loss / count, "action_error": error / count}

    def _held_out_sums(self, logged: LoggedReplay, slots: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(slots), self._samples):
            batch = batch_to(logged.gather(slots[start : start + self._samples]), self.device)
            weight = batch["weight"]
            means = self.loss(batch).total(weight), weighted_mean(self.action_error(batch), weight)
            yield weight.sum() * torch.stack([torch.ones_like(means[0]), *means])

    def as_logged(self, env: Env) -> Env:
        """The environment, with only that part of its observation which the policy has learned from."""
        return env if self.spaces is None else seen_as(env, self.spaces)

    def _load(self, data: Dataset) -> LoggedReplay:
        logged = LoggedReplay(data, self.policy, self.sample_plan, self._eval_env, needs_rewards=self._needs_rewards)
        if self._is_scaled:
            logged.storage.fields["next", "reward"] += self.reward_shift  # here, so that a sum has it for each step
        return logged

    @property
    def _samples(self) -> int:
        return max(self.batch_size // self.sample_plan.sequence_length, 1)

    # What the Engine asks.

    @property
    def problem(self) -> Problem:
        return _LoggedData(self)

    def begin_run(self, setup: Setup) -> list[str]:
        if not isinstance(data := setup.env, Dataset):
            raise UsageError(
                f"{type(self).__name__} learns from a data set, and {data} is an environment. Give minari:ID, "
                "an HDF5 file, or an .npz file such as `lightrl record` writes."
            )
        self._require_memory()
        self._eval_env = setup.eval_env if isinstance(setup.eval_env, Env) else None
        self._logged, self._source_name = self._load(data), data.source
        self._require_episodes(data)
        notices = [*self._logged.notices, *self.architecture.notices(self.policy.spaces, is_atari=False)]
        self._slots = np.arange(len(self._logged), dtype=np.int32)
        if self._eval_env is None and isinstance(reason := data.playable, str):
            self._slots, held_out = _split(self._logged, data.held_out)
            notices.append(
                f"Evaluation is on {len(held_out):,} held-out steps, since {reason}. eval_env gives one to play."
            )
            if data.log.are_spaces_guessed:
                notices.append(f"The actions are taken to be {self.policy.spaces.action}, from their values.")
        elif self._eval_env is None and (named := data.log.env):
            role = "names for evaluation" if named.get("is_for_evaluation") else "was collected in"
            notices.append(f"Evaluation is in {named['id']}, which the data set {role}. eval_env gives another.")
        if not self.clock.frames:
            self._logged.track_observations(self, self._slots)
        if self._is_scaled and self.reward_scale is not None:
            self.scale.fill_(self.reward_scale)
        elif self._is_scaled and not self.clock.frames:
            self.scale.fill_(1 / (self._reward_unit() or 1))
            notices.append(f"Rewards are multiplied by {self.scale:.3g}, to suit their size. See reward_scale.")
        return notices + self._optimization.try_out()

    def _require_memory(self) -> None:
        plan = self.sample_plan
        frames = self._samples * (plan.sequence_length + plan.burn_in + (plan.n_step if self.core else 0))
        networks = 1 + getattr(self, "critic_count", 0)
        numbers = self.architecture.observation_size(self.policy.spaces) + networks * sum(self.hidden)
        numbers += self.policy.trunk.size + 8
        remedy = "Lower batch_size, sequence_length or burn_in." if self.core else "Lower batch_size."
        checks.fits_in_memory(f"A batch of {frames:,} steps", 12 * frames * numbers, remedy)  # with their gradients

    def _require_episodes(self, data: Dataset) -> None:
        """Refuses a log whose episodes may run into each other, if that could change what is learned."""
        if not data.log.lacks_timeouts or self._eval_env is not None or self.clock.frames:
            return
        looks_back = self.core or self.architecture.frame_stack > 1 or self.architecture.time_aware
        if (self._needs_rewards or looks_back) and len(self._logged.starts) < len(self._logged):
            raise UsageError(
                f"{data} has neither 'timeouts' nor 'next_observations', so nothing shows where an episode was cut. "
                "Give an eval_env with the same time limit, or set the data set's max_episode_steps, as in "
                "--set env.max_episode_steps=1000. If no episode was cut, any large number will do."
            )

    def make_source(self, setup: Setup) -> Source:
        logged, slots, returns = self._logged, self._slots, self.episode_returns()
        size = self.batch_size * self.architecture.observation_size(self.policy.spaces)
        at_once = min(max(_DRAWN_BYTES // size, 1), _MOST_UPDATES_AT_ONCE)
        about = f"{len(logged):,} steps in {len(returns):,} episodes"
        if setup.env.log.has_rewards:
            about += f" of mean return {returns.mean():.4g}"

        def draw(rngs: list[np.random.Generator]) -> TensorDict:
            places = np.concatenate([rng.integers(len(slots), size=self._samples) for rng in rngs])
            return logged.gather(slots[places].astype(np.int64))

        frames = self._samples * self.sample_plan.sequence_length
        return Draws(draw, frames, at_once, f"{about}; a frame is one step drawn from them", setup)

    def expected_updates(self, setup: Setup) -> float:
        return self.clock.budget / self.batch_size

    def unused_settings(self) -> dict[str, str]:
        unused = Algorithm.unused_settings(self) | dict.fromkeys(self._without, f"in {type(self).__name__}")
        if not self.core:
            unused |= dict.fromkeys(("sequence_length", "burn_in"), "without a core")
        return unused

    def saved_replay(self) -> Any:
        return None

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *others: Any) -> None:
        if self._is_scaled:  # a TD3BC of format 2 has no scale, and goes on without
            state_dict.setdefault(f"{prefix}scale", self.scale)
        super()._load_from_state_dict(state_dict, prefix, *others)


def _split(logged: LoggedReplay, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The slots to train on and those held out: evenly spaced whole episodes, or the end of a lone one."""
    count, episodes = len(logged), len(logged.starts)
    if episodes == 1:
        is_held = np.arange(count) >= min(count * (1 - share), count - 1)
    else:
        held = min(max(round(share * episodes), 1), episodes - 1)
        chosen = np.isin(np.arange(episodes), ((np.arange(held) + 0.5) * episodes / held).astype(int))
        is_held = chosen.repeat(np.diff(logged.starts, append=count))
    return np.flatnonzero(~is_held if count > 1 else is_held), np.flatnonzero(is_held)
