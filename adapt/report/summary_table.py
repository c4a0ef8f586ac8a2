"""Format final scores in the paper's table layout, as plain text, Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import batched, chain
from statistics import fmean, stdev
from typing import NamedTuple

from tabulate import tabulate

from adapt.evaluation.class_groups import METRIC_NAMES
from adapt.report import continual_metrics
from adapt.report.collect import ProtocolComparison
from adapt.report.continual_metrics import compute_continual_metrics

CLASS_GROUPS = "base", "new", "all"
MAX_PROTOCOLS_PER_TABLE = 3
CAPTION = "{metric} after the last step. ± is the standard deviation over seeds."
PUBLISHED_SUFFIX = "[paper]"
PUBLISHED_CAPTION = (
    f"{PUBLISHED_SUFFIX} marks published values, not measured here. Like them, the measured values "
    "of the same protocol use the annotation file's areas, as panopticapi does."
)
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
_LATEX_ESCAPES |= {c: "\\" + c for c in "&%$#_{}"}


class MeanStd(NamedTuple):
    """The mean and sample standard deviation of the values that are not None."""

    mean: float | None
    std: float | None = None

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> "MeanStd":
        samples = [value for value in values if value is not None]
        mean = fmean(samples) if samples else None
        return cls(mean, stdev(samples) if len(samples) > 1 else None)

    def __str__(self) -> str:
        if self.mean is None:
            return "n/a"
        return f"{self.mean:.1f}" + ("" if self.std is None else f" ± {self.std:.1f}")


class SummaryRow(NamedTuple):
    variant: str
    num_seeds: int  # 0 for a published result
    scores: list[MeanStd]  # in the order of CLASS_GROUPS


class SummaryTable(NamedTuple):
    titles: list[str]
    rows: list[list[str]]  # a variant name, then `columns` for each title
    metric_name: str = "PQ"
    columns: Sequence[str] = CLASS_GROUPS
    caption_template: str = CAPTION

    @property
    def caption(self) -> str:
        caption = self.caption_template.format(metric=self.metric_name)
        has_published_rows = any(row[0].endswith(PUBLISHED_SUFFIX) for row in self.rows)
        return f"{caption} {PUBLISHED_CAPTION}" if has_published_rows else caption


def _build_rows(comparison: ProtocolComparison) -> list[SummaryRow]:
    rows = []
    for name, runs in comparison.variants.items():
        final_scores = [run.last_step[run.metric] for run in runs]
        scores = [MeanStd.from_values(s[group] for s in final_scores) for group in CLASS_GROUPS]
        rows.append(SummaryRow(name, len(runs), scores))
    for name, values in comparison.published_pq.items():
        rows.append(SummaryRow(name, 0, [MeanStd(value) for value in values]))
    return rows


def build_tables(comparisons: Sequence[ProtocolComparison]) -> list[SummaryTable]:
    """Return the tables of final scores, then those of continual metrics and unfinished runs."""
    finished = [comparison for comparison in comparisons if comparison.is_finished]
    tables = _build_score_tables(finished)
    for comparison in finished:
        if metrics := _compute_metrics(comparison):
            rows = [[name, *map(str, values)] for name, values in metrics.items()]
            columns = list(continual_metrics.COLUMN_TITLES.values())
            layout = comparison.metric_name, columns, continual_metrics.CAPTION
            tables.append(SummaryTable([comparison.title], rows, *layout))
    for metric, group in _group_by_metric([c for c in comparisons if not c.is_finished]).items():
        rows = [
            [f"{name} in {run.run.root}", str(run.last_step["step"])]
            + [str(MeanStd(run.last_step[metric][key])) for key in CLASS_GROUPS]
            for comparison in group
            for name, runs in comparison.variants.items()
            for run in runs
        ]
        columns = ["last step", *CLASS_GROUPS]
        tables.append(SummaryTable(["Unfinished runs"], rows, METRIC_NAMES[metric], columns))
    return tables


def _compute_metrics(comparison: ProtocolComparison) -> dict[str, list[MeanStd]]:
    """Return the continual metrics over seeds, for each variant that has incremental steps."""
    all_runs = chain.from_iterable(comparison.variants.values())
    joint_runs = [run for run in all_runs if not run.last_step["step"]]
    return {
        name: [
            MeanStd.from_values(values)
            for values in zip(
                *(compute_continual_metrics(run, joint_runs) for run in runs), strict=True
            )
        ]
        for name, runs in comparison.variants.items()
        if runs[0].last_step["step"] and comparison.is_finished
    }


def _build_score_tables(comparisons: Sequence[ProtocolComparison]) -> list[SummaryTable]:
    """Return tables of up to `MAX_PROTOCOLS_PER_TABLE` protocols, with published rows last."""
    tables = []
    groups = _group_by_metric(comparisons).values()
    for batch in chain(*(batched(g, MAX_PROTOCOLS_PER_TABLE) for g in groups)):
        columns = [_format_cells(comparison) for comparison in batch]
        names = dict.fromkeys(name for column in columns for name in column)
        empty_cells = [""] * len(CLASS_GROUPS)
        rows = [
            [name, *(cell for column in columns for cell in column.get(name, empty_cells))]
            for name in sorted(names, key=lambda name: name.endswith(PUBLISHED_SUFFIX))
        ]
        titles = [comparison.title for comparison in batch]
        tables.append(SummaryTable(titles, rows, batch[0].metric_name))
    return tables


def _group_by_metric(
    comparisons: Sequence[ProtocolComparison],
) -> dict[str, list[ProtocolComparison]]:
    groups = {m: [c for c in comparisons if c.first_run.metric == m] for m in METRIC_NAMES}
    return {metric: group for metric, group in groups.items() if group}


def _format_cells(comparison: ProtocolComparison) -> dict[str, list[str]]:
    return {
        (variant if num_seeds else f"{variant} {PUBLISHED_SUFFIX}"): [
            str(score) for score in scores
        ]
        for variant, num_seeds, scores in _build_rows(comparison)
    }


def format_text(table: SummaryTable) -> str:
    legend, headers = _build_headers(table)
    rows = [[_replace_unprintable(cell) for cell in row] for row in table.rows]
    body = tabulate(rows, headers, disable_numparse=True, colalign=_get_alignments(table))
    return "\n".join([*map(_replace_unprintable, legend), "", body, "", table.caption])


def format_markdown(table: SummaryTable) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&#$~!@:]", r"\\\g<0>", _replace_unprintable(text))

    legend, headers = _build_headers(table)
    rows = [[*map(escape_text, row)] for row in table.rows]
    body = tabulate(rows, headers, "pipe", disable_numparse=True, colalign=_get_alignments(table))
    return "\n\n".join(
        [*(f"**{escape_text(line)}**" for line in legend), body, escape_text(table.caption)]
    )


def format_latex(table: SummaryTable) -> str:
    """Return a LaTeX `table` environment, which requires the booktabs package."""

    def escape_text(text: str) -> str:
        return "".join(
            _LATEX_ESCAPES.get(character, character) for character in _replace_unprintable(text)
        )

    num_columns = len(table.columns)
    titles = [
        rf"\multicolumn{{{num_columns}}}{{c}}{{{escape_text(title)}}}" for title in table.titles
    ]
    header_rows = [["", *titles], ["Method", *[*map(escape_text, table.columns)] * len(titles)]]
    body_rows = [[*map(escape_text, row)] for row in table.rows]
    header, body = (
        "\n".join(" & ".join(row) + r" \\" for row in rows) for rows in (header_rows, body_rows)
    )
    return "\n".join(
        [
            r"\begin{table}",
            rf"\caption{{{escape_text(table.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * num_columns * len(titles)}}}",
            *(r"\toprule", header, r"\midrule", body, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{table}"),
        ]
    )


def format_csv(comparisons: Sequence[ProtocolComparison]) -> str:
    """Return a row per protocol and variant, with score columns for each metric that occurs."""
    columns_by_metric = {
        metric: [
            column
            for group in CLASS_GROUPS
            for column in (f"{group}_{metric}", f"{group}_{metric}_std".replace("_pq_", "_"))
        ]
        for metric in _group_by_metric(comparisons)
    }
    stream = io.StringIO()
    writer = csv.writer(stream)
    score_headers = [*chain(*columns_by_metric.values())]
    writer.writerow(
        ["protocol", "variant", "source", "seeds", *score_headers, *continual_metrics.COLUMN_TITLES]
    )
    for comparison in comparisons:
        columns = columns_by_metric[comparison.first_run.metric]
        metrics = _compute_metrics(comparison)
        for variant, num_seeds, scores in _build_rows(comparison):
            # Prevent formula injection: spreadsheets evaluate cells that start with = + @ or -.
            names = [re.sub(r"^(?=\s*[=+@-])", "'", name) for name in (comparison.title, variant)]
            values = [None if x is None else round(x, 3) for score in scores for x in score]
            cells = dict(zip(columns, values, strict=True))
            source = "unfinished" if not comparison.is_finished else "measured"
            row: list[object] = [*names, source if num_seeds else "paper", num_seeds or None]
            row += map(cells.get, score_headers)
            has_metrics = num_seeds and variant in metrics
            means = (
                [m.mean for m in metrics[variant]]
                if has_metrics
                else [None] * len(continual_metrics.COLUMN_TITLES)
            )
            writer.writerow(row + [None if mean is None else round(mean, 3) for mean in means])
    return stream.getvalue()


def _build_headers(table: SummaryTable) -> tuple[list[str], list[str]]:
    """Return legend lines that assign a letter to each protocol, and the column headers."""
    prefixes = [f"{letter}: " for letter in "ABC"] if len(table.titles) > 1 else [""]
    legend = [letter + title for letter, title in zip(prefixes, table.titles, strict=False)]
    return legend, [
        "method",
        *(letter + g for letter in prefixes[: len(legend)] for g in table.columns),
    ]


def _get_alignments(table: SummaryTable) -> list[str]:
    return ["left", *["right"] * (len(table.rows[0]) - 1)]


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
