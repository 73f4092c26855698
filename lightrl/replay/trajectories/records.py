"""Trajectories as byte strings: one allocation each, which several buffers can share and LZ4 can compress."""

from collections.abc import Sequence

import lz4.frame
import numpy as np
import torch
from tensordict import TensorDict

from lightrl.replay.storage import arrays_of

Layout = list[tuple[tuple[str, ...], tuple[int, ...], str]]  # each key, its shape in one step, and its dtype


class Codec:
    """What follows a step is the next step's own input, so it is kept only where an episode or the trajectory ends."""

    def __init__(self, layout: Layout, steps: int, compress: bool) -> None:
        self.layout, self.steps, self.compress = layout, steps, compress
        self._fields = {key: str(number) for number, (key, _, _) in enumerate(layout)}
        self._following = [key for key in self._fields if key[0] == "next" and key[1:] in self._fields]
        self._own = [key for key in self._fields if key not in self._following]
        self._step_type, self._end_type = (
            np.dtype([(self._fields[key], dtype, shape) for key, shape, dtype in layout if key in keys], align=True)
            for keys in (self._own, self._following)
        )

    @classmethod
    def of(cls, rollout: TensorDict, compress: bool) -> "Codec":
        layout = [(key, array.shape[2:], array.dtype.name) for key, array in _arrays(rollout[:0]).items()]
        return cls(layout, rollout.shape[1], compress)

    def pack(self, rollout: TensorDict) -> list[bytes]:
        """A record for each row."""
        arrays = _arrays(rollout)
        ends = _ends(arrays["next", "done"])
        steps, after = np.zeros(ends.shape, self._step_type), np.zeros(ends.sum(), self._end_type)
        for key in set(self._own) - {("next", "running_return")}:  # records of formats 1 and 2 have room for it
            steps[self._fields[key]] = arrays[key]
        for key in self._following:
            after[self._fields[key]] = arrays[key][ends]
        stepped, ended = steps.view(np.uint8), after.view(np.uint8).data
        edges = [0, *(ends.sum(1).cumsum() * after.itemsize).tolist()]
        records = [b"".join((row, ended[edges[i] : edges[i + 1]])) for i, row in enumerate(stepped)]
        return [lz4.frame.compress(record) for record in records] if self.compress else records

    def unpack(self, records: Sequence[bytes]) -> TensorDict:
        """[len(records), T], with the keys of the rollout but `collector`."""
        views = [memoryview(lz4.frame.decompress(record) if self.compress else record) for record in records]
        cut = self.steps * self._step_type.itemsize
        steps = np.frombuffer(b"".join(view[:cut] for view in views), self._step_type).reshape(len(views), -1)
        after = np.frombuffer(b"".join(view[cut:] for view in views), self._end_type)
        arrays = {key: steps[self._fields[key]].copy() for key in self._own}
        ends = _ends(arrays["next", "done"])
        for key in self._following:
            arrays[key] = following = np.empty_like(arrays[key[1:]])
            following[:, :-1] = arrays[key[1:]][:, 1:]
            following[ends] = after[self._fields[key]]
        return TensorDict({key: torch.from_numpy(array) for key, array in arrays.items()}, steps.shape)


def join(records: Sequence[bytes]) -> dict[str, torch.Tensor]:
    """Records as two tensors, for a checkpoint."""
    data = np.frombuffer(bytearray().join(records), np.uint8)
    return {"data": torch.from_numpy(data), "sizes": torch.tensor(list(map(len, records)), dtype=torch.int64)}


def split(joined: dict[str, torch.Tensor]) -> list[bytes]:
    return [part.numpy().tobytes() for part in joined["data"].split_with_sizes(joined["sizes"].tolist())]


def _arrays(rollout: TensorDict) -> dict[tuple[str, ...], np.ndarray]:
    return {key: leaf for key, leaf in arrays_of(rollout).items() if key[0] != "collector"}


def _ends(done: np.ndarray) -> np.ndarray:
    ends = done.copy()
    ends[:, -1] = True
    return ends
