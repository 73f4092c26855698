"""What makes two runs the same experiment. Resuming, `--resume auto`, sweeps and reports all ask this."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

from lightrl.aliases import Plain
from lightrl.config import serialization
from lightrl.config.configurable import Configurable
from lightrl.config.fingerprint import fingerprint, portable
from lightrl.config.user_code import FILE_MODULE
from lightrl.storage import migrations

# The Engine's settings that change what is learned or how it is scored. The others say where it runs and how loudly.
ENGINE_SETTINGS = (
    *("frames", "workers", "num_envs", "asynchronous", "publish_every", "learners", "precision"),
    *("eval_every", "eval_episodes", "eval_max_steps", "eval_epsilon", "eval_env", "init_from"),
)
_SHAPES_OF_STEPS = ("algorithm.max_elements", "algorithm.max_edges")
_DIGEST = " #"
_SHOWN = "algorithm.demonstrations.contents"
# A run can change values that its own code holds, such as a counter. In this process, that is no edit.
_LEFT_BY_RUNS: dict[tuple[str, str], str] = {}


class Difference(NamedTuple):
    name: str
    before: str | None
    after: str | None

    @property
    def is_task(self) -> bool:
        return self.name.partition(".")[0] == "env" or self.name in _SHAPES_OF_STEPS

    @property
    def is_code(self) -> bool:
        return self.name == "algorithm" or _DIGEST in f"{self.before}{self.after}" or FILE_MODULE in f"{self.before}"

    def __str__(self) -> str:
        before, after = (each.partition(_DIGEST)[0] if each else "not set" for each in (self.before, self.after))
        if self.name.endswith(".contents"):
            return f"the data of {self.name.removesuffix('.contents')} differs"
        if self.name == "env.code":
            return "the environment's code, or a value that it uses, differs"
        if before == after or FILE_MODULE in before:
            return f"the code of {self.name}, or a value that it uses, differs"
        return f"{self.name} was {before} and is now {after}"


@dataclass(frozen=True)
class Experiment:
    """Attributes:
    values: each setting as text, by its name in `--set`. The user's own code has a digest after its name.
    defaults: the names of those that were left at their defaults.
    changed_at: the frame counts at which the run went on as another experiment.
    given: the names of those that were given, whatever their values. It is not stored.
    without_code: the same as format 1 knew it, which had no digests. None if this is one of those.
    earlier_code: the `env.code` by which format 2 knew its data set. It is not stored.
    """

    values: dict[str, str]
    defaults: frozenset[str]
    changed_at: tuple[int, ...] = ()
    given: frozenset[str] = frozenset()
    without_code: dict[str, str] | None = field(default_factory=dict)
    earlier_code: str | None = None

    @classmethod
    def of(cls, algorithm: Configurable, task: Any, project: Path | None) -> Self:
        """`project` is the folder that paths among the settings are taken relative to."""
        values: dict[str, str] = {}
        defaults: set[str] = set()
        _describe("algorithm", algorithm, project, values, defaults)
        values |= describe_task(task, project, defaults)
        if (demonstrations := getattr(algorithm, "_dataset", None)) is not None:
            values[_SHOWN] = fingerprint(demonstrations.fingerprinted())
        earlier = f"code{_DIGEST}{fingerprint(task.log.earlier_identity())}" if values["env"] == "Dataset" else None
        blind = cls.stored(None, serialization.encode(algorithm), serialization.encode(task))
        given = frozenset(f"algorithm.{name}" for name in algorithm._given)
        return cls(values, frozenset(defaults), given=given, without_code=blind.values, earlier_code=earlier)

    @classmethod
    def stored(cls, experiment: Mapping[str, Any] | None, algorithm: Any, env: Any) -> Self:
        """From a config or a checkpoint. The encoded `algorithm` and `env` serve where format 1 has no `experiment`."""
        if experiment is not None:
            return cls(dict(experiment["values"]), frozenset(experiment["defaults"]), tuple(experiment["changed_at"]))
        values: dict[str, str] = {}
        defaults: set[str] = set()
        _describe_encoded("algorithm", algorithm, values, defaults)
        _describe_encoded("env", env, values, defaults)
        return cls(values, frozenset(defaults), without_code=None)

    @classmethod
    def in_config(cls, config: Plain) -> Self:
        return cls.stored(config.get("experiment"), config["algorithm"], config["env"])

    @property
    def knows_code(self) -> bool:
        return self.without_code is not None

    @property
    def contents(self) -> dict[str, str]:
        """The digest of each data set, by the settings that only say where it lies."""
        found = {}
        if self.values["env"] in ("Dataset", "Data") and "env.code" in self.values:
            found["env.source"] = self.values["env.code"]
        if _SHOWN in self.values:
            found |= dict.fromkeys(("algorithm.demonstrations", "algorithm.demonstrations.source"), self.values[_SHOWN])
        return found

    def has_data_of(self, earlier: "Experiment") -> bool:
        """Whether both tasks are the same data, under whatever names."""
        theirs = earlier.contents.get("env.source")
        return theirs is not None and theirs in (self.contents.get("env.source"), self.earlier_code)

    def to_plain(self) -> Plain:
        return {"values": self.values, "defaults": sorted(self.defaults), "changed_at": list(self.changed_at)}

    def differences(self, earlier: "Experiment") -> list[Difference]:
        """A setting that both left at its default is no difference, whatever the default has become."""
        now = self.values if earlier.knows_code else self.without_code or {}
        found = []
        same = {name for name, _ in self.contents.items() & earlier.contents.items()}
        same |= {"env.source", "env.code"} if self.has_data_of(earlier) else set()
        same |= {_SHOWN} - earlier.values.keys()  # which format 2 did not record
        for name in dict.fromkeys([*now, *earlier.values]):
            if name in same:
                continue
            before, after = earlier.values.get(name), now.get(name)
            unset = (before is None or name in earlier.defaults) and (after is None or name in self.defaults)
            unset &= before is None or name not in self.given
            if before not in (after, _LEFT_BY_RUNS.get((name, after or ""), after)) and not unset:
                is_data = name == "env.code" and "env.source" in self.contents
                found.append(Difference("env.contents" if is_data else name, before, after))
        changed = {each.name for each in found if each.name not in ("algorithm", "env")}
        return [each for each in found if not any(each.name.startswith(f"{outer}.") for outer in changed)]

    def continuing(self, earlier: "Experiment", frames: int) -> "Experiment":
        """What a run that began as `earlier` is, once it goes on as this."""
        if self.differences(earlier):
            return replace(self, changed_at=(*earlier.changed_at, frames))
        values = self.values | (earlier.values if earlier.knows_code else {})
        return replace(self, values=values, defaults=self.defaults | earlier.defaults, changed_at=earlier.changed_at)

    def digest(self) -> str:
        """Of what was chosen, so that neither a new setting nor a new default changes it."""
        chosen = {
            name: _LEFT_BY_RUNS.get((name, text), text)
            for name, text in self.values.items()
            if name not in self.defaults and name not in self.contents
        }
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]

    def was_left_as(self, after: "Experiment") -> None:
        for name, text in after.values.items():
            if self.values.get(name, text) != text and _DIGEST in text:
                _LEFT_BY_RUNS[name, text] = self.values[name]


def describe_task(task: Any, project: Path | None, defaults: set[str] | None = None) -> dict[str, str]:
    """Its part of an Experiment's `values`. The names of those left at their defaults are added to `defaults`."""
    values: dict[str, str] = {}
    _describe("env", task, project, values, set() if defaults is None else defaults)
    if isinstance(task.source, str):
        values["env.source"] = without_folder(task.source)
    if (code := task.fingerprinted()) is not None:
        values["env.code"] = f"code{_DIGEST}{fingerprint(code, project)}"
    return values


