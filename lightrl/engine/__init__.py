"""The Engine, and the parts of a run: its loop, folder, metrics, checkpoints and console."""

from lightrl.engine.engine import Engine
from lightrl.engine.run import Callback

__all__ = ["Callback", "Engine"]
