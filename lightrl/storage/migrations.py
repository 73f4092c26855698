"""From what earlier releases stored to the present format."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from lightrl.config import serialization
from lightrl.config.configurable import Configurable


def upgrade_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Takes lightrl's entry. Renamed weights are found as they are loaded."""
    if stored["format_version"] > 1:
        return stored
    run, last = stored["run"], stored["run"]["milestones"]
    evaluation = {
        "begun_at": last.get("submitted", last["evaluated"]),
        "results_frames": last["evaluated"],
        "results": last["evaluation"],
        "best_frames": last["best_frames"],
        "best_score": last["best_return"],
    }
    upgraded = {
        "seed": run["seed"],
        "seconds": run["seconds"],
        "evaluation": evaluation,
        "log": {"logged_at": last["logged"], **run["tally"]},
        "checkpoints": {"numbered_at": last["numbered"]},
        "schedulers": None,
        "learners": [{"source": run["source"], "generators": run["generators"]}, *run.get("other_learners", [])],
    }
    algorithm = stored["algorithm"]
    if "value_clip" in algorithm["settings"]:  # a PPO, from before it could centre its values
        algorithm = algorithm | {"settings": {"center_values": False} | algorithm["settings"]}
    return stored | {
        "algorithm": algorithm,
        "env": upgrade_env(stored["env"], stored["env_package"]),
        "run": upgraded,
        "frozen": {},
        "experiment": None,
    }


def upgrade_env(encoded: dict[str, Any], package: str | None) -> dict[str, Any]:
    """An id such as PongNoFrameskip-v4 meant ale-py's raw game, which now has that package's name before it."""
    source = encoded["settings"].get("source")
    if package == "ale_py" and isinstance(source, str) and ":" not in source:
        return encoded | {"settings": encoded["settings"] | {"source": f"ale_py:{source}"}}
    return encoded


@cache
def first_defaults() -> dict[str, dict[str, Any]]:
    """The encoded defaults of 0.1.0, by class. That release's folder names and settings are read against them."""
    return json.loads((Path(__file__).parent / "defaults-0.1.0.json").read_bytes())


def first_digest(parts: list[Any]) -> str:
    """What 0.1.0 put in the folder names of `--resume auto`. Later settings count only where they are used."""
    return hashlib.sha256(json.dumps(_as_first_encoded(parts), sort_keys=True).encode()).hexdigest()[:6]


def _as_first_encoded(value: Any) -> Any:
    if type(value) in (list, tuple):
        items = list(map(_as_first_encoded, value))
        return items if type(value) is list else {"$tuple": items}
    if not isinstance(value, Configurable):
        return serialization.encode(value)
    name = serialization.qualified_name(type(value))
    first, given = first_defaults().get(name, {}), vars(value).get("_given", {})
    chosen = {
        key: _as_first_encoded(each)
        for key, each in given.items()
        if key in first or not serialization.is_default(value, key)
    }
    return {"$class": name, "settings": first | chosen}
