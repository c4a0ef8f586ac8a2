"""Panoptic quality, from files or as a Detectron2 evaluator. Independent of the model code."""
