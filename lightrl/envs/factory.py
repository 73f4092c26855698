"""From whatever names an environment to a batch of them."""

import copy
import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from lightrl.config import checks, user_code
from lightrl.config.configurable import Configurable, SettingError
from lightrl.config.setting_types import parameter_names, parameters_of
from lightrl.envs import simulators, wrapping
from lightrl.envs.atari import Atari, parse_id
from lightrl.envs.batched import OLD_API, BatchedEnv, EnvList, EnvPool, GymVector
from lightrl.envs.functional import FunctionalEnv
from lightrl.envs.games import is_game
from lightrl.envs.layers import is_maniskill, layers_of, with_functional
from lightrl.envs.minigrid import make_minigrid
from lightrl.envs.simulators import Simulator, Stated
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError, suggest

if TYPE_CHECKING:
    import torch

EnvSource: TypeAlias = "str | Callable[..., object] | FunctionalEnv | Env"
_LEAST_ENV_BYTES = 1000  # for its state, and one step's observations and flags on their way to the learner


class SeveralAgents(UsageError):
    """A PettingZoo environment, where one for a single agent is needed."""


class Task(Configurable):
    """What an algorithm is trained on."""

    source: Any

    def fingerprinted(self) -> object:
        """The code or the data behind its name, for telling experiments apart."""
        return None

    def unused_settings(self) -> dict[str, str]:
        """Those that have no effect here, each with the reason."""
        return {}

    @property
    def environment(self) -> "Env | None":
        """The environment that it is or uses, if any."""
        return None

    @property
    def registration(self) -> EnvSpec | None:
        return None if self.environment is None else self.environment.registration

    @property
    def has_own_code(self) -> bool:
        """Whether its name stands for code that may be edited."""
        env = self.environment
        return (
            env is not None and not env.is_made_by_lightrl and (":" in str(env.source) or env.registration is not None)
        )

    @property
    def package(self) -> str | None:
        return None if self.environment is None else self.environment.package


