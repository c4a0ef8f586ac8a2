"""Load run results, and group them by protocol and then by variant."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adapt.config_keys import Scope, get_default_values, get_scope
from adapt.data.fingerprints import LABELS_KEY
from adapt.errors import InputError
from adapt.evaluation.class_groups import METRIC_NAMES, average_by_class_group
from adapt.report.recorded_areas import select_recorded_areas
from adapt.run_directory import WEIGHTS_KEY, RunDirectory

logger = logging.getLogger(__name__)
# ADAPT's Tables 1 to 5, 7 and 8; SimCIS's Tables 1 and 2 for SimCIS and BalConpas.
PUBLISHED_PQ_PATH = Path(__file__).with_name("published.json")
_NON_VARIANT_SCOPE = Scope.RUNTIME | Scope.DEVICE | Scope.CONTENT | Scope.EVALUATION
_NON_VARIANT_KEYS = "SEED", "CONT.TASK", "CONT.METHOD", "MODEL.META_ARCHITECTURE"
_ABLATION_KEYS = "CONT.TRAINABLE", "CONT.FUSION", "CONT.DIST."


@dataclass(frozen=True)
class RunResult:
    """The finished steps in one run's `results.json`."""

    run: RunDirectory
    method: str
    steps: list[dict[str, Any]]

    @property
    def last_step(self) -> dict[str, Any]:
        return self.steps[-1]

    @property
    def metric(self) -> str:
        """The key of the reported score: "miou" if it is scored and no class is a thing."""
        has_things = any(row.get("isthing", 1) for row in self.last_step["per_class"])
        return "miou" if "miou" in self.last_step and not has_things else "pq"

    def get_class_scores(self, step: dict[str, Any]) -> dict[int, float | None]:
        """Return each class's `metric` in `step`, by category id."""
        rows = step["per_class"]
        if self.metric == "pq":
            return {row["id"]: row["pq"] for row in rows}
        ious = step.get("iou_per_class") or [None] * len(rows)
        return {row["id"]: iou for row, iou in zip(rows, ious, strict=True)}

    @property
    def class_ids(self) -> list[int]:
        return [row["id"] for row in self.last_step["per_class"]]

    @property
    def dataset_digest(self) -> str:
        """The digest of the validation set."""
        return str(self.last_step["sources"][LABELS_KEY])


@dataclass(frozen=True)
class ProtocolComparison:
    """Runs with the same final classes, step sizes, `CONT.MODE`, validation set and metric."""

    protocol: str  # such as "ade20k_panoptic_val 100-10 (6 steps)"
    title: str  # `protocol`, plus the mode and class order if needed to disambiguate
    variants: dict[str, list[RunResult]]  # one run per seed, by variant name
    published_pq: dict[str, list[float]]  # base, new and all PQ, by variant name
    is_finished: bool = True  # false if the runs have not reached their last step

    @property
    def first_run(self) -> RunResult:
        return next(iter(self.variants.values()))[0]

    @property
    def metric_name(self) -> str:
        return METRIC_NAMES[self.first_run.metric]


def collect_comparisons(directories: Sequence[Path]) -> list[ProtocolComparison]:
    """Return one comparison per protocol, searching `directories` recursively for results.

    A run without incremental steps is added as the variant "joint" to every protocol that has
    its classes and validation set. If there is none, it forms a separate comparison.
    Runs that stopped before their last step form comparisons that are not `is_finished`.
    """
    runs_by_protocol: dict[object, list[RunResult]] = defaultdict(list)
    for result in _load_run_results(directories):
        split = tuple(result.last_step["classes_by_step"]), tuple(result.class_ids)
        mode = result.last_step["config"]["CONT.MODE"]
        runs_by_protocol[result.dataset_digest, result.metric, mode, split].append(result)
    groups = [group for group in runs_by_protocol.values() if group[0].last_step["step"]]
    joint_groups = [group for group in runs_by_protocol.values() if not group[0].last_step["step"]]
    for joint_runs in joint_groups:
        matching_groups = [group for group in groups if _is_comparable(joint_runs[0], group[0])]
        for group in matching_groups:
            group.extend(_convert_to_joint_result(result, group[0]) for result in joint_runs)
        if not matching_groups:
            groups.append(joint_runs)

    class_orders = {str(group[0].last_step["config"]["CONT.ORDER"]) for group in groups}
    comparisons, title_counts = [], Counter[str]()
    for group in groups:
        comparison = _build_comparison(group, has_multiple_orders=len(class_orders) > 1)
        if _is_unfinished(group[0], [other[0] for other in groups]):
            comparison = replace(comparison, published_pq={}, is_finished=False)
        title = comparison.title
        title_counts[title] += 1
        if title_counts[title] > 1:
            comparison = replace(comparison, title=f"{title} #{title_counts[title]}")
        comparisons.append(comparison)
    return comparisons


