"""Stored experience: the parts of the off-policy methods' replay, and the trajectory buffers that IMPALA takes."""

from lightrl.replay.buffer import ReplayBuffer
from lightrl.replay.samplers import PrioritizedSampler, Sampler, UniformSampler
from lightrl.replay.samples import SamplePlan
from lightrl.replay.storage import Storage
from lightrl.replay.trajectories.sampling import AttentiveReplay, EliteReplay, UniformReplay

__all__ = [
    "AttentiveReplay",
    "EliteReplay",
    "PrioritizedSampler",
    "ReplayBuffer",
    "SamplePlan",
    "Sampler",
    "Storage",
    "UniformReplay",
    "UniformSampler",
]
