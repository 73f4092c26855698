"""Recurrent cores. Each keeps its whole state in one [B, state_size] tensor, which is zero before the first episode."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lightrl.runtime.tracing import is_free_to_read, is_mapped, is_traced

Parts = Sequence[Tensor]
FEEDBACK_GAIN = 8.0  # the few inputs for the previous action and reward would drown among the features


class CoreInput(NamedTuple):
    """What a core reads.

    Attributes:
        features: [B, T, features], from the encoder and the layers after it.
        feedback: [B, T, feedback], the previous action and reward.
        is_init: [B, T], true on an episode's first step.
        cue: [B, T, cue], for a memory to look up: the observation's key `cue`, or else the features.
        needs_state: false where only the outputs are used.
    """

    features: Tensor
    feedback: Tensor
    is_init: Tensor
    cue: Tensor
    needs_state: bool = True

    def joined(self) -> Tensor:
        return torch.cat([self.features, self.feedback], -1)


class CoreSizes(NamedTuple):
    """What a core is made from: the widths of a `CoreInput`'s fields, and the setting `core_size` as `units`.

    `inputs` is `features + feedback`, the width of what `cell` is given and of `CoreInput.joined()`.
    """

    features: int
    feedback: int
    cue: int
    units: int

    @property
    def inputs(self) -> int:
        return self.features + self.feedback


class Core(nn.Module):
    """A recurrent core. A subclass is made from a `CoreSizes`, sets `widths` and defines `cell` or `scan`.

    Attributes:
        widths: those of the parts of its state, which are [B, width] tensors and zero when an episode starts.
        has_large_state: if true, batches hold its state once a sequence, not once a step. It must then forget all at
            the start of an episode.
    """

    widths: list[int]
    has_large_state = False

    def forward(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, _] outputs, and the [B, sum(widths)] state after the last step, which is empty unless needed."""
        return self.scan(inputs, state) if inputs.needs_state else (self.unroll(inputs, state), torch.empty(0))

    def scan(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        """Calls `cell` for each step. Nothing crosses the start of an episode."""
        parts: Parts = state.split_with_sizes(self.widths, -1)
        keeps = (~inputs.is_init).to(state.dtype).unsqueeze(-1).unbind(1)
        outputs = []
        for step, (x, keep) in enumerate(zip(self.project(inputs).unbind(1), keeps, strict=True)):
            output, parts = self.cell(x, self.restart(parts, keep, inputs, step))
            outputs.append(output)
        return torch.stack(outputs, 1), torch.cat(list(parts), -1)

    def unroll(self, inputs: CoreInput, state: Tensor) -> Tensor:
        """The outputs alone, which some cores can compute faster."""
        return self.scan(inputs, state)[0]

    def project(self, inputs: CoreInput) -> Tensor:
        """The work that needs no state, done for all steps at once."""
        return inputs.joined()

    def restart(self, parts: Parts, keep: Tensor, inputs: CoreInput, step: int) -> Parts:
        """Clears the rows that start an episode, where the [B, 1] `keep` is 0."""
        return [part * keep for part in parts]

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        """One step: from [B, inputs] and the parts of the state, to the [B, _] output and the new parts."""
        raise NotImplementedError


class TorchCell(Core):
    """Makes a core of a class such as `nn.RNNCell`, or of the class of a whole layer such as `nn.GRU`."""

    def __init__(self, kind: Callable[[int, int], nn.Module], sizes: CoreSizes) -> None:
        super().__init__()
        self.rnn = kind(sizes.inputs, sizes.units)
        self.widths = [sizes.units] * (2 if isinstance(self.rnn, nn.LSTMCell | nn.LSTM) else 1)

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        is_layer = isinstance(self.rnn, nn.RNNBase)
        given = tuple(part[None] if is_layer else part for part in parts)
        state = self.rnn(x[None] if is_layer else x, given if len(given) > 1 else given[0])
        state = state[1] if is_layer else state
        parts = [part[0] if is_layer else part for part in (state if len(given) > 1 else [state])]
        return parts[0], parts


class LSTM(Core):
    """The core "lstm"."""

    def __init__(self, sizes: CoreSizes) -> None:
        super().__init__()
        self.widths = [sizes.units] * 2
        self.rnn = nn.LSTM(sizes.inputs, sizes.units, batch_first=True)
        weight, _, bias, _ = self.rnn.parameters()
        _favour_feedback(weight, sizes)
        _open_forget_gate(bias, sizes)

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        if is_traced(x):  # a graph cannot see into the whole layer, and vmap has no rule for it
            weight_ih, weight_hh, bias_ih, bias_hh = self.rnn.all_weights[0]
            parts = lstm_step(linear(x, weight_ih, bias_ih) + linear(parts[0], weight_hh, bias_hh), parts[1])
        else:
            parts = [part[0] for part in self._run(x[:, None], parts)[1]]
        return parts[0], parts

    def unroll(self, inputs: CoreInput, state: Tensor) -> Tensor:
        """Gives each piece of an episode a row of its own, so that the whole-sequence kernel can run them."""
        if not is_free_to_read(state) or type(self).cell is not LSTM.cell:  # the pieces depend on the data
            return super().unroll(inputs, state)
        x, is_init = inputs.joined(), inputs.is_init
        state = state * ~is_init[:, :1]
        if not is_init[:, 1:].any():
            return self._run(x, state.chunk(2, -1))[0]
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
        outputs = self._run(packed.view(pieces, length, -1), state.chunk(2, -1))[0]
        return outputs.flatten(0, 1).index_select(0, slot).view(*is_init.shape, -1)

    def _run(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        parts = tuple(part[None].contiguous() for part in parts)
        if x.device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(x.device.type):
            return self.rnn(x, parts)
        # For bfloat16, cuDNN would take float16 with no loss scaling, and many a CPU has no kernel.
        with torch.autocast(x.device.type, enabled=False):
            return self.rnn(x.float(), tuple(part.float() for part in parts))


class GRU(Core):
    """The core "gru"."""

    def __init__(self, sizes: CoreSizes) -> None:
        super().__init__()
        self.widths = [sizes.units]
        self.rnn = nn.GRUCell(sizes.inputs, sizes.units)
        _favour_feedback(self.rnn.weight_ih, sizes)
        _open_forget_gate(self.rnn.bias_ih, sizes)

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        rnn, (hidden,) = self.rnn, parts
        if is_mapped(x) and type(rnn) is nn.GRUCell:  # vmap would call it in a loop
            hidden = gru_step(linear(x, rnn.weight_ih, rnn.bias_ih), linear(hidden, rnn.weight_hh, rnn.bias_hh), hidden)
        else:
            hidden = rnn(x, hidden)
        return hidden, [hidden]


def lstm_step(gates: Tensor, cell: Tensor, sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid) -> Parts:
    """The next hidden and cell states."""
    admit, keep, new, emit = gates.chunk(4, -1)
    cell = sigmoid(keep) * cell + sigmoid(admit) * new.tanh()
    return sigmoid(emit) * cell.tanh(), cell


def gru_step(
    drive: Tensor, recurrent: Tensor, hidden: Tensor, sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
) -> Tensor:
    split = 2 * hidden.shape[-1]
    reset, keep = sigmoid(drive[..., :split] + recurrent[..., :split]).chunk(2, -1)
    new = (drive[..., split:] + reset * recurrent[..., split:]).tanh()
    return new + keep * (hidden - new)


class RGU(Core):
    """The reciprocally gated cell (Nayebi et al. 2018): each of two states gates the other's input and its own past.

    h' = tanh((1 - sigmoid(A c)) * (W x) + (1 - sigmoid(B h)) * h), and c' likewise with weights of its own.
    """

    def __init__(self, sizes: CoreSizes) -> None:
        super().__init__()
        self.widths = [sizes.units] * 2
        self.drive = nn.Linear(sizes.inputs, 2 * sizes.units)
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

    def __init__(self, sizes: CoreSizes) -> None:
        super().__init__()
        self.first = LSTM(sizes._replace(feedback=0))
        self.second = LSTM(sizes._replace(features=sizes.units))
        self.widths = [2 * sizes.units] * 2

    def scan(self, inputs: CoreInput, state: Tensor) -> tuple[Tensor, Tensor]:
        first_state, second_state = state.chunk(2, -1)
        features, first_state = self.first(inputs._replace(feedback=inputs.feedback[..., :0]), first_state)
        outputs, second_state = self.second(inputs._replace(features=features), second_state)
        return outputs, torch.cat([first_state, second_state], -1)


class Episodic(Core):
    """An LSTM with one more gate, which adds a cell state recalled from an earlier episode (Ritter et al. 2018).

    Each environment's state holds a memory of its last `SLOTS` episodes: the cue at each one's first step, and its
    final cell state. An episode recalls the entry with the nearest cue, the newest of equals. No gradient flows
    through the memory.
    """

    SLOTS = 16

    def __init__(self, sizes: CoreSizes) -> None:
        super().__init__()
        key = sizes.cue + 1  # the cue, then 1 to show that the slot is in use
        # hidden, cell, recalled cell, this episode's key, the stored keys, the stored cells
        self.widths = [sizes.units] * 3 + [key, self.SLOTS * key, self.SLOTS * sizes.units]
        self.drive = nn.Linear(sizes.inputs, 5 * sizes.units)
        self.recurrent = nn.Linear(sizes.units, 5 * sizes.units, bias=False)
        _favour_feedback(self.drive.weight, sizes)
        _open_forget_gate(self.drive.bias, sizes)
        nn.init.constant_(self.drive.bias[3 * sizes.units : 4 * sizes.units], -3.0)  # or recall swamps the cell

    def project(self, inputs: CoreInput) -> Tensor:
        return self.drive(inputs.joined())

    def restart(self, parts: Parts, keep: Tensor, inputs: CoreInput, step: int) -> Parts:
        hidden, cell, *memory = parts
        starts = inputs.is_init[:, step, None]
        if not starts.is_cpu or is_traced(starts) or starts.any():
            memory = self._store_and_recall(cell, memory, inputs.cue[:, step], starts)
        return [hidden * keep, cell * keep, *memory]

    @torch.no_grad()
    def _store_and_recall(self, cell: Tensor, memory: Parts, cue: Tensor, starts: Tensor) -> list[Tensor]:
        _, key, keys, cells = memory
        keys = torch.cat([key, keys[:, : -key.shape[1]]], -1)
        cells = torch.cat([cell, cells[:, : -cell.shape[1]]], -1)
        stored = keys.unflatten(1, (self.SLOTS, -1))
        distance = (stored[..., :-1] - cue[:, None]).square().sum(-1).masked_fill(stored[..., -1] == 0, torch.inf)
        nearest = distance.argmin(1)[:, None, None].expand(-1, 1, cell.shape[1])
        recalled = cells.unflatten(1, (self.SLOTS, -1)).gather(1, nearest)[:, 0]
        renewed = [recalled, torch.cat([cue, torch.ones_like(key[:, :1])], -1), keys, cells]
        return [new.where(starts, old) for new, old in zip(renewed, memory, strict=True)]

    def cell(self, x: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
        hidden, cell, recalled, *memory = parts
        gates, candidate = (x + self.recurrent(hidden)).split(4 * self.widths[0], -1)
        admit, keep, emit, reinstate = gates.sigmoid().chunk(4, -1)
        cell = (keep * cell).addcmul(admit, candidate.tanh()).addcmul(reinstate, recalled.tanh())
        hidden = emit * cell.tanh()
        return hidden, [hidden, cell, recalled, *memory]


@torch.no_grad()
def _favour_feedback(input_weight: Tensor, sizes: CoreSizes) -> None:
    input_weight[:, sizes.features :] *= FEEDBACK_GAIN


@torch.no_grad()
def _open_forget_gate(bias: Tensor, sizes: CoreSizes) -> None:
    """The second gate of torch's LSTM and GRU keeps the past."""
    bias[sizes.units : 2 * sizes.units] += 1.0
