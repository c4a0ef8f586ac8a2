"""Evaluate a COCO panoptic prediction file against a ground-truth file."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from adapt.categories import get_category_key, match_class_names
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.labels.file_names import Unresolved, resolve_file_names
from adapt.errors import InputError
from adapt.evaluation.pq import PQStat, compute_image_pq
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import get_cpu_count


def evaluate_panoptic_files(ground_truth_path: Path, prediction_path: Path) -> dict[str, Any]:
    """Return panopticapi's layout: `All`, `Things`, `Stuff` and `per_class`, as fractions.

    If the ground truth's `area` fields are not pixel counts, `recorded_areas` has the same layout
    for the scores computed from those fields.
    """
    ground_truth = load_panoptic_dataset(ground_truth_path)
    predictions = load_panoptic_dataset(prediction_path)
    if not ground_truth.categories:
        raise InputError(f"{ground_truth_path} lists no categories; pass the ground truth first")

    predictions = _remap_category_ids(ground_truth, predictions)

    def evaluate_image(index: int, prediction_index: int) -> PQStat:
        predicted_ids = predictions.read_id_map(prediction_index)
        segments = predictions.get_segments(prediction_index)
        source = predictions.get_panoptic_path(prediction_index)
        true_ids = ground_truth.read_id_map(index)
        return compute_image_pq(ground_truth, index, true_ids, predicted_ids, segments, source)

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        image_stats = pool.map(
            evaluate_image, range(len(ground_truth)), _match_images(ground_truth, predictions)
        )
        pq_stat = sum(
            create_progress_bar(image_stats, "evaluating", total=len(ground_truth)),
            PQStat.create_empty(ground_truth.categories),
        )
    pq_stat.warn_area_mismatch(ground_truth_path)
    scores = _summarize_pq_stat(pq_stat)
    if pq_stat.area_mismatch_count:
        scores["recorded_areas"] = _summarize_pq_stat(pq_stat.select_recorded_areas())
    return scores


def _summarize_pq_stat(pq_stat: PQStat) -> dict[str, Any]:
    return {
        "All": pq_stat.compute_average(pq_stat.categories),
        "Things": pq_stat.compute_average(c for c in pq_stat.categories if c["isthing"]),
        "Stuff": pq_stat.compute_average(c for c in pq_stat.categories if not c["isthing"]),
        "per_class": pq_stat.compute_per_class(),
    }


def _remap_category_ids(
    ground_truth: PanopticDataset, predictions: PanopticDataset
) -> PanopticDataset:
    """Map predicted category ids to ground-truth ids by name, as `adapt learn` may renumber."""
    predicted_ids = predictions.all_segments.category_ids
    true_keys = {get_category_key(category)[:2] for category in ground_truth.categories}
    mismatched_categories = [
        c for c in predictions.categories if get_category_key(c)[:2] not in true_keys
    ]
    # As in `adapt learn`, the ground-truth names are looked up among the model's classes.
    matches = (
        match_class_names(ground_truth.categories, predictions.categories, ground_truth.path)
        if mismatched_categories
        else []
    )
    true_ids = {
        m["id"]: c["id"] for c, m in zip(ground_truth.categories, matches, strict=False) if m
    }
    remapped_ids = predicted_ids.copy()
    for category in (c for c in mismatched_categories if c["id"] in predicted_ids):
        if category["id"] not in true_ids:  # retry with the lookup direction reversed
            unmatched = [c for c, m in zip(ground_truth.categories, matches, strict=True) if not m]
            (match,) = match_class_names([category], unmatched, predictions.path)
            if not match:
                raise InputError(
                    f"{predictions.path} has the class {category['name']!r}; "
                    f"{ground_truth.path} does not"
                )
            true_ids[category["id"]] = match["id"]
        remapped_ids[predicted_ids == category["id"]] = true_ids[category["id"]]
    segments = predictions.all_segments._replace(category_ids=remapped_ids)
    return replace(predictions, all_segments=segments)


def _match_images(ground_truth: PanopticDataset, predictions: PanopticDataset) -> list[int]:
    """Return the index of each ground-truth image's prediction.

    `adapt predict` has no access to a dataset's image ids, so file names take precedence. Ids are
    used if a name is missing, or if the two names for an id differ at most in their extension.
    """
    true_names = ground_truth.image_names.tolist()
    predicted_names = predictions.image_names.tolist()
    indices_by_id = {str(image_id): index for index, image_id in enumerate(predictions.image_ids)}
    has_names = any(true_names) and any(predicted_names)
    location = f"in {predictions.path}"
    results = resolve_file_names(true_names, predicted_names, location) if has_names else None
    name_set, indices = set(predicted_names), []
    for index, (image_id, name) in enumerate(zip(ground_truth.image_ids, true_names, strict=True)):
        result = results[index] if results else None
        id_index = indices_by_id.get(str(image_id))
        if not isinstance(result, int) and id_index is not None:
            predicted_name = predicted_names[id_index]
            has_same_stem = _strip_suffix(name) == _strip_suffix(predicted_name)
            is_renamed = has_same_stem and name not in name_set
            if not name or not predicted_name or name == predicted_name or is_renamed:
                result = id_index
        if not isinstance(result, int):
            cause = f": {name} {result.cause}" if isinstance(result, Unresolved) else ""
            raise InputError(f"{predictions.path} has no prediction for image {image_id!r}{cause}")
        indices.append(result)
    return indices


def _strip_suffix(name: str) -> str:
    return name.removesuffix(PurePath(name).suffix)
