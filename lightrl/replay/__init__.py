"""Stored experience: steps for the off-policy methods, and the trajectory buffers that IMPALA's `replay` takes."""

from lightrl.replay.trajectories.sampling import AttentiveReplay, EliteReplay, UniformReplay

__all__ = ["AttentiveReplay", "EliteReplay", "UniformReplay"]
