"""The settings that `adapt learn` derives from its overrides, its labels and the previous model."""

from dataclasses import replace

import pytest
from label_files import CHECKPOINT

from adapt.checkpoint.heads import split_heads
from adapt.checkpoint.pretrained import check_normalization
from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config, load_preset_overrides, parse_overrides
from adapt.errors import InputError
from adapt.steps import override_config
from adapt.workflows.learn_config import (
    build_head_config,
    load_first_model_config,
)
from adapt.workflows.learn_sizes import get_size_config

CPU = {"MODEL.DEVICE": "cpu"}
SATELLITE_VIT = "vit_large_patch16_dinov3.sat493m"


def test_timm_name_selects_its_backbone_weights_and_pixel_statistics():
    cfg = load_first_model_config(False, CPU | {"MODEL.TIMM.NAME": SATELLITE_VIT})
    assert (
        "Timm",
        f"timm/{SATELLITE_VIT}",
    ) == (cfg.MODEL.BACKBONE.NAME, cfg.MODEL.BACKBONE.WEIGHTS)
    assert pytest.approx([109.65, 104.805, 75.48]) == cfg.MODEL.PIXEL_MEAN
    check_normalization(cfg)
    with pytest.raises(
        InputError, match=r"other pixel statistics; pass MODEL.PIXEL_MEAN '\[109.65"
    ):
        check_normalization(get_config({"MODEL.BACKBONE": dict(cfg.MODEL.BACKBONE)}))


def test_image_size_sets_the_other_sizes_unless_one_is_given():
    values = get_size_config(None, {"INPUT.IMAGE_SIZE": 512})
    assert (values["INPUT.MIN_SIZE_TRAIN"], values["INPUT.MAX_SIZE_TEST"]) == ([512], 512)
    values = get_size_config(None, {"INPUT.IMAGE_SIZE": 512, "INPUT.MIN_SIZE_TEST": 300})
    assert values == {"INPUT.TILE_SIZE": 0}


def test_head_does_not_inherit_the_schedule_of_another_method():
    checkpoint = load_checkpoint(CHECKPOINT)
    preset = parse_overrides(load_preset_overrides("eclipse"))
    checkpoint = replace(checkpoint, cfg=override_config(checkpoint.cfg, preset, "the preset"))
    cfg = build_head_config(checkpoint, split_heads(checkpoint)[1][0], CPU)
    mask_former_cfg = cfg.MODEL.MASK_FORMER
    assert (cfg.CONT.LR_FACTOR, mask_former_cfg.TEST.OBJECT_MASK_THRESHOLD) == (1, 0.5)
    assert (mask_former_cfg.RECIPE, mask_former_cfg.HIDDEN_DIM) == ("stock", 32)
