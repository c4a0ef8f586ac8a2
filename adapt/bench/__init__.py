"""`adapt bench`: benchmark ADAPT against the Mask2Former in transformers."""
