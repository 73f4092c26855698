"""The replay buffers of a team's groups, saved as one."""

from collections.abc import Sequence

from lightrl.aliases import StateDict
from lightrl.replay.buffer import ReplayBuffer


class TeamReplay:
    """Each part holds a part of every buffer, with the numbers of the earlier ones that this buffer needs."""

    def __init__(self, buffers: Sequence[ReplayBuffer]) -> None:
        self.buffers = buffers

    def take_part(self, number: int, *, whole: bool) -> tuple[StateDict, list[int]]:
        taken = [buffer.take_part(number, whole=whole) for buffer in self.buffers]
        groups = [{"part": part, "needs": needs} for part, needs in taken]
        return {"groups": groups}, sorted({each for _, needs in taken for each in needs})

    def load_parts(self, parts: dict[int, StateDict]) -> str | None:
        newest, losses = max(parts), []
        for place, buffer in enumerate(self.buffers):
            numbers = [*parts[newest]["groups"][place]["needs"], newest]
            losses.append(buffer.load_parts({number: parts[number]["groups"][place]["part"] for number in numbers}))
        return next(filter(None, losses), None)
