"""Reading, setting and calling the attributes of environments, through their wrappers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from lightrl.errors import UsageError, suggest


@dataclass(frozen=True)
class EnvRequest:
    """`kind` is "get", "set" or "call". The arguments are pickled, so each environment gets a copy of its own."""

    kind: str
    name: str
    pickled: bytes

    @classmethod
    def of(cls, kind: str, name: str, /, *args: Any, **kwargs: Any) -> "EnvRequest":
        try:
            return cls(kind, name, cloudpickle.dumps((args, kwargs)))
        except Exception as error:
            raise UsageError(f"What is given for {name} cannot be sent to environments ({error}).") from error

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return cloudpickle.loads(self.pickled)

    @property
    def lasts(self) -> bool:
        """Whether new environments are to get it too."""
        return self.kind == "set" or (self.kind == "call" and self.name.startswith("set_"))

    def apply(self, envs: Sequence[Sequence[Any]]) -> list[Any]:
        """Takes the layers of each environment, outermost first. The first layer that has the name is the one meant."""
        owners = {id(owner): owner for owner in map(self.owner, envs)}
        return [self._apply(owner) for owner in owners.values()]

    def owner(self, layers: Sequence[Any]) -> Any:
        # A wrapper that only passes reads on to its environment would keep a value that was set to itself.
        for has_it in (lambda layer: self.name in dir(layer), lambda layer: hasattr(layer, self.name)):
            for layer in filter(has_it, layers):
                return layer
        known = [name for layer in layers for name in dir(layer) if not name.startswith("_")]
        raise UsageError(f"The environment has no attribute {self.name!r}. {suggest(self.name, known)}")

    def _apply(self, owner: Any) -> Any:
        args, kwargs = self.arguments
        if self.kind == "set":
            return setattr(owner, self.name, *args)
        found = getattr(owner, self.name)
        if self.kind == "call" and not callable(found):
            raise UsageError(f"The environment's {self.name} is not a method. Read it with get_attr.")
        return found(*args, **kwargs) if self.kind == "call" else found


def with_change(changes: Sequence[EnvRequest], change: EnvRequest) -> tuple[EnvRequest, ...]:
    """The latest for each name, oldest first."""
    return (*(each for each in changes if each.name != change.name), change)
