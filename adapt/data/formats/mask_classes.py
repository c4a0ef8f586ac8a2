"""The files that name the pixel values of PNG masks."""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from adapt.data.image_search import get_absolute_path
from adapt.errors import InputError
from adapt.utils.file_io import read_text

CITYSCAPES_LABELS_PATH = Path(__file__).parents[1] / "tables" / "cityscapes_labels.json"
TEXT_FILE_NAMES = "classes.txt", "class_names.txt", "names.txt", "labels.txt"
# "1 road" or "1: road". Only a line with punctuation is certain to be numbered.
_NUMBERED_LINE = re.compile(r"(?P<value>\d{1,5})(?:\s*(?P<mark>[:,;=])\s*|\.?\s+)(?P<name>\S.*)")
_COLOR = r"(?P<red>\d{1,3})[\s,]+(?P<green>\d{1,3})[\s,]+(?P<blue>\d{1,3})"


@dataclass(frozen=True)
class ClassList:
    path: Path
    names: dict[int, str]  # by pixel value
    colors: dict[int, list[int]] = field(default_factory=dict)  # by pixel value
    is_complete: bool = True  # the format names every value, so no value is an instance id


def find_class_files(directory: Path) -> list[Path]:
    """Return the class lists in `directory`, or else in the parent that its layout has them in."""
    path = get_absolute_path(directory)
    cityscapes_roots = [parent.parent for parent in path.parents if parent.name == "gtFine"]
    for parent in (directory, path.parent, *cityscapes_roots):
        text_paths = [parent / name for name in TEXT_FILE_NAMES if (parent / name).is_file()]
        tool_paths = [parent / name for name in _READERS if (parent / name).is_file()]
        if paths := tool_paths + text_paths[:1]:
            return paths
    return []


def load_class_list(paths: list[Path]) -> ClassList:
    """Return the class list that all of `paths` agree on."""
    class_list, *others = (_READERS.get(path.name, _read_text_file)(path) for path in paths)
    for other in others:
        if other.names != class_list.names:
            raise InputError(f"{class_list.path} and {other.path} differ; remove one of them")
    return class_list


def load_cityscapes_classes() -> ClassList:
    labels = json.loads(CITYSCAPES_LABELS_PATH.read_bytes())
    return ClassList(CITYSCAPES_LABELS_PATH, {label["id"]: label["name"] for label in labels})


def get_cityscapes_kinds(class_list: ClassList) -> dict[int, str]:
    """Return "void", "stuff" or "thing" by value, if the classes are those of Cityscapes."""
    kinds = {
        label["id"]: label["kind"]
        for label in json.loads(CITYSCAPES_LABELS_PATH.read_bytes())
        if re.sub(r"[\W_]", "", class_list.names.get(label["id"], "").casefold())
        == label["name"].replace(" ", "")
    }
    # Other data sets also have a few of these names, such as `unlabeled` for the value 0.
    return kinds if len(kinds) > max(1, len(class_list.names) / 2) else {}


def _read_lines(path: Path) -> list[str]:
    lines = map(str.strip, read_text(path).strip().splitlines())
    return [line for line in lines if not line.startswith("# ")]


def _read_text_file(path: Path) -> ClassList:
    """Read one name per line for the values from 0 on, or lines that start with their value."""
    lines = _read_lines(path)
    if lines[:1] == ["__ignore__"]:  # LabelMe's value -1
        del lines[0]
    matches = {line: _NUMBERED_LINE.fullmatch(line) for line in lines if line}
    if all(matches.values()):
        pairs = [(int(match["value"]), match["name"]) for match in matches.values() if match]
        return ClassList(path, _build_names(path, pairs), is_complete=False)
    if numbered_lines := [line for line, match in matches.items() if match and match["mark"]]:
        plain_line = next(line for line, match in matches.items() if not match)
        raise InputError(
            f"{path} has a value in the line {numbered_lines[0]!r} but none in {plain_line!r}; "
            "start every line with its value, as in `1: road`"
        )
    return ClassList(path, dict(enumerate(lines)), is_complete=False)


def _read_roboflow_file(path: Path) -> ClassList:
    """Read rows of a value and a name, below the header "Pixel Value, Class"."""
    lines = _read_lines(path)
    delimiter = next((c for c in ",;\t" if c in "".join(lines[:1])), ",")
    pairs = []
    for number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in row if cell.strip()]
        if len(cells) == 2 and cells[0].isdecimal():
            pairs.append((int(cells[0]), cells[1]))
        elif cells and (number > 1 or len(cells) != 2):
            raise InputError(
                f"{path}, row {number} is not a pixel value and a class name: "
                f"{lines[number - 1][:40]!r}"
            )
    return ClassList(path, _build_names(path, pairs))


def _read_color_file(path: Path, line_pattern: str, line_format: str) -> ClassList:
    """Read a name and a color per line. In a grayscale mask, a class has its line's index."""
    names: dict[int, str] = {}
    colors: dict[int, list[int]] = {}
    for value, line in enumerate(line for line in _read_lines(path) if line and line[0] != "#"):
        match = re.fullmatch(line_pattern, line)
        color = [int(part) for part in match.group("red", "green", "blue") if part] if match else []
        if not match or max(color, default=0) > 255:
            raise InputError(f"{path} has the line {line[:60]!r}; expected `{line_format}`")
        names[value] = match["name"].strip()
        if color:
            colors[value] = color
    return ClassList(path, names, colors)


def _build_names(path: Path, pairs: list[tuple[int, str]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for value, name in pairs:
        if names.setdefault(value, name) != name:
            raise InputError(f"{path} names the value {value} both {names[value]!r} and {name!r}")
    return names


_READERS: dict[str, Callable[[Path], ClassList]] = {  # by the file name that a tool exports
    "labelmap.txt": lambda path: _read_color_file(
        path, rf"(?P<name>[^:]+):\s*(?:{_COLOR})?\s*(?::[^:]*){{0,2}}", "name:R,G,B::"
    ),
    "label_colors.txt": lambda path: _read_color_file(
        path, rf"{_COLOR}\s+(?P<name>.+)", "R G B name"
    ),
    "_classes.csv": _read_roboflow_file,
}
CLASS_FILE_NAMES = *TEXT_FILE_NAMES, *_READERS
