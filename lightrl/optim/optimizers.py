"""The settings that choose an optimiser."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

from lightrl.aliases import Settings, StateDict
from lightrl.config import checks, serialization
from lightrl.errors import UsageError
from lightrl.fast import switch

_BETAS, _EPS = (0.9, 0.999), 1e-8
_MADE_WITH = "made_with"  # the key of a parameter group that holds what a user's optimiser was made with


@dataclass(kw_only=True)
class Optimization:
    """The optimiser settings of every method that takes gradient steps on a policy.

    Args:
        optimizer: "adam", "adamw" or "rmsprop"; or an optimiser's class, or a function that makes one from
            parameters. Its rate is still the setting `lr`.
        betas: Adam's decay rates for its two moments. RMSprop uses the second.
        optimizer_eps: what either adds to the denominator of a step.
    """

    optimizer: str | Callable[..., Optimizer] = "adam"
    betas: Sequence[float] = _BETAS
    optimizer_eps: float = _EPS

    def __post_init__(self) -> None:
        checks.maker("optimizer", self.optimizer, "parameters", ("adam", "adamw", "rmsprop"))
        self.betas = tuple(checks.number("Each of betas", beta, 0, 0.999999) for beta in checks.several(self.betas))
        if len(self.betas) != 2:
            raise UsageError(f"betas must be two numbers, such as (0.9, 0.999), got {self.betas!r}.")
        self.optimizer_eps = checks.positive("optimizer_eps", self.optimizer_eps)

    @staticmethod
    def fixed_at_start(settings: Settings) -> Settings:
        text = serialization.as_text(serialization.encode(settings.get("optimizer")))
        name = "partial" if text.startswith("partial(") else text.rpartition(":")[2]  # its class is compared on loading
        betas, eps = checks.several(settings.get("betas")), settings.get("optimizer_eps")
        has_two_rates = settings.get("critic_lr") is not None
        return {"optimizer": name, "betas": betas, "optimizer_eps": eps, "Whether there is a critic_lr": has_two_rates}

    def make(self, groups: list[Settings]) -> Optimizer:
        """Each of the parameter groups has its own `lr`."""
        if not isinstance(self.optimizer, str):
            optimizer = self._make_users(self.optimizer, groups)[0]
            _keep_edits_on_loading(optimizer)
            return optimizer
        if self.optimizer == "rmsprop":
            return torch.optim.RMSprop(groups, alpha=self.betas[1], eps=self.optimizer_eps, foreach=True)
        kind: Callable[..., Optimizer] = torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam
        return kind(groups, betas=self.betas, eps=self.optimizer_eps, fused=switch.missing_name() is None)

    def try_out(self) -> list[str]:
        """Refuses a user's optimiser that cannot be made. Returns notes of whatever has no effect with it."""
        if isinstance(self.optimizer, str):
            return []
        group = {"params": [torch.zeros(2, 2, requires_grad=True)], "lr": 1.234e-4}
        return self._make_users(self.optimizer, [group])[1]

    def _make_users(self, make: Callable[..., object], groups: list[Settings]) -> tuple[Optimizer, list[str]]:
        fixed = make.keywords if isinstance(make, partial) else {}
        takes, rate = inspect.signature(make).parameters.keys() - fixed.keys(), groups[0]["lr"]
        arguments, notices = {"lr": rate} if "lr" in takes else {}, []
        offered = ("betas", "betas", self.betas, _BETAS), ("optimizer_eps", "eps", self.optimizer_eps, _EPS)
        for setting, name, value, default in offered:
            if value != default and name in takes:
                arguments[name] = value
            elif value != default:
                notices.append(f"{setting} has no effect with this optimizer.")
        try:
            optimizer = make(groups, **arguments)
        except TypeError as error:
            raise UsageError(f"optimizer could not be made from parameters alone: {error}.") from error
        if not isinstance(optimizer, Optimizer):
            raise UsageError(f"optimizer must make a torch optimiser, and gave a {type(optimizer).__name__}.")
        usual = inspect.signature(type(optimizer)).parameters.get("lr")
        unchosen = (rate, None) if "lr" in fixed or usual is None else (rate, None, usual.default)
        if (own_rate := optimizer.defaults.get("lr")) not in unchosen:
            notices.append(f"The optimizer's own lr of {own_rate} has no effect. Set the algorithm's lr.")
        return optimizer, notices


def _keep_edits_on_loading(optimizer: Optimizer) -> None:
    """Loading a state would bring back the old value of any argument that the user has changed since."""
    plain = {name: each for name, each in optimizer.defaults.items() if isinstance(each, int | float | str | tuple)}
    made_with = plain | {"lr": None, "class": type(optimizer).__name__}
    for group in optimizer.param_groups:
        group[_MADE_WITH] = made_with

    def keep_edits(_: Optimizer, state: StateDict) -> StateDict:
        groups = []
        for group in state["param_groups"]:
            before = group.get(_MADE_WITH, made_with)
            if before["class"] != made_with["class"]:
                raise UsageError(
                    f"optimizer cannot change on resuming: the run's is {before['class']}. Start a new run for that."
                )
            edits = {name: each for name, each in made_with.items() if before.get(name) != each}
            groups.append(group | edits | {_MADE_WITH: made_with})
        return state | {"param_groups": groups}

    optimizer.register_load_state_dict_pre_hook(keep_edits)


def optimizers_in(configured: object) -> list[Optimizer]:
    """The optimisers in any of the forms that Lightning lets `configure_optimizers` return."""
    found: list[Optimizer] = []
    apply_to_collection(configured, Optimizer, found.append)
    return found
