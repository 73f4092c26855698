"""Many sets of weights for one policy, run as a single forward pass."""

import copy
from functools import partial

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl.errors import UsageError
from lightrl.networks.cores import LSTM, Core, Parts, gru_step, lstm_step
from lightrl.networks.mingru import MinGRU
from lightrl.networks.transformer import Transformer
from lightrl.policies.base import Policy


def evolved(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that a candidate sets, in its order."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


class Population:
    """`policy` is a copy whose rows belong to the candidates in equal, consecutive groups."""

    def __init__(self, original: Policy, size: int, device: torch.device) -> None:
        self.policy = copy.deepcopy(original).to(device)
        parameters = list(evolved(self.policy).values())
        self._stacks = {each: each.new_zeros(size, *each.shape) for each in parameters}
        self._unplaced = set(parameters)
        if evolved(self.policy.trunk.encoder):
            self.policy.trunk.encoder = _Mapped(self.policy.trunk.encoder, self._take(self.policy.trunk.encoder))
        if isinstance(core := self.policy.trunk.core, Transformer | MinGRU):
            self.policy.trunk.core = _Mapped(core, self._take(core))  # type: ignore[assignment]
        self._replace_layers(self.policy)
        if unplaced := [name for name, each in self.policy.named_parameters() if each in self._unplaced]:
            raise UsageError(f"{unplaced[0]} cannot be evolved. Keep your own weights in the encoder or in nn.Linear.")
        self.policy.anchor = nn.Parameter(torch.empty(0, device=device))  # a policy finds its device by a parameter

    def load(self, candidates: Tensor) -> None:
        """[size, n] flattened weights."""
        parts = candidates.split_with_sizes([each.numel() for each in self._stacks], 1)
        for stack, part in zip(self._stacks.values(), parts, strict=True):
            stack.copy_(part.reshape(stack.shape))

    def _take(self, module: nn.Module) -> dict[str, Tensor]:
        self._unplaced -= set(evolved(module).values())
        return {name: self._stacks[each] for name, each in evolved(module).items()}

    def _replace_layers(self, parent: nn.Module) -> None:
        for name, child in parent.named_children():
            if isinstance(child, _Mapped) or not evolved(child):
                continue
            if type(child).forward is nn.Linear.forward:
                setattr(parent, name, _Dense(**self._take(child)))
            elif type(child) is nn.GRUCell:
                setattr(parent, name, _GRUCell(*self._take(child).values()))
            elif type(child) is LSTM:
                setattr(parent, name, _LSTM(child.widths, *self._take(child).values()))
            else:
                self._replace_layers(child)


class _Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight.transpose(1, 2), None if bias is None else bias.unsqueeze(1)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(len(self.weight), -1, x.shape[-1])
        product = torch.bmm(groups, self.weight)
        return (product if self.bias is None else product.add_(self.bias)).view(*x.shape[:-1], -1)


class _GRUCell(nn.Module):
    def __init__(self, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor) -> None:
        super().__init__()
        self.drive, self.recurrent = _Dense(weight_ih, bias_ih), _Dense(weight_hh, bias_hh)

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        return gru_step(self.drive(x), self.recurrent(hidden), hidden, _sigmoid)


class _LSTM(Core):
    def __init__(
        self, widths: list[int], weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
    ) -> None:
        super().__init__()
        self.widths, self.drive, self.recurrent = widths, _Dense(weight_ih, bias_ih), _Dense(weight_hh, bias_hh)

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        parts = lstm_step(self.drive(x) + self.recurrent(parts[0]), parts[1], _sigmoid)
        return parts[0], parts


class _Mapped(nn.Module):
    """Any module, through `torch.vmap`."""

    def __init__(self, module: nn.Module, stacks: dict[str, Tensor]) -> None:
        super().__init__()
        self.module, self.stacks, self.size = module, stacks, len(next(iter(stacks.values())))

    def forward(self, *inputs: object) -> object:
        groups = apply_to_collection(inputs, Tensor, Tensor.unflatten, 0, (self.size, -1))
        dimensions = apply_to_collection(inputs, (Tensor, bool), lambda each: 0 if isinstance(each, Tensor) else None)
        call = torch.vmap(partial(torch.func.functional_call, self.module), (0, dimensions))
        return apply_to_collection(call(self.stacks, groups), Tensor, Tensor.flatten, 0, 1)


def _sigmoid(x: Tensor) -> Tensor:
    """torch's own rounds a tensor's last few entries differently, so results would depend on each worker's share."""
    return (x / 2).tanh().add_(1).div_(2)
