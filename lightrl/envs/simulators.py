"""This process's open simulators. Some can be made only once, so the first of a run is kept, and outlives the run."""

import atexit
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from lightrl.envs.access import EnvRequest
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.layers import all_layers_of
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.runtime import notes, scopes

if TYPE_CHECKING:
    import torch


class Stated(NamedTuple):
    """What the user has said of a simulator. None leaves it to the evidence. `Env` explains them."""

    bootstrap_success: bool | None = None
    stagger_episodes: bool | None = None
    single_instance: bool | None = None


class Plan(NamedTuple):
    """What a simulator is to be made with if it is first made only for a look at its spaces."""

    num_envs: int = 1
    seed: int = 0
    device: "torch.device | None" = None
    has_privileged_keys: bool = False
    notices: list[str] | None = None  # takes what is inferred of the environment


def find(layers: Sequence[object], name: str, default: object = None) -> Any:
    """The attribute of the outermost layer that has it."""
    return next((getattr(layer, name) for layer in layers if hasattr(layer, name)), default)


def find_setting(layers: Sequence[object], name: str) -> object:
    cfg = find(layers, "cfg")
    return find(layers, name, cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None))


def counts_steps(layers: Sequence[object]) -> bool:
    """As Isaac Lab, mjlab and legged_gym do, in a tensor, for a trainer to read and to change."""
    return hasattr(find(layers, "episode_length_buf"), "copy_") and find(layers, "max_episode_length") is not None


class Simulator(BatchedEnv):
    """Attributes:
    is_training: whether a collector is in the middle of its episodes.
    is_kept: whether it stays open when it is closed, since it may not be possible to make another.
    latest: by row, the latest whole episodes of training, oldest first.
    """

    device: "torch.device"
    is_training, is_kept = False, True
    latest: Mapping[int, tuple[Any, ...]] = {}

    def __init__(self, num_envs: int, spaces: Spaces, stated: Stated) -> None:
        self.num_envs, self.spaces, self.stated = num_envs, spaces, stated
        self._as_made: dict[str, object] = {}

    @property
    def staggers(self) -> bool:
        return counts_steps(self.layers()) and self.stated.stagger_episodes is not False

    @property
    def is_single(self) -> bool:
        """Isaac Lab and Isaac Gym allow one in a process, and an attempt at a second can end the process."""
        return counts_steps(self.layers()) if self.stated.single_instance is None else self.stated.single_instance

    def show_critic(self, shown: bool) -> None:
        """Privileged observations that come beside a lone tensor are left out, or else both are keys of a Dict."""

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.staggers:
            notices.append(
                "The first episodes start at random points of their time limit, and are not reported. Set "
                "env.stagger_episodes=False to start all at 0."
            )
        if self.spaces.only_clips:
            notices.append("The bounds of the actions are the simulator's clip_actions, so actions are not scaled.")
        return notices

    def ask(self, request: EnvRequest) -> list[object]:
        if request.kind == "set" and request.name not in self._as_made:
            self._as_made[request.name] = copy.copy(super().ask(EnvRequest.of("get", request.name))[0])
        return super().ask(request)

    @contextmanager
    def as_made(self) -> Iterator[None]:
        changed, keys = self.undo_changes(), self.info_keys
        try:
            yield
        finally:
            self.info_keys = keys
            self._set(changed)

    def undo_changes(self) -> dict[str, object]:
        """Returns the values that had been set."""
        changed = {name: self.ask(EnvRequest.of("get", name))[0] for name in self._as_made}
        self._set(self._as_made)
        return changed

    def _set(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            setattr(EnvRequest.of("get", name).owner(self.layers()), name, value)

    def close(self) -> None:
        self.is_training = False
        if not self.is_kept:
            self.shut_down()

    def shut_down(self) -> None:
        raise NotImplementedError


class InUse(UsageError):
    """The simulator is in the middle of training's episodes, and there is no second one."""

    def __init__(self, simulator: Any) -> None:
        super().__init__(
            "The simulator is in use for training, and to play on it would disturb that. Wait until the run has ended, "
            "or, if a second one can be made, give its Env single_instance=False."
        )
        self.simulator = simulator


_in_use: list[tuple[object, Simulator]] = []  # each with the key of what made it
_earlier: list[tuple[object, Simulator]] = []
_is_in_run: ContextVar[bool] = ContextVar("is_in_run", default=False)
plan = ContextVar("plan", default=Plan())  # noqa: B039 (it is never changed)


def one_of_each() -> AbstractContextManager[None]:
    """Around a run or an evaluation. It starts with new simulators, if new ones can be made."""
    if not _is_in_run.get():
        _earlier.extend(_in_use)
        _in_use.clear()
    return scopes.variable(_is_in_run, True)


def device_in_use() -> "torch.device | None":
    return _in_use[0][1].device if _in_use else None


def end_training() -> None:
    for _, simulator in _in_use:
        simulator.is_training = False


def refuse_one_in_use(made: object) -> None:
    """A function may give the same simulator at each call."""
    for _, simulator in _in_use:
        if simulator.layers()[-1] is all_layers_of(made)[-1]:
            raise InUse(simulator)


def shared(key: object, make: Callable[[], BatchedEnv]) -> BatchedEnv:
    """The simulator of this key if it is open and free, and otherwise whatever `make` gives."""
    for known, simulator in _in_use:
        if known == key:
            return _second(simulator, make) if simulator.is_training else simulator
    try:
        made = make()
    except Exception as error:
        if _in_use:
            error.add_note("A simulator is already open. If it allows no second one, leave out eval_env.")
        if not _earlier or isinstance(error, UsageError):
            raise
        if same := [each for each in _earlier if each[0] == key]:
            notes.warn("simulator", f"The simulator cannot be made again ({error}), so the earlier one is used.")
            _earlier.remove(same[0])
            made = same[0][1]
            made.undo_changes()
        else:
            _shut_down(_earlier)
            made = make()
    if isinstance(made, Simulator) and made.spaces.on_device:
        _earlier[:] = [each for each in _earlier if each[1].layers()[-1] is not made.layers()[-1]]
        _shut_down(_earlier)
        _in_use.append((key, made))
    return made


def _second(first: Simulator, make: Callable[[], BatchedEnv]) -> BatchedEnv:
    if first.is_single:
        raise InUse(first)
    try:
        second = make()
    except Exception as error:  # each simulator refuses in its own way
        if first.stated.single_instance is False:
            raise UsageError(f"single_instance is False, but a second simulator cannot be made ({error}).") from error
        first.stated = first.stated._replace(single_instance=True)
        raise InUse(first) from error
    assert isinstance(second, Simulator)
    second.is_kept = False
    return second


@atexit.register
def close_all() -> None:
    _shut_down(_earlier)
    _shut_down(_in_use)


def _shut_down(simulators: list[tuple[object, Simulator]]) -> None:
    while simulators:
        with suppress(Exception):
            simulators.pop()[1].shut_down()
