"""The Engine: run settings, and `fit` and `evaluate` for any algorithm."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.hooks import Hooks
from lightrl.aliases import Plain, Results, Settings
from lightrl.collect.evaluation import EvaluationOptions, evaluate_function, evaluate_policy
from lightrl.collect.matches import evaluate_team
from lightrl.config import checks, user_code
from lightrl.config.configurable import Configurable
from lightrl.engine import fitting
from lightrl.engine.settings import MOST_EPISODES, EngineArguments, EngineSettings
from lightrl.envs import simulators
from lightrl.envs.factory import Env
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.policies.base import Policy
from lightrl.policies.team import TeamPolicy
from lightrl.runtime import devices
from lightrl.runtime.seeding import derive_seed, fork_rng
from lightrl.storage.description import Origin


class Engine(EngineArguments, Configurable, Hooks):
    """Drives a `lightning.Trainer` over a stream of batches. Constructing one has no side effect.

    Args:
        frames: the budget, in environment steps. A run ends with the batch that reaches it. None takes the
            algorithm's default, as it does for `workers` and `num_envs`.
        seed: of everything random.
        out: the run folder, which must be new or empty. None makes one under `runs/`.
        init_from: a run folder or a checkpoint, whose weights and normalisers a new run starts from where they fit.
        workers: processes that collect; 0 collects in this one.
        num_envs: environments in all, shared among the workers.
        asynchronous: workers collect while the learner learns, so batches come from slightly older weights.
            None is True for IMPALA with workers, and otherwise False.
        publish_every: updates between the weights that asynchronous workers get. Each takes them between rollouts.
        backend: where workers live: "local" processes, or "ray" actors, of which there is then at least one.
        ray_address: the Ray cluster to join. None takes the one that this process has joined or that RAY_ADDRESS
            names, and otherwise starts a private Ray on this machine.
        worker_timeout: seconds that a worker may take over a batch before it is replaced, or an evaluator over a step.
        max_restarts: how many lost workers are replaced before the run ends.
        learners: processes that train data-parallel, each with `workers` and `num_envs` of its own.
        precision: "32-true", or "bf16-mixed" to run the learner's networks in bfloat16.
        compile: take updates and rollouts as graphs: machine code on a CPU, which needs g++ or clang++, and CUDA graphs
            on a GPU. "auto" does so on a CPU when the run is long enough to repay it, and builds them meanwhile.
        cuda_graphs: the same as `compile=True`, but refused unless the learner is on a CUDA device.
        fast_paths: False turns off every shortcut, in workers too, so that all runs as plain torch.
        accelerator: the learner's device: "cpu", "gpu", "cuda:1", "mps", or "auto" for a GPU if there is one.
        worker_devices: where policies act, one for each worker or fewer to be used in turn. By default workers use
            the CPU, and collection in this process uses the learner's device.
        threads: torch's threads in this process. "auto" is one for small networks, and for large ones up to four of
            the cores that other processes of the run leave free. Each worker has one.
        eval_env: what to evaluate on, if not the environment of training. It is named as `env` is in `fit`.
        eval_every: frames between evaluations; "auto" is a tenth of the budget, and None turns them off.
        eval_episodes: episodes in each, played greedily.
        eval_max_steps: where an evaluation episode is cut if it has not ended.
        eval_epsilon: the chance of a random action at each step of an evaluation. None is 0, but for Atari games.
        eval_num_envs: the most environments that an evaluation opens. None is from 8 to 64, by the episodes.
        evaluators: processes that evaluate while training goes on; with 0 it waits for each evaluation.
        evaluator_devices: theirs, used in turn. The default is the CPU.
        checkpoint_every: frames between numbered checkpoints, which is the most that a kill can lose. "auto" is a
            tenth of the budget, and None turns them off. The last and the best are always saved.
        log_every: frames between rows of metrics.csv; "auto" is a two-hundredth of the budget.
        callbacks: `lightrl.Callback`s and Lightning's own.
        loggers: Lightning loggers, which get each row of metrics with frames as its step.
        tensorboard: also log to TensorBoard, in the run folder.
        wandb: also log to Weights & Biases: True, or a project's name.
        console: whether to print anything.
    """

    if not TYPE_CHECKING:
        __init__ = EngineArguments.__init__  # here, where Configurable finds and records it

    def fit(self, algorithm: Algorithm, env: object, *, resume: str | os.PathLike[str] | None = None) -> Plain:
        """Trains, and returns what summary.json holds. An algorithm that already has weights starts from them.

        A stop signal ends the batch and saves. Then SIGINT raises KeyboardInterrupt, and the others SystemExit.

        Args:
            algorithm: an instance, such as `PPO()`.
            env: an id, "module:Class", "file.py:Class", a callable that makes an environment, or a `lightrl.Env`.
                For a VAE it is the data, and for an evolution strategy with a `start` the function to minimise.
            resume: a run folder, continued in place. With another `out`, it or any checkpoint is continued there.
                "auto" continues the run in `out` if there is one, and otherwise starts it.
        """
        return self._fit(algorithm, env, resume, Origin())

    def evaluate(
        self,
        algorithm: Algorithm | Policy | TeamPolicy | Callable[..., Any] | str,
        env: Any,
        *,
        episodes: int | None = None,
        seed: int | None = None,
        greedy: bool = True,
    ) -> Results:
        """Plays fresh episodes with frozen weights and normalisers.

        Args:
            algorithm: an algorithm, a loaded policy, "random", or a function from an observation to an action.

        Returns:
            `episodes`, `return_mean`, `return_std`, `length_mean`, and the mean of each of the task's own metrics.
            `returns` has each episode's, in the same order for every policy.
        """
        episodes = self.eval_episodes if episodes is None else checks.whole("episodes", episodes, high=MOST_EPISODES)
        seed = derive_seed(self.seed if seed is None else checks.whole("seed", seed, 0), "evaluate")
        play: Callable[..., Results]
        if isinstance(algorithm, Policy):
            play = partial(evaluate_policy, algorithm, Env.of(env))
        elif isinstance(algorithm, TeamPolicy):
            play = partial(evaluate_team, algorithm, Env.of(env))
        elif _is_a_baseline(algorithm):
            with fork_rng(0), closing((env := Env.of(env)).probe(None)) as envs:
                play = partial(evaluate_function, algorithm if callable(algorithm) else None, env, envs.spaces)
        else:
            algorithm = _check_algorithm(algorithm)
            env = algorithm.problem.task(env)
            if algorithm.spaces is None:  # an untrained baseline, with the weights that `fit` would start from
                with fork_rng(derive_seed(self.seed, "weights")):
                    algorithm.ensure_built(algorithm.problem.infer_spaces(env)[0])
            play = partial(algorithm.evaluate, env)
        device = devices.find(self.accelerator)
        with ExitStack() as stack:
            stack.enter_context(simulators.one_of_each())
            stack.enter_context(devices.torch_threads(1 if self.threads == "auto" else self.threads))
            stack.enter_context(EvaluationOptions(self.eval_epsilon, self.eval_num_envs, lists_returns=True).in_force())
            stack.enter_context(switch.fast_paths(self.fast_paths))
            weights = algorithm if isinstance(algorithm, Algorithm | Policy | TeamPolicy) else None
            if weights is not None and weights.device.type == "cpu" and device.type == "cuda":
                stack.callback(weights.to, weights.device)
                weights.to(device)
            return play(episodes, seed, greedy=greedy, max_steps=self.eval_max_steps)

    @classmethod
    def _load_named(cls, settings: Settings) -> Settings:
        return user_code.load_parts(settings, (), ("callbacks", "loggers"))

    def _fit(self, algorithm: Algorithm, env: object, resume: str | os.PathLike[str] | None, origin: Origin) -> Plain:
        _check_algorithm(algorithm)
        return fitting.fit(self._freeze(), algorithm, algorithm.problem.task(env), resume, origin, self)

    def _freeze(self) -> EngineSettings:
        values = {each.name: getattr(self, each.name) for each in fields(EngineArguments)}
        # A subclass may fix a setting, and a script may assign to one.
        assigned = [name for name, default in self._defaults.items() if values.get(name, default) != default]
        return EngineSettings(**values, given=frozenset([*self._given, *self._fixed, *assigned]))


def _is_a_baseline(policy: object) -> bool:
    kind = policy if isinstance(policy, type) else type(policy)
    return policy == "random" or (callable(policy) and not issubclass(kind, Algorithm))


def _check_algorithm(algorithm: object) -> Algorithm:
    if not isinstance(algorithm, Algorithm):
        raise UsageError(
            f"algorithm must be an instance of one of lightrl.algorithms, such as PPO(), got {algorithm!r}."
        )
    return algorithm
