"""Tests that training and inference have static shapes and no host synchronization.

They run on the meta device, where reading a tensor's value raises an exception.
"""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adapt.config import load_config
from adapt.continual import METHOD_REGISTRY, ContinualMask2Former
from adapt.methods import AdaptPlus, SharedStudent
from adapt.modeling.inputs import get_image_sizes
from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.ops.execution import enable_compilation
from adapt.structures import Target

METHOD_RECIPE_PAIRS = [
    *((name, "stock") for name in ("adapt", "finetune", "mib", "plop")),
    ("comformer", "comformer"),
    ("eclipse", "eclipse"),
    ("balconpas", "stock"),
    ("simcis", "stock"),
]


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


def build_meta_model(method, recipe, use_triton=False):
    overrides = ["CONT.METHOD", method, "MODEL.MASK_FORMER.RECIPE", recipe]
    cfg = load_config("demo/step2.yaml", [*overrides, "MODEL.TRITON", str(use_triton)])
    cfg.MODEL.CLASSES = [[{"isthing": 1}] * count for count in (6, 1, 1)]
    cfg.MODEL.MASK_FORMER.DEC_LAYERS = 2
    model = ContinualMask2Former(cfg)
    model.statistics = model.build_statistics(8)
    return model.to("meta")


def build_batch(batch_size):
    """The first image has more targets than the 24 queries, and the second has none."""
    segment_map, image = torch.zeros(60, 64, dtype=torch.int16), torch.zeros(3, 60, 64)
    target_counts = [30, 0, 3, 5][:batch_size]
    return [
        {"image": image, "target": Target(segment_map, torch.full([n], 7))} for n in target_counts
    ]


def test_all_builtin_methods_are_covered():
    method_classes = [cls for _, cls in METHOD_REGISTRY if cls.__module__.startswith("adapt.")]
    # An ADAPT+ head trains under the default hooks, which "finetune" covers.
    method_classes = [cls for cls in method_classes if cls not in (AdaptPlus, SharedStudent)]
    assert len(method_classes) == len(METHOD_RECIPE_PAIRS)
    uncapturable_names = {cls.__name__ for cls in method_classes if "capturable" not in vars(cls)}
    assert uncapturable_names == {"BalConpas", "SimCIS"}


@pytest.mark.parametrize(("method", "recipe"), METHOD_RECIPE_PAIRS)
def test_training_adds_at_most_ten_operators_per_image(method, recipe):
    model, operator_counts = build_meta_model(method, recipe), []
    for batch_size in (2, 2, 4):  # the first pass fills caches
        batch = build_batch(batch_size)
        model.zero_grad()
        with OperatorCounter() as counter:
            sum(model(batch).values()).backward()
        operator_counts.append(counter.counts.total())
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert operator_counts[2] - operator_counts[1] <= 2 * 10


@pytest.mark.parametrize(("method", "recipe"), METHOD_RECIPE_PAIRS)
@torch.no_grad()
def test_inference_does_not_synchronize_before_listing_segments(method, recipe):
    model, batch = build_meta_model(method, recipe).eval(), build_batch(2)
    probabilities, embeddings, mask_features = model.run_network(model.preprocess_image(batch))
    masks = model.build_masks(embeddings, mask_features, get_image_sizes(batch)[0])
    panoptic = panoptic_inference(
        assign_queries(probabilities, masks, 0.8), model.is_thing_table, 0.8
    )
    assert panoptic.id_maps.shape == (2, 60, 64)


def test_compilable_regions_trace_without_graph_breaks(monkeypatch):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    compile_function = partial(torch.compile, backend=record_graph, fullgraph=True, dynamic=False)
    monkeypatch.setattr("adapt.ops.execution._compile_function", compile_function)
    with enable_compilation(True):
        build_meta_model("finetune", "stock", use_triton=True)(build_batch(2))
    assert len(graphs) == 5
