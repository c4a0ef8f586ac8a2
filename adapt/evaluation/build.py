"""Construction of the evaluators that a config selects."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluators

from adapt.data.builtin import get_model_classes, load_dataset
from adapt.data.dataset import PanopticDataset
from adapt.evaluation.evaluator import ContinualEvaluator, PanopticEvaluator
from adapt.evaluation.semantic_instance import InstanceEvaluator, SemanticEvaluator

# Detectron2's task and metric name for each key of our results.
DETECTRON2_METRICS = {
    "pq": ("panoptic_seg", "PQ"),
    "sq": ("panoptic_seg", "SQ"),
    "rq": ("panoptic_seg", "RQ"),
    "miou": ("sem_seg", "mIoU"),
    "ap": ("segm", "AP"),
}


def build_evaluators(
    cfg: CfgNode, dataset: PanopticDataset, output_directory: Path
) -> tuple[PanopticEvaluator, list[ContinualEvaluator]]:
    """Return the PQ evaluator, and those that SEMANTIC_ON and INSTANCE_ON enable."""
    classes_by_step, test_cfg = get_model_classes(cfg), cfg.MODEL.MASK_FORMER.TEST
    is_enabled = {SemanticEvaluator: test_cfg.SEMANTIC_ON, InstanceEvaluator: test_cfg.INSTANCE_ON}
    return (
        PanopticEvaluator(dataset, classes_by_step, output_directory, cfg.TEST.PANOPTICAPI),
        [cls(dataset, classes_by_step) for cls in is_enabled if is_enabled[cls]],
    )


class Detectron2Evaluator(DatasetEvaluators):
    """The config's evaluators, for `DefaultTrainer.build_evaluator`.

    Detectron2 logs only floats by task and metric, so the results have that layout:
    `{"panoptic_seg": {"PQ": ..., "PQ_base": ..., "PQ_new": ...}}`.
    """

    def __init__(self, cfg: CfgNode, dataset_name: str) -> None:
        dataset = load_dataset(dataset_name, cfg.DATASETS.TEST_IMAGES)
        panoptic, others = build_evaluators(cfg, dataset, Path(cfg.OUTPUT_DIR, "inference"))
        super().__init__([panoptic, *others])

    def evaluate(self) -> dict[str, Any]:
        results = super().evaluate()
        metrics: dict[str, dict[str, float]] = {}
        for key, (task, name) in DETECTRON2_METRICS.items():
            for group, value in results.get(key, {}).items():
                if value is not None:
                    metrics.setdefault(task, {})[f"{name}_{group}".removesuffix("_all")] = value
        return metrics
