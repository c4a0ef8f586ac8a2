"""Output of segmentations in the formats that labelling tools open."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml
from pycocotools import mask as rle

from adapt.categories import Category
from adapt.data.formats.polygons import Polygon, join_rings, trace_segments
from adapt.utils.file_io import open_atomic, write_json
from adapt.utils.image_io import IdMap, RGBImage, write_image

LABELME_VERSION = "5.5.0"  # of the file format
_COPIED_SUFFIXES = ".jpg", ".jpeg", ".png"  # which every tool opens

Segment = dict[str, Any]  # its `id` in the id map, its `category_id`, and other COCO fields


@dataclass(frozen=True)
class ImageSource:
    name: str  # relative to the directory of the user's images
    stem: str  # unique among the images of a writer
    path: Path | None = None  # None for a video frame

    @property
    def is_copied(self) -> bool:
        return self.path is not None and self.path.suffix.lower() in _COPIED_SUFFIXES

    @property
    def copy_name(self) -> str:
        return self.stem + (Path(self.name).suffix if self.is_copied else ".jpg")

    def write_copy(self, directory: Path, pixels: RGBImage) -> None:
        """Write a copy and not a link, through which Ultralytics would repair the user's file."""
        if self.path and self.is_copied:
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path, directory / self.copy_name)
        else:
            write_image(directory / self.copy_name, pixels)


class LabelWriter:
    """Writes the labels of one format. `path` is what `adapt learn --data` takes.

    `write_labels` may run in several threads, and `write_index` takes its results in order.
    """

    default_name: ClassVar[str]  # of `path`, relative to an output directory

    def __init__(self, path: Path, categories: Sequence[Category]) -> None:
        self.path, self.categories = path, categories
        self.image_directory: Path | None = None  # for copies, if the format needs them

    def list_paths(self, images: Sequence[ImageSource]) -> list[Path]:
        """Return the label files that `images` need."""
        raise NotImplementedError

    def write_labels(self, image: ImageSource, id_map: IdMap, segments: Sequence[Segment]) -> Any:
        """Write or return the labels of `image`, whose `id_map` [H, W] has all of `segments`."""
        raise NotImplementedError

    def write_index(self, entries: Sequence[Any]) -> None:
        """Write the file that describes all images, if the format has one."""


class CocoWriter(LabelWriter):
    """A segment has a polygon for each part, or an RLE if it has a hole, which polygons lack."""

    default_name = "coco.json"

    def __init__(self, path: Path, categories: Sequence[Category], **info: Any) -> None:
        super().__init__(path, categories)
        self.info = {"description": "model-labelled by ADAPT"} | info
        # CVAT reads the category id 0 as no label.
        self.id_offset = max(0, 1 - min(category["id"] for category in categories))

    def list_paths(self, images: Sequence[ImageSource]) -> list[Path]:
        return [self.path]

    def write_labels(self, image: ImageSource, id_map: IdMap, segments: Sequence[Segment]) -> Any:
        parts_by_id, annotations = trace_segments(id_map), []
        for segment in segments:
            geometry = _encode_coco_geometry(id_map, segment["id"], parts_by_id[segment["id"]])
            category_id = segment["category_id"] + self.id_offset
            annotations.append({"iscrowd": 0, **segment, "category_id": category_id, **geometry})
        height, width = id_map.shape
        return {"file_name": image.name, "height": height, "width": width}, annotations

    def write_index(self, entries: Sequence[Any]) -> None:
        images, annotations = [], list[Segment]()
        for image_id, (image, image_annotations) in enumerate(entries, 1):
            images.append({"id": image_id} | image)
            for annotation in image_annotations:
                annotations.append(annotation | {"id": len(annotations) + 1, "image_id": image_id})
        contents = {
            "info": self.info,
            "licenses": [],
            "categories": [{**c, "id": c["id"] + self.id_offset} for c in self.categories],
            "images": images,
            "annotations": annotations,
        }
        write_json(self.path, contents)


