"""The checkpoint format, pretrained weights, conversion and compatibility checks."""
