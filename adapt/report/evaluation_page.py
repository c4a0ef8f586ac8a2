"""The HTML page of `adapt evaluate`: scores, a confusion matrix and the worst images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapt.report.console_tables import CLASS_SCORE_HEADERS, list_class_scores
from adapt.report.templates import check_page, encode_jpeg_uri, render_template, write_page


def check_page_path(path: Path) -> None:
    """Raise `InputError` if `path` exists and is not an earlier evaluation page."""
    check_page(path, "evaluate")


def write_evaluation_page(
    path: Path,
    title: str,
    scores: dict[str, Any],
    class_names: Sequence[str],
    confusion: NDArray[np.int64],
    worst_images: Sequence[Any],
) -> None:
    """Write one self-contained page. `confusion` [K + 1, K + 1] is from `ErrorEvaluator`."""
    rows, columns = (
        [*np.flatnonzero(confusion.sum(axis)[:-1]), len(class_names)] for axis in (1, 0)
    )
    row_names, column_names = [*class_names, "(no object)"], [*class_names, "(missed)"]
    html = render_template(
        "evaluation.html",
        title=title,
        notes=scores["notes"],
        score_headers=CLASS_SCORE_HEADERS,
        score_rows=list_class_scores(scores),
        column_names=[column_names[column] for column in columns],
        confusion_rows=[
            (
                row_names[row],
                [
                    (confusion[row, c], confusion[row, c] / max(1, confusion[row].sum()), c == row)
                    for c in columns
                ],
            )
            for row in rows
        ],
        worst_images=[
            (name, num_errors, [*map(encode_jpeg_uri, overlays)])
            for name, num_errors, *overlays in worst_images
        ],
    )
    write_page(path, "evaluate", html)
