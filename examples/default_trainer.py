"""Training and evaluation of one step with Detectron2's own `DefaultTrainer`.

python examples/default_trainer.py configs/voc/15-5/step0.yaml [KEY VALUE ...]
"""

import sys
from pathlib import Path

from detectron2.config import CfgNode, get_cfg
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.engine import DefaultTrainer
from detectron2.modeling import build_model

import adapt.methods  # noqa: F401  (registers the models and the data sets)
from adapt.checkpoint.pretrained import load_backbone_weights, load_weights
from adapt.config import add_adapt_config
from adapt.data.builtin import get_model_classes
from adapt.data.detectron2_mapper import PanopticDatasetMapper
from adapt.engine.solver import build_lr_scheduler, build_optimizer, get_max_iter
from adapt.evaluation.build import Detectron2Evaluator


class Trainer(DefaultTrainer):
    build_optimizer = staticmethod(build_optimizer)
    build_lr_scheduler = staticmethod(build_lr_scheduler)
    build_evaluator = staticmethod(Detectron2Evaluator)

    @classmethod
    def build_model(cls, cfg):
        model = build_model(cfg)
        if cfg.CONT.TASK:
            model.load_previous_step(load_weights(Path(cfg.CONT.WEIGHTS)), cfg.CONT.WEIGHTS)
        elif cfg.MODEL.BACKBONE.WEIGHTS:
            load_backbone_weights(model.backbone, cfg.MODEL.BACKBONE.WEIGHTS)
        return model

    @classmethod
    def build_train_loader(cls, cfg):
        mapper = PanopticDatasetMapper(cfg)
        dataset = mapper.get_dataset_dicts()
        return build_detection_train_loader(cfg, mapper=mapper, dataset=dataset)

    @classmethod
    def build_test_loader(cls, cfg, dataset_name):
        mapper = PanopticDatasetMapper(cfg, is_train=False)
        return build_detection_test_loader(cfg, dataset_name, mapper=mapper)


def build_config(config_file: str, overrides: list[str]) -> CfgNode:
    cfg = add_adapt_config(get_cfg())
    cfg.merge_from_file(config_file)
    cfg.merge_from_list(overrides)
    cfg.MODEL.CLASSES = get_model_classes(cfg)
    cfg.SOLVER.MAX_ITER = get_max_iter(cfg)
    Path(cfg.OUTPUT_DIR).mkdir(parents=True, exist_ok=True)
    return cfg


if __name__ == "__main__":
    Trainer(build_config(sys.argv[1], sys.argv[2:])).train()
