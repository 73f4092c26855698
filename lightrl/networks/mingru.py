"""minGRU (Feng et al. 2024), https://arxiv.org/abs/2410.01201: gates that ignore the state, and so run in parallel."""

import torch
from torch import Tensor, nn

from lightrl.config import checks
from lightrl.networks.cores import Core, CoreInput, CoreSizes


class MinGRU(Core):
    """The core "mingru": `layers` residual blocks, each of h' = (1 - z) h + z W x and a small network."""

    has_large_state = True

    def __init__(self, sizes: CoreSizes, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(sizes.inputs, sizes.units)
        self.embed.weight.data[:, sizes.features :] *= 4  # or the previous action and reward drown among the features
        self.blocks = nn.ModuleList(_Block(sizes.units) for _ in range(checks.whole("layers", layers)))
        self.widths = [sizes.units] * layers

    def scan(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        x, keep, parts = self.embed(inputs.joined()), ~inputs.is_init.unsqueeze(-1), []
        for block, hidden in zip(self.blocks, state.split_with_sizes(self.widths, -1), strict=True):
            x, hidden = block(x, hidden, keep)
            parts.append(hidden)
        return x, torch.cat(parts, -1)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.drive = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.drive.bias.data[:width] = torch.linspace(-3, 1, width)  # memories from one step to twenty
        self.mlp = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, hidden: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        seen = self.norm(x)
        gate, candidate = self.drive(seen).chunk(2, -1)
        gate = gate.sigmoid()
        hiddens = linear_recurrence((1 - gate) * keep, gate * candidate, hidden)
        return x + self.mlp(torch.cat([seen, hiddens], -1)), hiddens[:, -1]


def linear_recurrence(decay: Tensor, drive: Tensor, start: Tensor) -> Tensor:
    """h[t] = decay[t] h[t - 1] + drive[t] for [B, T, _] tensors, from the [B, _] `start`, in log2(T) passes."""
    span = 1
    while span < drive.shape[1]:
        earlier_drive = nn.functional.pad(drive[:, :-span], (0, 0, span, 0))
        earlier_decay = nn.functional.pad(decay[:, :-span], (0, 0, span, 0), value=1.0)
        drive, decay, span = drive + decay * earlier_drive, decay * earlier_decay, 2 * span
    return drive + decay * start[:, None]
