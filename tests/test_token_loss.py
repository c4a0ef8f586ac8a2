"""The token losses, and a decoder with mask features of its own."""

from dataclasses import replace
from math import log

import pytest
import torch

from adapt.continual.decoders import fuse_decoders, run_decoder
from adapt.continual.fusion import fuse_queries
from adapt.methods.shared_student.token_adapter import TokenAdapterDecoder
from adapt.modeling.pixel_decoder import build_feature_levels
from adapt.modeling.token_loss import token_class_loss, token_objectness_loss
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.structures import TargetBatch

DECODER_ARGS = {
    "num_queries": 3,
    "hidden_dim": 32,
    "mask_dim": 8,
    "num_layers": 1,
    "num_heads": 2,
    "dim_feedforward": 32,
}


def build_features(level, mask_features, token_map):
    return replace(build_feature_levels([level], mask_features), backbone_maps=(token_map,))


def compute_mask_logits(prediction, mask_features):
    return torch.einsum("bqm,bhwm->bqhw", prediction.mask_embeddings, mask_features)


@pytest.fixture
def student():
    return TokenAdapterDecoder(num_classes=2, token_dim=4, **DECODER_ARGS)


@pytest.fixture
def features():
    shapes = (2, 2, 3, 32), (2, 8, 12, 8), (2, 4, 2, 3)
    return build_features(*map(torch.randn, shapes))


def test_fusion_gives_each_decoder_its_own_mask_features(student, features):
    base = MaskedTransformerDecoder(num_classes=1, **DECODER_ARGS)
    torch.nn.init.normal_(student.mask_residual.weight)
    adapted = student.adapt_features(features)
    expected = [
        compute_mask_logits(base.predict(features), features.mask_features),
        compute_mask_logits(student.predict(adapted), adapted.mask_features),
    ]
    outputs = (run_decoder(decoder, features, 1.0) for decoder in (base, student))
    actual = compute_mask_logits(*fuse_decoders(*outputs, fuse_queries))
    torch.testing.assert_close(actual, torch.cat(expected, dim=1))


@pytest.mark.parametrize(
    ("loss_function", "expected"),
    [(token_class_loss, -log(0.1)), (token_objectness_loss, -(log(0.4) + 2 * log(0.6)) / 3)],
)
def test_token_loss_of_unlabelled_tokens(loss_function, expected, student, features):
    torch.nn.init.zeros_(student.classifier.weight)
    student.classifier.bias.data = torch.tensor([0.3, 0.1, 0.6]).log()
    segment_map = torch.zeros(2, 32, 48, dtype=torch.int16)
    segment_map[..., :16] = 1  # a third of the tokens
    targets = TargetBatch(segment_map, torch.ones(2, 1).long(), torch.ones(2).long())
    loss = loss_function(student, features.levels[0], targets)
    assert loss.item() == pytest.approx(expected)
