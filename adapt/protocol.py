"""The assignment of classes to the steps of a continual learning protocol."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from adapt.categories import Category, match_class_names
from adapt.errors import InputError

PUBLISHED_ORDERS_PATH = Path(__file__).parent / "data" / "tables" / "class_orders.json"


def split_classes_by_step(
    categories: Sequence[Category],
    order: str | Sequence[int | str],
    num_base_classes: int,
    increments: int | Sequence[int],
) -> list[list[Category]]:
    """Return the categories of each step.

    Args:
        categories: All categories of the data set.
        order: CONT.ORDER; see `sort_categories`.
        num_base_classes: CONT.BASE_CLS, the class count of the first step; 0 selects all classes.
        increments: CONT.INC_CLS, the class count of every later step, or a list of such counts.
    """
    sorted_categories = sort_categories(categories, order)
    num_classes = len(sorted_categories)
    if isinstance(increments, int):
        end_indices = [
            *range(num_base_classes or num_classes, num_classes, increments),
            max(num_base_classes, num_classes),
        ]
    else:
        end_indices = list(accumulate([num_base_classes or num_classes, *increments]))
    if end_indices[-1] > num_classes:
        raise InputError(
            f"CONT.BASE_CLS and CONT.INC_CLS require {end_indices[-1]} classes; "
            f"the data set has {num_classes}"
        )
    return [sorted_categories[start:end] for start, end in pairwise([0, *end_indices])]


def sort_categories(
    categories: Sequence[Category], order: str | Sequence[int | str]
) -> list[Category]:
    """Return `categories` in `order`, or sorted by id if `order` is empty.

    `order` is the name of a published order, or a list of class names and 1-based positions in
    the list sorted by id.
    """
    sorted_by_id = sorted(categories, key=lambda category: category["id"])
    if isinstance(order, str):
        published_orders = json.loads(PUBLISHED_ORDERS_PATH.read_bytes())
        if order not in published_orders:
            raise InputError(
                f"CONT.ORDER {order!r} is not a list or one of {list(published_orders)}"
            )
        order = published_orders[order]
    if not order:
        return sorted_by_id

    index_by_entry: dict[object, int] = {i + 1: i for i in range(len(sorted_by_id))}
    names = [entry for entry in order if isinstance(entry, str)]
    matches = match_class_names(names, sorted_by_id, "CONT.ORDER")
    for name, match in zip(names, matches, strict=True):
        if match:
            index_by_entry[name] = sorted_by_id.index(match)
    invalid_entries = [e for e in order if not isinstance(e, int | str) or e not in index_by_entry]
    if invalid_entries:
        raise InputError(
            f"CONT.ORDER lists {invalid_entries[0]!r}, which is neither a class name "
            f"nor a position from 1 to {len(sorted_by_id)}"
        )
    counts = Counter(index_by_entry[entry] for entry in order)
    for i, category in enumerate(sorted_by_id):
        if counts[i] != 1:
            raise InputError(
                f"CONT.ORDER must list each class once, but has {category['name']!r} "
                f"{counts[i]} times"
            )
    return [sorted_by_id[index_by_entry[entry]] for entry in order]
