"""Detectron2's own catalogs, trainer, predictor, visualizer and backbones work with our parts."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_train_loader
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import DatasetEvaluators
from detectron2.modeling import ResNet, build_model
from detectron2.structures import Instances
from detectron2.utils.visualizer import Visualizer
from safetensors.torch import save_file

from adapt import Predictor
from adapt.checkpoint.pretrained import load_backbone_weights
from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import BUILTIN_CONFIG_DIRECTORY, add_adapt_config, get_config, load_config
from adapt.data.builtin import BUILTIN_NAMES, build_metadata, load_dataset
from adapt.data.dataset_mapper import InferenceMapper
from adapt.data.detectron2_mapper import PanopticDatasetMapper
from adapt.evaluation.semantic_instance import InstanceEvaluator, SemanticEvaluator
from adapt.modeling.backbone.build import build_backbone
from adapt.utils.image_io import read_image
from adapt.workflows.protocol_runner import run_protocol

EXAMPLE_PATH = Path(__file__).parent.parent / "examples" / "default_trainer.py"
DEMO_DIRECTORY = BUILTIN_CONFIG_DIRECTORY / "demo"
ALL_OUTPUTS = {f"MODEL.MASK_FORMER.TEST.{task}_ON": True for task in ("SEMANTIC", "INSTANCE")}


@pytest.fixture
def builtin_overrides(synthetic_dataset, tmp_path, monkeypatch):
    """Overrides that select the synthetic data set, installed under the facades' built-in names."""
    (tmp_path / "facades").symlink_to(synthetic_dataset[0].parent.parent)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return [
        *("DATASETS.TRAIN", ["facades_train"], "DATASETS.TEST", ["facades_val"]),
        *("SOLVER.MAX_ITER", 2, "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", str(tmp_path / "run")),
    ]


@pytest.fixture(scope="module")
def predictor(trained_run):
    return Predictor(trained_run.get_final_checkpoint_path(2), ALL_OUTPUTS)


@pytest.fixture(scope="module")
def image(synthetic_dataset):
    return read_image(synthetic_dataset[1].parent.parent / "val" / "val_0001.png")


def test_builtin_datasets_are_registered_with_metadata(builtin_overrides):
    assert set(BUILTIN_NAMES) <= set(DatasetCatalog.list())
    assert MetadataCatalog.get("ade20k_panoptic_val").stuff_classes[2] == "sky"
    records, metadata = DatasetCatalog.get("facades_val"), MetadataCatalog.get("facades_val")
    annotations = json.loads(Path(metadata.panoptic_json).read_text())["annotations"]
    id_to_index = metadata.thing_dataset_id_to_contiguous_id.copy()
    id_to_index |= metadata.stuff_dataset_id_to_contiguous_id
    for record, annotation in zip(records, annotations, strict=True):
        assert record["image_id"] == annotation["image_id"]
        assert Path(record["file_name"]).is_file() and Path(record["pan_seg_file_name"]).is_file()
        actual = [(segment["id"], segment["category_id"]) for segment in record["segments_info"]]
        assert actual == [
            (s["id"], id_to_index[s["category_id"]]) for s in annotation["segments_info"]
        ]


def test_default_trainer_needs_only_the_mapper(builtin_overrides):
    class Trainer(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg, mapper=PanopticDatasetMapper(cfg))

    build_config = runpy.run_path(str(EXAMPLE_PATH))["build_config"]
    trainer = Trainer(build_config(str(DEMO_DIRECTORY / "step0.yaml"), builtin_overrides))
    initial_weight = trainer.model.decoder.classifier.weight.clone()
    trainer.train()
    assert not torch.equal(trainer.model.decoder.classifier.weight, initial_weight)


def test_default_trainer_example_trains_and_evaluates_an_incremental_step(
    builtin_overrides, trained_run
):
    example = runpy.run_path(str(EXAMPLE_PATH))
    overrides = [*builtin_overrides, "CONT.WEIGHTS", str(trained_run.get_final_checkpoint_path(0))]
    overrides += "INPUT.MIN_SIZE_TEST", 64
    trainer = example["Trainer"](
        example["build_config"](str(DEMO_DIRECTORY / "step1.yaml"), overrides)
    )
    trainer.train()
    assert trainer.storage.history("loss_kd").latest() > 0
    assert trainer.storage.history("panoptic_seg/PQ_base").latest() > 20


def test_all_shipped_step_configs_merge_into_detectron2s_config():
    for path in BUILTIN_CONFIG_DIRECTORY.rglob("step*.yaml"):
        cfg = add_adapt_config(get_cfg())
        cfg.merge_from_file(str(path))
        assert f"step{cfg.CONT.TASK}" == path.stem


