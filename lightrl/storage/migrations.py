"""From what earlier releases stored to the present format."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightrl.aliases import Plain, StateDict
from lightrl.config import serialization, unpickling
from lightrl.config.configurable import Configurable
from lightrl.storage.later_settings import add_later_settings

_TARGET_NETWORKS = {r"^lagged\.": "target_network.", r"^lagged_(critics|head|novelty_q|option_net)\.": r"target_\1."}


def upgrade_checkpoint(content: StateDict) -> None:
    """Takes Lightning's whole dictionary, and changes it in place."""
    version = content["lightrl"]["format_version"]
    add_later_settings(content["lightrl"])
    if version < 2:
        content["lightrl"] = _from_format_1(content["lightrl"])
        _rename_weights(content, _TARGET_NETWORKS)
    if version < 3:
        _keep_epsilon(content["state_dict"])
        _keep_sides(content["lightrl"]["spaces"])
        _move_to_reward_pipeline(content)


def _rename_weights(content: StateDict, patterns: dict[str, str]) -> None:
    for old, new in patterns.items():
        content["state_dict"] = {re.sub(old, new, name): each for name, each in content["state_dict"].items()}


def _keep_epsilon(weights: StateDict) -> None:
    """Normalisers added 1e-8 to the variance whenever they used it."""
    for name in weights:
        if re.search(r"moments(\.\d+)?\.var$", name):
            weights[name] = weights[name] + 1e-8


def _move_to_reward_pipeline(content: StateDict) -> None:
    """RND's predictor was Q-learning's last optimiser, or else a parameter group of another method's."""
    member = r"^(learners\.\d+\.)?"
    moves = {member + r"reward_moments\.": r"\1reward_pipeline.scaler."}
    for name in ("_additions.novelty", "novelty"):
        if any(key.endswith(f"{name}._extra_state") for key in content["state_dict"]):  # not a user's own of that name
            moves[member + re.escape(f"{name}.")] = r"\1reward_pipeline.novelty."
    _rename_weights(content, moves)
    for optimizer in [each for each in content.get("optimizer_states", ()) if "param_groups" in each]:
        for group in [each for each in optimizer["param_groups"] if each.get("rate", "").endswith("novelty_lr")]:
            optimizer["param_groups"].remove(group)
            states = [optimizer["state"].pop(number, {}) for number in group["params"]]
            if all("exp_avg" in each for each in states):  # it is always Adam now
                content["lightrl"]["run"]["novelty_moments"] = dict(enumerate(states))
        if not optimizer["param_groups"]:
            content["optimizer_states"].pop()


def split_returns(saved: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
    """Before format 3, a collector's unpickled state held its running returns. Gives it without them, and those."""
    for place, kind in ((3, np.ndarray), (5, dict)):  # a single agent's, and a team's by group
        if len(saved) > place + 1 and isinstance(saved[place], kind):
            return (*saved[:place], *saved[place + 1 :]), saved[place]
    return saved, None


def upgrade_streams(columns: dict[tuple[str, ...], np.ndarray], state: StateDict, fresh: StateDict) -> StateDict:
    """Format 2 kept a team's steps under way by their keys in a batch. `fresh` is what new streams save."""
    inputs, own = fresh["actor"][1], fresh["own"]
    seen = inputs["observation"] if isinstance(inputs["observation"], dict) else {"": inputs["observation"]}
    arrays: dict[tuple[str, ...], np.ndarray]
    arrays = {("observation", name): leaf for name, leaf in (seen | own["privileged"]).items()}
    arrays |= {("is_init",): inputs["is_init"], ("feedback",): inputs["feedback"], ("action_mask",): inputs["mask"]}
    arrays |= {("action",): fresh["action"], ("state",): own["state"]}
    for key, values in columns.items():
        if key in arrays:
            arrays[key][:] = values
        else:
            own["extras"][key[0]] = values
    return fresh | {"actor": (state.pop("core"), inputs, state.pop("exploration", {}), state)}


def stored_returns(learner: StateDict) -> dict[str, torch.Tensor]:
    """A learner's running returns, by the names of their scalers. It may unpickle, so it is only for resuming."""
    if "returns" in learner or not (collectors := (learner.get("source") or {}).get("collectors")):
        return learner.get("returns", {})
    try:
        found = [split_returns(unpickling.loads(each["pickle"].numpy()))[1] for each in collectors]
    except Exception:  # the collectors will say why they start new episodes
        return {}
    if isinstance(found[0], dict):
        owners = {f"learners.{place}.": [each[name] for each in found] for place, name in enumerate(found[0])}
    else:
        owners = {"": found}
    return {f"{name}reward_pipeline.scaler": torch.tensor(np.concatenate(parts)) for name, parts in owners.items()}


def _keep_sides(spaces: Plain) -> None:
    """A game's sides came from its agents' names, as in red_0 and blue_0. With one such name, each was its own."""
    if "is_zero_sum" not in spaces:
        return
    sides: dict[str, list[str | int]] = {}
    for agent, _ in spaces["agents"]:
        sides.setdefault(str(agent).rpartition("_")[0] or str(agent), []).append(agent)
    spaces["sides"] = sides if len(sides) > 1 else {str(agent): [agent] for agent, _ in spaces["agents"]}


def _from_format_1(stored: StateDict) -> StateDict:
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
    return stored | {
        "env": upgrade_env(stored["env"], stored["env_package"]),
        "run": upgraded,
        "frozen": {},
        "experiment": None,
    }


def upgrade_env(encoded: Plain, package: str | None) -> Plain:
    """An id such as PongNoFrameskip-v4 meant ale-py's raw game, which now has that package's name before it."""
    source = encoded["settings"].get("source")
    if package == "ale_py" and isinstance(source, str) and ":" not in source:
        return encoded | {"settings": encoded["settings"] | {"source": f"ale_py:{source}"}}
    return encoded


@cache
def first_defaults() -> dict[str, Plain]:
    """The encoded defaults of 0.1.0, by class. That release's folder names and settings are read against them."""
    return json.loads((Path(__file__).parent / "defaults-0.1.0.json").read_bytes())


def first_digest(parts: Sequence[object]) -> str:
    """What 0.1.0 put in the folder names of `--resume auto`. Later settings count only where they are used."""
    return hashlib.sha256(json.dumps(_as_first_encoded(parts), sort_keys=True).encode()).hexdigest()[:6]


def _as_first_encoded(value: Any) -> object:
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
