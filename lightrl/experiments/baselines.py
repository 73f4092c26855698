"""Scores of policies that were not trained, kept as small files that a report finds beside the runs."""

import hashlib
import json
import os
import re
import statistics
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightrl.aliases import Plain, Results
from lightrl.config import serialization
from lightrl.config.fingerprint import fingerprint
from lightrl.engine import Engine
from lightrl.envs.factory import Env
from lightrl.errors import UsageError
from lightrl.storage import files, layout
from lightrl.storage.description import Origin, project_for
from lightrl.storage.experiment import describe_task, task_as_text

RANDOM = "random"
SUFFIX = ".baseline.json"
_SETTINGS = ("eval_max_steps", "eval_epsilon")
_RANDOM_EPISODES = 30


class Baseline(NamedTuple):
    """Attributes:
    scoring: what its scores are of, as a `Group` has it, but for the number of episodes.
    score: the mean return of all its episodes.
    """

    name: str
    scoring: dict[str, str]
    score: float
    episodes: int


def evaluate_baseline(
    function: Callable[..., Any] | str, env: Any, *, out: str | os.PathLike[str], engine: Engine | None = None
) -> Results:
    """`engine.evaluate(function, env)`, whose results are also kept in the folder `out` for a report to draw.

    Args:
        function: from an observation to an action, or "random". Its name is the baseline's.
    """
    engine, env, folder = engine or Engine(), Env.of(env), Path(out).expanduser()
    files.require_writable(folder)
    code, results = fingerprint(function), engine.evaluate(function, env)
    name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    scoring = {"measure": "return", "task": task_as_text(describe_task(env, project_for(Origin(), env)))}
    scoring |= {f"engine.{each}": serialization.as_text(getattr(engine, each)) for each in _SETTINGS}
    about = {
        "format_version": layout.FORMAT_VERSION,
        "name": name,
        "code": code,
        "scoring": scoring,
        "seed": engine.seed,
    }
    digest = hashlib.sha256(json.dumps([about, engine.eval_episodes]).encode()).hexdigest()[:8]
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files.write_json(folder / (re.sub(r"\W+", "_", name)[:60] + f"-{digest}{SUFFIX}"), about | {"results": results})
    return results


def read_baselines(paths: Iterable[Path]) -> tuple[list[Baseline], list[str]]:
    """And a note on each file that was left out. Functions of one name on one task are told apart by their code."""
    found: dict[tuple[str, str, str], dict[int, tuple[int, float]]] = {}  # by seed, its most episodes and their mean
    baselines, notes = [], []
    for path in paths:
        try:
            layout.check_version(stored := json.loads(path.read_bytes()), path)
            played = int(stored["results"]["episodes"]), float(stored["results"]["return_mean"])
            seeds = found.setdefault((stored["name"], json.dumps(stored["scoring"]), stored["code"]), {})
            seeds[stored["seed"]] = max(played, seeds.get(stored["seed"], played))
        except (ValueError, KeyError, TypeError, OSError) as error:
            notes.append(f"{path} cannot be read, and is left out ({type(error).__name__}: {error}).")
    for (name, of, code), seeds in found.items():
        counts, means = zip(*seeds.values(), strict=True)
        name += f" #{code}" if sum(key[:2] == (name, of) for key in found) > 1 else ""
        baselines.append(Baseline(name, json.loads(of), statistics.fmean(means, counts), sum(counts)))
    return baselines, notes


def random_engine(settings: Plain) -> Engine:
    """For random play, on a task that an Engine with these settings evaluates on."""
    return Engine(eval_episodes=_RANDOM_EPISODES, **{name: settings[name] for name in _SETTINGS if name in settings})


def is_published(encoded: Any) -> bool:
    """Whether a stored task is only an id and plain arguments, so that playing it runs no code of the run's."""
    settings = encoded.get("settings", {}) if isinstance(encoded, dict) else {"source": encoded}
    source, is_env = settings.get("source"), isinstance(encoded, str) or encoded.get("$class") == "lightrl:Env"
    is_plain = all(isinstance(each, int | float | None) for name, each in settings.items() if name != "source")
    return is_env and is_plain and isinstance(source, str) and bool(re.fullmatch(r"(atari:|envpool:)?[\w/-]+", source))


def play_at_random(config: Plain) -> float | None:
    """The mean return on a stored run's task of evaluation, if that is a published one that can be played here."""
    settings = config["engine"]["settings"]
    if is_published(task := settings.get("eval_env") or config["env"]):
        with suppress(UsageError):
            return random_engine(settings).evaluate(RANDOM, serialization.decode(task))["return_mean"]
    return None
