"""A gated transformer with a sliding window: GTrXL (Parisotto et al. 2020), https://arxiv.org/abs/1910.06764."""

import torch
from torch import Tensor, nn

from lightrl.config import checks
from lightrl.errors import UsageError
from lightrl.networks.cores import Core, CoreInput, CoreSizes


class Transformer(Core):
    """The core "transformer". Each layer attends to its own inputs at this step and at the `window` steps before it.

    Positions are relative, and learned (Shaw et al. 2018). For other sizes, say `core=partial(Transformer, window=64)`.
    """

    has_large_state = True

    def __init__(self, sizes: CoreSizes, layers: int = 2, window: int = 16, heads: int = 4) -> None:
        super().__init__()
        if sizes.units % checks.whole("heads", heads):
            raise UsageError(f"core_size ({sizes.units}) must be a multiple of the transformer's {heads} heads.")
        self.window = checks.whole("window", window)
        self.embed = nn.Linear(sizes.inputs, sizes.units)
        self.embed.weight.data[:, sizes.features :] *= 4  # or the previous action and reward drown among the features
        self.layers = nn.ModuleList(_Layer(sizes.units, window, heads) for _ in range(checks.whole("layers", layers)))
        self.widths = [window] + [window * sizes.units] * layers  # which slots are of this episode, and their inputs

    def scan(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        is_held, *memories = state.split_with_sizes(self.widths, -1)
        x, steps = self.embed(inputs.joined()), inputs.is_init.shape[1]
        episode = torch.cat([(is_held > 0).long() - 1, inputs.is_init.long().cumsum(1)], 1)  # -1 for an empty slot
        place = torch.arange(self.window + steps, device=x.device)
        distance = place[self.window :, None] - place
        is_seen = (episode[:, self.window :, None] == episode[:, None]) & (distance >= 0) & (distance <= self.window)
        is_kept = (episode[:, steps:] == episode[:, -1:]).to(state.dtype)
        parts = [is_kept]
        for layer, memory in zip(self.layers, memories, strict=True):
            known = torch.cat([memory.unflatten(1, (self.window, -1)), x], 1)
            parts.append((known[:, steps:] * is_kept.unsqueeze(-1)).flatten(1))
            x = layer(x, known, is_seen, distance.clamp(0, self.window))
        return x, torch.cat(parts, -1)


class _Layer(nn.Module):
    def __init__(self, width: int, window: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first_norm, self.second_norm = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_and_value = nn.Linear(width, width), nn.Linear(width, 2 * width, bias=False)
        self.position_keys = nn.Linear(width, window + 1, bias=False)
        # At first each head prefers recent steps, more or less strongly, as in ALiBi (Press et al. 2022).
        slopes = 2.0 * 0.25 ** torch.arange(heads)
        self.position_bias = nn.Parameter(-slopes[:, None] * (torch.arange(window + 1) - 1).abs())
        self.output, self.first_gate, self.second_gate = nn.Linear(width, width), _Gate(width), _Gate(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, known: Tensor, is_seen: Tensor, distance: Tensor) -> Tensor:
        """`known` is the memory followed by `x`. `is_seen` is [B, T, known], and `distance` [T, known]."""
        known = self.first_norm(known)
        query = self._by_head(self.query(known[:, -x.shape[1] :]))
        key, value = map(self._by_head, self.key_and_value(known).chunk(2, -1))
        query = query * query.shape[-1] ** -0.5
        by_position = query @ self._by_head(self.position_keys.weight[None]).mT + self.position_bias[:, None]
        scores = query @ key.mT + by_position.gather(-1, distance.expand(*query.shape[:2], -1, -1))
        attended = scores.masked_fill(~is_seen[:, None], -torch.inf).softmax(-1) @ value
        x = self.first_gate(x, self.output(attended.transpose(1, 2).flatten(2)).relu())
        return self.second_gate(x, self.mlp(self.second_norm(x)).relu())

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class _Gate(nn.Module):
    """A GRU's gates in place of a residual sum. It starts near the identity in `x`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = nn.Linear(2 * width, 2 * width, bias=False)
        self.candidate = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        reset, update = self.gates(torch.cat([x, y], -1)).chunk(2, -1)
        candidate = self.candidate(torch.cat([reset.sigmoid() * x, y], -1)).tanh()
        return x + (update - 2).sigmoid() * (candidate - x)
