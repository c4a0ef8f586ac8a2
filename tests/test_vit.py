"""Plain ViT backbones, their pixel decoder and the token cache."""

import copy
import os
from unittest.mock import Mock

import pytest
import timm
import torch
from safetensors.torch import save_file

from adapt.checkpoint.compatibility import get_training_config
from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config, load_config, load_preset_overrides
from adapt.engine.build import build_model
from adapt.engine.token_cache import TokenCache
from adapt.modeling.backbone.vit import ViTBackbone
from adapt.ops.linear import PackedLinear
from adapt.workflows.protocol_runner import run_protocol, run_protocol_step

VIT_OVERRIDES = "MODEL.BACKBONE.NAME", "Timm", "MODEL.TIMM.NAME", "test_vit"
ENTRY_BYTES = 2 * 2 * 4 * 64 * 2 + 132  # fp16 tokens of a 32 x 32 image, header and checksum


@pytest.fixture(scope="module")
def vit_run(make_overrides, tmp_path_factory):
    """A finished ADAPT+ run from stored ViT weights, and those weights."""
    directory, weights = tmp_path_factory.mktemp("vit"), timm.create_model("test_vit").state_dict()
    save_file(weights, directory / "vit.safetensors")
    overrides = make_overrides(directory / "run", *VIT_OVERRIDES, "CONT.METHOD", "adapt_plus")
    overrides += "MODEL.BACKBONE.WEIGHTS", str(directory / "vit.safetensors")
    return run_protocol("demo", overrides), weights


@pytest.fixture
def backbone(monkeypatch):
    backbone = ViTBackbone(name="test_vit", is_frozen=True)
    monkeypatch.setattr(backbone, "compute_tokens", Mock(wraps=backbone.compute_tokens))
    return backbone


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_tiny_patch16_dinov3_qkvb"])
def test_dino_models_segment_an_image_of_any_size(name):
    cfg = get_config({"MODEL": {"BACKBONE.NAME": "Timm", "TIMM.NAME": name, "DEVICE": "cpu"}})
    model, image = build_model(cfg).eval(), torch.randint(256, (3, 45, 70), dtype=torch.uint8)
    assert model([{"image": image}])[0]["panoptic_seg"][0].shape == (45, 70)
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())


@pytest.mark.parametrize("preset", ["dinov2", "dinov2_cpu"])
def test_preset_builds_a_vit(preset):
    cfg = load_config("voc/joint/step0.yaml", load_preset_overrides(preset))
    assert cfg.MODEL.BACKBONE.WEIGHTS.startswith(f"timm/{cfg.MODEL.TIMM.NAME}.")
    assert isinstance(build_model(cfg).backbone, ViTBackbone)


@pytest.mark.parametrize("size", [(64, 96), (224, 256)], ids=["few-tokens", "many-tokens"])
def test_last_token_map_matches_timm(backbone, size):
    images, reference = (
        torch.randn(2, 3, *size),
        timm.create_model(backbone.name, num_classes=0, dynamic_img_size=True),
    )
    reference.load_state_dict(backbone.model.state_dict())
    expected = reference.eval().forward_features(images)[:, reference.num_prefix_tokens :]
    torch.testing.assert_close(
        backbone(images)["vit4"].flatten(2).mT, expected, atol=1e-4, rtol=1e-4
    )


