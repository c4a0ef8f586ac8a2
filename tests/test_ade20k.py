"""Tests of `adapt prepare`, which converts ADE20K to COCO panoptic format."""

import numpy as np
import pytest
from PIL import Image

from adapt.data.builtin import load_dataset


def test_prepare_converts_ade20k_to_panoptic_format(tmp_path, monkeypatch, run_cli):
    root = tmp_path / "ADEChallengeData2016"
    semantic_map = np.array([[1, 1, 1, 3], [8, 8, 8, 0]], np.uint8)  # wall, sky, bed, unlabelled
    instance_map = np.zeros((2, 4, 3), np.uint8)
    # Two beds, of which the first overlaps one pixel of the wall.
    instance_map[:, 0, :2], instance_map[1, 1, :2] = (1, 1), (1, 2)
    images_by_directory = {
        "images": ("jpg", instance_map),
        "annotations": ("png", semantic_map),
        "annotations_instance": ("png", instance_map),
    }
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    for directory_name, (suffix, pixels) in images_by_directory.items():
        with pytest.raises(
            SystemExit, match=f"{directory_name}/training is missing; it comes from"
        ):
            run_cli("prepare")
        for split in ("training", "validation"):
            (root / directory_name / split).mkdir(parents=True)
            Image.fromarray(pixels).save(root / directory_name / split / f"ADE_1.{suffix}")
    run_cli("prepare")

    dataset = load_dataset("ade20k_panoptic_val")
    wall, sky, bed, other_bed = dataset.get_segments(0).ids.tolist()
    assert dataset.read_sample(0)[1].tolist() == [[bed, wall, wall, sky], [bed, other_bed, 0, 0]]
    assert dataset.get_segments(0).category_ids.tolist() == [0, 2, 7, 7]
    # As in Mask2Former, the wall's area includes the pixel that the bed overlaps.
    assert dataset.get_segments(0).areas.tolist() == [3, 1, 2, 1]
    assert (dataset.image_ids, len(dataset.categories)) == (["ADE_1"], 150)
