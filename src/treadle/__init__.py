"""Train, adapt and sample transformer language models.

Names are imported when first used, so that `treadle --help` does not wait for PyTorch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from treadle.errors import RunFailed, TreadleError

if TYPE_CHECKING:
    from treadle.checkpoints.export import export
    from treadle.completion import Completion
    from treadle.data.prepare import prepare
    from treadle.evaluation.perplexity import evaluate
    from treadle.language_model import LanguageModel, load
    from treadle.plotting import plot
    from treadle.server import serve as serve  # not in __all__, since it needs an extra
    from treadle.training.train import train

# By default OpenMP's idle threads spin for milliseconds, which beside another busy program is up to 20x slower.
# OpenMP reads this when PyTorch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "LanguageModel",
    "RunFailed",
    "TreadleError",
    "evaluate",
    "export",
    "load",
    "plot",
    "prepare",
    "train",
]

_HOMES = {
    "Completion": "completion",
    "LanguageModel": "language_model",
    "evaluate": "evaluation.perplexity",
    "export": "checkpoints.export",
    "load": "language_model",
    "plot": "plotting",
    "prepare": "data.prepare",
    "serve": "server",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)
