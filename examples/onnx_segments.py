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
    """Return the id map [H, W], and the category, `score` and `bbox` of each id, from id 1."""
    session = onnxruntime.InferenceSession(model_path)
    image = np.asarray(ImageOps.exif_transpose(Image.open(image_path)).convert("RGB"))
    id_map, *columns = session.run(["ids", "category_ids", "scores", "boxes"], {"image": image})
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["adapt"])
    categories = {category["id"]: category for category in metadata["classes"]}
    return id_map, [
        categories[category_id] | {"score": float(score), "bbox": box.tolist()}
        for category_id, score, box in zip(*columns, strict=True)
    ]


if __name__ == "__main__":
    id_map, segments = segment_image(*sys.argv[1:])
    for segment_id, segment in enumerate(segments, 1):
        area = (id_map == segment_id).sum()
        print(f"{segment['name']} {segment['score']:.0%}: {area} pixels in {segment['bbox']}")
