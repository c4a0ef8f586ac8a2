"""The validation stage that `learn`, `train` and `check` share."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.report import LabelReport
from adapt.errors import InputError
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import get_cpu_count

CHUNK_SIZE = 1024  # the maximum number of results buffered in memory
# Decoding every PNG would delay a COCO-sized run by minutes. A sample detects an export in the
# wrong format, and `PanopticDataset.read_sample` validates the other PNGs during training.
SAMPLE_SIZE = 48


def validate_labels(
    dataset: PanopticDataset, classes: Sequence[Category], report: LabelReport
) -> None:
    """Validate the training targets of `classes`, and a sample of the PNGs that contain them.

    Without `classes`, the sample is drawn from all annotated images.
    """
    validate_targets(dataset, classes, report)
    is_relevant = np.isin(dataset.all_segments.category_ids, [c["id"] for c in classes])
    indices = np.flatnonzero(
        np.bincount(dataset.segment_image_indices[is_relevant | (not classes)])
    )
    sample_indices = np.linspace(0, len(indices) - 1, min(len(indices), SAMPLE_SIZE), dtype=int)
    validate_files(dataset, indices[sample_indices], report, decode_images=False)


def validate_targets(
    dataset: PanopticDataset, classes: Sequence[Category], report: LabelReport
) -> None:
    """Report crowd annotations, and reject each of `classes` with annotations but no target."""
    _, categories, is_crowd, areas = dataset.all_segments
    class_names = {category["id"]: category["name"] for category in classes}
    image_indices = dataset.segment_image_indices
    for row in np.flatnonzero(is_crowd & np.isin(categories, [*class_names])).tolist():
        reason = "crowd annotations (`iscrowd` 1), excluded from training"
        report.add_note(
            reason, f"in {dataset.image_names[image_indices[row]]}", class_names[categories[row]]
        )
    has_target = np.isin([*class_names], categories[~is_crowd & (areas != 0)])
    for name, class_has_target in zip(class_names.values(), has_target, strict=True):
        if not class_has_target and (causes := report.format_notes(name)):
            has_crowds = any("iscrowd" in cause for cause in causes)
            hint = "; if these are instance masks, set `iscrowd` to 0" if has_crowds else ""
            report.add_error(
                f"{report.path}: class {name!r} has 0 training targets. {'; '.join(causes)}{hint}"
            )


def validate_files(
    dataset: PanopticDataset,
    indices: NDArray[np.int64],
    report: LabelReport,
    decode_images: bool = True,
) -> list[int]:
    """Decode the PNGs at `indices`, and the images if `decode_images`. Return invalid indices."""
    invalid_indices = []
    for index, result in _inspect_samples(dataset, indices.tolist(), decode_images):
        if isinstance(result, InputError):
            invalid_indices.append(index)
            report.add_error(str(result))
        else:
            for reason, item in result:
                report.add_note(reason, item)
    return invalid_indices


def _inspect_samples(
    dataset: PanopticDataset, indices: list[int], decode_images: bool
) -> Iterator[tuple[int, list[tuple[str, str]] | InputError]]:
    inspect_sample = partial(_inspect_sample, dataset, decode_images)
    progress_bar = create_progress_bar(None, f"checking {dataset.path.name}", total=len(indices))
    with ThreadPoolExecutor(get_cpu_count()) as pool, progress_bar:
        for start in range(0, len(indices), CHUNK_SIZE):
            chunk = indices[start : start + CHUNK_SIZE]
            yield from zip(chunk, list(pool.map(inspect_sample, chunk)), strict=True)
            progress_bar.update(len(chunk))


def _inspect_sample(
    dataset: PanopticDataset, decode_image: bool, index: int
) -> list[tuple[str, str]] | InputError:
    """Return the (reason, item) notes for image `index`, or its `InputError`."""
    try:
        dataset.get_file_sizes(np.array([index]))
        id_map = dataset.read_id_map(index)
        unlisted_ids, absent_ids = dataset.check_id_map(index, id_map)
        if decode_image:
            dataset.read_matching_image(index, id_map)
    except InputError as error:
        return error
    name, (height, width), notes = dataset.png_names[index], dataset.sizes[index], []
    if unlisted_ids:
        reason = "PNGs with ids that are only in the PNG, whose pixels are unlabelled"
        notes.append((reason, f"{name} has {unlisted_ids[:5]}"))
    reason = "segments that are only in the JSON, empty or occluded, excluded from training"
    notes += [(reason, f"id {segment_id} of {name}") for segment_id in absent_ids]
    if height and width and (height, width) != id_map.shape:
        size_mismatch = (
            f"{id_map.shape[1]} x {id_map.shape[0]} but the JSON specifies {width} x {height}"
        )
        notes.append(("images with a wrong size in the JSON", f"{name} is {size_mismatch}"))
    return notes
