"""A data set of logged episodes, as a task to train on."""

import math
import os
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

import gymnasium as gym

from lightrl.aliases import StateDict
from lightrl.config import checks
from lightrl.data.array_log import SUFFIXES, ArrayLog
from lightrl.data.environments import seen_as
from lightrl.data.logs import Log
from lightrl.data.minari_log import PREFIX, MinariLog
from lightrl.envs.factory import Env, Task
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.runtime.seeding import fork_rng

_MADE_HERE = ("MinAtar/", "MiniGrid-")  # ids that lightrl finds before their packages are imported


class Dataset(Task):
    """Logged episodes. An offline method makes one of `env="minari:ID"`, or of the path of a file.

    Args:
        source: "minari:ID" for a local Minari data set, or the path of an .npz or HDF5 file.
        held_out: the share of the episodes that is set aside, where there is no environment to evaluate in.
        max_episode_steps: the time limit under which a file without `timeouts` was logged. None takes that of
            the run's environment.
        trust: let a Minari data set import the environment and the wrappers that it names.
    """

    max_episode_steps: int | None = None

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        held_out: float = 0.1,
        max_episode_steps: int | None = None,
        trust: bool = False,
    ) -> None:
        if not self.is_named_by(source):
            raise UsageError(f"A data set is 'minari:ID' or the path of an .npz, .hdf5 or .h5 file, got {source!r}.")
        is_file = not str(source).startswith(PREFIX)
        # A run is reopened from other folders.
        self.source = self._given["source"] = str(Path(source).expanduser().resolve() if is_file else source)
        self.held_out = checks.number("held_out", checks.positive("held_out", held_out), high=0.9)
        if max_episode_steps is not None:
            if not is_file:
                raise UsageError("A Minari data set says where its episodes were cut. Leave out max_episode_steps.")
            self.max_episode_steps = checks.whole("max_episode_steps", max_episode_steps, high=2**62)
        self.trust = checks.flag("trust", trust)

    @staticmethod
    def is_named_by(source: object) -> bool:
        is_text = isinstance(source, str | os.PathLike)
        return is_text and (str(source).startswith(PREFIX) or str(source).lower().endswith(SUFFIXES))

    def __str__(self) -> str:
        return self.source if self.source.startswith(PREFIX) else Path(self.source).name

    def __getstate__(self) -> StateDict:
        return {name: value for name, value in vars(self).items() if name not in ("log", "playable")}

    @cached_property
    def log(self) -> Log:
        if self.source.startswith(PREFIX):
            return MinariLog(self.source.removeprefix(PREFIX), trust=self.trust)
        return ArrayLog(Path(self.source), self.max_episode_steps)

    @property
    def spaces(self) -> Spaces:
        return Spaces(self.log.observation_space, self.log.action_space, self.log.is_masked)

    @cached_property
    def playable(self) -> Env | str:
        """The environment that it names for evaluation, or why that cannot be played."""
        if (named := self.log.env) is None:
            return "it names no environment"
        if self.trust and self.log.spec is not None:
            env = Env(partial(gym.make, self.log.spec))
        elif named.get("wrappers"):
            return f"its {named['id']} is wrapped in {', '.join(named['wrappers'])}, which only --trust would import"
        elif named["id"] in gym.registry or (named["id"].startswith(_MADE_HERE) and ":" not in named["id"]):
            arguments = {key: each for key, each in named["arguments"].items() if not key.startswith("lightrl_")}
            env = Env(named["id"], **arguments)
        else:
            return f"its {named['id']} is not registered here"
        try:
            env = seen_as(env, self.spaces)
            with fork_rng(0), closing(env.make(1)) as envs:
                envs.reset(0)
                difference = self.spaces.difference(envs.spaces)
        except (UsageError, TypeError, OSError) as error:
            return f"its {named['id']} cannot be made ({error})"
        if difference and envs.spaces.action == self.spaces.action and _size(envs.spaces) > _size(self.spaces):
            return f"it has only part of the observation of {named['id']}, and does not say which"
        if difference:
            raise UsageError(
                f"{self} does not fit {named['id']}, which it names: {difference}. Give an eval_env that fits."
            )
        return env

    def fingerprinted(self) -> str:
        return self.log.identity


def _size(spaces: Spaces) -> int:
    return sum(math.prod(leaf.shape or ()) for leaf in spaces.observations.leaves.values())
