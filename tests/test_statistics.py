"""Tests of segment descriptors and class statistics, against closed-form values."""

import numpy as np
import pytest
import torch

from adapt.continual.statistics import ClassStatistics, pool_descriptors
from adapt.methods.adapt_plus.discriminant import PooledDiscriminant


def test_descriptor_equals_normalized_masked_mean():
    masks = torch.zeros(1, 2, 8, 16)
    masks[0, 0, :4, 4:12] = 1
    res4 = torch.zeros(1, 2, 2, 4)
    res4[0, :, 0, 1], res4[0, :, 0, 2], res4[0, :, 1, 1] = torch.tensor([[6, 0], [0, 8], [9, 9]])
    res5 = torch.tensor([[[[5.0, 0]], [[0, 12]]]])
    res3 = -torch.ones(1, 1, 4, 8)
    expected = torch.tensor([[-1, 0.6, 0.8, 5 / 13, 12 / 13], [0, 0, 0, 0, 0]]) / 3**0.5
    torch.testing.assert_close(pool_descriptors(masks, [res3, res4, res5])[0], expected)


def test_incremental_statistics_equal_joint_statistics():
    labels = torch.arange(90) % 5
    descriptors = torch.randn(90, 6) + labels[:, None]
    incremental_statistics = ClassStatistics(0, [2, 4])
    for start, end in ((0, 3), (3, 4), (4, 5)):
        is_selected = (labels >= start) & (labels < end)
        incremental_statistics = incremental_statistics.add_classes(
            range(start, end), descriptors[is_selected], labels[is_selected]
        )
    joint_statistics = ClassStatistics(0, [2, 4]).add_classes(range(5), descriptors, labels)
    torch.testing.assert_close(
        incremental_statistics.state_dict(), joint_statistics.state_dict(), rtol=1e-4, atol=1e-4
    )

    x, y = descriptors.double().numpy(), labels.numpy()
    covariance = np.mean([np.cov(x[y == label].T, bias=True) for label in range(5)], axis=0)
    precision = np.linalg.inv(covariance + 0.5 * np.trace(covariance) / 6 * np.eye(6))
    offsets = np.stack([x[0] - x[y == label].mean(0) for label in range(5)])
    expected = torch.tensor(-0.5 * (offsets @ precision * offsets).sum(1) / 4).softmax(0).float()
    actual = incremental_statistics.compute_logits(descriptors[0]).softmax(0)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_pooled_discriminant_of_two_heads_equals_joint_discriminant():
    labels = torch.arange(90) % 5
    descriptors, empty = torch.randn(90, 6) + labels[:, None], ClassStatistics(0, [6])
    first = empty.add_classes(range(3), descriptors[labels < 3], labels[labels < 3])
    second = empty.add_classes(range(2), descriptors[labels >= 3], labels[labels >= 3] - 3)
    pooled = PooledDiscriminant.fit([second, first], [[3, 4], [0, 1, 2]])
    expected = empty.add_classes(range(5), descriptors, labels).compute_logits(descriptors)
    torch.testing.assert_close(pooled(descriptors), expected.softmax(-1), atol=1e-4, rtol=1e-3)


def test_confusion_is_nonzero_only_between_overlapping_classes():
    labels = torch.arange(300) % 3
    descriptors = torch.randn(300, 2) + torch.tensor([[0, 0], [1, 0], [0, 50]])[labels]
    statistics = ClassStatistics(0, [1, 1]).add_classes(range(4), descriptors, labels)
    confusion = PooledDiscriminant.fit([statistics], [range(4)]).estimate_confusion()
    assert confusion[0, 1].item() == pytest.approx(confusion[1, 0].item(), abs=1e-4)
    assert confusion[0, 1] > 0.3
    assert (confusion > 1e-6).sum() == 2  # class 2 is separable, and class 3 has no segments
