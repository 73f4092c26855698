"""Replay beside the checkpoints. Each file holds what is new since the last, and names those that it builds on."""

import re
from pathlib import Path
from typing import Protocol

import torch

from lightrl.aliases import StateDict
from lightrl.storage import files


class SavedInParts(Protocol):
    def take_part(self, number: int, *, whole: bool) -> tuple[StateDict, list[int]]:
        """What has changed since the last part, or all of it, and the numbers of the earlier parts that it needs."""

    def load_parts(self, parts: dict[int, StateDict]) -> str | None:
        """Takes them by number, oldest first. Returns what could not be kept, as a sentence."""


class ReplayFiles:
    """One learner's. A part's number is the frame count of its checkpoint."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._suffix = folder, f"-learner{rank}" if rank else ""
        self._parts: list[int] = []  # those that together hold the replay as it last was

    def write(self, replay: SavedInParts, frames: int) -> None:
        """Call before writing the checkpoint, so that it never lacks a file that it needs."""
        earlier, self._parts = self._parts, []  # so that a failure here makes the next part whole
        intact = bool(earlier) and all(self._path(self._folder, each).is_file() for each in earlier)
        if intact and earlier[-1] == frames:
            self._parts = earlier
            return
        part, needed = replay.take_part(frames, whole=not intact)
        files.write_tensors(self._path(self._folder, frames), {"part": part, "needs": needed})
        self._parts = [*needed, frames]

    def remove_outdated(self) -> None:
        """Call after writing the checkpoint."""
        for path in self._folder.glob("replay-*.pt"):
            if (found := re.fullmatch(rf"replay-(\d+){self._suffix}", path.stem)) and int(found[1]) not in self._parts:
                path.unlink()

    def read(self, folder: Path, frames: int) -> dict[int, StateDict] | None:
        """The parts for the checkpoint of these frames. None if any is damaged or gone."""
        if (newest := self._load(folder, frames)) is None:
            return None
        if "needs" not in newest:  # format 1 had one whole file
            return {frames: newest}
        parts = {number: self._load(folder, number) for number in newest["needs"]} | {frames: newest}
        if not all(parts.values()):
            return None
        self._parts = list(parts) if folder == self._folder else []
        return {number: file["part"] for number, file in parts.items() if file}

    def start_anew(self) -> None:
        self._parts = []

    def _load(self, folder: Path, number: int) -> StateDict | None:
        path = self._path(folder, number)
        return torch.load(path, weights_only=True, mmap=True) if files.is_whole(path) else None

    def _path(self, folder: Path, number: int) -> Path:
        return folder / f"replay-{number:010d}{self._suffix}.pt"
