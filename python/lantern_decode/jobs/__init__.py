"""Generating, sweeping and training, each into a folder from which it can resume.

The command line's `generate`, `sweep` and `train-drafter` are these three calls. They print
nothing: they log to "lantern_decode", and call the `progress` function that they are given.
"""

from ..training.trainer import Recipe
from .generation import Generated, generate
from .model_files import ModelFiles
from .plan import PromptFile, Sampling
from .plugins import load_own
from .progress import Progress
from .sweep_metrics import Metrics
from .sweeping import Swept, sweep
from .training import ImageFiles, Trained, train_drafter
from .trees import read_tree

__all__ = [
    "Generated",
    "ImageFiles",
    "Metrics",
    "ModelFiles",
    "Progress",
    "PromptFile",
    "Recipe",
    "Sampling",
    "Swept",
    "Trained",
    "generate",
    "load_own",
    "read_tree",
    "sweep",
    "train_drafter",
]
