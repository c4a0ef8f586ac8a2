"""Conversion of query outputs to panoptic, semantic and instance results."""
