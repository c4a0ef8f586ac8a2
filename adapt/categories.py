"""The COCO category record, and the matching of class names."""

import colorsys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypedDict

from adapt.errors import InputError

_PLACEHOLDER_NAMES = {"void", "unlabeled", "unlabelled", "_background_", "__background__"}


class Category(TypedDict):
    id: int
    name: str
    isthing: int
    color: list[int]


def generate_color(index: int) -> list[int]:
    """Return an RGB color for `index`. Consecutive hues are spaced by the golden ratio."""
    rgb = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.75, (0.95, 0.7)[index // 8 % 2])
    return [round(255 * channel) for channel in rgb]


def get_category_key(category: Category) -> tuple[int, str, int]:
    """Return the (id, normalized name, isthing) key that identifies a class across files."""
    return category["id"], normalize_name(category["name"]), category["isthing"]


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFKC form, with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", name).split())


def has_placeholder_name(category: Category) -> bool:
    """Return whether `category` has a conventional name for unlabelled pixels, such as "void"."""
    return normalize_name(category["name"]).casefold() in _PLACEHOLDER_NAMES


def find_classes(names: Sequence[str], classes: Sequence[Category], option: str) -> list[Category]:
    """Return the class of each of `names`, which the command-line `option` gave."""
    found = []
    for name, match in zip(names, match_class_names(names, classes, option), strict=True):
        if not match:
            class_names = ", ".join(category["name"] for category in classes)
            raise InputError(f"{option} {name}: the model has no such class; it has {class_names}")
        found.append(match)
    return found


def adopt_categories(
    categories: Sequence[Category], model_classes: Sequence[Category], source: object
) -> list[Category]:
    """Return each of `categories` as one of `model_classes`, or else as a new class beside them.

    Classes are matched by name. A new class keeps its id and its color unless they are in use.
    """
    matches = match_class_names(categories, model_classes, source)
    all_classes, adopted = list(model_classes), []
    new_classes_by_name: dict[str, Category] = {}
    next_unused_id = max((c["id"] for c in [*model_classes, *categories]), default=0) + 1
    for category, match in zip(categories, matches, strict=True):
        name = normalize_name(category["name"])
        if not match and name not in new_classes_by_name:
            new_classes_by_name[name] = new_class = category.copy()
            if any(new_class["id"] == other["id"] for other in all_classes):
                new_class["id"], next_unused_id = next_unused_id, next_unused_id + 1
            if any(new_class["color"] == other["color"] for other in all_classes):
                new_class["color"] = generate_color(new_class["id"])
            all_classes.append(new_class)
        adopted.append(match or new_classes_by_name[name])
    return adopted


def match_class_names(
    queries: Sequence[str | Category], classes: Sequence[Category], source: object
) -> list[Category | None]:
    """Return the class that each of `queries` names, or None.

    An exact match takes precedence, then a case-insensitive match, then a match with the first of
    a class's synonyms, as in ADE20K's "road, route". Different names never match the same class,
    so "a" does not match "A" if both occur. An ambiguous name raises an `InputError` that names
    `source`.
    """
    names = [
        normalize_name(query if isinstance(query, str) else query["name"]) for query in queries
    ]
    matches: dict[str, Category] = {}
    rules: list[tuple[Callable[[str], str], Callable[[str], str]]] = [  # (query key, class key)
        (str, str),
        (str.casefold, str.casefold),
        (str.casefold, lambda name: name.split(",")[0].strip().casefold()),
    ]
    for get_name_key, get_class_key in rules:
        matched_ids = {category["id"] for category in matches.values()}
        candidates, first_names = defaultdict(list), dict[str, str]()
        for category in classes:
            if category["id"] not in matched_ids:
                candidates[get_class_key(normalize_name(category["name"]))].append(category)
        for name in names:
            if name not in matches and (key := get_name_key(name)) in candidates:
                match, *others = candidates[key]
                if others and get_name_key is not str:
                    raise InputError(
                        f"{source}: {name!r} may be the class {match['name']!r} "
                        f"or {others[0]['name']!r}; use the exact name"
                    )
                if (first_name := first_names.setdefault(key, name)) != name:
                    raise InputError(
                        f"{source}: both {first_name!r} and {name!r} may be the class "
                        f"{match['name']!r}; rename the intended class to that exact name"
                    )
                matches[name] = match
    return [matches.get(name) for name in names]