def describe_eval_env(config: Plain, *, with_code: bool = True) -> dict[str, str]:
    """A stored run's `eval_env` as `describe_task` gives it; empty if it has none. Before format 3 it has no digest."""
    if with_code and config.get("eval_env"):
        return config["eval_env"]
    values: dict[str, str] = {}
    if (encoded := config["engine"]["settings"].get("eval_env")) is not None:
        is_task = isinstance(encoded, dict) and "$class" in encoded
        _describe_encoded("env" if is_task else "env.source", encoded, values, set())
    return values


def task_as_text(values: Mapping[str, str]) -> str:
    """The task among an Experiment's `values` on one line, as in `Pendulum-v1(g=3)`, with any digests."""
    parts = {name.removeprefix("env."): text for name, text in sorted(values.items()) if name.startswith("env.")}
    source, code = parts.pop("source", "None"), parts.pop("code", "").removeprefix("code")
    arguments = ", ".join(map("=".join, parts.items()))
    return f"{source}({arguments}){code}" if arguments else f"{source}{code}"


def without_digests(text: str) -> str:
    return re.sub(f"{_DIGEST}[0-9a-f]{{8}}", "", text)


def _describe(name: str, value: object, project: Path | None, values: dict[str, str], defaults: set[str]) -> None:
    encoded = serialization.encode(value)
    if isinstance(value, Configurable):
        is_ours = not serialization.mentions_user_code({"$class": encoded["$class"]})
        values[name] = _last_name(encoded["$class"]) + ("" if is_ours else _DIGEST + fingerprint(type(value), project))
        for key, setting in value.settings.items():
            known = set(values)
            _describe(f"{name}.{key}", setting, project, values, defaults)
            if key not in vars(value).get("_given", {}) or (
                serialization.is_default(value, key) and _DIGEST not in values[f"{name}.{key}"]
            ):
                defaults.update(values.keys() - known)
    elif isinstance(value, list | tuple) and any(isinstance(each, Configurable) for each in value):
        values[name] = f"{len(value)} parts"
        for place, each in enumerate(value):
            _describe(f"{name}.{place}", each, project, values, defaults)
    elif serialization.mentions_user_code(encoded):
        shown = getattr(value, "__name__", type(value).__name__)
        values[name] = f"{shown}{_DIGEST}{fingerprint(value, project)}"
    else:
        values[name] = portable(_text(encoded), project)