class Env(Task):
    """An environment and its constructor's arguments: `Env("Pendulum-v1", g=9.81)`. `--set env.g=3` changes them.

    Args:
        source: a Gymnasium id, "module:Name", "file.py:Name", "envpool:Id", "atari:Game", or a callable. It gives a
            Gymnasium environment, a Gymnasium vector environment, an envpool pool or a torchrl environment. A callable
            with a `num_envs` parameter is told how many to make, and also given a `seed` and a `device` if it has those
            parameters. It may also give a simulator that works on tensors, or a `FunctionalEnv`, whose instance is a
            source too.
        **arguments: passed to the environment's constructor, but for three flags that override what lightrl infers.
            `bootstrap_success` bootstraps values through a success that ends an episode, and is on for ManiSkill.
            `stagger_episodes` shortens one early episode in each environment, so that they do not all end at once, and
            `single_instance` keeps evaluations from making a second simulator. Both are on for a simulator that has an
            `episode_length_buf`. PPO also staggers single environments whose time limit is above 500 steps.
    """

    wrappers: wrapping.Wrappers = ()
    stated = Stated()
    home: str | None = None  # the working directory that a run makes its environments in, since they may leave it

    def __init__(self, source: str | Callable[..., object] | FunctionalEnv, **arguments: Any) -> None:
        if hasattr(source, "step") and not isinstance(source, type | FunctionalEnv):
            raise UsageError(
                "env is an environment that is already made, but training and evaluation each need their own. Pass its "
                "id, its class, or a function that makes one, such as `lambda: gym.make(...)`."
            )
        if not (isinstance(source, str | FunctionalEnv) or callable(source)):
            raise UsageError(f"env must be an id, 'module:Class', 'file.py:Class' or a callable, got {source!r}.")
        self.file: Path | None = None
        if isinstance(source, str) and source.rpartition(":")[0].endswith(".py"):
            file, _, name = source.rpartition(":")
            self.file = Path(file).expanduser().resolve()
            source = self._given["source"] = f"{self.file}:{name}"  # a run is reopened from other folders
        if wrappers := arguments.pop(wrapping.SETTING, ()):
            self.wrappers = self._given[wrapping.SETTING] = tuple((wrapping.loaded(w), dict(a)) for w, a in wrappers)
        flags = {name: checks.flag(name, arguments.pop(name)) for name in Stated._fields if name in arguments}
        self.source, self.arguments, self.stated = source, arguments, Stated(**flags)

    def wrap(self, wrapper: str | Callable[..., object], /, **arguments: object) -> Self:
        """The same with one more wrapper around it: `Env("CartPole-v1").wrap(TimeLimit, max_episode_steps=50)`.

        Args:
            wrapper: a class or a function that takes the environment first, "module:Name" or "file.py:Name".
            **arguments: the rest of what it is given.
        """
        return self.replace(**{wrapping.SETTING: (*self.wrappers, (wrapper, arguments))})

    @classmethod
    def of(cls, env: EnvSource) -> "Env":
        return env if isinstance(env, Env) else cls(env)

    def __str__(self) -> str:
        name = self.source if isinstance(self.source, str) else getattr(self.source, "__name__", repr(self.source))
        name = type(self.source).__name__ if isinstance(self.source, FunctionalEnv) else name
        name = name.removeprefix(str(self.file.parent))[1:] if self.file else name
        calls = [(name, self.arguments), *((wrapping.name_of(each), given) for each, given in self.wrappers)]
        shown = [(name, ", ".join(f"{key}={value!r}" for key, value in given.items())) for name, given in calls]
        return " in ".join(f"{name}({arguments})" if arguments else name for name, arguments in shown)

    def make(
        self,
        num_envs: int,
        seed: int = 0,
        *,
        like: Spaces | None = None,
        or_fewer: bool = False,
        device: "torch.device | None" = None,
    ) -> BatchedEnv:
        """`num_envs` environments, unless the source makes a vector environment of a fixed size.

        Args:
            like: the spaces of the policy that is to play them, if it exists.
            or_fewer: make do with those that can be made, for a simulator that limits its instances.
            device: where the policy acts.
        """
        if isinstance(count := self.arguments.get("num_envs", num_envs), int | float):
            checks.fits_in_memory(f"{count:,.0f} environments", int(count) * _LEAST_ENV_BYTES, "Lower num_envs.")
        make = partial(self._make, num_envs, seed, like, or_fewer, device)
        made = simulators.shared((self.source, str(self), self.stated), make)
        if isinstance(made, Simulator) and like is None:
            made.show_critic(simulators.plan.get().has_privileged_keys)
        if self.stated.single_instance is not None and not made.spaces.on_device:
            made.close()
            raise UsageError(f"single_instance is for simulators that give tensors, which {self} is not. Leave it out.")
        if self.stated.stagger_episodes and not (made.spaces.on_device or isinstance(made, EnvList)):
            made.close()
            raise UsageError(f"stagger_episodes cannot cut the episodes of a batch such as {self}. Leave it out.")
        stated = self.stated.bootstrap_success  # ManiSkill pays until success, so an agent would learn to put it off
        made.bootstraps_success = is_maniskill(made.layers()) if stated is None else stated
        return made.read_like(like)

    def probe(self, like: Spaces | None) -> BatchedEnv:
        """For a look at the spaces. What may be a simulator is made as the run needs it, since it is then kept."""
        plan, target = simulators.plan.get(), self.target
        is_batched = (
            target.entry_point is None if isinstance(target, EnvSpec) else "num_envs" in parameter_names(target)
        )
        num_envs, seed = (plan.num_envs, plan.seed) if is_batched and not self.is_made_by_lightrl else (1, 0)
        made = self.make(num_envs, seed, like=like, device=plan.device)
        if plan.notices is not None:
            plan.notices.extend(made.notices())
        return made

    def _make(
        self, num_envs: int, seed: int, like: Spaces | None, or_fewer: bool, device: "torch.device | None"
    ) -> BatchedEnv:
        target: Any = self.target
        # Only our own vector forms are known to have exactly the single environment's dynamics.
        is_ours = isinstance(target, EnvSpec) and target.namespace == "lightrl"
        by_arrays = is_ours and not self.wrappers and not {"max_episode_steps", "render_mode"} & self.arguments.keys()
        if isinstance(target, EnvSpec) and target.vector_entry_point and (by_arrays or target.entry_point is None):
            maker = target.vector_entry_point
            make_vector: Any = load_env_creator(maker) if isinstance(maker, str) else maker
            limit = (
                {} if is_ours or target.max_episode_steps is None else {"max_episode_steps": target.max_episode_steps}
            )
            made = make_vector(num_envs=num_envs, **limit | target.kwargs | self.arguments)
            return GymVector(made) if is_ours else _adapted(wrapping.wrapped(made, self.wrappers), seed, self.stated)
        first = self.make_one(num_envs, seed, device)
        if isinstance(first, BatchedEnv):
            return first
        if (functional := _functional_in(first)) is not None:
            from lightrl.envs.functional_batch import FunctionalBatch

            return FunctionalBatch(functional, num_envs, device)
        simulators.refuse_one_in_use(first)
        if is_game(first):
            first.close()
            raise SeveralAgents(f"{self} has several agents. Use IPPO or MAPPO (--algo ippo or --algo mappo).")
        vector: BatchedEnv | None = None
        if "torchrl" in sys.modules and isinstance(first, importlib.import_module("torchrl.envs").EnvBase):
            from lightrl.envs.torchrl_env import adapted

            wanted = () if like is None else like.observations.leaves
            vector = adapted(first, self.make_one, num_envs, seed, wanted, self.stated)
            if not first.batch_size:
                return vector
        elif isinstance(first, gym.vector.VectorEnv) or _is_a_simulator(first, seed):
            vector = _adapted(first, seed, self.stated)
        if vector is not None:
            is_told = "num_envs" not in self.arguments and "num_envs" in parameter_names(target)
            vector.size_is_fixed = not is_told or (vector.spaces.on_device and vector.num_envs != num_envs)
            return vector
        if not isinstance(first, gym.Env):
            hint = OLD_API if type(first).__module__.startswith("gym.") else "Derive it from gymnasium.Env."
            raise UsageError(f"{self} gave a {type(first).__name__}, which is not an environment. {hint}")
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(first, space, None), gym.Space):
                raise UsageError(f"{self} has no Gymnasium {space}. Set self.{space} in its constructor.")
        return EnvList(self.more_like(first, num_envs, or_fewer))

    def more_like(self, first: Any, count: int, or_fewer: bool) -> list[Any]:
        """`count` single environments or games. With `or_fewer`, those that can be made."""
        envs = [first]
        try:
            while len(envs) < count:
                envs.append(self.make_one())
        except Exception as error:
            if not or_fewer:
                for env in envs:
                    env.close()
                raise UsageError(
                    f"{self} could be made {len(envs)} times, but not {count} ({type(error).__name__}: {error}). Set "
                    f"num_envs to {len(envs)}, or use workers so that no process has more."
                ) from error
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError(f"{self} returns the same environment on each call. Have it make a new one each time.")
        return envs

    def fingerprinted(self) -> object:
        target = self.target
        is_stock = isinstance(target, EnvSpec) and target.namespace == "lightrl"
        return target if isinstance(self.source, str) and not (self.is_made_by_lightrl or is_stock) else None

    @property
    def environment(self) -> "Env":
        return self

    @property
    def is_atari(self) -> bool:
        return getattr(self.target, "func", None) is Atari

    @property
    def is_made_by_lightrl(self) -> bool:
        return isinstance(self.source, str) and (self.source.startswith("envpool:") or bool(_prepared(self.source)))

    @property
    def registration(self) -> EnvSpec | None:
        """Its entry in Gymnasium's registry, if it is there only because the user's code or a package put it there."""
        spec = self.target
        return spec if isinstance(spec, EnvSpec) and self.package not in ("gymnasium", "lightrl") else None

    @property
    def package(self) -> str | None:
        """The top-level package that implements a registered id. Importing it usually registers the id."""
        maker = self.target.entry_point if isinstance(self.target, EnvSpec) else None
        return getattr(maker, "__module__", "").partition(".")[0] or None

    def plain_spec(self) -> EnvSpec | None:
        """Gymnasium's description of it, if it is a registered id with arguments that JSON can hold."""
        if not isinstance(self.target, EnvSpec) or self.wrappers or self.target.entry_point is None:
            return None
        spec, arguments = copy.deepcopy(gym.registry.get(self.target.id, self.target)), dict(self.arguments)
        spec.max_episode_steps = arguments.pop("max_episode_steps", spec.max_episode_steps)
        spec.kwargs |= arguments
        try:
            spec.to_json()
        except (TypeError, ValueError):
            return None
        return spec

    def make_one(self, num_envs: int = 1, seed: int = 0, device: "torch.device | None" = None) -> Any:
        """Whatever the source gives, unadapted."""
        target = self.target
        if self.home is not None:
            os.chdir(self.home)
        try:
            if isinstance(target, EnvSpec):
                return wrapping.wrapped(_make_registered(target, self.arguments), self.wrappers)
            takes, batch = parameters_of(target) or {}, dict[str, object]()
            if "num_envs" in takes:
                batch = {name: value for name, value in (("num_envs", num_envs), ("seed", seed)) if name in takes}
            if (parameter := takes.get("device")) is not None:
                is_elsewhere = "num_envs" in takes and str(device or "cpu") != "cpu"
                if parameter.default is parameter.empty or is_elsewhere:
                    batch["device"] = str(device or "cpu")
            return wrapping.wrapped(_construct(target, **batch | self.arguments), self.wrappers)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise _not_installed(str(self), error) from error
        except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:  # from gym.make in the user's function
            raise UsageError(f"{self}: {error}") from error

    @cached_property
    def target(self) -> EnvSpec | Callable[..., object]:
        """What makes the environment. Found once, so workers need neither the user's registrations nor their files."""
        target = self._find(self.source) if isinstance(self.source, str) else self.source
        if isinstance(instance := target, FunctionalEnv):
            target = lambda: copy.deepcopy(instance)  # noqa: E731
        maker = target.entry_point if isinstance(target, EnvSpec) else target
        takes = parameter_names(maker)
        for name in self.arguments:
            known_to_gym = isinstance(target, EnvSpec) and name == "max_episode_steps"
            if name not in takes and "**" not in takes and not known_to_gym:
                raise SettingError(f"The environment {self} has no argument {name!r}. {suggest(name, takes)}")
        return target

    def _find(self, source: str) -> EnvSpec | Callable[..., object]:
        if maker := _prepared(source):
            return maker
        where, _, name = source.rpartition(":")
        if where == "minari" or (not where and source.endswith((".npz", ".hdf5", ".h5"))):
            raise UsageError(f"{source} is a data set. Use BC, IQL or TD3BC, or a replay method's demonstrations.")
        if not where:
            if source.endswith(".py"):
                raise UsageError(f"Name the class in that file too, as in {source}:MyEnv.")
            return _registered(source)
        if where == "envpool":
            return _envpool_maker(name)
        module = user_code.load_module(where)
        if not callable(getattr(module, name, None)) and (name in gym.registry or not name.isidentifier()):
            return _registered(name)
        return user_code.code_in(module, name)


