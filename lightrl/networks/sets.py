"""Encoders of sets and of graphs. Neither the order of the rows nor the padding changes what they give."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightrl.envs.padding import Padded
from lightrl.networks.layers import hidden_layers
from lightrl.runtime.tracing import is_traced

WIDTH, ROUNDS = 64, 2


class SetEncoder(nn.Module):
    """Deep Sets (Zaheer et al. 2017): one network for each element, and then their mean, their maximum and their count.

    Each element is read beside the `context` features of the rest of the observation, which it may depend on.
    """

    def __init__(self, padded: Padded, context: int) -> None:
        super().__init__()
        self.rows = padded.rows[0]
        self.embed = hidden_layers(self.rows.width + context, (WIDTH, WIDTH), "relu")

    def forward(self, leaves: Mapping[str, Tensor], context: Tensor) -> Tensor:
        """[N, features]. Stacked frames are encoded one by one."""
        valid = self._valid(leaves[self.rows.valid])
        elements = _rows(leaves[self.rows.name], valid)
        beside = context.repeat_interleave(leaves[self.rows.valid][0].numel() // self.rows.limit, 0)
        x = self.embed(torch.cat([elements, beside[:, None].expand(-1, valid.shape[1], -1)], -1))
        x, count = self.relate(x, leaves) * valid, valid.sum(1)  # no feature is negative, so 0 is never above them
        pooled = torch.cat([x.sum(1) / count.clamp(min=1), x.amax(1), count.log1p()], -1)
        return pooled.reshape(context.shape[0], -1)

    def relate(self, x: Tensor, leaves: Mapping[str, Tensor]) -> Tensor:
        return x

    def _valid(self, valid: Tensor) -> Tensor:
        """[sets, rows, 1]."""
        valid = valid.flatten(0, -2)
        if valid.is_cpu and not is_traced(valid):  # skip the rows that are padding in the whole batch
            valid = valid[:, : int(valid.any(0).nonzero().max()) + 1 if valid.any() else 1]
        return valid.unsqueeze(-1)


class GraphEncoder(SetEncoder):
    """Before pooling, nodes pass messages along their edges and against them (Gilmer et al. 2017)."""

    def __init__(self, padded: Padded, context: int) -> None:
        super().__init__(padded, context)
        self.edges, self.links = padded.rows[1], str(padded.links)
        self.messages = nn.ModuleList(nn.Linear(2 * WIDTH + self.edges.width, 2 * WIDTH) for _ in range(ROUNDS))
        self.updates = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(ROUNDS))

    def relate(self, x: Tensor, leaves: Mapping[str, Tensor]) -> Tensor:
        valid = self._valid(leaves[self.edges.valid])
        source, target = (end.expand(-1, -1, WIDTH) for end in _rows(leaves[self.links], valid).long().chunk(2, -1))
        features = [_rows(leaves[self.edges.name], valid)] if self.edges.width else []
        for message, update in zip(self.messages, self.updates, strict=True):
            pairs = torch.cat([x.gather(1, source), x.gather(1, target), *features], -1)
            along, against = (message(pairs).relu() * valid).chunk(2, -1)
            heard = torch.zeros_like(x).scatter_add(1, target, along).scatter_add(1, source, against)
            x = (x + update(torch.cat([x, heard], -1))).relu()
        return x


def _rows(leaf: Tensor, valid: Tensor) -> Tensor:
    return leaf.flatten(0, -3)[:, : valid.shape[1]].where(valid > 0, 0.0)
