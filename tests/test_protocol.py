"""Tests of the division of classes into steps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapt.data.dataset import load_panoptic_dataset
from adapt.data.synthetic import CATEGORIES
from adapt.errors import InputError
from adapt.protocol import split_classes_by_step


@given(
    order=st.permutations(range(1, 9)),
    base_class_count=st.integers(1, 8),
    classes_per_step=st.integers(1, 8),
)
def test_steps_partition_classes_in_order(order, base_class_count, classes_per_step):
    classes_by_step = split_classes_by_step(
        CATEGORIES[::-1], order, base_class_count, classes_per_step
    )
    assert [category["id"] for step in classes_by_step for category in step] == order
    assert len(classes_by_step[0]) == base_class_count
    assert all(len(step) == classes_per_step for step in classes_by_step[1:-1])
    assert all(classes_by_step)


def test_split_supports_uneven_steps_and_joint_training():
    assert [*map(len, split_classes_by_step(CATEGORIES, [], 3, [1, 4]))] == [3, 1, 4]
    assert [*map(len, split_classes_by_step(CATEGORIES, [], 0, 10))] == [8]


@pytest.mark.parametrize(
    ("order", "base_class_count", "message"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, "ball"], 4, "'ball' 2 times"),
        ([1, 2, 3, 4, 5, 6, 7], 4, "'kite' 0 times"),
        ([0, 1, 2, 3, 4, 5, 6, 7], 4, "lists 0"),
        ("ade20k-z", 4, "ade20k-b"),
        ([], 9, "require 9 classes; the data set has 8"),
    ],
)
def test_invalid_protocol_raises_input_error(order, base_class_count, message):
    with pytest.raises(InputError, match=message):
        split_classes_by_step(CATEGORIES, order, base_class_count, 1)


@pytest.fixture(scope="module")
def coco_dataset(reference_data_directory):
    return load_panoptic_dataset(
        reference_data_directory / "data" / "coco" / "annotations" / "panoptic_train2017.json"
    )


def test_coco_order_matches_published_base_classes(coco_dataset):
    base_classes = split_classes_by_step(coco_dataset.categories, "coco", 83, 10)[0]
    assert [c["name"] for c in base_classes[:5]] == [
        "person",
        "car",
        "traffic light",
        "banana",
        "couch",
    ]
    assert sum(category["isthing"] for category in base_classes) == 52
