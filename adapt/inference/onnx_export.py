"""`adapt export`: write the trunk, all decoders and their fusion as one ONNX graph."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from adapt.errors import InputError
from adapt.inference.predictor import Predictor
from adapt.modeling.inputs import SIZE_DIVISIBILITY
from adapt.modeling.segmenter import QueryBatch, Segmenter
from adapt.steps import list_tile_sizes, read_steps
from adapt.utils.file_io import open_atomic
from adapt.utils.output_files import check_replaceable

TOLERANCE = 0.02  # rounding can flip a bit of an attention mask, which perturbs the scores


class ONNXExportWrapper(nn.Module):
    """Maps RGB uint8 [H, W, 3] to probabilities [Q, K + 1] and mask logits [Q, h, w].

    The logits are at stride 4 of the image padded to a multiple of 32. Q counts the queries of all
    decoders.
    """

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.predict_queries(image)
        (masks,) = queries.masks
        return queries.probabilities[0], masks.compute_feature_logits()

    def predict_queries(self, image: Tensor) -> QueryBatch:
        return next(self.model.predict_queries([{"image": image.permute(2, 0, 1)}]))


def export_onnx(checkpoint_path: Path, output_path: Path) -> float:
    """Export a checkpoint to `output_path`, and return the maximum probability error.

    The graph is written only if it matches PyTorch at sizes other than the traced one.
    """
    replaceable_paths = [output_path] if _is_exported_model(output_path) else []
    check_replaceable([output_path], "export", replaceable_paths)
    # A graph has fixed outputs, so it runs every head.
    settings = {"MODEL.DEVICE": "cpu", "CONT.ADAPT_PLUS.ROUTING_THRESHOLD": 0.0}
    predictor = Predictor(checkpoint_path, settings)
    tile_size, *other_tile_sizes = list_tile_sizes(read_steps(predictor.cfg))
    if other_tile_sizes:
        raise InputError(
            f"the heads of {checkpoint_path} differ in their tile sizes, but a graph has one "
            "input; split the model with `adapt classes --remove`, and export each part"
        )
    wrapper = ONNXExportWrapper(predictor.model).eval().requires_grad_(False)
    for name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            wrapper,
            (_generate_random_image(15 * SIZE_DIVISIBILITY + 5, 23 * SIZE_DIVISIBILITY + 9),),
            input_names=["image"],
            output_names=["probabilities", "mask_logits"],
            dynamic_shapes=({0: "height", 1: "width"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    queries = wrapper.predict_queries(_generate_random_image(SIZE_DIVISIBILITY, SIZE_DIVISIBILITY))
    score_thresholds, overlap_thresholds = (
        np.broadcast_to(threshold, queries.probabilities.shape[1]).astype(float).round(6).tolist()
        for threshold in (queries.score_threshold, queries.overlap_threshold)
    )
    metadata = {
        "classes": predictor.classes,
        "short_side": predictor.cfg.INPUT.MIN_SIZE_TEST,
        "tile_size": tile_size,
        "longest_side": predictor.cfg.INPUT.MAX_SIZE_TEST,
        "score_threshold": min(score_thresholds),
        "overlap_threshold": min(overlap_thresholds),
        "score_thresholds": score_thresholds,  # of each query
        "overlap_thresholds": overlap_thresholds,
    }
    proto = program.model_proto
    onnx.helper.set_model_props(proto, {"adapt": json.dumps(metadata)})
    serialized_model = proto.SerializeToString()

    max_error = _verify_onnx_model(serialized_model, wrapper, checkpoint_path)
    with open_atomic(output_path) as stream:
        stream.write(serialized_model)
    return max_error


def _verify_onnx_model(
    serialized_model: bytes, wrapper: ONNXExportWrapper, checkpoint_path: Path
) -> float:
    """Compare onnxruntime with PyTorch, and return the maximum probability error."""
    session = onnxruntime.InferenceSession(serialized_model, providers=["CPUExecutionProvider"])
    max_error = 0.0
    for image in (_generate_random_image(128, 96), _generate_random_image(150, 301)):
        probabilities, logits = session.run(None, {"image": image.numpy()})
        expected_probabilities, expected_logits = (tensor.numpy() for tensor in wrapper(image))
        max_error = max(max_error, float(np.abs(probabilities - expected_probabilities).max()))
        mask_error_rate = np.mean((logits > 0) != (expected_logits > 0))
        if not (max_error <= TOLERANCE and mask_error_rate <= TOLERANCE / 10):
            raise InputError(
                f"the ONNX graph of {checkpoint_path} disagrees with PyTorch: probabilities differ "
                f"by {max_error:.2g} and {mask_error_rate:.2%} of mask pixels differ; "
                "no file was written"
            )
    return max_error


def _is_exported_model(path: Path) -> bool:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return False
    return any(entry.key == "adapt" for entry in model.metadata_props)


def _generate_random_image(height: int, width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (height, width, 3), generator=generator, dtype=torch.uint8)
