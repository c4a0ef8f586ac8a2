"""Pairing of labels with image files, for every format."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from adapt.data.labels.file_names import Unresolved, resolve_file_names
from adapt.data.labels.report import LabelReport


class LabelEntry(NamedTuple):
    """The labels of one image, and the ways in which they identify it."""

    source: str  # the label file, for messages
    stems: Sequence[str] = ()  # the image's relative path without suffix, from the label's own path
    stated_name: str = ""  # the image path that the label's contents state
    is_optional: bool = False  # it labels nothing, so a missing image is no error


class UnpairedImage(Enum):
    """What a format defines an image without labels to be."""

    ERROR = auto()
    SKIPPED = auto()
    NEGATIVE = auto()


def pair_labels(
    labels: Sequence[LabelEntry],
    image_root: Path,
    image_names: Sequence[str],
    report: LabelReport,
    unpaired_image: UnpairedImage = UnpairedImage.SKIPPED,
) -> list[str]:
    """Return the member of `image_names` that each of `labels` belongs to, or "" if none.

    Every file without a partner is added to `report`. It is an error if a label matches two
    images, or if two labels match one image.

    Args:
        image_names: The paths of the images, relative to `image_root`.
    """
    matcher = _ImageMatcher(labels, image_root, image_names)
    results = [""] * len(labels)
    labels_by_image: dict[str, LabelEntry] = {}
    errors, orphans = [], []
    for index in sorted(range(len(labels)), key=lambda i: labels[i].is_optional):
        label, matches = labels[index], matcher.find_images(index)
        if not matches:
            orphans.append(index)
        elif len(matches) > 1:
            errors.append(matcher.describe_ambiguity(index, matches))
        elif (other_label := labels_by_image.get(matches[0])) is None:
            results[index] = matches[0]
        elif not label.is_optional:
            image_path = image_root / matches[0]
            errors.append(f"{other_label.source} and {label.source} both label {image_path}")
        if len(matches) == 1:
            labels_by_image.setdefault(matches[0], label)

    unpaired_names = [name for name in image_names if name not in matcher.matched_names]
    # An orphan label may be the misnamed file of an image that would become a negative.
    is_orphan_harmless = unpaired_image is UnpairedImage.NEGATIVE and not unpaired_names
    for index in orphans:
        if labels[index].is_optional or is_orphan_harmless:
            label = labels[index]
            report.add_note("labels without an image, skipped", label.stated_name or label.source)
        elif unpaired_image is UnpairedImage.NEGATIVE:
            errors.append(
                f"{matcher.describe_orphan(index)}. It may belong to an image without a label "
                f"file, such as {unpaired_names[0]}, which would count as having no objects; "
                "rename or delete it"
            )
        else:
            errors.append(matcher.describe_orphan(index))
    for name in unpaired_names:
        if unpaired_image is UnpairedImage.ERROR:
            errors.append(f"{image_root / name} has no label file in {report.path}")
        elif unpaired_image is UnpairedImage.NEGATIVE:
            report.add_note("images without a label file, used as negatives", name)
        else:
            report.add_note("image files without labels, skipped", name)
    report.add_errors(errors)
    return results


def remove_suffix(name: str) -> str:
    return name.rpartition(".")[0]


class _ImageMatcher:
    def __init__(
        self, labels: Sequence[LabelEntry], image_root: Path, image_names: Sequence[str]
    ) -> None:
        self.labels, self.image_root = labels, image_root
        self.matched_names: set[str] = set()
        self.names_by_stem = defaultdict(list)
        for name in image_names:
            self.names_by_stem[_normalize_stem(remove_suffix(name))].append(name)
        indices = [index for index, label in enumerate(labels) if label.stated_name]
        indices.sort(key=lambda index: labels[index].is_optional)  # the first name takes precedence
        results = resolve_file_names(
            [labels[index].stated_name for index in indices],
            image_names if indices else (),
            f"under {image_root}",
            image_root.absolute().parts,
        )
        self.stated_images: dict[int, str | Unresolved] = {
            index: image_names[result] if isinstance(result, int) else result
            for index, result in zip(indices, results, strict=True)
        }

    def find_images(self, index: int) -> list[str]:
        """Return every image that label `index` may belong to, with the stated image first."""
        stems, stated_image = [*self.labels[index].stems], self.stated_images.get(index)
        if not isinstance(stated_image, str):
            matches = self._find_by_stems(stems)
        else:
            directory = posixpath.dirname(stated_image)
            stems += [posixpath.join(directory, posixpath.basename(stem)) for stem in stems]
            matches = self._find_by_stems(stems)
            # If the stated image has the label's stem, other files with that stem are masks.
            matches = [stated_image] if stated_image in matches else [stated_image, *matches]
        self.matched_names.update(matches)
        return matches

    def describe_ambiguity(self, index: int, matches: Sequence[str]) -> str:
        source, (first_path, second_path, *_) = (
            self.labels[index].source,
            [self.image_root / name for name in matches],
        )
        if isinstance(self.stated_images.get(index), str):
            return (
                f"{source} refers to {first_path}, but has the stem of {second_path}; "
                "correct the image path in the file, or rename the file"
            )
        return f"{source} may label {first_path} or {second_path}, which have the same stem"

    def describe_orphan(self, index: int) -> str:
        label = self.labels[index]
        if isinstance(stated_image := self.stated_images.get(index), Unresolved):
            return f"{label.source} refers to {label.stated_name}, which {stated_image.cause}"
        hint = "" if self.names_by_stem else ", which has no images; see --images"
        return f"{label.source} has no image of the same name under {self.image_root}{hint}"

    def _find_by_stems(self, stems: Sequence[str]) -> list[str]:
        """Return the images with any of `stems`, ignoring letter case unless one matches it."""
        matches = []
        for stem in stems:
            names = self.names_by_stem.get(_normalize_stem(stem), [])
            matches += [name for name in names if remove_suffix(name) == stem] or names
        return [*dict.fromkeys(matches)]


def _normalize_stem(stem: str) -> str:
    return normalize("NFC", stem).casefold()
