"""Fine-tuning (FT), the lower bound."""

from adapt.continual import METHOD_REGISTRY, Method


@METHOD_REGISTRY.register()
class Finetune(Method):
    """The whole model trains on the step's labels, with no loss on the earlier classes."""

    capturable = True
