"""Tests of each method's losses and predictions on a seeded run, against stored reference values.

A refactoring must reproduce them within rounding error. After an intended change to a method, run
`ADAPT_UPDATE_REFERENCE=1 pytest tests/test_reference.py -k CASE` and commit that case's file.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.config import format_overrides, select_config_values
from adapt.methods.adapt_plus import MultiHeadMask2Former
from adapt.workflows.protocol_runner import run_protocol

TESTS_DIRECTORY = Path(__file__).parent
RECIPE_KEY = "MODEL.MASK_FORMER.RECIPE"
VIT_OVERRIDES = {
    "MODEL.BACKBONE.NAME": "Timm",
    "MODEL.TIMM.NAME": "test_vit",
    "MODEL.SEM_SEG_HEAD.MASK_DIM": 32,
    "MODEL.MASK_FORMER.TOKEN_CLASS_WEIGHT": 5.0,
}
OVERRIDES_BY_CASE = {
    "adapt": {},
    "adapt_unbiased_plf": {"CONT.DIST.UKD": True, "CONT.FUSION": "plf"},
    "adapt_plus": {"CONT.METHOD": "adapt_plus"},
    "finetune": {"CONT.METHOD": "finetune"},
    "mib": {"CONT.METHOD": "mib"},
    "plop": {"CONT.METHOD": "plop"},
    "comformer": {"CONT.METHOD": "comformer"},
    "comformer_recipe": {"CONT.METHOD": "comformer", RECIPE_KEY: "comformer"},
    "eclipse": {"CONT.METHOD": "eclipse"},
    "eclipse_recipe": {"CONT.METHOD": "eclipse", RECIPE_KEY: "eclipse"},
    "balconpas": {"CONT.METHOD": "balconpas"},
    "balconpas_r": {"CONT.METHOD": "balconpas", "CONT.BALCONPAS.MEMORY_IMAGES": 8},
    "simcis": {"CONT.METHOD": "simcis"},
    "adapt_vit": VIT_OVERRIDES,
    "adapt_plus_vit": {"CONT.METHOD": "adapt_plus", **VIT_OVERRIDES},
}
# Their parameters differ from those of the stored base model.
RANDOMLY_INITIALIZED_CASES = "eclipse_recipe", "simcis", "adapt_vit", "adapt_plus_vit"


def save_base_checkpoint(path, recipe):
    """Save the trained base model of the version 1 checkpoint, and return its config."""
    checkpoint = load_checkpoint(TESTS_DIRECTORY / "formats" / "v1" / "model_final.pth")
    cfg = checkpoint.cfg.clone()
    cfg.MODEL.CLASSES, cfg.CONT.TASK = cfg.MODEL.CLASSES[:1], 0
    cfg.MODEL.MASK_FORMER.RECIPE = recipe
    weights = {k: v for k, v in checkpoint.weights.items() if not k.startswith("decoder.")}
    save_checkpoint(path, cfg, {k.removeprefix("base_"): v for k, v in weights.items()}, {})
    return cfg


def run_case(case, make_overrides, image_path, output_directory):
    """Train three steps of two iterations. Return the losses and the final predictions."""
    recipe = OVERRIDES_BY_CASE[case].get(RECIPE_KEY, "stock")
    cfg = save_base_checkpoint(output_directory / "base.pth", recipe)
    overrides = select_config_values(
        cfg, ["MODEL.RESNETS.", "MODEL.SEM_SEG_HEAD.", "MODEL.MASK_FORMER."]
    )
    overrides |= {
        "MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD": 0.3,
        "MODEL.MASK_FORMER.TEST.OVERLAP_THRESHOLD": 0.3,
        "SOLVER.MAX_ITER": 2,
        "SOLVER.BASE_LR": 0.001,
    }
    if case not in RANDOMLY_INITIALIZED_CASES:
        overrides["MODEL.WEIGHTS"] = str(output_directory / "base.pth")
    run = run_protocol(
        "demo",
        make_overrides(
            output_directory, *format_overrides(overrides | OVERRIDES_BY_CASE[case], case)
        ),
    )

    results = {}
    for step in range(3):
        metrics_path = run.get_step_directory(step) / "metrics.json"
        metrics = json.loads(metrics_path.read_text().splitlines()[-1])
        results |= {f"step{step}/{k}": v for k, v in metrics.items() if k.startswith("loss_")}
    predictor = Predictor(run.get_final_checkpoint_path(2), {"MODEL.DEVICE": "cpu"})
    segmentation = predictor(image_path)
    image = torch.from_numpy(segmentation.image.copy()).permute(2, 0, 1)
    with torch.no_grad():
        model = predictor.model
        if isinstance(model, MultiHeadMask2Former):
            model = model.heads[-1]
        features = model.extract_features(model.preprocess_image([{"image": image}]))
        prediction, _ = model.predict(features)
    return results | {
        "probabilities": prediction.probabilities[0],
        "mask_embeddings": prediction.mask_embeddings[0],
        "category_ids": [segment.category_id for segment in segmentation.segments],
        "areas": [segment.area for segment in segmentation.segments],
    }


@pytest.mark.parametrize("case", OVERRIDES_BY_CASE)
def test_losses_and_predictions_match_reference(case, make_overrides, synthetic_dataset, tmp_path):
    image_path = synthetic_dataset[1].parent.parent / "val" / "val_0001.png"
    actual = run_case(case, make_overrides, image_path, tmp_path)
    reference_path = TESTS_DIRECTORY / "reference" / f"{case}.json"
    if os.environ.get("ADAPT_UPDATE_REFERENCE"):
        rounded = {k: np.array(np.asarray(v), float).round(5).tolist() for k, v in actual.items()}
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items()]
        reference_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    expected = json.loads(reference_path.read_text())
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        tolerance = 2 if key == "areas" else 1e-3  # rounding can reassign a boundary pixel
        np.testing.assert_allclose(actual[key], value, rtol=1e-3, atol=tolerance, err_msg=key)