def test_token_cache_is_independent_of_autocast(backbone, tmp_path):
    cache, images = TokenCache(backbone, tmp_path, 0), torch.randn(2, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = cache(images)
    assert torch.equal(actual, cache(images))


def test_packed_linear_follows_changes_of_its_weight():
    layer, x = PackedLinear(16, 8).requires_grad_(False), torch.randn(2, 5, 16)
    for _ in range(2):
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
        layer.load_state_dict(PackedLinear(16, 8).state_dict())
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_view_count_is_a_training_key_of_the_base_step():
    cfg = load_config("voc/joint/step0.yaml", load_preset_overrides("dinov2_cpu"))
    assert "CONT.CACHE.VIEWS" in get_training_config(cfg)
    cfg.MODEL.VIT.FROZEN = False
    assert "CONT.CACHE.VIEWS" not in get_training_config(cfg)


def test_frozen_vit_keeps_its_pretrained_weights(vit_run):
    run, expected = vit_run
    weights = load_checkpoint(run.get_final_checkpoint_path(2)).weights
    assert torch.equal(
        weights["backbone.model.blocks.0.attn.qkv.weight"], expected["blocks.0.attn.qkv.weight"]
    )
    assert [len(weights[f"heads.{i}.statistics.means"]) for i in range(3)] == [6, 1, 1]
    first, second = (weights[f"heads.{i}.pixel_decoder.input_proj.weight"] for i in (1, 2))
    assert not torch.equal(first, second)


def test_unfrozen_vit_trains(make_overrides, tmp_path):
    overrides = *VIT_OVERRIDES, "MODEL.VIT.FROZEN", False, "CONT.METHOD", "finetune"
    run = run_protocol("demo", make_overrides(tmp_path, *overrides, "SOLVER.MAX_ITER", 1))
    first, second = (load_checkpoint(run.get_final_checkpoint_path(i)).weights for i in (0, 1))
    assert not torch.equal(
        first["backbone.model.norm.weight"], second["backbone.model.norm.weight"]
    )


@pytest.mark.parametrize("method", ["adapt", "adapt_plus", "plop", "simcis"])
def test_second_run_computes_no_tokens_and_gives_the_same_weights(
    method, make_overrides, tmp_path, monkeypatch
):
    def train_model(name, *overrides):
        overrides += "CONT.METHOD", method, "CONT.CACHE.VIEWS", 2, "SOLVER.MAX_ITER", 2
        run = run_protocol("demo", make_overrides(tmp_path / name, *VIT_OVERRIDES, *overrides))
        return load_checkpoint(run.get_final_checkpoint_path(2)).digest

    expected = train_model("uncached", "CONT.CACHE.TOKENS_GB", 0)
    assert train_model("first") == expected
    monkeypatch.setattr(ViTBackbone, "compute_tokens", Mock(side_effect=AssertionError))
    assert train_model("second") == expected


def test_evaluate_stores_no_tokens(
    make_overrides, synthetic_dataset, run_cli, tmp_path, monkeypatch
):
    overrides = *VIT_OVERRIDES, "CONT.CACHE.VIEWS", 2, "SOLVER.MAX_ITER", 1
    run = run_protocol_step("demo/step0.yaml", make_overrides(tmp_path / "run", *overrides))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    args = "--data", synthetic_dataset[1], "--out", tmp_path
    run_cli("evaluate", run.get_final_checkpoint_path(0), *args)
    assert not list(tmp_path.glob("cache/**/tokens"))


def test_cache_key_has_the_image_and_the_weights(backbone, tmp_path):
    images = torch.randn(2, 3, 32, 32)
    expected = TokenCache(backbone, tmp_path, 1e6)(images)
    assert torch.equal(TokenCache(backbone, tmp_path, 1e6)(images.flip(0)), expected.flip(0))
    assert backbone.compute_tokens.call_count == 2
    backbone.model.norm.bias += 1
    torch.testing.assert_close(
        TokenCache(backbone, tmp_path, 1e6)(images), expected + 1, atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, _: b"",
        lambda entry, _: entry[:500],
        lambda entry, _: entry[:-900] + bytes(900),
        lambda entry, _: entry[:700] + bytes([entry[700] ^ 1]) + entry[701:],
        lambda entry, _: entry.replace(b"}", b"("),
        lambda _, other_entry: other_entry,
    ],
    ids=["empty", "truncated", "zeroed tail", "one bit", "header", "another entry"],
)
def test_damaged_entry_is_computed_again_once(backbone, tmp_path, damage):
    cache, images = TokenCache(backbone, tmp_path, 2 * ENTRY_BYTES), torch.randn(2, 3, 32, 32)
    expected = cache(images)
    path, other_path = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes(), other_path.read_bytes()))
    assert torch.equal(cache(images), expected) and torch.equal(cache(images), expected)
    assert backbone.compute_tokens.call_count == 3


def test_full_cache_evicts_only_entries_of_earlier_runs(backbone, tmp_path):
    old_images, new_images = torch.randn(2, 6, 3, 32, 32)
    TokenCache(backbone, tmp_path, 4.5 * ENTRY_BYTES)(old_images)
    old_paths = set(tmp_path.iterdir())
    for path in old_paths:
        os.utime(path, (0, 0))
    cache = TokenCache(backbone, tmp_path, 4.5 * ENTRY_BYTES)
    cache(new_images)
    assert (
        len(old_paths)
        == len(set(tmp_path.iterdir()) - old_paths)
        == len([*tmp_path.iterdir()])
        == 4
    )
    backbone.compute_tokens.reset_mock()
    cache(new_images)
    assert backbone.compute_tokens.call_count == 2
