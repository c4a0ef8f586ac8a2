"""The HTML page of an `adapt learn` step: its curves, its held-out scores and their notes."""

from pathlib import Path
from typing import TYPE_CHECKING

from adapt.report.charts import plot_training_curves
from adapt.report.templates import encode_data_uri, render_template, write_page

if TYPE_CHECKING:
    from adapt.workflows.learn import LearnResult

PAGE_NAME = "training.html"


def write_training_page(result: "LearnResult", score_table: str) -> Path | None:
    """Write the page beside the checkpoint and return its path, if the step recorded its curves."""
    if (progress := result.progress) is None:
        return None
    path = result.checkpoint_path.with_name(PAGE_NAME)
    curves = {"Training loss": progress.losses, "Held-out PQ": progress.scores}
    chart = plot_training_curves(progress.iterations, curves, progress.best_index)
    html = render_template(
        PAGE_NAME, result=result, score_table=score_table, chart=encode_data_uri("svg+xml", chart)
    )
    write_page(path, "learn", html)
    return path
