"""Write the files of `adapt report`. No checkpoint or data set is required."""

from collections.abc import Sequence
from pathlib import Path

from adapt.report.collect import collect_comparisons
from adapt.report.html_report import render_html
from adapt.report.summary_table import (
    build_tables,
    format_csv,
    format_latex,
    format_markdown,
    format_text,
)
from adapt.utils.file_io import open_atomic
from adapt.utils.output_files import OutputSet


def write_report(run_directories: Sequence[Path], output_directory: Path) -> str:
    """Write the Markdown, LaTeX, CSV and HTML reports, and return the plain-text tables."""
    comparisons = collect_comparisons(run_directories)
    tables = build_tables(comparisons)
    text, markdown, latex = (
        "\n\n".join(map(formatter, tables))
        for formatter in (format_text, format_markdown, format_latex)
    )
    contents_by_name = {
        "report.md": markdown + "\n",
        "report.tex": latex + "\n",
        "report.csv": format_csv(comparisons),
        "report.html": render_html(comparisons),
    }
    paths = [output_directory / name for name in contents_by_name]
    outputs = OutputSet(output_directory, "report", paths)
    with outputs.replace_files():
        for name, contents in contents_by_name.items():
            with open_atomic(output_directory / name) as stream:
                stream.write(contents.encode(errors="replace"))
    return text
