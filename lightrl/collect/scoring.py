"""Scoring a share of a population: on environments in one batched rollout, or on a plain function."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.collect.episodes import Episode
from lightrl.collect.playing import play_episodes
from lightrl.collect.workers import answer
from lightrl.distributed.protocol import Job, Reply
from lightrl.envs.access import EnvRequest, with_change
from lightrl.envs.batched import BatchedEnv, EnvList, OneEpisodeEach
from lightrl.envs.factory import Env
from lightrl.envs.functional_batch import FunctionalBatch
from lightrl.envs.simulators import Simulator
from lightrl.envs.spaces import named_leaves
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.fast.classic import fastest_form
from lightrl.fast.networks import with_fast_paths
from lightrl.policies.base import Policy
from lightrl.policies.population import Population
from lightrl.runtime.seeding import fork_rng


class Generation(NamedTuple):
    """A worker's request."""

    candidates: np.ndarray  # [share, n]
    seed: int
    scaler: dict[str, np.ndarray]  # the state of the observation scaler
    changes: tuple[EnvRequest, ...] = ()  # that the run has made to its environments


class EpisodeScorer:
    """A job that gives each candidate's `cost`, the negative of its mean return, and its `frames`.

    `moments0`, `moments1` and so on are the sums over those frames of each standardised leaf, and of its square.
    """

    def __init__(
        self,
        policy: Policy,
        env: Env,
        share: range,
        episodes: int,
        max_steps: int,
        device: torch.device,
        fast_paths: bool,
        _shared: object,
    ) -> None:
        self.population, self.env = Population(policy, len(share), device), env
        self.share, self.episodes, self.max_steps = share, episodes, max_steps
        self.fast_paths = fast_paths
        self._kept: BatchedEnv | None = None  # single environments, or a simulator
        self._changes: tuple[EnvRequest, ...] = ()

    def work(self, request: Generation | EnvRequest) -> Reply:
        if isinstance(request, EnvRequest):
            return answer(self.ask, request)
        policy, self._changes = self.population.policy, request.changes
        policy.trunk.scaler.load_state_dict({name: torch.tensor(each) for name, each in request.scaler.items()})
        self.population.load(torch.tensor(request.candidates))
        with (
            fork_rng(request.seed + self.share.start),
            policy.acting(),
            switch.fast_paths(self.fast_paths),
            with_fast_paths(policy),
        ):
            # Single and functional environments give every candidate the same starts. Others are seeded row by row.
            first_row = request.seed + self.share.start * self.episodes
            with self._opened(first_row) as envs:
                shares_starts = isinstance(envs, OneEpisodeEach | FunctionalBatch)
                return self._play(envs, request.seed if shares_starts else first_row)

    @contextmanager
    def _opened(self, seed: int) -> Iterator[BatchedEnv]:
        envs = self._kept
        if envs is None:
            envs = self.env.make(len(self.share) * self.episodes, seed, like=self.population.policy.spaces)
            for change in self._changes:
                envs.ask(change)
            if not self._changes:
                envs = fastest_form(envs, self.env)
            if isinstance(envs, EnvList):
                envs = self._kept = OneEpisodeEach(envs, self.episodes)
            elif isinstance(envs, FunctionalBatch):
                envs.period = self.episodes
            elif isinstance(envs, Simulator) and envs.spaces.on_device:
                self._kept, envs.is_training = envs, True
        with nullcontext() if envs is self._kept else closing(envs):
            yield envs

    def ask(self, request: EnvRequest) -> list[object]:
        with self._opened(0) as envs:
            if isinstance(envs, OneEpisodeEach):
                envs.singles = cast(EnvList, envs.singles.plain())
            answers = envs.ask(request)
        self._changes = with_change(self._changes, request) if request.lasts else self._changes
        return answers

    def _play(self, envs: BatchedEnv, seed: int) -> Reply:
        policy, rows = self.population.policy, envs.num_envs
        tracked = {name: policy.trunk.history.leaves[name].shape or () for name in policy.trunk.scaler.tracked}
        sums = [np.zeros((rows, 2, int(np.prod(shape)))) for shape in tracked.values()]
        played: dict[int, Episode] = {}
        one_each = np.ones(rows, int)
        for move in play_episodes(policy, envs, envs.reset(seed), one_each, explore=False, max_steps=self.max_steps):
            leaves = named_leaves(move.inputs.observation)
            for name, total in zip(tracked, sums, strict=True):
                values = np.where(move.playing[:, None], leaves[name].reshape(rows, -1), 0).astype(float)
                total[:, 0] += values
                total[:, 1] += values * values
            played |= move.episodes
        episodes = [played[row] for row in range(rows)]
        if isinstance(envs, Simulator):
            envs.latest = {row: (episode,) for row, episode in enumerate(episodes)}
        returns, lengths = (np.array([each[part] for each in episodes]).reshape(-1, self.episodes) for part in (0, 1))
        scores = {"cost": -returns.mean(1), "frames": lengths.sum(1)}
        scores |= {f"moments{i}": each.reshape(*lengths.shape, 2, -1).sum(1) for i, each in enumerate(sums)}
        return TensorDict(scores, [len(returns)]), [each for each in episodes if np.isfinite(each.total_reward)]

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()


class FunctionScorer(Job):
    """A job that gives each candidate's `cost` under a function. One call is one frame."""

    def __init__(self, function: Callable[[np.ndarray], Any], share: range, _shared: object) -> None:
        self.function, self.share = function, share

    def work(self, request: Generation) -> Reply:
        with fork_rng(request.seed + self.share.start):
            costs = [cost_of(self.function, candidate) for candidate in request.candidates]
        return TensorDict({"cost": np.array(costs), "frames": np.ones(len(costs), np.int64)}, [len(costs)]), []


def cost_of(function: Callable[[np.ndarray], Any], point: np.ndarray) -> float:
    cost = function(point.copy())
    try:
        return float(cost.item() if hasattr(cost, "item") else cost)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"A function to minimise must return one number, got {repr(cost)[:80]}.") from None
