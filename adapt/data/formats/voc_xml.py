"""A directory of PASCAL VOC XML files: one file of boxes for each image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from adapt.categories import normalize_name
from adapt.data.formats.coco_instances import InstanceEntry, InstanceFile
from adapt.data.formats.coco_schema import CategoryEntry, ImageEntry
from adapt.data.image_search import get_absolute_path, list_file_names
from adapt.data.labels.pairing import LabelEntry, pair_labels, remove_suffix
from adapt.data.labels.report import LabelReport
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes

LABEL_DIRECTORY_NAMES = "annotations", "annots", "labels", "xmls"  # in any letter case
IMAGE_DIRECTORY_NAMES = "jpegimages", "images"


def is_voc_xml_file(path: Path) -> bool:
    """Return whether the XML file `path` has VOC's root element, and not CVAT's `annotations`."""
    start = read_bytes(path, 1024).replace(b"\0", b"")  # NUL occurs in UTF-16
    return any(b"<annotation" + end in start for end in (b">", b"/", b" ", b"\n", b"\r"))


def load_voc_xml(
    directory: Path, image_directory: Path | None, report: LabelReport
) -> tuple[InstanceFile, Path]:
    """Return the boxes in the XML files under `directory`, and the root of their images."""
    label_root = _find_subdirectory(directory, LABEL_DIRECTORY_NAMES) or directory
    image_root = image_directory or _find_image_root(label_root)
    labels, roots = [], []
    for name in list_file_names(label_root, suffixes={".xml"}):
        if (root := _parse_xml(label_root / name)).tag == "annotation":
            # `filename` is not read, since it is stale wherever images were renamed.
            labels.append(LabelEntry(str(label_root / name), [remove_suffix(name)]))
            roots.append(root)
        else:
            report.add_note("XML files without VOC's `annotation` element, skipped", name)
    image_names = pair_labels(labels, image_root, list_file_names(image_root), report)
    images, annotations = [], []
    category_ids: dict[str, int] = defaultdict(lambda: len(category_ids) + 1)
    for image_id, (label, root) in enumerate(zip(labels, roots, strict=True)):
        if not image_names[image_id]:
            continue
        size = _read_numbers(root, ["size/height", "size/width"], label.source, default="0")
        images.append(ImageEntry(image_id, image_names[image_id], *map(round, size)))
        for number, element in enumerate(root.findall("object"), 1):
            source = f"{label.source}: object {number}"
            if not (name := normalize_name(element.findtext("name", ""))):
                raise InputError(f"{source} has no `name`")
            tags = [f"bndbox/{tag}" for tag in ("xmin", "ymin", "xmax", "ymax")]
            x_min, y_min, x_max, y_max = _read_numbers(element, tags, source)
            annotation = InstanceEntry(image_id, category_ids[name])
            annotation.id = f"{number} of {Path(label.source).name}"
            # VOC's coordinates count from 1 and are inclusive. Its scores ignore difficult objects.
            annotation.bbox = [x_min - 1, y_min - 1, x_max - x_min + 1, y_max - y_min + 1]
            annotation.iscrowd = element.findtext("difficult", "").strip().lower() in ("1", "true")
            annotations.append(annotation)
    if not annotations:
        report.raise_errors()
        raise InputError(f"{label_root} has no `object` in its XML files")
    categories = [CategoryEntry(class_id, name) for name, class_id in category_ids.items()]
    return InstanceFile(images, annotations, categories), image_root


def _find_subdirectory(directory: Path, names: Sequence[str]) -> Path | None:
    paths = {path.name.casefold(): path for path in directory.iterdir() if path.is_dir()}
    return next((paths[name] for name in names if name in paths), None)


def _find_image_root(label_root: Path) -> Path:
    """Return the image directory in or beside `label_root`, or else `label_root` itself."""
    if list_file_names(label_root):
        is_flat = any(label_root.glob("*.xml", case_sensitive=False))
        return (is_flat and _find_subdirectory(label_root, IMAGE_DIRECTORY_NAMES)) or label_root
    parent = get_absolute_path(label_root).parent
    return _find_subdirectory(parent, IMAGE_DIRECTORY_NAMES) or label_root


def _parse_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}") from None


def _read_numbers(
    element: ElementTree.Element, tags: Sequence[str], source: str, default: str = ""
) -> list[float]:
    numbers = []
    for tag in tags:
        text = element.findtext(tag, "").strip() or default
        try:
            numbers.append(float(text.replace(",", ".")))  # decimal commas
            round(numbers[-1])  # raises for NaN and infinity
        except (ValueError, OverflowError):
            raise InputError(f"{source} needs a number in `{tag}`, not {text[:40]!r}") from None
    return numbers
