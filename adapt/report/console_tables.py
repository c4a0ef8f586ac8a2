"""Format results as plain-text tables."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from adapt.evaluation.class_groups import METRIC_NAMES

if TYPE_CHECKING:
    from adapt.data.labels.summary import LabelSummary

_CLASS_SCORE_KEYS = {  # by header
    "PQ": "pq",
    "IoU": "class_iou",
    "AP": "ap",
    "AP50": "ap50",
    "box AP": "box_ap",
    "box AP50": "box_ap50",
    "precision": "precision",
    "recall": "recall",
}
CLASS_SCORE_HEADERS = ["class", *_CLASS_SCORE_KEYS, "segments"]


def format_step_results(runs: Sequence[dict[str, Any]]) -> str:
    """Format base, new and all scores by step. Each of `runs` is a parsed `results.json`."""
    steps = [(run["method"], step) for run in runs for step in run["steps"]]
    metrics = [metric for metric in METRIC_NAMES if any(metric in step for _, step in steps)]
    columns = [(metric, group) for metric in metrics for group in ("base", "new", "all")]
    rows = [
        [
            method,
            step["step"],
            len(step["per_class"]),
            *(step.get(m, {}).get(g) for m, g in columns),
        ]
        for method, step in steps
    ]
    return _format_table(
        rows, ["method", "step", "classes", *(f"{g} {METRIC_NAMES[m]}" for m, g in columns)]
    )


def format_pq_summary(scores: dict[str, Any]) -> str:
    """Format `scores`, in panopticapi's result layout, as percentages."""
    rows = []
    for group in ("All", "Things", "Stuff"):
        means = scores[group]
        percentages = [100 * means[metric] if means["n"] else None for metric in ("pq", "sq", "rq")]
        rows.append([group, *percentages, means["n"]])
    table = _format_table(rows, ["", "PQ", "SQ", "RQ", "classes"])
    if "recorded_areas" in scores:
        title = "With the ground truth's `area` fields, as in panopticapi:"
        table += f"\n\n{title}\n\n{format_pq_summary(scores['recorded_areas'])}"
    return table


def format_learn_result(
    rows_before: Sequence[dict[str, Any]],
    rows_after: Sequence[dict[str, Any]],
    new_class_names: Sequence[str],
) -> str:
    """Format per-class held-out PQ before and after one step, omitting classes without a PQ."""
    previous_pq = {row["name"]: row["pq"] for row in rows_before}
    rows: list[list[Any]] = []
    is_update = any(name in previous_pq for name in new_class_names)
    titles = ("trained classes", "other classes") if is_update else ("new classes", "old classes")
    for title, is_new in zip(titles, (True, False), strict=True):
        group_rows = [
            [row["name"], previous_pq.get(row["name"]), row["pq"]]
            for row in rows_after
            if (row["name"] in new_class_names) == is_new and row["pq"] is not None
        ]
        if group_rows:
            _, *pq_columns = zip(*group_rows, strict=True)
            means = [None if None in column else fmean(column) for column in pq_columns]
            rows += [*group_rows, [f"mean of {title}", *means]]
    if not rows:
        return "No held-out images to score."
    return _format_table(rows, ["held-out PQ", "before", "after"])


def format_classes(rows: Sequence[dict[str, Any]]) -> str:
    """Format the result of `describe_classes`."""
    cells = [
        [
            *(row["name"], row["id"], "thing" if row["isthing"] else "stuff"),
            *(row[key] for key in ("step", "heads", "images")),
            f"{row['tile_size']} (tiles)" if row["tile_size"] else row["size"],
            f"{row['threshold']:.2f}",
        ]
        for row in rows
    ]
    headers = "class", "id", "kind", "step", "heads", "images", "size", "threshold"
    return tabulate(cells, headers, missingval="n/a", disable_numparse=True)


def format_benchmark(results: dict[str, Any]) -> str:
    """Format the result of `run_benchmark`."""
    ratios = results["ratios"]
    rows = [
        [name, row["ms"], row["peak_mb"], row["gflop"], _format_ratio(ratios.get(name))]
        for name, row in results["measured"].items()
    ]
    table = _format_table(rows, ["workload", "ms", "peak MB", "GFLOP", "speedup over fp32 peer"])
    autocast_lines = [
        f"{name}: {_format_ratio(ratio)}"
        for name, ratio in ratios.items()
        if "autocast" in name and ratio
    ]
    lines = [results["machine"], "", table, "", *autocast_lines, *results["notes"]]
    return "\n".join(lines).rstrip()


def format_method_costs(results: dict[str, Any]) -> str:
    """Format the result of `compare_methods` like the paper's Table 6."""
    columns = {
        "trained_m": "trained\nparams (M)",
        "iterations": "iterations\nper step",
        "iteration_ms": "iteration\nms",
        "gflop": "inference\nGFLOP",
        "peak_mb": "inference\npeak MB",
        "ms": "inference\nms",
    }
    rows = [[name, *(row[key] for key in columns)] for name, row in results["methods"].items()]
    return f"{results['machine']}\n\n{_format_table(rows, ['method', *columns.values()])}"


def format_dataset_statistics(summary: "LabelSummary") -> str:
    """Format a data set's annotation path, image count and per-class counts."""
    rows = []
    for step, image_count, classes in summary.steps:
        rows += [(step, c.category["name"], c.image_count, c.segment_count) for c in classes]
        rows.append((step, "(whole step)", image_count, sum(c.segment_count for c in classes)))
    table = tabulate(rows, ["step", "class", "images", "segments"], disable_numparse=[1])
    negatives = f", {summary.negative_count} without objects" if summary.negative_count else ""
    return f"{summary.path}: {summary.image_count} images{negatives}\n\n{table}"


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _format_table(rows: list[list[Any]], headers: list[str]) -> str:
    alignments = ["left", *["right"] * (len(headers) - 1)]
    return tabulate(rows, headers, floatfmt=".1f", missingval="n/a", colalign=alignments)


def list_class_scores(scores: dict[str, Any]) -> list[list[Any]]:
    """Return the rows of `CLASS_SCORE_HEADERS` for the `scores` of `adapt evaluate`, in percent."""
    keys = _CLASS_SCORE_KEYS.values()
    rows = [
        [row["name"], *(row[key] for key in keys), row["tp"] + row["fn"]]
        for row in scores["per_class"].values()
    ]
    means = scores | {"pq": scores["All"]["pq"], "class_iou": scores["miou"]}
    rows.append(["mean", *(means[key] for key in keys), sum(row[-1] for row in rows)])
    return [
        [name, *(None if value is None else 100.0 * value for value in values), count]
        for name, *values, count in rows
    ]


def format_evaluation(scores: dict[str, Any]) -> str:
    class_table = _format_table(list_class_scores(scores), CLASS_SCORE_HEADERS)
    return "\n\n".join([class_table, format_pq_summary(scores), *scores["notes"]])
