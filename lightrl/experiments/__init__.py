"""Callbacks that add to a run: figures of its results, and training that comes before it."""

from lightrl.experiments.harlow import TrialAccuracyPlot
from lightrl.experiments.pretraining import TrainEncoder

__all__ = ["TrainEncoder", "TrialAccuracyPlot"]
