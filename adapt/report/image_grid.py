"""A grid of images, ground truth and predictions by method, as in the paper's Figure 4."""

from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from adapt.evaluation.visualization import NUM_SAMPLES

CELL_SIZE, CELL_GAP, LABEL_WIDTH = 224, 4, 110  # in pixels


def list_image_rows(sample_directories: Mapping[str, Path]) -> list[tuple[str, list[Path]]]:
    """Return each row's label and image paths: inputs, ground truth, then each run's predictions.

    `sample_directories` maps a label to a run's `samples/`. All runs must share a validation set.
    """

    def list_paths(directory: Path, suffix: str) -> list[Path]:
        paths = (directory / f"{index}-{suffix}.jpg" for index in range(NUM_SAMPLES))
        return [path for path in paths if path.is_file()]

    if not sample_directories:
        return []
    first_directory = next(iter(sample_directories.values()))
    rows = [(suffix, list_paths(first_directory, suffix)) for suffix in ("image", "truth")]
    for label, directory in sample_directories.items():
        rows.append((label, list_paths(directory, "prediction")))
    return rows


def draw_comparison(sample_directories: Mapping[str, Path], output_path: Path) -> None:
    """Write the rows of `list_image_rows` to `output_path` as one labelled image."""
    rows, stride = list_image_rows(sample_directories), CELL_SIZE + CELL_GAP
    size = LABEL_WIDTH + len(rows[0][1]) * stride, len(rows) * stride + CELL_GAP
    canvas = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(20)
    for row, (label, image_paths) in enumerate(rows):
        draw.text((LABEL_WIDTH - 10, (row + 0.5) * stride), label, "black", font, "rm")
        for column, image_path in enumerate(image_paths):
            with Image.open(image_path) as image:
                image.thumbnail((CELL_SIZE, CELL_SIZE))
                canvas.paste(image, (LABEL_WIDTH + column * stride, CELL_GAP + row * stride))
    canvas.save(output_path)
