"""When checkpoints are saved, and in which order their files are written."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lightrl.distributed import collectives
from lightrl.engine.plan import RunPlan
from lightrl.engine.run import Events
from lightrl.runtime import text
from lightrl.storage import checkpoint, files, layout
from lightrl.storage.replay_files import ReplayFiles

_LARGE_ENVIRONMENTS = 4 * 10**6  # bytes


class Checkpointer:
    def __init__(self, plan: RunPlan, events: Events) -> None:
        self._plan, self._events, self._console = plan, events, events.console
        self._algorithm, self._clock = events.run.algorithm, events.run.clock
        self.numbered_at = 0
        self.saved_at: int | None = None
        self._environment_bytes = 0

    @property
    def folder(self) -> Path:
        return self._events.run.folder / layout.CHECKPOINTS

    @cached_property
    def replay_files(self) -> ReplayFiles:
        return ReplayFiles(self.folder, self._plan.rank)

    def start(self, pending: Sequence[int]) -> None:
        """Clears what a killed run has left, but for the snapshots of these frames."""
        if not self._plan.rank:
            left = {*self.folder.glob(".snapshot-*.ckpt"), *self.folder.glob(".*.draft")}
            for path in left - set(map(self.snapshot_path, pending)):
                path.unlink()

    def due_at(self) -> float:
        return self._clock.next_multiple(self._plan.checkpoint_every, self.numbered_at)

    def is_due(self) -> bool:
        return self._clock.frames >= self.due_at()

    def save(self, *, is_best: bool = False) -> None:
        """last.ckpt comes last, so that it never lacks a file that it speaks of."""
        frames, staged = self._clock.frames, self.folder / ".next.draft"
        copies = [self.folder / layout.BEST] if is_best else []
        if self.is_due():
            self.numbered_at = frames
            copies.append(self.folder / f"frames-{frames:010d}.ckpt")
        if (replay := self._algorithm.saved_replay()) is not None:
            self.replay_files.write(replay, frames)
        try:
            self._algorithm.trainer.save_checkpoint(staged, weights_only=False)  # which here means: keep the optimisers
            if not self._plan.rank:
                for path in copies:
                    self._copy(staged, path)
                with files.writing(staged):
                    files.rename(staged, self.folder / layout.LAST)
        finally:
            if not self._plan.rank:
                staged.unlink(missing_ok=True)
        collectives.gather(None)  # no learner removes what the last checkpoint needs until there is a new one
        self.replay_files.remove_outdated()
        self.saved_at, paths = frames, [self.folder / layout.LAST, *copies]
        self._console.event(frames, "checkpoint", ", ".join(path.name for path in paths))
        for path in paths:
            self._events.announce("on_checkpoint", path)

    def _copy(self, source: Path, target: Path) -> None:
        if target.name == layout.BEST and self._environment_bytes > _LARGE_ENVIRONMENTS:
            return checkpoint.copy_without_environments(source, target)
        with files.replacing(target) as draft:
            shutil.copyfile(source, draft)

    def weigh_environments(self, sources: Sequence[Any]) -> None:
        """Takes the state of each learner's source."""
        collectors = [each for state in sources if isinstance(state, dict) for each in state.get("collectors") or ()]
        before, self._environment_bytes = self._environment_bytes, sum(each["pickle"].nbytes for each in collectors)
        if before <= _LARGE_ENVIRONMENTS < self._environment_bytes:
            self._events.run.say(
                f"The environments' state takes {text.size(self._environment_bytes)} of each checkpoint but best.ckpt, "
                "which goes without. Keep large tables out of their instances, in a cached function for example."
            )

    def restore_replay(self, stored: checkpoint.Checkpoint) -> str | None:
        """Returns what could not be restored, as a sentence."""
        if (replay := self._algorithm.saved_replay()) is None:
            return None
        if (parts := self.replay_files.read(stored.path.absolute().parent, self._clock.frames)) is None:
            return "Replay starts empty: its file is damaged, or gone, as for all but the last checkpoint."
        if lost := replay.load_parts(parts):
            self.replay_files.start_anew()
        return lost

    def snapshot_path(self, frames: int) -> Path:
        return self.folder / f".snapshot-{frames:010d}.ckpt"

    def save_snapshot(self) -> None:
        """A checkpoint for an evaluator to score."""
        self._algorithm.trainer.save_checkpoint(self.snapshot_path(self._clock.frames), weights_only=False)

    def make_best(self, snapshot: Path) -> None:
        self._copy(snapshot, self.folder / layout.BEST)
        self._events.announce("on_checkpoint", self.folder / layout.BEST)

    def set_best_aside(self) -> None:
        """It was the best of another experiment."""
        if not self._plan.rank and (best := self.folder / layout.BEST).is_file():
            files.rename(best, best.with_name(f"best-until-{self._clock.frames:010d}.ckpt"))
