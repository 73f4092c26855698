"""From one run to many, and from runs to figures, videos and files."""

from lightrl.experiments.analyses import analyze
from lightrl.experiments.baselines import evaluate_baseline
from lightrl.experiments.exporting import export
from lightrl.experiments.harlow import TrialAccuracyPlot
from lightrl.experiments.pretraining import TrainEncoder
from lightrl.experiments.recording import record_episodes
from lightrl.experiments.reports import report
from lightrl.experiments.searches import search
from lightrl.experiments.statistics import interquartile_mean, probability_of_improvement
from lightrl.experiments.sweeps import sweep
from lightrl.experiments.videos import record_video

__all__ = [
    "TrainEncoder",
    "TrialAccuracyPlot",
    "analyze",
    "evaluate_baseline",
    "export",
    "interquartile_mean",
    "probability_of_improvement",
    "record_episodes",
    "record_video",
    "report",
    "search",
    "sweep",
]