def _construct(maker: Callable[..., object], /, **arguments: object) -> Any:
    """A FunctionalEnv is one task in training and in evaluation, so its class always draws the same random numbers."""
    if isinstance(maker, type) and issubclass(maker, FunctionalEnv):
        from lightrl.runtime.seeding import fork_rng

        with fork_rng(0):
            return maker(**arguments).to_gymnasium()
    return made.to_gymnasium() if isinstance(made := maker(**arguments), FunctionalEnv) else made


def _make_registered(spec: EnvSpec, arguments: dict[str, Any]) -> gym.Env:
    """A FunctionalEnv keeps its own time limit, so one that is stated here takes the place of that."""
    limit = arguments.get("max_episode_steps", spec.max_episode_steps)
    if isinstance(kind := spec.entry_point, type) and issubclass(kind, FunctionalEnv):
        spec = replace(spec, entry_point=partial(_construct, kind))
    made = gym.make(spec, disable_env_checker=True, **arguments)
    if limit is not None and isinstance(functional := with_functional(layers_of(made))[-1], FunctionalEnv):
        functional.max_steps = None if limit == -1 else limit
    return made


def _functional_in(made: object) -> FunctionalEnv | None:
    """The one behind a Gymnasium environment, unless a wrapper adds something to it."""
    *wrappers, base = layers_of(made)
    if not isinstance(functional := with_functional([base])[-1], FunctionalEnv):
        return None
    for each in wrappers:
        adds_no_limit = type(each) is TimeLimit and each._max_episode_steps == functional.max_steps
        if not (adds_no_limit or type(each) in (OrderEnforcing, PassiveEnvChecker)):
            return None
    return functional


