"""The HTML page of `adapt check` and `adapt learn` that shows the labels as they were read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from adapt.report.templates import encode_jpeg_uri, render_template
from adapt.utils.file_io import open_atomic
from adapt.utils.output_files import check_replaceable, has_prefix

if TYPE_CHECKING:
    from adapt.data.labels.summary import LabelSummary

logger = logging.getLogger(__name__)
PAGE_NAME = "labels.html"
_SIGNATURE = b"<!-- adapt check -->"


def check_label_page(directory: Path) -> None:
    """Raise `InputError` if `directory` has another file under the page's name."""
    path = directory / PAGE_NAME
    check_replaceable([path], "check", [path] if has_prefix(path, _SIGNATURE) else [])


def write_label_page(directory: Path, summaries: Sequence["LabelSummary"]) -> None:
    """Write one self-contained page into `directory`, with a section for each of `summaries`."""
    check_label_page(directory)
    html = render_template("labels.html", summaries=summaries, encode_image=encode_jpeg_uri)
    with open_atomic(directory / PAGE_NAME) as stream:
        stream.write(_SIGNATURE + html.encode(errors="replace"))
    logger.info("Labels as they were read: %s", directory / PAGE_NAME)
