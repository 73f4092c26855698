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
    count = min(max(round(share * samples), 1), samples - 1) if share else 0
    own = replay.sample((samples - count) * batches, importance_exponent)
    if not count:
        return own
    shown = logged.gather(replay.rng.integers(len(logged), size=count * batches))
    for transform in replay.transforms:
        shown = transform(shown, logged.storage)
    shown["slot"] = torch.from_numpy(np.full(count * batches, -1))

    def join(key: str | tuple[str, ...], ours: Tensor) -> Tensor:
        theirs = ours.new_zeros(count * batches, *ours.shape[1:])
        if (found := shown.get(key, None)) is not None:  # a large state may be padded in replay
            theirs = theirs if found.shape != theirs.shape else found.to(ours)
        return torch.cat([each.unflatten(0, (batches, -1)) for each in (ours, theirs)], 1).flatten(0, 1)

    return own.named_apply(join, nested_keys=True, batch_size=[samples * batches])
