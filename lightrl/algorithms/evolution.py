"""What evolution strategies share: ask for candidates, have them scored, and tell the search their costs."""

import copy
import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.problems import Problem
from lightrl.algorithms.settings import NetworkSettings
from lightrl.aliases import Results, StateDict
from lightrl.collect.generations import Generations
from lightrl.collect.scoring import EpisodeScorer, FunctionScorer, cost_of
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.envs.factory import Env, Task
from lightrl.envs.objective import Objective
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.networks.architecture import Architecture
from lightrl.networks.layers import mlp
from lightrl.networks.trunk import Trunk, checked
from lightrl.policies.heads import GreedyPolicy
from lightrl.policies.population import evolved
from lightrl.runtime.seeding import derive_seed, fork_rng

_NO_GRADIENTS = "{name} takes no gradient steps. Leave compile, asynchronous, learners and precision out."


class _PolicySearch(Problem):
    def infer_spaces(self, task: Env, eval_task: Task | None = None) -> tuple[Spaces, None]:
        spaces, fixed_size = super().infer_spaces(task)
        if fixed_size is not None:
            raise UsageError(f"{task} always makes {fixed_size} environments. Give the function a num_envs parameter.")
        return spaces, None


class _Minimization(Problem):
    def task(self, env: Any) -> Objective:
        return Objective.of(env)

    def infer_spaces(self, task: Objective, eval_task: Task | None = None) -> tuple[Spaces, None]:
        points = Box(-np.inf, np.inf, self.algorithm.start.shape)
        return Spaces(points, points), None

    def describe_spaces(self) -> str:
        return f"a function of {len(self.algorithm.start)} numbers"

    def score(self, results: Results) -> float:
        return -results["cost"]


def _check_point(name: str, point: object) -> np.ndarray:
    values = point.tolist() if isinstance(point, np.ndarray | Tensor) else point
    if not checks.several(values):
        raise UsageError(f"{name} must hold at least one number.")
    return np.array(checks.each(name, values, checks.number, -math.inf))


