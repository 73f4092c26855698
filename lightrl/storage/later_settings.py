"""Settings that are newer than a stored run. The command line imports this, so it needs no torch."""

from lightrl.aliases import Plain

# Each setting that PPO gained, the format that first had it, one that shows a PPO before that, and its value then.
_LATER_SETTINGS = (("center_values", 2, "value_clip", False), ("bounds_cost", 3, "center_values", 0))


def add_later_settings(stored: Plain) -> None:
    """Changes a config or our part of a checkpoint in place, so that a new default does not reach an old run."""
    for name, since, sign, value in _LATER_SETTINGS:
        settings = stored["algorithm"]["settings"]
        if stored["format_version"] < since and sign in settings and name not in settings:
            settings[name] = value
            if experiment := stored.get("experiment"):
                experiment["values"][f"algorithm.{name}"] = str(value)
                experiment["defaults"].append(f"algorithm.{name}")
