"""Tests of pseudo-label selection, and of CONT.DIST.PSEUDO and CONT.DIST.PSEUDO_THRESHOLD."""

import pytest
import torch

from adapt.config import get_config
from adapt.continual import Lesson
from adapt.continual.pseudo_labels import add_pseudo_labels
from adapt.engine.build import build_model
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import ImageSizes, QueryPredictions, Target, TargetBatch

SMALL_MODEL_OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.DEPTH": 10,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.SEM_SEG_HEAD.TRANSFORMER_ENC_LAYERS": 1,
    "MODEL.MASK_FORMER.HIDDEN_DIM": 64,
    "MODEL.MASK_FORMER.DEC_LAYERS": 2,
}


def build_lazy_masks(binary_masks):
    """Convert `binary_masks` [Q, W] to the lazy masks of one image of height 1."""
    num_queries, width = binary_masks.shape
    features = (20.0 * binary_masks - 10).T[None, None]
    return LazyMaskBatch(torch.eye(num_queries)[None], features, ImageSizes(*[(1, width)] * 3))


def test_pseudo_labels_cover_only_unlabelled_pixels():
    segment_map = torch.tensor([[1, 1, 1, 0, 0, 0, 0, 0, 0, 0]], dtype=torch.int16)
    binary_masks = torch.tensor(
        [
            [1, 1, 1, 1, 0, 0, 0, 0, 0, 0],  # rejected: 3 of 4 pixels are ground truth
            [0, 0, 1, 0, 1, 1, 1, 0, 0, 0],  # accepted: 3 of 4 pixels are assigned to it
            [0, 0, 0, 0, 0, 1, 1, 1, 0, 0],  # rejected: 2 of 3 pixels are assigned to query 1
            [0, 0, 0, 0, 0, 0, 0, 0, 1, 0],  # accepted: the default score threshold is 0
        ]
    )
    scores = torch.cat([torch.tensor([0.9, 0.9, 0.8, 0.2]).diag(), torch.zeros(4, 1)], dim=1)
    targets = TargetBatch.from_list([Target(segment_map, torch.tensor([7]))], min_length=3)
    (actual,) = add_pseudo_labels(targets, scores[None], build_lazy_masks(binary_masks)).to_list()
    assert actual.segment_map.tolist() == [[1, 1, 1, 0, 2, 2, 2, 0, 3, 0]]
    assert actual.classes.tolist() == [7, 1, 3]


@pytest.mark.parametrize("method", ["adapt", "comformer", "plop"])
@pytest.mark.parametrize(
    ("overrides", "expected_ids", "expected_classes"),
    [
        pytest.param({}, [1, 2, 3, 4], [4, 1, 2, 3], id="default"),
        pytest.param({"PSEUDO_THRESHOLD": 0.4}, [1, 2, 3, 0], [4, 1, 2], id="threshold"),
        pytest.param({"PSEUDO_THRESHOLD": 0.5}, [1, 2, 0, 0], [4, 1], id="equal_to_score"),
        pytest.param({"PSEUDO": False}, [1, 0, 0, 0], [4], id="disabled"),
    ],
)
def test_config_selects_pseudo_labels(method, overrides, expected_ids, expected_classes):
    """Pixel 0 is ground truth. The teacher predicts class i at pixel i, for i in 1..3."""
    classes_by_step = [[{"isthing": 1}] * class_count for class_count in (1, 3, 1)]
    cfg = get_config(
        SMALL_MODEL_OVERRIDES
        | {"CONT.METHOD": method, "MODEL.CLASSES": classes_by_step}
        | {f"CONT.DIST.{key}": value for key, value in overrides.items()}
    )
    scores = torch.zeros(1, 3, 5)
    scores[0, :, 1:4] = torch.tensor([0.75, 0.5, 0.25]).diag()
    teacher_masks = build_lazy_masks(torch.eye(4)[1:])
    ground_truth = Target(torch.tensor([[1, 0, 0, 0]], dtype=torch.int16), torch.tensor([4]))
    teacher_predictions = QueryPredictions(scores, teacher_masks.embeddings)
    lesson = Lesson(None, TargetBatch.from_list([ground_truth]), teacher_predictions)
    (actual,) = build_model(cfg).method.targets(lesson, teacher_masks).to_list()
    assert actual.segment_map.tolist() == [expected_ids]
    assert actual.classes.tolist() == expected_classes
