"""Data sets in COCO panoptic format and their loaders, independent of the model code."""