@has_settings
class Evolution(Algorithm, NetworkSettings):
    """A subclass defines `ask` and `tell`. The policy always has the search's `mean`, never a lucky sample.

    Args:
        population: candidates in a generation.
        episodes: that each plays, greedily. Its cost is the negative of their mean return.
        max_episode_steps: where such an episode is cut.
        start: minimise a function instead, from this point. The Engine's `env` is then the function, which takes an
            array and returns a number, and a frame is one call.
        target_cost: stop once a candidate's cost is this low.

    Attributes:
        mean: the centre of the search, as one vector.
        best: the cheapest candidate so far.
        best_cost: its cost.
    """

    capabilities = Capabilities(
        refuses={
            **dict.fromkeys(("asynchronous", "learners", "compile", "precision"), _NO_GRADIENTS),
            "mps": "{name} searches in float64, which MPS lacks. Set accelerator to 'cpu'.",
        }
    )
    default_frames = 500_000
    default_settings = {"hidden": (16,), "activation": "tanh", "core_size": 8}
    _parts = {"architecture": Architecture}

    population: int = setting(32, checks.whole, 2)
    episodes: int = setting(1, checks.whole)
    max_episode_steps: int = setting(30_000, checks.whole)
    start: Sequence[float] | np.ndarray | None = setting(None, _check_point, fixed=True)
    target_cost: float | None = setting(None, checks.number, -math.inf)

    def _set_up(self) -> None:
        self.hidden, self.core = self.architecture.hidden, self.architecture.core
        self._saved: Any = None

    def ask(self) -> np.ndarray:
        """The next [population, n] candidates. `self.noise` repeats on resuming."""
        raise NotImplementedError

    def tell(self, candidates: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Takes their costs, which are infinite where they were NaN. Returns the new mean."""
        raise NotImplementedError

    def begin_search(self, seed: int, saved: Any) -> None:
        """Starts any state of the search at `mean`, or from what `search_state` returned."""

    def search_state(self) -> Any:
        """Tensors and plain values."""

    def noise(self, count: int) -> np.ndarray:
        """[count, n] standard normal draws, which belong to this generation."""
        rng = np.random.default_rng(derive_seed(self._seed, "candidates", self.clock.updates))
        return rng.standard_normal((count, len(self.mean)))

    @property
    def problem(self) -> Problem:
        return _PolicySearch(self) if self.start is None else _Minimization(self)

    def build(self, spaces: Spaces) -> None:
        if self.start is None:
            trunk = Trunk(spaces, self.architecture, self.hidden, skip_core=False)
            scaler = trunk.scaler  # scorers gather only the moments of whole leaves
            scaler.rows, scaler.row_moments, scaler.largest_reward = [], nn.ModuleList(), None
            self.policy = GreedyPolicy(spaces, trunk, checked(self.make_head, trunk.size, spaces.actions.size))
        mean = self._weights() if self.start is None else torch.tensor(self.start)
        for name, tensor in (("mean", mean), ("best", mean.clone()), ("best_cost", mean.new_tensor(math.inf))):
            self.register_buffer(name, tensor)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From [B, T, features] to [B, T, outputs]. With a core the `hidden` layers come before that."""
        return mlp(features, () if self.core else self.hidden, outputs, self.architecture.activation, 0.01)

    @property
    def default_num_envs(self) -> int:  # type: ignore[override]
        return self.population * self.episodes

    def unused_settings(self) -> dict[str, str]:
        of_policies = [*inspect.signature(Architecture).parameters, "episodes", "max_episode_steps"]
        return super().unused_settings() | dict.fromkeys(() if self.start is None else of_policies, "on a function")

    def begin_run(self, setup: Setup) -> list[str]:
        name, needed = type(self).__name__, self.default_num_envs
        if setup.workers > self.population:
            raise UsageError(f"A population of {self.population} has no work for {setup.workers} workers. Use fewer.")
        if setup.num_envs != needed and not self.clock.frames:
            raise UsageError(
                f"{name} has an environment for each candidate's episode, {needed} in all. Leave num_envs out."
            )
        checks.fits_in_memory("The population", 32 * self.population * len(self.mean), "Lower population or hidden.")
        self._seed = setup.seed
        if not self.clock.frames:
            self.best_cost.fill_(math.inf)
        if self.starts_trained and not self.clock.frames:
            self.mean.copy_(self._weights())
        self.begin_search(setup.seed, self._saved if self.clock.frames else None)
        return super().begin_run(setup) if self.start is None else []

    def make_source(self, setup: Setup) -> Source:
        def job(share: range, device: torch.device) -> Any:
            if isinstance(setup.env, Objective):
                return partial(FunctionScorer, setup.env.function, share)
            policy = copy.deepcopy(self.policy).cpu()
            return partial(
                EpisodeScorer, policy, setup.env, share, self.episodes, self.max_episode_steps, device, setup.fast_paths
            )

        scaler = self.policy.trunk.scaler if self.start is None else nn.Module()
        return Generations(self.ask, self.population, job, scaler, setup)

    def update(self, batch: TensorDict) -> None:
        candidates, costs = batch["candidate"], batch["cost"]
        if costs.min() < self.best_cost:
            self.best.copy_(candidates[costs.argmin()])
            self.best_cost.copy_(costs.min())
        self._set_mean(torch.from_numpy(self.tell(candidates.numpy(), costs.numpy())))
        if self.start is None:
            self._track_observations(batch[costs.isfinite()])
        self.clock.updates += 1
        self.record("cost", costs[costs.isfinite()])
        self.record("best_cost", self.best_cost.clone())
        if self.target_cost is not None and self.best_cost <= self.target_cost:
            self.trainer.should_stop = True

    def evaluate(self, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
        """For a function, the `cost` at the mean, and the `best_cost` so far."""
        if not isinstance(env, Objective):
            return super().evaluate(env, episodes, seed, greedy=greedy, max_steps=max_steps)
        with fork_rng(seed):
            return {"cost": cost_of(env.function, self.mean.numpy(force=True)), "best_cost": self.best_cost.item()}

    def configure_optimizers(self) -> None:
        return None

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return batch  # the search is NumPy's

    def on_save_checkpoint(self, checkpoint: StateDict) -> None:
        checkpoint["search"] = self.search_state()

    def on_load_checkpoint(self, checkpoint: StateDict) -> None:
        self._saved = checkpoint["search"]

    def _weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(evolved(self.policy).values()).detach().double()

    @torch.no_grad()
    def _set_mean(self, mean: Tensor) -> None:
        self.mean.copy_(mean)
        if self.start is None:
            parameters = evolved(self.policy).values()
            for parameter, part in zip(parameters, mean.split([each.numel() for each in parameters]), strict=True):
                parameter.copy_(part.view_as(parameter))

    def _track_observations(self, scored: TensorDict) -> None:
        moments: Any
        for number, moments in enumerate(self.policy.trunk.scaler.moments):
            sums = scored[f"moments{number}"]
            clean = sums.isfinite().flatten(1).all(1)
            count = scored["frames"][clean].sum()
            mean, mean_square = (sums[clean].sum(0) / count.clamp(min=1)).view(2, *moments.mean.shape)
            var = (mean_square - mean.square()).clamp(min=0)
            moments.merge(count.to(self.device), mean.to(moments.mean), var.to(moments.var))
