"""The ONNX graph of a `Predictor`: resizing, the network and panoptic inference."""

import logging
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer
from torch import Tensor, nn

from adapt.inference.onnx_operators import resize_image, translate_assign_pixels
from adapt.inference.onnx_routing import convert_markers_to_branches, make_routing_traceable
from adapt.inference.predictor import Predictor
from adapt.modeling.inputs import SIZE_DIVISIBILITY
from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.steps import SizeLimits, get_size_limits, list_size_limits, read_steps

OUTPUT_NAMES = "probabilities", "mask_logits", "ids", "category_ids", "scores", "boxes"


class TraceablePredictor(nn.Module):
    """Maps an RGB `image` [H, W, 3] to the tensors of `OUTPUT_NAMES`.

    `resized_images` has `image` at each of `size_limits`, and is empty for a tile. They are inputs
    so that their sizes are independent symbols, instead of expressions in H and W.
    """

    def __init__(self, predictor: Predictor, tile_size: int) -> None:
        super().__init__()
        self.model, self.tile_size = make_routing_traceable(predictor.model), tile_size
        limits = get_size_limits(predictor.cfg), *list_size_limits(read_steps(predictor.cfg))
        self.size_limits = [] if tile_size else list(dict.fromkeys(limits))
        self.category_id_table = torch.tensor([category["id"] for category in predictor.classes])

    def forward(self, image: Tensor, resized_images: Sequence[Tensor]) -> tuple[Tensor, ...]:
        images = [resized.permute(2, 0, 1) for resized in resized_images or [image]]
        item = {
            "image": images[0],
            "resized_images": dict(zip(self.size_limits, images, strict=False)),
            "height": image.shape[0],
            "width": image.shape[1],
            "tile_size": self.tile_size,
        }
        probabilities, masks, score_threshold, overlap_threshold = next(
            self.model.predict_queries([item])
        )
        assignment = assign_queries(probabilities, masks, score_threshold)
        panoptic = panoptic_inference(assignment, self.model.is_thing_table, overlap_threshold)
        id_map, (ids, labels, scores, _) = panoptic.id_maps[0], panoptic.query_table[0].unbind(1)

        # Stuff has several queries, and takes the best score.
        query_count = ids.shape[0]
        is_member = torch.arange(1, query_count + 1)[:, None] == ids  # [segment id - 1, Q]
        rows = is_member.any(1).nonzero()[:, 0]
        segment_scores, best_queries = (scores * is_member).max(1)
        return (
            probabilities[0],
            next(iter(masks)).compute_feature_logits(),
            id_map,
            self.category_id_table[labels[best_queries[rows]].long()],
            segment_scores[rows],
            _compute_boxes(id_map, query_count)[rows],
        )


def build_onnx_model(predictor: Predictor, tile_size: int) -> ir.Model:
    """Return the graph of `predictor`. With a `tile_size`, its input is one tile of that size."""
    module = TraceablePredictor(predictor, tile_size).eval()
    model = _trace_module(module)
    _prepend_resizing(model, module.size_limits)
    _simplify_model(model)
    convert_markers_to_branches(model.graph)
    return model


def _compute_boxes(id_map: Tensor, max_id: int) -> Tensor:
    """Return the x, y, width and height [max_id, 4] of each id from 1 in `id_map` [H, W]."""
    indices, ones = id_map.long(), torch.ones_like(id_map, dtype=torch.uint8)
    is_in_column = ones.new_zeros(max_id + 1, id_map.shape[1]).scatter(0, indices, ones)
    is_in_row = ones.new_zeros(id_map.shape[0], max_id + 1).scatter(1, indices, ones).T
    starts, lengths = [], []
    for is_present in (is_in_column[1:], is_in_row[1:]):
        starts.append(is_present.argmax(1))
        lengths.append(is_present.shape[1] - is_present.flip(1).argmax(1) - starts[-1])
    return torch.stack([*starts, *lengths], dim=1).int()


def _trace_module(module: TraceablePredictor) -> ir.Model:
    suffixes = ["", *(f"_{short}_{long}" for short, long in module.size_limits)]
    # The tracer assumes that equal lengths are always equal, so all of these differ.
    sizes = [
        ((15 + 2 * index) * SIZE_DIVISIBILITY + 5, (24 + 2 * index) * SIZE_DIVISIBILITY + 9)
        for index in range(len(suffixes))
    ]
    image, *resized_images = (
        torch.zeros(*size, 3, dtype=torch.uint8)
        for size in ([(module.tile_size,) * 2] if module.tile_size else sizes)
    )
    axes = [{0: f"height{suffix}", 1: f"width{suffix}"} for suffix in suffixes]
    for name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.requires_grad_(False),
            (image, resized_images),
            input_names=[f"image{suffix}" for suffix in suffixes],
            output_names=OUTPUT_NAMES,
            dynamic_shapes=None if module.tile_size else (axes[0], axes[1:]),
            custom_translation_table={
                torch.ops.adapt.assign_pixels.default: translate_assign_pixels
            },
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model


def _prepend_resizing(model: ir.Model, size_limits: Sequence[SizeLimits]) -> None:
    """Compute the inputs after the first, which are the image at `size_limits`, from the first."""
    function, graph = ir.serde.deserialize_function(resize_image.to_function_proto()), model.graph
    function.opset_imports[""] = graph.opset_imports[""]  # its operators are alike in both
    model.functions[function.identifier()] = function
    for limits in reversed(size_limits):
        resized_image = graph.inputs.pop()
        constant = ir.node("Constant", [], {"value": ir.tensor(np.array(limits, np.float64))})
        call = ir.node(function.name, [graph.inputs[0], *constant.outputs], domain=function.domain)
        graph.insert_before(graph[0], [constant, call])
        resized_image.replace_all_uses_with(call.outputs[0])


def _simplify_model(model: ir.Model) -> None:
    """Fold constants. The exporter's optimizer also matches patterns, in quadratic time."""
    passes.InlinePass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    # The tracer records stack traces, which have the paths of the exporting machine.
    passes.ClearMetadataAndDocStringPass()(model)
