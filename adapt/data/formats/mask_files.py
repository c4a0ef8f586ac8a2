"""The layouts of PNG masks: plain, PASCAL VOC's and CVAT's, Roboflow's and Cityscapes'."""

import re
from pathlib import Path
from typing import NamedTuple

from adapt.data.image_search import get_absolute_path, list_file_names
from adapt.data.labels.pairing import LabelEntry, pair_labels, remove_suffix
from adapt.data.labels.report import LabelReport
from adapt.errors import InputError

MASK_SUFFIX = "_mask"
# PASCAL VOC, CVAT and LabelMe store classes and instance ids in two directories.
VOC_CLASS_DIRECTORY, VOC_INSTANCE_DIRECTORY = "SegmentationClass", "SegmentationObject"
# Cityscapes has several PNGs for each image. The first kind that is present is read.
CITYSCAPES_KINDS = "_instanceIds.png", "_labelIds.png"
_CITYSCAPES_ENDING = re.compile(r"_gt(Fine|Coarse)_[A-Za-z]+$")


class MaskFiles(NamedTuple):
    directory: Path
    instance_directory: Path | None  # has a PNG of instance ids for each of `png_names`
    png_names: list[str]
    image_root: Path
    image_names: list[str]


def get_class_directory(directory: Path) -> Path:
    """Return the directory of class masks that `directory` is, contains or lies beside."""
    if get_absolute_path(directory).name == VOC_INSTANCE_DIRECTORY:
        if (class_directory := _get_sibling(directory, VOC_CLASS_DIRECTORY)).is_dir():
            return class_directory
    elif (directory / VOC_CLASS_DIRECTORY).is_dir():
        return directory / VOC_CLASS_DIRECTORY
    return directory


def find_cityscapes_kind(png_names: list[str]) -> str | None:
    names = [name for name in png_names if _CITYSCAPES_ENDING.search(remove_suffix(name))]
    return next((k for k in CITYSCAPES_KINDS if any(name.endswith(k) for name in names)), None)


def build_mask_entry(directory: Path, png_name: str) -> LabelEntry:
    """Return the entry of a PNG that is named like its image, optionally with a known ending."""
    stem = remove_suffix(png_name)
    stems = stem, stem.removesuffix(MASK_SUFFIX), _CITYSCAPES_ENDING.sub("_leftImg8bit", stem)
    return LabelEntry(str(directory / png_name), [*dict.fromkeys(stems)])


def pair_mask_files(
    directory: Path, image_directory: Path | None, report: LabelReport
) -> MaskFiles:
    """Return the class masks in `directory` that have an image, and their images."""
    image_root = image_directory or _find_image_directory(directory)
    mask_root, real_image_root = directory.resolve(), image_root.resolve()
    file_names, image_names = list_file_names(directory), list_file_names(image_root)
    if mask_root == real_image_root:
        file_names = [name for name in file_names if remove_suffix(name).endswith(MASK_SUFFIX)]
        if not file_names:
            raise InputError(
                f"{directory} has no file that ends with {MASK_SUFFIX}.png, so it cannot hold both "
                "the masks and the images; pass the images' own directory as --images"
            )
    elif real_image_root.is_relative_to(mask_root):
        prefix = f"{real_image_root.relative_to(mask_root).as_posix()}/"
        file_names = [name for name in file_names if not name.startswith(prefix)]
    if mask_root.is_relative_to(real_image_root):
        prefix_path = mask_root.relative_to(real_image_root)
        mask_names = {(prefix_path / name).as_posix() for name in file_names}
        image_names = [name for name in image_names if name not in mask_names]

    ending, png_names = (find_cityscapes_kind(file_names) or ".png").casefold(), []
    for name in file_names:
        if name.casefold().endswith(ending):
            png_names.append(name)
        else:
            report.add_note(f"files among the masks that do not end with {ending}, skipped", name)
    labels = [build_mask_entry(directory, name) for name in png_names]
    paired_names = pair_labels(labels, image_root, image_names, report)
    pairs = [pair for pair in zip(paired_names, png_names, strict=True) if pair[0]]
    if not pairs:
        report.raise_errors()
        raise InputError(f"{directory} contains no PNG masks")
    pairs.sort(key=lambda pair: remove_suffix(pair[0]))
    instance_directory = _get_sibling(directory, VOC_INSTANCE_DIRECTORY)
    is_voc = get_absolute_path(directory).name == VOC_CLASS_DIRECTORY
    return MaskFiles(
        directory,
        instance_directory if is_voc and instance_directory.is_dir() else None,
        [png_name for _, png_name in pairs],
        image_root,
        [image_name for image_name, _ in pairs],
    )


def _find_image_directory(directory: Path) -> Path:
    """Return the directory in which VOC's or Cityscapes' layout has images, or else `directory`."""
    path = get_absolute_path(directory)
    candidates = [path.with_name("JPEGImages")] if path.name == VOC_CLASS_DIRECTORY else []
    candidates += [
        parent.parent / name / path.relative_to(parent)
        for parent in (path, *path.parents)
        if parent.name in ("gtFine", "gtCoarse")
        for name in ("leftImg8bit", "imgsFine/leftImg8bit")  # the latter is CVAT's
    ]
    return next(filter(Path.is_dir, candidates), directory)


def _get_sibling(directory: Path, name: str) -> Path:
    is_named = directory.name not in ("", "..")
    return (directory if is_named else get_absolute_path(directory)).with_name(name)
