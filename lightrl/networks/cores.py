"""Recurrent cores. Each keeps its whole state in one [B, state_size] tensor, which is zero before the first episode."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

Parts = Sequence[Tensor]
FEEDBACK_GAIN = 8.0  # the few inputs for the previous action and reward would drown among the features


class CoreInput(NamedTuple):
    features: Tensor  # [B, T, features]
    feedback: Tensor  # [B, T, feedback]: the previous action and reward
    is_init: Tensor  # [B, T]: true on an episode's first step
    cue: Tensor  # [B, T, cue]: what an episodic memory looks up

    def joined(self) -> Tensor:
        return torch.cat([self.features, self.feedback], -1)


class Sizes(NamedTuple):
    features: int
    feedback: int
    cue: int
    units: int


class Core(nn.Module):
    """A subclass sets `widths`, those of the parts of its state, and defines `cell`. Its output has `units` entries."""

    widths: list[int]

    def forward(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, units] outputs, and the state after the last step. Nothing crosses the start of an episode."""
        parts: Parts = state.split_with_sizes(self.widths, -1)
        keeps = (~inputs.is_init).to(state.dtype).unsqueeze(-1).unbind(1)
        outputs = []
        for step, (x, keep) in enumerate(zip(self.project(inputs).unbind(1), keeps, strict=True)):
            output, parts = self.cell(x, self.restart(parts, keep, inputs, step))
            outputs.append(output)
        return torch.stack(outputs, 1), torch.cat(list(parts), -1)

    def unroll(self, inputs: CoreInput, state: Tensor) -> Tensor:
        """The outputs alone, which some cores can compute faster."""
        return self(inputs, state)[0]

    def project(self, inputs: CoreInput) -> Tensor:
        """The work that needs no state, done for all steps at once."""
        return inputs.joined()

    def restart(self, parts: Parts, keep: Tensor, inputs: CoreInput, step: int) -> Parts:
        """Clears the rows that start an episode, where the [B, 1] `keep` is 0."""
        return [part * keep for part in parts]

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        raise NotImplementedError


class LSTM(Core):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.widths = [sizes.units] * 2
        self.rnn = nn.LSTM(sizes.features + sizes.feedback, sizes.units, batch_first=True)
        weight, _, bias, _ = self.rnn.parameters()
        _favour_feedback(weight, sizes)
        _open_forget_gate(bias, sizes)

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        parts = torch.lstm_cell(x, list(parts), *self.rnn.all_weights[0])
        return parts[0], parts

    def unroll(self, inputs: CoreInput, state: Tensor) -> Tensor:
        """Gives each piece of an episode a row of its own, so that the whole-sequence kernel can run them."""
        if state.is_meta:  # the number of pieces depends on the data
            return super().unroll(inputs, state)
        x, is_init = inputs.joined(), inputs.is_init
        state = state * ~is_init[:, :1]
        if not is_init[:, 1:].any():
            return self._run(x, state)
        begins = is_init.clone()
        begins[:, 0] = True
        begins = begins.flatten()
        piece = begins.cumsum(0) - 1
        first_steps = begins.nonzero().squeeze(1)
        time = torch.arange(len(piece), device=piece.device) - first_steps[piece]
        pieces, length = len(first_steps), int(time.max()) + 1
        if pieces * length > 4 * len(piece):  # mostly padding
            return super().unroll(inputs, state)
        slot = piece * length + time
        packed = x.new_zeros(pieces * length, x.shape[-1]).index_copy(0, slot, x.flatten(0, 1))
        state = state.new_zeros(pieces, state.shape[-1]).index_copy(0, piece[:: x.shape[1]], state)
        outputs = self._run(packed.view(pieces, length, -1), state)
        return outputs.flatten(0, 1).index_select(0, slot).view(*is_init.shape, -1)

    def _run(self, x: Tensor, state: Tensor) -> Tensor:
        parts = tuple(part.contiguous() for part in state[None].chunk(2, -1))
        if not x.is_cuda:
            return self.rnn(x, parts)[0]
        with torch.autocast("cuda", enabled=False):  # cuDNN would take float16 for bfloat16, with no loss scaling
            return self.rnn(x.float(), tuple(part.float() for part in parts))[0]


class GRU(Core):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.widths = [sizes.units]
        self.rnn = nn.GRUCell(sizes.features + sizes.feedback, sizes.units)
        _favour_feedback(self.rnn.weight_ih, sizes)
        _open_forget_gate(self.rnn.bias_ih, sizes)

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        hidden = self.rnn(x, parts[0])
        return hidden, [hidden]


