"""ADAPT: continual panoptic segmentation, as a Detectron2 extension."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adapt.inference.predictor import Predictor

__version__ = "0.1.0"
__all__ = ["Predictor", "__version__"]


def __getattr__(name: str) -> Any:
    """Import `Predictor` lazily, so that `adapt --help` and `adapt score` do not load PyTorch."""
    if name == "Predictor":
        return importlib.import_module("adapt.inference.predictor").Predictor
    raise AttributeError(f"module 'adapt' has no attribute {name!r}")
