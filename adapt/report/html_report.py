"""Render the report as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from adapt.report import charts
from adapt.report.collect import ProtocolComparison, RunResult
from adapt.report.image_grid import list_image_rows
from adapt.report.summary_table import MeanStd, build_tables
from adapt.report.templates import encode_data_uri, render_template


def render_html(comparisons: Sequence[ProtocolComparison]) -> str:
    """Return the HTML page, with all charts and images embedded as data URIs."""
    tables, comparisons_by_protocol = build_tables(comparisons), defaultdict(list)
    comparisons = [comparison for comparison in comparisons if comparison.is_finished]
    for comparison in comparisons:
        result = comparison.first_run
        mode = result.last_step["config"]["CONT.MODE"]
        key = comparison.protocol, mode, result.dataset_digest, result.metric
        comparisons_by_protocol[key].append(comparison)
    class_order_charts = [
        (
            f"{protocol}, {mode}: {len(group)} class orders",
            encode_data_uri("svg+xml", charts.plot_scores_by_class_order(group)),
        )
        for (protocol, mode, *_), group in comparisons_by_protocol.items()
        if len(group) > 1
    ]
    return render_template(
        "report.html",
        tables=tables,
        class_order_charts=class_order_charts,
        sections=[_build_section(comparison) for comparison in comparisons],
    )


def _build_section(comparison: ProtocolComparison) -> dict[str, Any]:
    last_step = comparison.first_run.last_step
    class_counts = last_step["classes_by_step"]
    class_steps = [step for step, count in enumerate(class_counts) for _ in range(count)]
    columns = [_compute_class_scores(runs) for runs in comparison.variants.values()]
    sample_directories = {}
    for name, (result, *_) in comparison.variants.items():
        directory = result.run.get_inference_directory(result.last_step["step"]) / "samples"
        if directory.is_dir():
            sample_directories[name] = directory
    chart_uri = None
    if last_step["step"]:
        chart_uri = encode_data_uri("svg+xml", charts.plot_scores_by_step(comparison))
    return {
        "title": comparison.title,
        "metric": comparison.metric_name,
        "variants": comparison.variants,
        "chart_uri": chart_uri,
        "class_rows": [
            (row["name"], step, [column[row["id"]] for column in columns])
            for row, step in zip(last_step["per_class"], class_steps, strict=True)
        ],
        "image_rows": [
            (name, [encode_data_uri("jpeg", path.read_bytes()) for path in paths])
            for name, paths in list_image_rows(sample_directories)
        ],
    }


def _compute_class_scores(
    runs: Sequence[RunResult],
) -> dict[int, tuple[float | None, float | None]]:
    """Return, by class id, the mean final score and its mean change since the first step."""
    final_scores, changes = defaultdict(list), defaultdict(list)
    for run in runs:
        initial_scores: dict[int, float | None] = {}
        for step in reversed(run.steps[:-1]):  # so that a class's first step takes precedence
            initial_scores |= run.get_class_scores(step)
        for class_id, score in run.get_class_scores(run.last_step).items():
            final_scores[class_id].append(score)
            if score is not None and (initial_score := initial_scores.get(class_id)) is not None:
                changes[class_id].append(score - initial_score)
    return {
        class_id: (MeanStd.from_values(values).mean, MeanStd.from_values(changes[class_id]).mean)
        for class_id, values in final_scores.items()
    }
