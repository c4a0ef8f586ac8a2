"""SVG charts for the HTML report."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from adapt.report.collect import ProtocolComparison, RunResult
from adapt.report.continual_metrics import compute_forgetting

RC_PARAMS: Any = {
    "svg.fonttype": "none",  # emit text elements, not glyph paths
    "svg.hashsalt": "adapt",
    "text.parse_math": False,  # variant names may contain dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
}
LINE_STYLES = "-", "--", ":", "-."
MetricFunction = Callable[[RunResult, dict[str, Any]], float | None]


PANELS: dict[str, MetricFunction] = {  # "PQ" in a title is replaced by the comparison's metric
    "Base PQ": lambda result, step: step.get(result.metric, {}).get("base"),
    "New PQ": lambda result, step: step.get(result.metric, {}).get("new"),
    "All PQ": lambda result, step: step.get(result.metric, {}).get("all"),
    "Forgetting (PQ lost)": lambda result, step: compute_forgetting(result, step) or 0.0,
}


@matplotlib.rc_context(RC_PARAMS)
def plot_scores_by_step(comparison: ProtocolComparison) -> bytes:
    """Return an SVG of `PANELS` by step, averaged over seeds. Joint training is omitted."""
    variants = {
        name: runs for name, runs in comparison.variants.items() if runs[0].last_step["step"]
    }
    last_step = comparison.first_run.last_step["step"]
    figure = Figure((11, 3.1 + 0.25 * -(-len(variants) // 4)), layout="constrained")
    for axes, (title, get_metric) in zip(figure.subplots(1, 4), PANELS.items(), strict=True):
        handles = []
        for index, runs in enumerate(variants.values()):
            values = defaultdict(list)
            for run in runs:
                for step in run.steps:
                    if (value := get_metric(run, step)) is not None:
                        values[step["step"]].append(value)
            steps = sorted(values)
            means = [np.mean(values[step]) for step in steps]
            line_style = LINE_STYLES[index // 10 % len(LINE_STYLES)]  # colors repeat every 10 lines
            handles += axes.plot(steps, means, "o" + line_style, ms=4)
        axes.set_title(title.replace("PQ", comparison.metric_name))
        axes.set(xlabel="step", xticks=range(last_step + 1))
        axes.set_xlim(-0.2, last_step + 0.2)
        axes.grid(alpha=0.25)
    figure.legend(handles, list(variants), loc="outside lower center", ncols=4, frameon=False)
    return _render_svg(figure)


@matplotlib.rc_context(RC_PARAMS)
def plot_scores_by_class_order(comparisons: Sequence[ProtocolComparison]) -> bytes:
    """Return an SVG box plot (Figure 3) with one point per class order, averaged over seeds."""
    values = defaultdict(list)
    for comparison in comparisons:
        for name, runs in comparison.variants.items():
            values[name].append(np.mean([run.last_step[run.metric]["all"] or 0 for run in runs]))
    figure = Figure((8, 0.5 + 0.5 * len(values)))
    axes = figure.subplots()
    axes.boxplot(list(values.values()), orientation="horizontal", tick_labels=list(values))
    for row, points in enumerate(values.values(), 1):
        axes.plot(points, [row] * len(points), ".", color="C0", alpha=0.6)
    axes.set_xlabel(f"All {comparisons[0].metric_name} after the last step")
    axes.invert_yaxis()
    return _render_svg(figure)


@matplotlib.rc_context(RC_PARAMS)
def plot_training_curves(
    iterations: Sequence[int], curves: Mapping[str, Sequence[float]], marked_index: int
) -> bytes:
    """Return an SVG with a panel for each of `curves` that has values."""
    curves = {title: values for title, values in curves.items() if values}
    figure = Figure((11, 3.4), layout="constrained")
    for index, (title, values) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), index, title=title, xlabel="iteration")
        axes.plot(iterations, values, "o-", ms=4)
        axes.axvline(iterations[marked_index], color="gray", linestyle="--")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
    return _render_svg(figure)


def _render_svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders the text
        # A tight bounding box expands the figure to fit long variant names.
        figure.savefig(stream, format="svg", metadata={"Date": None}, bbox_inches="tight")
    return stream.getvalue()
