"""Backbones that return the feature maps res2 to res5."""