@pytest.mark.parametrize("use_detectron2_loader", [True, False])
def test_build_model_derives_classes_and_device_without_data(use_detectron2_loader):
    path = BUILTIN_CONFIG_DIRECTORY / "ade20k" / "100-10" / "step2.yaml"
    cfg = add_adapt_config(get_cfg()) if use_detectron2_loader else load_config(path)
    if use_detectron2_loader:
        cfg.merge_from_file(str(path))
    cfg.freeze()
    model = build_model(cfg)
    assert (model.decoder.classifier.out_features, model.teacher.classifier.out_features) == (
        121,
        111,
    )


def test_default_predictor_matches_predictor(predictor, image):
    output, expected = DefaultPredictor(predictor.cfg)(image[..., ::-1]), predictor(image)
    assert expected.segments and expected.instances
    np.testing.assert_array_equal(output["panoptic_seg"][0].cpu(), expected.ids)
    category_ids = np.array([category["id"] for category in predictor.classes])
    assert output["sem_seg"].shape == (len(category_ids), *image.shape[:2])
    np.testing.assert_array_equal(
        category_ids[output["sem_seg"].argmax(0).cpu()], expected.semantic
    )
    instances = output["instances"]
    assert isinstance(instances, Instances)
    np.testing.assert_array_equal(instances.pred_masks, [i.mask for i in expected.instances])
    np.testing.assert_allclose(instances.scores, [i.score for i in expected.instances], rtol=1e-5)
    assert category_ids[instances.pred_classes].tolist() == [
        i.category_id for i in expected.instances
    ]


def test_visualizer_draws_every_output(predictor, image):
    output, metadata = (
        DefaultPredictor(predictor.cfg)(image[..., ::-1]),
        build_metadata(predictor.classes),
    )
    id_map, segments_info = output["panoptic_seg"]
    for drawing in (
        Visualizer(image, metadata).draw_panoptic_seg(id_map.cpu(), segments_info),
        Visualizer(image, metadata).draw_sem_seg(output["sem_seg"].argmax(0).cpu()),
        Visualizer(image, metadata).draw_instance_predictions(output["instances"][:3]),
    ):
        assert (drawing.get_image() != image).mean() > 0.1


def test_evaluators_accept_image_id_and_both_output_formats(predictor, synthetic_dataset):
    dataset, classes = load_dataset(str(synthetic_dataset[1])), predictor.cfg.MODEL.CLASSES
    evaluator = DatasetEvaluators(
        [cls(dataset, classes) for cls in (SemanticEvaluator, InstanceEvaluator)]
    )
    results = []
    for is_compact in (True, False):
        evaluator.reset()
        for index, image_id in reversed(list(enumerate(dataset.image_ids))):
            outputs = predictor.model(
                [InferenceMapper(dataset, 64, 64)[index]], use_compact_outputs=is_compact
            )
            evaluator.process([{"image_id": image_id}], outputs)
        results.append(evaluator.evaluate())
    assert results[0] == results[1] and results[0]["miou"]["base"] > 20


def test_detectron2_resnet_loads_torchvision_weights(tmp_path):
    save_file(torchvision.models.resnet18().state_dict(), tmp_path / "weights.safetensors")
    images, outputs = torch.randn(1, 3, 64, 64), []
    for name in ("build_resnet_backbone", "FoldedResNet"):
        backbone = build_backbone(
            get_config({"MODEL": {"BACKBONE.NAME": name, "RESNETS.DEPTH": 18}})
        )
        load_backbone_weights(backbone, str(tmp_path / "weights.safetensors"))
        outputs.append(backbone.eval()(images))
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)


def test_detectron2_resnet_runs_a_protocol(make_overrides, tmp_path):
    values = "MODEL.BACKBONE.NAME", "build_resnet_backbone", "MODEL.RESNETS.DEPTH", 18
    run = run_protocol("demo", make_overrides(tmp_path, *values, "SOLVER.MAX_ITER", 1))
    checkpoint_path = run.get_final_checkpoint_path(2)
    assert load_checkpoint(checkpoint_path).cfg.CONT.TASK == 2
    assert isinstance(Predictor(checkpoint_path).model.backbone, ResNet)


@pytest.mark.integration
def test_only_the_command_line_configures_the_allocator(trained_run):
    script = """
import sys
from unittest.mock import Mock
from adapt import Predictor
from adapt.cli import main
from adapt.utils import allocator
allocator.ctypes = Mock()
Predictor(sys.argv[1] + "/step0/model_final.pth")
assert not allocator.ctypes.mock_calls
try:
    main(["score", "missing.json", "missing.json"])
except SystemExit:
    assert allocator.ctypes.mock_calls
"""
    subprocess.run([sys.executable, "-c", script, trained_run.root], check=True)
