"""Tests of the meta-architectures with Detectron2's `build_model` and `DefaultPredictor`."""

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

from adapt import Predictor
from adapt.config import add_adapt_config, load_config
from adapt.data.dataset import load_panoptic_dataset
from adapt.errors import InputError


@pytest.mark.parametrize("architecture", ["Mask2Former", "ContinualMask2Former"])
def test_detectron2_builds_registered_architecture(architecture):
    cfg = add_adapt_config(get_cfg())
    cfg.merge_from_other_cfg(load_config("demo/step0.yaml"))
    cfg.MODEL.DEVICE, cfg.MODEL.CLASSES = "cpu", [[{"isthing": 1}] * 3]
    cfg.MODEL.META_ARCHITECTURE = architecture
    (result,) = build_model(cfg).eval()([{"image": torch.rand(3, 50, 70), "height": 9}])
    assert result["panoptic_seg"][0].shape == (9, 70)


def test_default_predictor_matches_predictor_and_requires_rgb(trained_run, synthetic_dataset):
    checkpoint_path = trained_run.get_final_checkpoint_path(2)
    predictor = Predictor(checkpoint_path, {"MODEL.DEVICE": "cpu"})
    cfg = add_adapt_config(get_cfg())
    cfg.merge_from_other_cfg(predictor.cfg)
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS = "cpu", str(checkpoint_path)
    rgb_image = load_panoptic_dataset(synthetic_dataset[1]).read_sample(1)[0]
    id_map, segments = DefaultPredictor(cfg)(rgb_image[:, :, ::-1])["panoptic_seg"]
    expected = predictor(rgb_image)
    assert expected.segments
    assert id_map.tolist() == expected.ids.tolist()
    assert [s["score"] for s in segments] == pytest.approx([s.score for s in expected.segments])
    cfg.INPUT.FORMAT = "BGR"
    with pytest.raises(InputError, match=r"INPUT\.FORMAT must be RGB"):
        DefaultPredictor(cfg)
