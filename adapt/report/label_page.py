"""The HTML page of `adapt check` and `adapt learn` that shows the labels as they were read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from adapt.report.templates import check_page, encode_jpeg_uri, render_template, write_page

if TYPE_CHECKING:
    from adapt.data.labels.summary import LabelSummary

logger = logging.getLogger(__name__)
PAGE_NAME = "labels.html"


def check_label_page(directory: Path) -> None:
    """Raise `InputError` if `directory` has another file under the page's name."""
    check_page(directory / PAGE_NAME, "check")


def write_label_page(directory: Path, summaries: Sequence["LabelSummary"]) -> None:
    """Write one self-contained page into `directory`, with a section for each of `summaries`."""
    html = render_template("labels.html", summaries=summaries, encode_image=encode_jpeg_uri)
    write_page(directory / PAGE_NAME, "check", html)
    logger.info("Labels as they were read: %s", directory / PAGE_NAME)
