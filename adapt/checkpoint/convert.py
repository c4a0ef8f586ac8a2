"""Read official or transformers Mask2Former weights and infer their config."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from adapt.checkpoint.official_models import (
    get_dataset_name,
    get_test_size,
    is_semantic_source,
    select_categories,
)
from adapt.checkpoint.pretrained import is_file_path, load_weights
from adapt.checkpoint.tensor_files import resolve_model_file
from adapt.config import BUILTIN_CONFIG_DIRECTORY, load_config, merge_config_values
from adapt.data.formats.coco_schema import load_json
from adapt.errors import InputError
from adapt.modeling.backbone.resnet import BLOCKS_PER_STAGE
from adapt.modeling.key_mapping import OFFICIAL_KEYS, TRANSFORMERS_KEYS, convert_state_dict_keys
from adapt.modeling.pixel_decoder import LEVEL_NAMES, NUM_SAMPLING_POINTS

logger = logging.getLogger(__name__)

# Options of a transformers config that change the network without changing a tensor's shape.
SUPPORTED_OPTION_VALUES = {
    "model_type": ("mask2former", "resnet", "swin"),
    "pre_norm": (False,),
    "activation_function": ("relu",),
    "downsample_in_bottleneck": (False,),
    "downsample_in_first_stage": (False,),
    "layer_norm_eps": (1e-5,),
}


def read_external_model(
    source: str,
    categories_path: Path | None = None,
    task: str | None = None,
    test_size: Sequence[int] | None = None,
) -> tuple[CfgNode, dict[str, Tensor]]:
    """Return the config and the renamed state dict of an external Mask2Former model.

    `source` is an official weight file, or a transformers directory or model id. The architecture
    is inferred from the tensor shapes. `categories_path` is a JSON file that lists the classes,
    `task` is "panoptic" or "semantic", and `test_size` is (MIN_SIZE_TEST, MAX_SIZE_TEST). They
    default to those of the official model that matches `source` by name or class count.
    """
    class_names: list[str] = []
    if is_file_path(source):
        weights = convert_state_dict_keys(load_weights(Path(source)), OFFICIAL_KEYS)
    else:
        class_names = _read_transformers_config(resolve_model_file(source, "config.json"))
        weights = convert_state_dict_keys(
            load_weights(_resolve_transformers_weights(source)), TRANSFORMERS_KEYS
        )
    try:
        architecture = _infer_architecture(weights)
        num_classes = len(weights["decoder.classifier.weight"]) - 1
    except KeyError as error:
        raise InputError(
            f"{source} is not a ResNet or Swin Mask2Former: it lacks {error}"
        ) from None

    categories = select_categories(num_classes, categories_path, class_names, source)
    is_semantic = task == "semantic" if task else is_semantic_source(source)
    if is_semantic:
        # A semantic model predicts one mask for all objects of a class.
        categories = [category | {"isthing": 0} for category in categories]
    dataset_name = get_dataset_name(categories)
    swin_embed_dim = architecture["MODEL"].get("SWIN", {}).get("EMBED_DIM", 0)
    sizes = get_test_size(dataset_name, is_semantic, swin_embed_dim)
    sizes |= dict(zip(sizes, test_size or (), strict=False))
    cfg = load_config(
        BUILTIN_CONFIG_DIRECTORY / ("coco" if dataset_name == "coco" else "ade20k") / "base.yaml"
    )
    overrides = {"MODEL.CLASSES": [categories], "MODEL.BACKBONE.WEIGHTS": "", "MODEL.DEVICE": "cpu"}
    merge_config_values(cfg, architecture | sizes | overrides, source)
    logger.info(
        "Task: %s. Test size: %d, at most %d. To change them, pass --task or --test-size",
        *("semantic" if is_semantic else "panoptic", *sizes.values()),
    )
    return cfg, weights


def _resolve_transformers_weights(source: str) -> Path:
    legacy_path = Path(source) / "pytorch_model.bin"
    return legacy_path if legacy_path.is_file() else resolve_model_file(source, "model.safetensors")


def _read_transformers_config(path: Path) -> list[str]:
    """Return the class names, or raise `InputError` if an option has an unsupported value."""
    config = load_json(path, dict[str, Any])
    for section in (config, config.get("backbone_config") or {}):
        for key, supported_values in SUPPORTED_OPTION_VALUES.items():
            if section.get(key, supported_values[0]) not in supported_values:
                raise InputError(f"{path}: {key} {section[key]!r} is not supported")
    labels = config.get("id2label") or {}
    return [labels[key] for key in sorted(labels, key=int)]


def _infer_architecture(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    def count_layers(prefix: str) -> int:
        return len({m[1] for key in weights if (m := re.match(rf"{prefix}\.(\d+)\.", key))})

    num_queries, hidden_dim = weights["decoder.query_feat.weight"].shape
    num_attention_weights = len(weights["pixel_decoder.attention.0.attention_weights.weight"])
    head_cfg = {
        "MASK_DIM": len(weights["pixel_decoder.mask_features.weight"]),
        "TRANSFORMER_ENC_LAYERS": count_layers("pixel_decoder.ffn"),
        "TRANSFORMER_ENC_DIM_FEEDFORWARD": len(weights["pixel_decoder.ffn.0.linear1.weight"]),
    }
    mask_former_cfg = {
        "HIDDEN_DIM": hidden_dim,
        "NHEADS": num_attention_weights // (len(LEVEL_NAMES) * NUM_SAMPLING_POINTS),
        "NUM_OBJECT_QUERIES": num_queries,
        "DIM_FEEDFORWARD": len(weights["decoder.ffn.0.linear1.weight"]),
        "DEC_LAYERS": count_layers("decoder.ffn") + 1,
    }
    model_cfg: dict[str, Any] = {"SEM_SEG_HEAD": head_cfg, "MASK_FORMER": mask_former_cfg}
    if count_layers("backbone.stages"):
        biases = [weights[f"backbone.stages.{s}.0.attn.position_bias.weight"] for s in range(4)]
        model_cfg["BACKBONE.NAME"] = "Swin"
        model_cfg["SWIN"] = {
            "EMBED_DIM": len(weights["backbone.patch_embed.proj.weight"]),
            "DEPTHS": [count_layers(f"backbone.stages.{stage}") for stage in range(4)],
            "NUM_HEADS": [bias.shape[1] for bias in biases],
            "WINDOW_SIZE": (math.isqrt(len(biases[0])) + 1) // 2,
        }
    else:
        block_counts = tuple(count_layers(f"backbone.res{stage}") for stage in range(2, 6))
        layout = block_counts, "backbone.res2.0.conv3.weight" in weights
        depths: dict[object, int] = {
            (stage_block_counts, depth >= 50): depth
            for depth, stage_block_counts in BLOCKS_PER_STAGE.items()
        }
        model_cfg["RESNETS"] = {
            "STEM_OUT_CHANNELS": len(weights["backbone.stem.conv1.weight"]),
            "DEPTH": depths.get(layout, 50),  # if unknown, loading reports the mismatched keys
        }
    return {"MODEL": model_cfg}
