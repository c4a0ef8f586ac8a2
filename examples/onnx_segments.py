"""Segment an image with an exported model, using only onnxruntime, NumPy and Pillow.

python examples/onnx_segments.py model.onnx image.jpg
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def segment_image(model_path: str, image_path: str) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Return the id map at the model's input size, and the category of each id, from id 1."""
    session = onnxruntime.InferenceSession(model_path)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["adapt"])
    classes = metadata["classes"]

    image = ImageOps.exif_transpose(Image.open(image_path)).convert("RGB")
    scale = min(
        metadata["short_side"] / min(image.size), metadata["longest_side"] / max(image.size)
    )
    width, height = (int(length * scale + 0.5) for length in image.size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    probabilities, logits = session.run(None, {"image": pixels})

    scores, labels = probabilities.max(1), probabilities.argmax(1)
    keep = np.flatnonzero((labels < len(classes)) & (scores > metadata["score_thresholds"]))
    id_map, segments = np.zeros((height, width), np.int32), []
    if not len(keep):
        return id_map, segments
    padded_size = 4 * logits.shape[2], 4 * logits.shape[1]
    upsampled = [
        Image.fromarray(logits[q]).resize(padded_size, Image.Resampling.BILINEAR) for q in keep
    ]
    masks = 0.5 + 0.5 * np.tanh(np.stack(upsampled)[:, :height, :width] / 2)  # the sigmoid
    argmax_indices = (scores[keep, None, None] * masks).argmax(0)
    for i, category in enumerate(classes[label] for label in labels[keep]):
        is_assigned, is_in_mask = argmax_indices == i, masks[i] >= 0.5
        segment_mask = is_assigned & is_in_mask
        if not segment_mask.any():
            continue
        if is_assigned.sum() / is_in_mask.sum() < metadata["overlap_thresholds"][keep[i]]:
            continue
        if category["isthing"] or category not in segments:
            segments.append(category)
        segment_id = len(segments) if category["isthing"] else segments.index(category) + 1
        id_map[segment_mask] = segment_id
    return id_map, segments


if __name__ == "__main__":
    id_map, categories = segment_image(*sys.argv[1:])
    for segment_id, category in enumerate(categories, 1):
        print(f"{category['name']}: {(id_map == segment_id).sum()} pixels")
