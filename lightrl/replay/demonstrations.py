"""Demonstrations beside replay. Each batch has a share of both, as in RLPD (Ball et al. 2023)."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.replay.buffer import ReplayBuffer
from lightrl.replay.logged import LoggedReplay


def mixed_sample(
    replay: ReplayBuffer, logged: LoggedReplay, share: float, samples: int, batches: int, importance_exponent: float
) -> TensorDict:
    """Several batches, end to end. A demonstration has the `slot` -1, and zeros for the keys that its log lacks."""
    whole, rest = divmod(round(share * samples, 9), 1)
    counts = np.full(batches, int(whole))
    if rest:  # rounded by chance, so that the share holds on average even in a batch of one sequence
        counts += replay.rng.random(batches) < rest
    is_shown = (np.arange(samples) >= samples - counts[:, None]).ravel()
    count = int(counts.sum())
    own = replay.sample(max(len(is_shown) - count, 1), importance_exponent)  # one at least, for its keys and shapes
    if not count:
        return own
    shown = logged.gather(replay.rng.integers(len(logged), size=count))
    for key, ours in own.items(include_nested=True, leaves_only=True):
        if shown.get(key, None) is None:
            shown[key] = ours.new_zeros(count, *ours.shape[1:], device="cpu")
    for transform in replay.transforms:
        shown = transform(shown, logged.storage)
    shown["slot"] = torch.full((count,), -1)
    rows = torch.from_numpy(np.where(is_shown, len(own) + is_shown.cumsum(), (~is_shown).cumsum()) - 1)

    def join(ours: Tensor, theirs: Tensor) -> Tensor:
        if theirs.shape[1:] != ours.shape[1:]:  # a large state may be padded in replay
            theirs = ours.new_zeros(count, *ours.shape[1:])
        return torch.cat([ours, theirs.to(ours)])[rows]

    return own.named_apply(lambda key, ours: join(ours, shown[key]), nested_keys=True, batch_size=[len(rows)])
