"""ADAPT+, which extends the paper: a head for each step, and class statistics that fuse them."""

from adapt.methods.adapt_plus.method import AdaptPlus
from adapt.methods.adapt_plus.model import MultiHeadMask2Former

__all__ = ["AdaptPlus", "MultiHeadMask2Former"]
