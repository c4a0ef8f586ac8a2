"""Tests of backbone weight loading against timm, and of training with Swin and timm backbones."""

import pytest
import timm
import torch
from random_weights import randomize_weights
from safetensors.torch import save_file

from adapt.checkpoint.pretrained import load_backbone_weights
from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config
from adapt.errors import InputError
from adapt.modeling import FoldedResNet, Swin, Timm


@pytest.mark.parametrize(
    ("timm_name", "backbone_class", "overrides"),
    [
        ("resnet18", FoldedResNet, {"MODEL.RESNETS.DEPTH": 18}),
        ("resnet50", FoldedResNet, {}),
        ("mobilenetv3_small_050", Timm, {"MODEL.TIMM.NAME": "mobilenetv3_small_050"}),
        ("convnext_atto", Timm, {"MODEL.TIMM.NAME": "convnext_atto"}),
        ("swin_tiny_patch4_window7_224", Swin, {}),
    ],
)
@torch.no_grad()
def test_loaded_backbone_matches_timm_and_rejects_missing_key(
    timm_name, backbone_class, overrides, tmp_path
):
    reference_model = randomize_weights(timm.create_model(timm_name))
    weights_path = tmp_path / "model.safetensors"
    save_file(reference_model.state_dict(), weights_path)
    backbone = backbone_class(get_config(overrides), None).eval()
    load_backbone_weights(backbone, str(weights_path))
    images = torch.randn(1, 3, 224, 224)
    expected_maps = reference_model.forward_intermediates(images, intermediates_only=True)[-4:]
    actual_maps = [*backbone(images).values()]
    if backbone_class is Swin:
        # timm does not shift the single window of the last stage; Mask2Former does.
        actual_maps = actual_maps[:3]
        expected_maps = [
            torch.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1)
            for x in expected_maps[:3]
        ]
    for actual, expected in zip(actual_maps, expected_maps, strict=True):
        assert (actual - expected).abs().max() < 2e-4 * expected.abs().max()

    incomplete_path = tmp_path / "incomplete.safetensors"
    save_file(dict(list(reference_model.state_dict().items())[1:]), incomplete_path)
    with pytest.raises(InputError, match="is missing"):
        load_backbone_weights(backbone, str(incomplete_path))


@pytest.mark.parametrize(
    "overrides",
    [
        ("MODEL.BACKBONE.NAME", "Timm", "MODEL.TIMM.NAME", "mobilenetv3_small_050"),
        ("MODEL.BACKBONE.NAME", "Swin", "MODEL.SWIN.EMBED_DIM", 12),
    ],
    ids=["timm", "swin"],
)
def test_backbone_is_frozen_after_base_step(overrides, make_overrides, run_cli, tmp_path):
    run_cli("protocol", "demo", *make_overrides(tmp_path, *overrides, "SOLVER.MAX_ITER", 2))
    base_weights, final_weights = (
        load_checkpoint(tmp_path / f"step{step}" / "model_final.pth").weights for step in (0, 2)
    )
    backbone_keys = [key for key in base_weights if key.startswith("backbone.")]
    assert all(torch.equal(final_weights[key], base_weights[key]) for key in backbone_keys)
