"""`adapt export`: write a model as one ONNX file, after comparing it with `Predictor`."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnxruntime import InferenceSession
from onnxscript import ir

from adapt.data.image_search import list_image_files
from adapt.data.labels.tiling import iter_tiles
from adapt.errors import InputError
from adapt.inference.onnx_graph import build_onnx_model
from adapt.inference.onnx_quantization import MIN_CHANNELS, quantize_model
from adapt.inference.onnx_verification import (
    MIN_AGREEMENT,
    Agreement,
    has_equal_queries,
    measure_agreement,
)
from adapt.inference.predictor import Predictor
from adapt.steps import list_head_configs, list_tile_sizes, read_steps
from adapt.utils.file_io import open_atomic
from adapt.utils.image_io import RGBImage, read_image
from adapt.utils.output_files import check_replaceable
from adapt.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)
METADATA_KEY = "adapt"


def export_onnx(
    checkpoint_path: Path,
    output_path: Path,
    image_sources: Sequence[Path] = (),
    use_int8: bool = False,
) -> Agreement | None:
    """Export a checkpoint to `output_path`, or raise `InputError` and leave that path as it is.

    Returns:
        The graph's agreement with `Predictor` on the files and directories `image_sources`, or
        None if there are none.
    """
    replaceable_paths = [output_path] if _is_exported_model(output_path) else []
    check_replaceable([output_path], "export", replaceable_paths)
    image_paths = [path for source in image_sources for path in _list_images(source)]
    predictor = Predictor(checkpoint_path, {"MODEL.DEVICE": "cpu", "TEST.AMP.ENABLED": False})
    tile_size, *other_tile_sizes = list_tile_sizes(read_steps(predictor.cfg))
    if other_tile_sizes:
        raise InputError(
            f"the heads of {checkpoint_path} differ in their tile sizes, but a graph has one "
            "input; split the model with `adapt classes --remove`, and export each part"
        )
    logger.info("Tracing %s", checkpoint_path)
    model = build_onnx_model(predictor, tile_size)
    model.metadata_props[METADATA_KEY] = json.dumps(_build_metadata(predictor, tile_size))
    serialized_model, session = _load_model(model)
    if not has_equal_queries(session, predictor, tile_size):
        raise InputError(
            f"the ONNX graph of {checkpoint_path} gives other class probabilities or masks than "
            "PyTorch; no file was written"
        )
    if use_int8:
        if not quantize_model(model):
            raise InputError(
                f"{checkpoint_path} has no linear layer of {MIN_CHANNELS} or more channels to "
                "quantize; export it without --int8"
            )
        serialized_model, session = _load_model(model)

    agreement = None
    if image_paths:
        images = _read_inputs(image_paths, predictor.max_pixels, tile_size)
        agreement = measure_agreement(session, predictor, images)
        if agreement.pixels < MIN_AGREEMENT.pixels or agreement.segments < MIN_AGREEMENT.segments:
            raise InputError(
                f"the {'int8' if use_int8 else 'ONNX'} graph of {checkpoint_path} agrees with the "
                f"model on only {agreement}, and needs {MIN_AGREEMENT}; no file was written"
            )
    elif use_int8:
        logger.warning("The int8 graph is unverified; pass --images to compare it with the model")
    if tile_size:
        logger.warning(
            "The model was trained on tiles, so the graph accepts only crops of %d x %d pixels",
            *(tile_size, tile_size),
        )
    with open_atomic(output_path) as stream:
        stream.write(serialized_model)
    return agreement


def _build_metadata(predictor: Predictor, tile_size: int) -> dict[str, Any]:
    heads = [cfg.MODEL.MASK_FORMER.TEST for cfg in list_head_configs(read_steps(predictor.cfg))]
    return {
        "classes": predictor.classes,
        "short_side": predictor.cfg.INPUT.MIN_SIZE_TEST,
        "longest_side": predictor.cfg.INPUT.MAX_SIZE_TEST,
        "tile_size": tile_size,
        "score_threshold": min(head.OBJECT_MASK_THRESHOLD for head in heads),
        "overlap_threshold": min(head.OVERLAP_THRESHOLD for head in heads),
    }


def _load_model(model: ir.Model) -> tuple[bytes, InferenceSession]:
    serialized_model = ir.to_proto(model).SerializeToString()
    return serialized_model, InferenceSession(serialized_model, providers=["CPUExecutionProvider"])


def _list_images(source: Path) -> list[Path]:
    paths = list_image_files(source) if source.is_dir() else [source]
    if not paths or not source.exists():
        raise InputError(f"--images {source} is not an image, or a directory that has images")
    return paths


def _read_inputs(paths: Sequence[Path], max_pixels: int, tile_size: int) -> Iterator[RGBImage]:
    """Yield each image, or with a `tile_size`, its tiles, padded to that size."""
    for path in create_progress_bar(paths, "comparing"):
        image = read_image(path, max_pixels)
        if not tile_size:
            yield image
            continue
        for tile in iter_tiles((image.shape[0], image.shape[1]), tile_size):
            height, width, _ = (crop := image[tile.window]).shape
            yield np.pad(crop, ((0, tile_size - height), (0, tile_size - width), (0, 0)))


def _is_exported_model(path: Path) -> bool:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return False
    return any(entry.key == METADATA_KEY for entry in model.metadata_props)