class RGU(Core):
    """The reciprocally gated cell (Nayebi et al. 2018): each of two states gates the other's input and its own past.

    h' = tanh((1 - sigmoid(A c)) * (W x) + (1 - sigmoid(B h)) * h), and c' likewise with weights of its own.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.widths = [sizes.units] * 2
        self.drive = nn.Linear(sizes.features + sizes.feedback, 2 * sizes.units)
        self.gates_from_h = nn.Linear(sizes.units, 2 * sizes.units)  # on h's past, then on c's input
        self.gates_from_c = nn.Linear(sizes.units, 2 * sizes.units)  # on c's past, then on h's input
        _favour_feedback(self.drive.weight, sizes)
        for gates in (self.gates_from_h, self.gates_from_c):
            nn.init.constant_(gates.bias[: sizes.units], -4.0)  # start by keeping nearly all of the past

    def project(self, inputs: CoreInput) -> Tensor:
        return self.drive(inputs.joined())

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        (h, c), (drive_h, drive_c) = parts, x.chunk(2, -1)
        keep_h, admit_c = (1 - self.gates_from_h(h).sigmoid()).chunk(2, -1)
        keep_c, admit_h = (1 - self.gates_from_c(c).sigmoid()).chunk(2, -1)
        h, c = torch.addcmul(keep_h * h, admit_h, drive_h).tanh(), torch.addcmul(keep_c * c, admit_c, drive_c).tanh()
        return h, [h, c]


class Stacked(Core):
    """One LSTM reads the features; a second reads its output with the previous action and reward."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.first = LSTM(sizes._replace(feedback=0))
        self.second = LSTM(sizes._replace(features=sizes.units))
        self.widths = [2 * sizes.units] * 2

    def forward(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        first_state, second_state = state.chunk(2, -1)
        features, first_state = self.first(inputs._replace(feedback=inputs.feedback[..., :0]), first_state)
        outputs, second_state = self.second(inputs._replace(features=features), second_state)
        return outputs, torch.cat([first_state, second_state], -1)

    def unroll(self, inputs: CoreInput, state: Tensor) -> Tensor:
        first_state, second_state = state.chunk(2, -1)
        features = self.first.unroll(inputs._replace(feedback=inputs.feedback[..., :0]), first_state)
        return self.second.unroll(inputs._replace(features=features), second_state)


class Episodic(Core):
    """An LSTM with one more gate, which adds a cell state recalled from an earlier episode (Ritter et al. 2018).

    Each environment's state holds a memory of its last `SLOTS` episodes: the cue at each one's first step, and its
    final cell state. An episode recalls the entry with the nearest cue, the newest of equals. No gradient flows
    through the memory.
    """

    SLOTS = 16

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        key = sizes.cue + 1  # the cue, then 1 to show that the slot is in use
        # hidden, cell, recalled cell, this episode's key, the stored keys, the stored cells
        self.widths = [sizes.units] * 3 + [key, self.SLOTS * key, self.SLOTS * sizes.units]
        self.drive = nn.Linear(sizes.features + sizes.feedback, 5 * sizes.units)
        self.recurrent = nn.Linear(sizes.units, 5 * sizes.units, bias=False)
        _favour_feedback(self.drive.weight, sizes)
        _open_forget_gate(self.drive.bias, sizes)
        nn.init.constant_(self.drive.bias[3 * sizes.units : 4 * sizes.units], -3.0)  # or recall swamps the cell

    def project(self, inputs: CoreInput) -> Tensor:
        return self.drive(inputs.joined())

    def restart(self, parts: Parts, keep: Tensor, inputs: CoreInput, step: int) -> Parts:
        hidden, cell, *memory = parts
        starts = inputs.is_init[:, step, None]
        if starts.is_meta or torch.compiler.is_exporting() or starts.any():
            memory = self._store_and_recall(cell, memory, inputs.cue[:, step], starts)
        return [hidden * keep, cell * keep, *memory]

    @torch.no_grad()
    def _store_and_recall(self, cell: Tensor, memory: Parts, cue: Tensor, starts: Tensor) -> list[Tensor]:
        _, key, keys, cells = memory
        keys = torch.cat([key, keys[:, : -key.shape[1]]], -1)
        cells = torch.cat([cell, cells[:, : -cell.shape[1]]], -1)
        stored = keys.unflatten(1, (self.SLOTS, -1))
        distance = (stored[..., :-1] - cue[:, None]).square().sum(-1).masked_fill(stored[..., -1] == 0, torch.inf)
        recalled = cells.unflatten(1, (self.SLOTS, -1)).take_along_dim(distance.argmin(1)[:, None, None], 1)[:, 0]
        renewed = [recalled, torch.cat([cue, torch.ones_like(key[:, :1])], -1), keys, cells]
        return [new.where(starts, old) for new, old in zip(renewed, memory, strict=True)]

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        hidden, cell, recalled, *memory = parts
        gates, candidate = (x + self.recurrent(hidden)).split(4 * self.sizes.units, -1)
        admit, keep, emit, reinstate = gates.sigmoid().chunk(4, -1)
        cell = (keep * cell).addcmul(admit, candidate.tanh()).addcmul(reinstate, recalled.tanh())
        hidden = emit * cell.tanh()
        return hidden, [hidden, cell, recalled, *memory]


CORES: dict[str, type[Core]] = {"lstm": LSTM, "gru": GRU, "rgu": RGU, "stacked": Stacked, "episodic": Episodic}


@torch.no_grad()
def _favour_feedback(input_weight: Tensor, sizes: Sizes) -> None:
    input_weight[:, sizes.features :] *= FEEDBACK_GAIN


@torch.no_grad()
def _open_forget_gate(bias: Tensor, sizes: Sizes) -> None:
    """The second gate of torch's LSTM and GRU keeps the past."""
    bias[sizes.units : 2 * sizes.units] += 1.0