def _is_a_simulator(made: Any, seed: int) -> bool:
    """Isaac Lab's are many environments in one `gymnasium.Env`, and others derive from nothing."""
    base = getattr(made, "unwrapped", made)

    def has(*names: str) -> bool:
        return any(hasattr(each, name) for each in (made, base) for name in names)

    if not (has("step") and has("num_envs") and has("single_action_space", "num_actions", "action_size")):
        return False
    if isinstance(made, gym.Wrapper) and getattr(base, "num_envs", None) == 1:  # it may present that one as arrays
        from lightrl.envs.tensor_env import first_tensor

        return first_tensor(made.reset(seed=seed)[0]) is not None
    return True


def _adapted(env: Any, seed: int, stated: Stated) -> BatchedEnv:
    """Only what a vector environment gives shows whether it works on tensors, and so needs torchrl."""
    from lightrl.envs.tensor_env import first_tensor

    start = None
    if isinstance(env, gym.vector.VectorEnv):
        if hasattr(env, "async_reset"):
            return EnvPool(env)
        if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            return GymVector(env)
        start = env.reset(seed=seed)
        if first_tensor(start[0]) is None:
            return GymVector(env)
    from lightrl.envs.adapter import AdaptedSimulator, SimulatorAdapter

    return AdaptedSimulator(SimulatorAdapter(env, seed, start), stated)


