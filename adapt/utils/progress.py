"""Progress reporting: a bar if stderr is a terminal, otherwise periodic log lines."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _LineBufferedStream:
    """Writes each tqdm update to stderr as a separate line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def create_progress_bar(
    items: Iterable[Any] | None, description: str, **options: Any
) -> "tqdm[Any]":
    if sys.stderr.isatty():
        options |= {"dynamic_ncols": True, "delay": 0.5}
    else:
        options |= {
            "file": _LineBufferedStream(),
            "mininterval": 30,
            "maxinterval": 60,
            "delay": 10,
        }
    return tqdm(items, description, leave=False, smoothing=0.05, **options)
