"""The Engine: run settings, and `fit` and `evaluate` for any algorithm."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import lightning
from lightning.pytorch.loggers import Logger

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.hooks import Hooks
from lightrl.aliases import Plain, Results, Settings
from lightrl.collect.evaluation import EvaluationOptions, evaluate_policy
from lightrl.collect.matches import evaluate_team
from lightrl.config import checks, serialization, user_code
from lightrl.config.configurable import Configurable
from lightrl.engine import fitting
from lightrl.engine.lightning_trainer import PRECISIONS
from lightrl.engine.settings import EngineSettings, Interval
from lightrl.envs import simulators
from lightrl.envs.factory import Env
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.policies.base import Policy
from lightrl.policies.team import TeamPolicy
from lightrl.runtime import devices
from lightrl.runtime.devices import torch_threads
from lightrl.runtime.seeding import derive_seed, fork_rng
from lightrl.storage.description import Origin

_MOST_THREADS = 4096
_MOST_EPISODES = 10**7  # an evaluation keeps a record of each


class Engine(Configurable, Hooks):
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
        compile: take each update as one graph: machine code on a CPU, which needs a C++ compiler, and a CUDA graph
            on a GPU. "auto" does so on a CPU when the run is long enough to repay it.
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

    def __init__(
        self,
        *,
        frames: int | None = None,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        init_from: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        num_envs: int | None = None,
        asynchronous: bool | None = None,
        publish_every: int = 1,
        backend: str = "local",
        ray_address: str | None = None,
        worker_timeout: float = 600.0,
        max_restarts: int = 10,
        learners: int = 1,
        precision: str = "32-true",
        compile: bool | Literal["auto"] = "auto",
        cuda_graphs: bool = False,
        fast_paths: bool = True,
        accelerator: str = "cpu",
        worker_devices: Sequence[str] = (),
        threads: int | Literal["auto"] = "auto",
        eval_env: object = None,
        eval_every: Interval = "auto",
        eval_episodes: int = 20,
        eval_max_steps: int = 30_000,
        eval_epsilon: float | None = None,
        eval_num_envs: int | None = None,
        evaluators: int = 0,
        evaluator_devices: Sequence[str] = (),
        checkpoint_every: Interval = "auto",
        log_every: int | Literal["auto"] = "auto",
        callbacks: Sequence[lightning.Callback] = (),
        loggers: Sequence[Logger] = (),
        tensorboard: bool = False,
        wandb: bool | str = False,
        console: bool = True,
    ) -> None:
        self.frames = None if frames is None else checks.whole("frames", frames)
        self.seed = checks.whole("seed", seed, 0)
        self.out = None if out is None else Path(str(out)).expanduser()
        self.init_from = None if init_from is None else Path(str(init_from)).expanduser()
        self.workers = None if workers is None else checks.whole("workers", workers, 0)
        self.num_envs = None if num_envs is None else checks.whole("num_envs", num_envs)
        self.asynchronous = None if asynchronous is None else checks.flag("asynchronous", asynchronous)
        self.publish_every = checks.whole("publish_every", publish_every)
        self.backend = checks.one_of("backend", backend, ("local", "ray"))
        self.ray_address = None if ray_address is None else str(ray_address)
        self.worker_timeout = checks.positive("worker_timeout", worker_timeout)
        self.max_restarts = checks.whole("max_restarts", max_restarts, 0)
        self.learners = checks.whole("learners", learners)
        self.precision = checks.one_of("precision", precision, PRECISIONS)
        self.cuda_graphs = checks.flag("cuda_graphs", cuda_graphs)
        self.compile = self.cuda_graphs or (compile if compile == "auto" else checks.flag("compile", compile))
        self.fast_paths = checks.flag("fast_paths", fast_paths)
        self.accelerator = checks.device("accelerator", accelerator)
        self.worker_devices = checks.devices("worker_devices", worker_devices)
        self.threads = threads if threads == "auto" else checks.whole("threads", threads, high=_MOST_THREADS)
        self.eval_env = eval_env
        self.eval_every = _check_interval("eval_every", eval_every)
        self.eval_episodes = checks.whole("eval_episodes", eval_episodes, high=_MOST_EPISODES)
        self.eval_max_steps = checks.whole("eval_max_steps", eval_max_steps)
        self.eval_epsilon = None if eval_epsilon is None else checks.fraction("eval_epsilon", eval_epsilon)
        self.eval_num_envs = None if eval_num_envs is None else checks.whole("eval_num_envs", eval_num_envs)
        self.evaluators = checks.whole("evaluators", evaluators, 0)
        self.evaluator_devices = checks.devices("evaluator_devices", evaluator_devices)
        self.checkpoint_every = _check_interval("checkpoint_every", checkpoint_every)
        self.log_every = log_every if log_every == "auto" else checks.whole("log_every", log_every)
        self.callbacks = _check_instances("callbacks", callbacks, lightning.Callback)
        self.loggers = _check_instances("loggers", loggers, Logger)
        self.tensorboard = checks.flag("tensorboard", tensorboard)
        self.wandb = wandb if isinstance(wandb, str) else checks.flag("wandb", wandb)
        self.console = checks.flag("console", console)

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
        algorithm: Algorithm | Policy | TeamPolicy,
        env: Any,
        *,
        episodes: int | None = None,
        seed: int | None = None,
        greedy: bool = True,
    ) -> Results:
        """Plays fresh episodes with frozen weights and normalisers. It takes an algorithm, or a loaded policy.

        Returns:
            `episodes`, `return_mean`, `return_std`, `length_mean`, and the mean of each of the task's own metrics.
        """
        episodes = self.eval_episodes if episodes is None else checks.whole("episodes", episodes, high=_MOST_EPISODES)
        seed = derive_seed(self.seed if seed is None else checks.whole("seed", seed, 0), "evaluate")
        options = EvaluationOptions(self.eval_epsilon, self.eval_num_envs)
        if isinstance(algorithm, Policy | TeamPolicy):
            play: Any = evaluate_policy if isinstance(algorithm, Policy) else evaluate_team
            with self._evaluating(algorithm, options):
                return play(algorithm, Env.of(env), episodes, seed, greedy=greedy, max_steps=self.eval_max_steps)
        _check_algorithm(algorithm)
        env = algorithm.problem.task(env)
        if algorithm.spaces is None:  # an untrained baseline, with the weights that `fit` would start from
            with fork_rng(derive_seed(self.seed, "weights")):
                algorithm.ensure_built(algorithm.problem.infer_spaces(env)[0])
        with self._evaluating(algorithm, options):
            return algorithm.evaluate(env, episodes, seed, greedy=greedy, max_steps=self.eval_max_steps)

    @contextmanager
    def _evaluating(self, module: Algorithm | Policy | TeamPolicy, options: EvaluationOptions) -> Iterator[None]:
        """A module on the CPU goes to the accelerator for a while."""
        home, device = module.device, devices.find(self.accelerator)
        is_moved = home.type == "cpu" and device.type == "cuda"
        with (
            simulators.one_of_each(),
            torch_threads(1 if self.threads == "auto" else self.threads),
            options.in_force(),
            switch.fast_paths(self.fast_paths),
        ):
            try:
                if is_moved:
                    module.to(device)
                yield
            finally:
                if is_moved:
                    module.to(home)

    @classmethod
    def _load_named(cls, settings: Settings) -> Settings:
        return user_code.load_parts(settings, (), ("callbacks", "loggers"))

    def _fit(self, algorithm: Algorithm, env: object, resume: str | os.PathLike[str] | None, origin: Origin) -> Plain:
        _check_algorithm(algorithm)
        return fitting.fit(self._freeze(), algorithm, algorithm.problem.task(env), resume, origin, self)

    def _freeze(self) -> EngineSettings:
        values = {each.name: getattr(self, each.name) for each in fields(EngineSettings) if each.name != "given"}
        # A subclass may fix a setting, and a script may assign to one.
        assigned = [name for name, default in self._defaults.items() if values.get(name, default) != default]
        return EngineSettings(**values, given=frozenset([*self._given, *self._fixed, *assigned]))


def _check_algorithm(algorithm: object) -> None:
    if not isinstance(algorithm, Algorithm):
        raise UsageError(
            f"algorithm must be an instance of one of lightrl.algorithms, such as PPO(), got {algorithm!r}."
        )


def _check_interval(name: str, value: Any) -> Interval:
    return value if value is None or value == "auto" else checks.whole(name, value)


def _check_instances(name: str, values: object, kind: type) -> tuple[Any, ...]:
    for value in checks.several(values):
        if isinstance(value, serialization.Missing):
            value()
        if not isinstance(value, kind):
            raise UsageError(f"{name} must hold instances of Lightning's {kind.__name__}, got {value!r}.")
    return checks.several(values)
