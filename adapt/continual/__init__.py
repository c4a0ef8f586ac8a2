"""Mask2Former over continual steps: the paper's Figure 1."""

from adapt.continual.method import METHOD_REGISTRY, Lesson, Method, get_kd_weight
from adapt.continual.model import ContinualMask2Former
from adapt.continual.pseudo_labels import PseudoLabelling
from adapt.continual.step_context import StepContext

__all__ = [
    "METHOD_REGISTRY",
    "ContinualMask2Former",
    "Lesson",
    "Method",
    "PseudoLabelling",
    "StepContext",
    "get_kd_weight",
]