def _prepared(source: str) -> Callable[..., object] | None:
    """The maker of an environment that lightrl preprocesses."""
    if game := parse_id(source):
        return partial(Atari, game[0], **game[1])
    if task := re.fullmatch(r"(?:minigrid:)?(MiniGrid-[\w-]+)", source):
        return partial(make_minigrid, task[1])
    return None


def _registered(name: str) -> EnvSpec:
    if name.startswith("MinAtar/") and not any(known.startswith("MinAtar/") for known in gym.registry):
        try:
            importlib.import_module("minatar.gym").register_envs()  # importing it registers nothing
        except ImportError as error:
            raise UsageError(f"{name} needs MinAtar. Install it with: pip install minatar") from error
    if name not in gym.registry:
        is_near_one = get_close_matches(name, [each.rpartition("/")[2] for each in gym.registry], cutoff=0.8)
        if re.fullmatch(r"[A-Z]\w+-v[04]", name) and not is_near_one:
            raise UsageError(f"There is no environment {name!r}. If it is an Atari game, say atari:{name[:-3]}.")
        versions = [known for known, spec in gym.registry.items() if known.rpartition("-v")[0] == name]
        raise UsageError(f"There is no environment {name!r}. {suggest(name, versions[-1:] or gym.registry)}")
    spec: Any = copy.copy(gym.registry[name])
    if isinstance(spec.entry_point, str):
        try:
            spec.entry_point = load_env_creator(spec.entry_point)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise _not_installed(name, error) from error
    return spec


def _envpool_maker(name: str) -> Callable[..., object]:
    checks.installed(f"envpool:{name}", "envpool", "envpool")
    import envpool

    if name not in envpool.list_all_envs():
        raise UsageError(f"envpool has no environment {name!r}. {suggest(name, envpool.list_all_envs())}")

    def make(num_envs: int, seed: int, **arguments: object) -> object:
        pool = importlib.import_module("envpool")
        return pool.make(name, env_type="gymnasium", num_envs=num_envs, seed=seed, **{"num_threads": 1} | arguments)

    return make


def _not_installed(name: str, error: Exception) -> UsageError:
    remedy = 'Install it with: pip install "gymnasium[mujoco]"' if "mujoco" in str(error).lower() else str(error)
    return UsageError(f"{name} needs a package that is not installed. {remedy}")