def _describe_encoded(name: str, encoded: Any, values: dict[str, str], defaults: set[str]) -> None:
    items = encoded.get("$tuple") if isinstance(encoded, dict) else encoded
    if isinstance(encoded, dict) and "$class" in encoded:
        values[name] = encoded["$class"] if FILE_MODULE in encoded["$class"] else _last_name(encoded["$class"])
        first = migrations.first_defaults().get(encoded["$class"], {})
        for key, setting in encoded["settings"].items():
            known = set(values)
            _describe_encoded(f"{name}.{key}", setting, values, defaults)
            if first and _text(first.get(key, setting)) == _text(setting) and (key in first or setting == 0):
                defaults.update(values.keys() - known)
    elif isinstance(items, list) and any(isinstance(each, dict) and "$class" in each for each in items):
        values[name] = f"{len(items)} parts"
        for place, each in enumerate(items):
            _describe_encoded(f"{name}.{place}", each, values, defaults)
    elif isinstance(encoded, dict) and "$partial" in encoded:
        values[name] = "an instance of functools:partial"  # all that format 1 knew of one
    else:
        values[name] = (
            without_folder(encoded) if name.endswith(".source") and isinstance(encoded, str) else _text(encoded)
        )


def _text(encoded: object) -> str:
    """`hidden=64` means `hidden=(64,)`. A long array counts by its digest."""
    items = encoded.get("$tuple") if isinstance(encoded, dict) else encoded
    text = serialization.as_text(items[0] if isinstance(items, list) and len(items) == 1 else encoded)
    return text if len(text) <= 1000 else f"{text[:40]}... ({hashlib.sha256(text.encode()).hexdigest()[:8]})"


def _last_name(qualified: str) -> str:
    return qualified.rpartition(":")[2].rpartition(".")[2]


def without_folder(source: str) -> str:
    """A file counts by what it holds."""
    return PurePath(source).name if PurePath(source).is_absolute() else source
