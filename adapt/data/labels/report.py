"""The errors and warnings from validating a label file."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from adapt.errors import InputError

logger = logging.getLogger(__name__)
EXAMPLE_COUNT = 3


class LabelReport:
    """Collects errors, and notes on annotations and images that are skipped or modified.

    With `strict`, the first error raises `InputError`. `adapt check` collects them all instead.
    """

    def __init__(self, path: Path, strict: bool = True) -> None:
        self.path, self.strict = path, strict
        self.errors: list[str] = []
        # The keys are (class name, reason).
        self.items_by_reason: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add_error(self, message: str) -> None:
        if self.strict:
            raise InputError(message)
        self.errors.append(message)

    def add_errors(self, messages: Sequence[str]) -> None:
        self.errors += messages
        if self.strict:
            self.raise_errors()

    def raise_errors(self) -> None:
        """Raise an `InputError` with the first few errors and the number of the others, if any."""
        if self.errors:
            omitted_count = len(self.errors) - EXAMPLE_COUNT
            suffix = f"; and {omitted_count} more errors" if omitted_count > 0 else ""
            raise InputError("; ".join(self.errors[:EXAMPLE_COUNT]) + suffix)

    def add_note(self, reason: str, item: str, class_name: str = "") -> None:
        """Record the annotation or image `item` under `reason`, a plural noun phrase."""
        self.items_by_reason[class_name, reason].append(item)

    def add_unused_classes(self, names: Iterable[str]) -> None:
        for name in names:
            self.add_note("classes without labels", name)

    def format_notes(
        self, class_name: str | None = None, example_count: int | None = EXAMPLE_COUNT
    ) -> list[str]:
        """Return a line for each class and reason, or only the lines of `class_name`."""
        lines = []
        for (name, reason), items in self.items_by_reason.items():
            if class_name in (None, name):
                examples = items[:example_count]
                examples += ["..."] * (len(examples) < len(items))
                prefix = f"{name}: " if name else ""
                lines.append(f"{prefix}{reason}: {len(items)} ({', '.join(examples)})")
        return lines

    def log_notes(self) -> None:
        """Log counts and examples at WARNING level, and the complete lists at DEBUG level."""
        full_lines = self.format_notes(example_count=None)
        for line, full_line in zip(self.format_notes(), full_lines, strict=True):
            logger.warning("%s: %s", self.path, line)
            if full_line != line:
                logger.debug("%s", full_line)
