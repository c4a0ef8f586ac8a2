"""Mapping of state dict keys from other implementations to this model's keys."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

KeyRules = Sequence[tuple[str, str | None]]  # (pattern, replacement) in order; None drops a key

_SWIN_KEYS: KeyRules = (
    (r"relative_position_index$|attn_mask$", None),  # constants
    (r"relative_position_bias_table", "position_bias.weight"),
    (r"layers\.(\d)\.blocks", r"stages.\1"),
    (r"layers\.(\d)\.downsample", r"merges.\1"),
    (r"\.mlp\.", "."),
)

OFFICIAL_KEYS: KeyRules = (
    *_SWIN_KEYS,
    (r"^backbone\.norm(\d)", r"backbone.norms.\1"),
    (r"^criterion\.empty_weight$|^pixel_(mean|std)$", None),  # constants
    (r"static_query", "query_feat"),  # legacy name
    (r"^sem_seg_head\.predictor\.", "decoder."),
    (r"^sem_seg_head\.(pixel_decoder\.)?", "pixel_decoder."),  # legacy keys omit the group
    (r"(input_proj\.\d)\.0\.", r"\1."),
    (r"(input_proj\.\d)\.1\.", r"\1.norm."),
    (r"transformer\.level_embed", "level_embed"),
    (r"transformer\.encoder\.layers\.(\d+)\.self_attn", r"attention.\1"),
    (r"transformer\.encoder\.layers\.(\d+)\.norm1", r"attention.\1.norm"),
    (r"transformer\.encoder\.layers\.(\d+)\.norm2", r"ffn.\1.norm"),
    (r"transformer\.encoder\.layers", "ffn"),
    (r"adapter_1", "lateral"),
    (r"layer_1", "smooth"),
    (r"transformer_(\w+)_layers\.(\d+)(\.self_attn|\.multihead_attn)?", r"\1.\2"),
    (r"decoder_norm", "norm"),
    (r"class_embed", "classifier"),
    (r"mask_embed\.layers", "mask_mlp"),
)

TRANSFORMERS_KEYS: KeyRules = (  # the keys of serialized `transformers` checkpoints
    (r"^criterion\.|num_batches_tracked$|encoder\.(swin\.)?layernorm\.", None),  # all unused
    (r"^model\.pixel_level_module\.encoder\.(swin\.)?(encoder\.)?", "backbone."),
    (r"^model\.pixel_level_module\.decoder\.", "pixel_decoder."),
    (r"^model\.transformer_module\.(decoder\.)?", "decoder."),
    (r"^class_predictor", "decoder.classifier"),
    # ResNet
    (r"embedder\.embedder", "stem.conv1"),
    *((rf"stages\.{stage}\.layers", f"res{stage + 2}") for stage in range(4)),
    *((rf"\.layer\.{conv}", f".conv{conv + 1}") for conv in range(3)),
    (r"\.convolution", ""),
    (r"normalization", "norm"),
    # Swin
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"embeddings\.norm", "patch_embed.norm"),
    *((rf"hidden_states_norms\.stage{stage + 1}", f"norms.{stage}") for stage in range(4)),
    (r"attention\.self\.([qkv])\w+", r"attn.qkv<\1>"),
    (r"attention\.self", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"intermediate\.dense", "fc1"),
    (r"output\.dense", "fc2"),
    *_SWIN_KEYS,
    # Both decoders
    (r"(?:encoder\.)?layers\.(\d+)\.fc(\d)", r"ffn.\1.linear\2"),
    (r"(?:encoder\.)?layers\.(\d+)\.final_layer_norm", r"ffn.\1.norm"),
    (r"attn_layer_norm", "attn.norm"),
    (r"encoder\.layers\.(\d+)\.self_attn", r"attention.\1"),
    (r"layers\.(\d+)\.(self|cross)_attn", r"\2_attention.\1"),
    (r"\.([qkv])_proj\.", r".in_proj_<\1>"),
    (r"input_projections", "input_proj"),
    (r"adapter_1", "lateral"),
    (r"layer_1", "smooth"),
    (r"(input_proj\.\d|lateral|smooth)\.0\.", r"\1."),
    (r"(input_proj\.\d|lateral|smooth)\.1\.", r"\1.norm."),
    (r"mask_projection", "mask_features"),
    (r"queries_embedder", "query_embed"),
    (r"queries_features", "query_feat"),
    (r"decoder\.layernorm", "decoder.norm"),
    (r"mask_predictor\.mask_embedder\.(\d)\.0", r"mask_mlp.\1"),
)

TIMM_SWIN_KEYS: KeyRules = (
    (r"^(head|norm)\.", None),
    # timm merges patches at the start of a stage, not at the end of the previous stage.
    *((rf"layers\.{stage + 1}\.downsample", f"merges.{stage}") for stage in range(3)),
    *_SWIN_KEYS,
)

TORCHVISION_KEYS: KeyRules = (  # timm's ResNets use them too
    (r"^(stem\.)?fc\.|num_batches_tracked$", None),  # Detectron2's converter adds `stem.`
    (r"^(conv1|bn1)", r"stem.\1"),
    *((rf"^layer{stage}", f"res{stage + 1}") for stage in range(1, 5)),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
)


def convert_state_dict_keys(weights: Mapping[str, Tensor], rules: KeyRules) -> dict[str, Tensor]:
    """Rename keys by `rules`, and concatenate tensors whose keys differ only in <q>, <k>, <v>."""
    converted = {}
    for key, tensor in weights.items():
        for pattern, replacement in rules:
            if replacement is not None:
                key = re.sub(pattern, replacement, key)
            elif re.search(pattern, key):
                break
        else:
            converted[key] = tensor
    for key in [key for key in converted if "<q>" in key]:
        qkv_keys = [key.replace("<q>", f"<{name}>") for name in "qkv"]
        if all(name in converted for name in qkv_keys):
            converted[key.replace("<q>", "")] = torch.cat(
                [converted.pop(name) for name in qkv_keys]
            )
    return converted
