"""ADAPT+'s training, which needs no hook: each step is a base step on the frozen trunk."""

from adapt.continual import METHOD_REGISTRY, Method
from adapt.modeling.recipes import RECIPES


@METHOD_REGISTRY.register()
class AdaptPlus(Method):
    name = "adapt_plus"
    trains_own_head = True
    recipes = tuple(RECIPES)
    vote_iou = 0.5
