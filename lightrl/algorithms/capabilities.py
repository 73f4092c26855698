"""What a method can work with, declared once. A run that asks for anything else is refused before it starts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces import Discrete

from lightrl.config import checks
from lightrl.envs.spaces import Spaces
from lightrl.envs.teams import TeamSpaces

METHODS: dict[str, Any] = {}  # those that ship, by their names on the command line; the package fills it in
_ACTIONS = ("any", "discrete", "bounded", "discrete or bounded", "none")
_FEATURES = (
    *("workers", "local workers", "num_envs", "asynchronous", "publish_every"),
    *("learners", "compile", "precision", "gpu", "mps"),
)


def methods_that_fit(spaces: Spaces | TeamSpaces) -> list[str]:
    """The names of those that can learn by playing an environment of these spaces."""
    online = {name: method for name, method in METHODS.items() if not method.capabilities.is_offline}
    return [name for name, method in online.items() if not method.capabilities.why_not_spaces(spaces)]


@dataclass(frozen=True)
class Capabilities:
    """A method's `capabilities`.

    Args:
        actions: "any"; "discrete" for one `Discrete` choice; "bounded" for a `Box` with finite bounds;
            "discrete or bounded"; or "none".
        refuses: by a feature of a run, or a tuple of features that cannot go together, the reason and the remedy.
            The features are "workers", "local workers", "num_envs" above 1, "asynchronous", "publish_every",
            "learners", "compile", "precision", "gpu" and "mps". `{name}` in a reason is the method's.
        is_offline: whether it learns from a data set, and not by playing.
        is_team: whether it trains the several agents of a PettingZoo environment. `actions` are then each agent's.
    """

    actions: str = "any"
    refuses: Mapping[Any, str] = field(default_factory=dict)
    is_offline: bool = False
    is_team: bool = False

    def __post_init__(self) -> None:
        checks.one_of("actions", self.actions, _ACTIONS)
        for features in self.refuses:
            for feature in checks.several(features):
                checks.one_of("A feature", feature, _FEATURES)

    def why_not_spaces(self, spaces: Spaces | TeamSpaces) -> str | None:
        """The reason follows the method's name."""
        if self.actions == "none":
            return "does not act."
        if isinstance(spaces, TeamSpaces):
            return None if self.is_team else "is for a single agent."
        return "needs a PettingZoo environment." if self.is_team else self.why_not_actions(spaces)

    def why_not_actions(self, spaces: Spaces) -> str | None:
        if self.actions == "discrete" and not isinstance(spaces.action, Discrete):
            return f"needs Discrete actions, and this environment's are {spaces.action}."
        if self.actions == "discrete or bounded" and isinstance(spaces.action, Discrete):
            return None
        if self.actions.endswith("bounded") and not spaces.actions.continuous:
            kinds = "" if self.actions == "bounded" else "Discrete or "
            return f"needs {kinds}continuous (Box) actions, and this environment's are {spaces.action}."
        if self.actions.endswith("bounded") and not (spaces.actions.bounded or spaces.on_device):
            return (
                f"needs finite action bounds of a real size, and this environment's are {spaces.action}. Give its "
                "action_space the range that the task can use, such as Box(-1, 1), or set action_bound."
            )
        return None

    def why_not_run(self, name: str, features: Collection[str]) -> str | None:
        for together, reason in self.refuses.items():
            if all(each in features for each in checks.several(together)):
                return reason.replace("{name}", name)
        return None
