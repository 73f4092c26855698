"""A large recurrent state in a [B, T] batch. That of each sequence's first step is cut in pieces, one for each step."""

import math

import torch
from torch import Tensor

STATE_PIECES = "state_pieces"


def spread_states(states: Tensor, length: int) -> Tensor:
    """From the [B, sequences, size] first states to [B, sequences * length, ceil(size / length)]."""
    padded = torch.nn.functional.pad(states, (0, -states.shape[-1] % length))
    return padded.reshape(len(states), -1, math.ceil(states.shape[-1] / length))


def first_state(pieces: Tensor, size: int) -> Tensor:
    """The [B, size] state before the first of these [B, T, _] steps, with which a sequence must begin."""
    return pieces[:, : math.ceil(size / pieces.shape[-1])].flatten(1)[:, :size]
