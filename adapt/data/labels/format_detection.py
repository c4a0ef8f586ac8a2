"""Detection of the format of a user's labels."""

from enum import Enum, auto
from pathlib import Path

import msgspec

from adapt.data.formats.coco_schema import load_json
from adapt.data.formats.labelme import is_labelme_file
from adapt.data.formats.mask_classes import CLASS_FILE_NAMES, find_class_files
from adapt.data.formats.mask_files import find_cityscapes_kind, get_class_directory
from adapt.data.formats.voc_xml import is_voc_xml_file
from adapt.data.formats.yolo_description import SPLIT_KEYS, is_yolo_file
from adapt.data.image_search import IMAGE_SUFFIXES
from adapt.errors import InputError

YAML_SUFFIXES = ".yaml", ".yml"
SUPPORTED_FORMATS = (
    "the supported formats are COCO JSON, a YOLO data.yaml, a directory of LabelMe files, "
    "a directory of PASCAL VOC XML files, and a directory of PNG masks"
)
_UNSUPPORTED_SUFFIXES = {
    ".xml": "XML, which is read only as a directory of PASCAL VOC's files",
    ".csv": "CSV",
    ".zip": "a ZIP archive, which must be unpacked",
    ".txt": "text labels without their data.yaml",
    ".tfrecord": "TFRecord",
    ".geojson": "GeoJSON",
    ".npy": "NumPy data",
    ".mat": "MATLAB data",
    ".nii": "NIfTI",
    ".ndjson": "JSON Lines",
    ".jsonl": "JSON Lines",
}
_UNSUPPORTED_KEYS = {  # by a top-level key of a JSON object
    "shapes": "a single LabelMe file; pass its directory",
    "_via_img_metadata": "a VIA project",
    "objects": "Cityscapes or Supervisely JSON",
}


class LabelFormat(Enum):
    COCO_PANOPTIC = auto()
    COCO_INSTANCES = auto()
    YOLO = auto()
    LABELME = auto()
    VOC_XML = auto()
    PNG_MASKS = auto()


class _Annotation(msgspec.Struct, gc=False):
    segments_info: msgspec.Raw = msgspec.Raw(b"null")


class _AnyCoco(msgspec.Struct):
    annotations: list[_Annotation]


def detect_format(path: Path) -> LabelFormat:
    """Return the format of the file or directory `path`, or raise an `InputError` that names it."""
    if path.is_dir():
        return _detect_directory_format(path)
    if path.suffix.lower() in YAML_SUFFIXES:
        return LabelFormat.YOLO
    if name := _UNSUPPORTED_SUFFIXES.get(path.suffix.lower()):
        raise InputError(f"{path} is {name}; {SUPPORTED_FORMATS}")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path} is a single image; {SUPPORTED_FORMATS}")
    try:
        annotations = load_json(path, _AnyCoco).annotations
    except InputError as error:
        contents = load_json(path, dict[str, msgspec.Raw] | list[msgspec.Raw])  # type: ignore[arg-type]
        name = next((name for key, name in _UNSUPPORTED_KEYS.items() if key in contents), None)
        name = _describe_json_list(contents) if isinstance(contents, list) else name
        cause = f"{path} is not in COCO format, but {name}" if name else error
        raise InputError(f"{cause}; {SUPPORTED_FORMATS}") from None
    if not annotations:
        raise InputError(f"{path} has no annotations")
    is_panoptic = bytes(annotations[0].segments_info) != b"null"
    return LabelFormat.COCO_PANOPTIC if is_panoptic else LabelFormat.COCO_INSTANCES


def list_json_files(directory: Path) -> list[Path]:
    paths = directory.rglob("*.json", case_sensitive=False) if directory.is_dir() else ()
    return sorted(
        path
        for path in paths
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def _describe_json_list(items: list[msgspec.Raw]) -> str:
    first_item = msgspec.json.decode(items[0]) if items else None
    keys = first_item.keys() if isinstance(first_item, dict) else set()
    if {"image_id", "score"} <= keys:
        return "a list of COCO detections, such as the instances.json of `adapt predict`"
    return "a JSON list, as Label Studio exports" if keys & {"data", "annotator"} else "a JSON list"


def _build_split_error(directory: Path, split_paths: list[Path]) -> InputError:
    return InputError(f"{directory} contains splits; pass {' or '.join(map(str, split_paths))}")


def _detect_directory_format(directory: Path) -> LabelFormat:
    for path in sorted(directory.glob("[!.]*")):
        if path.suffix.lower() in YAML_SUFFIXES and is_yolo_file(path):
            raise InputError(f"{directory} is a YOLO data set; pass {path}")
    paths = [path for path in directory.rglob("[!.]*") if path.name not in CLASS_FILE_NAMES]
    if find_cityscapes_kind([path.name for path in paths]):
        if split_paths := sorted(directory.glob("gtFine/[!.]*/")):
            raise _build_split_error(directory, split_paths)
        return LabelFormat.PNG_MASKS
    json_paths = list_json_files(directory)
    if any(map(is_labelme_file, json_paths)):
        return LabelFormat.LABELME
    is_voc = get_class_directory(directory) != directory  # its masks take precedence over its boxes
    xml_paths = [path for path in paths if path.suffix.lower() == ".xml"]
    if not is_voc and any(map(is_voc_xml_file, xml_paths)):
        parents = {parent for path in xml_paths for parent in path.relative_to(directory).parents}
        if len(splits := sorted(p for p in parents if p.name.casefold() in SPLIT_KEYS)) > 1:
            raise _build_split_error(directory, [directory / split for split in splits])
        return LabelFormat.VOC_XML
    suffixes = {path.suffix.lower() for path in paths}
    if ".png" in suffixes and find_class_files(get_class_directory(directory)):
        return LabelFormat.PNG_MASKS
    if ".png" in suffixes and (class_paths := sorted(directory.glob("*/_classes.csv"))):
        raise _build_split_error(directory, [path.parent for path in class_paths])
    if json_paths:
        detect_format(json_paths[0])  # this names an unsupported format
        raise InputError(f"{directory} contains a COCO file; pass {json_paths[0]}")
    name = next(
        (name for suffix, name in _UNSUPPORTED_SUFFIXES.items() if suffix in suffixes), None
    )
    if ".png" in suffixes and (is_voc or name in (None, _UNSUPPORTED_SUFFIXES[".txt"])):
        raise InputError(
            f"{directory} has PNG files, but no list of class names in {CLASS_FILE_NAMES[0]}"
        )
    name = name or f"no labels (file types: {', '.join(sorted(suffixes - {''})) or 'none'})"
    raise InputError(f"{directory} contains {name}; {SUPPORTED_FORMATS}")