def _load_run_results(directories: Sequence[Path]) -> list[RunResult]:
    results: dict[str, RunResult] = {}
    for directory in directories:
        if not (paths := sorted(directory.rglob("results.json"))):
            raise InputError(f"there is no results.json in {directory}")
        for run in (RunDirectory(path.parent) for path in paths):
            contents = run.load_results()
            steps = [step for step in contents["steps"] if step["finished"]]
            if not steps:
                logger.warning("%s has no finished step; skipping it", run.root)
                continue
            # A step may have been re-evaluated on a different validation set.
            sources = steps[-1]["sources"]
            steps = [step for step in steps if step["sources"][LABELS_KEY] == sources[LABELS_KEY]]
            # Deduplicate, so that a copied run directory does not count as an additional seed.
            key = sources[WEIGHTS_KEY], sources[LABELS_KEY], _get_variant_config(steps[-1])
            results.setdefault(json.dumps(key), RunResult(run, contents["method"], steps))
    if not results:
        raise InputError(f"no run in {', '.join(map(str, directories))} has finished a step")
    return list(results.values())


def _is_unfinished(result: RunResult, others: Sequence[RunResult]) -> bool:
    """Return whether `result` is a protocol's base step, or the first steps of one of `others`."""
    step, config = result.last_step, result.last_step["config"]
    if not step["step"]:
        return bool(config["CONT.BASE_CLS"])
    return any(
        other.dataset_digest == result.dataset_digest
        and other.last_step["config"]["CONT.INC_CLS"] == config["CONT.INC_CLS"]
        and other.last_step["classes_by_step"][:-1][: step["step"] + 1] == step["classes_by_step"]
        and other.class_ids[: len(result.class_ids)] == result.class_ids
        for other in others
    )


def _is_comparable(result: RunResult, other: RunResult) -> bool:
    has_same_classes = set(result.class_ids) == set(other.class_ids)
    has_same_metric = result.metric == other.metric
    return has_same_classes and has_same_metric and result.dataset_digest == other.dataset_digest


def _convert_to_joint_result(result: RunResult, reference: RunResult) -> RunResult:
    """Return the single-step `result`, averaged over the class groups of `reference`."""
    rows = reference.last_step["per_class"]
    num_base_classes = reference.last_step["classes_by_step"][0]
    class_groups = [rows[:num_base_classes], rows[num_base_classes:]]

    def average_scores(scores: dict[int, float | None]) -> dict[str, float | None]:
        fractions = {i: score / 100 for i, score in scores.items() if score is not None}
        return average_by_class_group(fractions, class_groups)

    step = result.last_step.copy()
    step[result.metric] = average_scores(result.get_class_scores(step))
    step.pop("panopticapi", None)
    if "recorded_areas" in step:
        recorded_pq = {row["id"]: row.get("pq_recorded_areas") for row in step["per_class"]}
        step["recorded_areas"] = {"pq": average_scores(recorded_pq)}
    return RunResult(result.run, "joint", [step])


