"""Inference with the ADAPT+ models of checkpoint format versions 1 and 2, which cannot train.

Such a model has one student for all added classes. It can be the first head of a newer model.
"""

from adapt.methods.shared_student.model import SharedStudent

__all__ = ["SharedStudent"]