class YOLOWriter(LabelWriter):
    """A segment is one polygon, which connects its parts and holes by lines of zero width."""

    default_name = "yolo/data.yaml"

    def __init__(self, path: Path, categories: Sequence[Category]) -> None:
        super().__init__(path, categories)
        self.image_directory = path.parent / "images" / "train"
        self.index_by_id = {category["id"]: index for index, category in enumerate(categories)}

    def list_paths(self, images: Sequence[ImageSource]) -> list[Path]:
        return [self.path, *map(self._get_label_path, images)]

    def write_labels(self, image: ImageSource, id_map: IdMap, segments: Sequence[Segment]) -> None:
        parts_by_id, lines = trace_segments(id_map), []
        for segment in segments:
            points = join_rings([join_rings(part) for part in parts_by_id[segment["id"]]])
            coordinates = (f"{value:.6f}" for value in (points / id_map.shape[::-1]).flat)
            lines.append(f"{self.index_by_id[segment['category_id']]} {' '.join(coordinates)}\n")
        with open_atomic(self._get_label_path(image)) as stream:
            stream.write("".join(lines).encode())

    def write_index(self, entries: Sequence[Any]) -> None:
        names = {index: category["name"] for index, category in enumerate(self.categories)}
        # Ultralytics requires `val`. As it equals `train`, `adapt learn` holds out its own images.
        contents = {"train": "images/train", "val": "images/train", "names": names}
        with open_atomic(self.path) as stream:
            stream.write(b"# model-labelled by ADAPT\n")
            yaml.safe_dump(contents, stream, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def _get_label_path(self, image: ImageSource) -> Path:
        return self.path.parent / "labels" / "train" / f"{image.stem}.txt"


class LabelMeWriter(LabelWriter):
    """A segment has a polygon for each part, and a group if there are several."""

    default_name = "labelme"

    def __init__(self, path: Path, categories: Sequence[Category]) -> None:
        super().__init__(path, categories)
        self.image_directory = path
        self.name_by_id = {category["id"]: category["name"] for category in categories}

    def list_paths(self, images: Sequence[ImageSource]) -> list[Path]:
        return [self.path / f"{image.stem}.json" for image in images]

    def write_labels(self, image: ImageSource, id_map: IdMap, segments: Sequence[Segment]) -> None:
        parts_by_id = trace_segments(id_map)
        shapes = [
            {
                "label": self.name_by_id[segment["category_id"]],
                "points": join_rings(part).astype(float).tolist(),
                "group_id": segment["id"] if len(parts_by_id[segment["id"]]) > 1 else None,
                "description": f"model-labelled, score {segment['score']:.2f}",
                "shape_type": "polygon",
                "flags": {},
            }
            for segment in segments
            for part in parts_by_id[segment["id"]]
        ]
        contents = {
            "version": LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": image.copy_name,
            "imageData": None,
            "imageHeight": id_map.shape[0],
            "imageWidth": id_map.shape[1],
        }
        write_json(self.list_paths([image])[0], contents)


LABEL_WRITERS: Mapping[str, type[LabelWriter]] = {
    "coco": CocoWriter,
    "yolo": YOLOWriter,
    "labelme": LabelMeWriter,
}


def _encode_coco_geometry(id_map: IdMap, segment_id: int, parts: list[Polygon]) -> dict[str, Any]:
    """Return the `segmentation`, `area` and `bbox` of a segment that has `parts`."""
    segmentation: Any
    if any(len(part) > 1 for part in parts):
        mask = rle.encode(np.asfortranarray(id_map == segment_id).view(np.uint8))
        segmentation = {"size": mask["size"], "counts": mask["counts"].decode()}
    else:
        segmentation = [outline.ravel().tolist() for (outline,) in parts]
        mask = rle.merge(rle.frPyObjects(segmentation, *id_map.shape))
    area, box = int(rle.area(mask)), rle.toBbox(mask).tolist()
    return {"segmentation": segmentation, "area": area, "bbox": box}
