"""`adapt predict --format`: predictions as labels, kept apart from the user's own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adapt.data.formats.label_writers import ImageSource, LabelWriter
from adapt.data.image_search import list_file_names
from adapt.errors import InputError
from adapt.inference.input_files import InputFile
from adapt.inference.outputs import Segmentation
from adapt.utils.output_files import OutputSet

_LABEL_SUFFIXES = {".json", ".xml", ".yaml", ".yml", ".txt"}
_OUTPUT_NAMES = {"panoptic.json", "instances.json", "coco.json"}


class LabelExport:
    """The files of one format in `output_directory`. The constructor writes nothing.

    They have their own manifest, so a run with another format or with none leaves them alone.
    """

    def __init__(
        self,
        writer: LabelWriter,
        files: Sequence[InputFile],
        output_directory: Path,
    ) -> None:
        self.writer, self.images = writer, dict[str, ImageSource]()
        for file in files:
            if file.video and not writer.image_directory:
                raise InputError(
                    f"{file.path} is a video, but {writer.path.name} refers to image files; "
                    "use --format yolo or labelme, which save the frames"
                )
            for stem in file.stems:
                self.images[stem] = ImageSource(file.name, stem, None if file.video else file.path)
        paths = writer.list_paths([*self.images.values()])
        if writer.image_directory:
            paths += [writer.image_directory / image.copy_name for image in self.images.values()]
        name = writer.path.relative_to(output_directory).parts[0]
        scope = f"predict-{Path(name).stem}"
        self.outputs = OutputSet(output_directory, "predict", paths, scope)
        for path in _iter_adjacent_label_files(
            output_directory, name, [file.path for file in files]
        ):
            if path not in self.outputs.previous_paths:
                raise InputError(
                    f"{writer.path} would be written beside {path}, which may be your own labels; "
                    "set --out to a new directory outside your data"
                )

    def write_result(self, stem: str, result: Segmentation) -> Any:
        """Write the files of one image, and return its entry for `writer.write_index`."""
        if self.writer.image_directory:
            self.images[stem].write_copy(self.writer.image_directory, result.image)
        segments = [
            {"id": segment.id, "category_id": segment.category_id, "score": segment.score}
            for segment in result.segments
        ]
        return self.writer.write_labels(self.images[stem], result.ids, segments)


def _iter_adjacent_label_files(
    output_directory: Path, name: str, input_paths: Sequence[Path]
) -> Iterator[Path]:
    """Yield the label files that a reader could take for one set with `output_directory`/`name`."""
    if (directory := output_directory / name).is_dir():
        yield from (directory / n for n in list_file_names(directory, suffixes=_LABEL_SUFFIXES))
    real_output, stems = output_directory.resolve(), {path.stem for path in input_paths}
    # Readers search recursively, so the input directories above the output count too.
    input_directories = {parent.resolve() for parent in {path.parent for path in input_paths}}
    for directory in sorted({real_output, *input_directories.intersection(real_output.parents)}):
        for path in sorted(directory.glob("[!.]*")):
            is_data_set = directory == real_output and path.suffix != ".txt"
            is_label = path.suffix.lower() in _LABEL_SUFFIXES and (
                is_data_set or path.stem in stems
            )
            if is_label and path.name not in _OUTPUT_NAMES:
                yield path