def _build_comparison(
    results: Sequence[RunResult], has_multiple_orders: bool
) -> ProtocolComparison:
    config = results[0].last_step["config"]
    protocol = _format_protocol_name(results[0].last_step)
    mode, order = config["CONT.MODE"], config["CONT.ORDER"]
    title = protocol + ", disjoint" * (mode == "disjoint")
    if has_multiple_orders and order:
        title += f", order {order}" if isinstance(order, str) else ", custom order"

    published_pq = json.loads(PUBLISHED_PQ_PATH.read_bytes()).get(f"{protocol} {mode} {order}", {})
    if published_pq:
        converted = [replace(r, steps=select_recorded_areas(r.steps)) for r in results]
        if outdated_paths := [result.run.root for result in converted if not result.steps]:
            logger.warning(
                "Published PQ for %s is omitted, because %s has no `recorded_areas` scores. "
                "Rerun its command to add them; no step is retrained",
                *(title, outdated_paths[0]),
            )
            published_pq = {}
        else:
            results = converted

    variants = _group_by_variant(results)
    # Published ablations, whose names have parentheses, are listed only if they were measured.
    published_pq = {
        name: pq for name, pq in published_pq.items() if name in variants or "(" not in name
    }
    return ProtocolComparison(protocol, title, variants, published_pq)


def _format_protocol_name(last_step: dict[str, Any]) -> str:
    num_base_classes, *increments = last_step["classes_by_step"]
    sizes = [num_base_classes, *(increments[:1] if len(set(increments)) == 1 else increments)]
    suffix = f"({len(increments) + 1} steps)" if increments else "classes at once"
    dataset_name = Path(last_step["config"]["DATASETS.TEST"][0]).stem
    return f"{dataset_name} {'-'.join(map(str, sizes))} {suffix}"


def _group_by_variant(results: Sequence[RunResult]) -> dict[str, list[RunResult]]:
    """Group runs that differ only in seed. Other groups with equal names get a "#N" suffix."""
    variants: dict[str, list[RunResult]] = {}
    for result in results:
        label = _format_variant_name(result, [r for r in results if r.method == result.method])
        candidates = label, *(f"{label} #{number}" for number in range(2, len(results) + 1))
        name = next(name for name in candidates if _is_new_seed(result, variants.get(name, [])))
        variants.setdefault(name, []).append(result)
    return variants


def _format_variant_name(result: RunResult, same_method_runs: Sequence[RunResult]) -> str:
    """Return the method name, followed by the config values that differ from a reference.

    The reference is the default for ADAPT's `_ABLATION_KEYS`, and otherwise the most frequent
    value in `same_method_runs`.
    """
    defaults, differences = get_default_values(), []
    is_incremental_adapt = result.method == "adapt" and result.last_step["step"] > 0
    for key, value in _get_variant_config(result.last_step).items():
        reference = defaults.get(key)
        if not (is_incremental_adapt and key.startswith(_ABLATION_KEYS)):
            values = [other.last_step["config"].get(key, reference) for other in same_method_runs]
            # A key of an earlier release, or of a method outside this package, has no default.
            reference = max([reference, *values] if key in defaults else values, key=values.count)
        if value != reference:
            differences.append(f"{_abbreviate_key(key, defaults)} {_format_value(value)}")
    return f"{result.method} ({', '.join(differences)})" if differences else result.method


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return "+".join(map(str, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _abbreviate_key(key: str, keys: Iterable[str]) -> str:
    """Return the shortest dotted suffix of `key` that is unique among `keys`."""
    other_keys = [f".{other}" for other in keys if other != key]
    for start in range(key.count("."), -1, -1):
        suffix = key.split(".", start)[-1]
        if not any(other.endswith(f".{suffix}") for other in other_keys):
            return suffix
    return key


def _is_new_seed(result: RunResult, variant_runs: Sequence[RunResult]) -> bool:
    """Return whether `result` differs from each of `variant_runs` in seed, but not in training.

    Runs with equal final configs can still differ in training data or in base model config.
    """

    def get_provenance(run: RunResult) -> object:
        return run.last_step["trained_from"].get(LABELS_KEY), _get_variant_config(run.steps[0])

    return all(
        other.last_step["seed"] != result.last_step["seed"]
        and get_provenance(other) == get_provenance(result)
        for other in variant_runs
    )


def _get_variant_config(step: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in step["config"].items()
        if get_scope(key) not in _NON_VARIANT_SCOPE and key not in _NON_VARIANT_KEYS
    }
