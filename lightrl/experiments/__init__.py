"""Figures made from finished runs."""

from lightrl.experiments.harlow import TrialAccuracyPlot

__all__ = ["TrialAccuracyPlot"]
