"""Training and eval mode, and frozen weights, kept as their owner set them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards each part has the mode that it had, so that a frozen backbone stays in eval mode."""
    training = [each for each in module.modules() if each.training]
    for each in training:
        vars(each)["training"] = False  # past the slow __setattr__ of modules
    try:
        yield
    finally:
        for each in training:
            vars(each)["training"] = True


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Gradients pass through it, and none is computed for its own parameters."""
    trained = [each for each in module.parameters() if each.requires_grad]
    for each in trained:
        each.requires_grad = False
    try:
        yield
    finally:
        for each in trained:
            each.requires_grad = True


def leave_eval_mode(module: nn.Module) -> None:
    """Undoes an `eval()` on the whole or on a child, such as a loaded policy, but for the parts that are frozen."""
    for part in (module, *module.children()):
        if not part.training:
            _train_unless_frozen(part)


def _train_unless_frozen(module: nn.Module) -> None:
    parameters = list(module.parameters())
    if not parameters or any(each.requires_grad for each in parameters):
        module.training = True
        for child in module.children():
            _train_unless_frozen(child)


class FrozenParts(NamedTuple):
    """The names of the parameters that take no gradient, and of the modules in eval mode."""

    parameters: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()

    @classmethod
    def of(cls, module: nn.Module) -> "FrozenParts":
        parameters = frozenset(name for name, each in module.named_parameters() if not each.requires_grad)
        return cls(parameters, frozenset(name for name, each in module.named_modules() if not each.training))

    def apply(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in self.parameters)
        for name, part in module.named_modules():
            part.training = name not in self.modules

    def changes_from(self, built: "FrozenParts") -> list[list[str]]:
        """As plain values. Only these are stored, so that an edit to how the networks are built takes effect."""
        return [sorted(names) for now, then in zip(self, built, strict=True) for names in (now - then, then - now)]

    def changed(self, changes: list[list[str]]) -> "FrozenParts":
        frozen, thawed, in_eval, in_training = changes
        return FrozenParts(self.parameters.union(frozen) - set(thawed), self.modules.union(in_eval) - set(in_training))
