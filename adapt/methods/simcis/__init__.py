"""SimCIS (Zhu et al., 2025): queries selected from the image, and virtual queries."""

from adapt.methods.simcis.method import SimCIS

__all__ = ["SimCIS"]
