"""Evaluation of a model on a data set, and the record of the result and its provenance."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluators, inference_context
from detectron2.utils import comm

from adapt import __version__
from adapt.checkpoint.heads import split_heads
from adapt.checkpoint.serialization import Checkpoint
from adapt.config import select_config_values, select_scope
from adapt.config_keys import Scope
from adapt.continual.method import get_method_class
from adapt.data.build import MappedDataLoader, group_test_batches
from adapt.data.dataset import PanopticDataset
from adapt.data.dataset_mapper import InferenceMapper
from adapt.data.fingerprints import Fingerprint
from adapt.data.labels.report import LabelReport
from adapt.data.labels.validation import validate_labels
from adapt.engine.build import load_model
from adapt.engine.solver import get_max_iter
from adapt.engine.token_cache import enable_token_cache
from adapt.engine.trackers import open_trackers
from adapt.evaluation.build import build_evaluators
from adapt.evaluation.class_groups import METRIC_NAMES
from adapt.modeling.segmenter import Segmenter
from adapt.run_directory import WEIGHTS_KEY, RunDirectory
from adapt.steps import apply_run_configs, get_size_limits, list_size_limits, read_steps
from adapt.utils.env import describe_device, get_num_workers, resolve_device
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import map_in_threads

logger = logging.getLogger(__name__)


class StepEvaluator:
    """Evaluates models on `dataset`. Construct it before training, to validate the labels early."""

    def __init__(self, cfg: CfgNode, dataset: PanopticDataset, output_directory: Path) -> None:
        self.fingerprint = Fingerprint(dataset, np.arange(len(dataset)))
        validate_labels(dataset, [], LabelReport(dataset.path))
        self.cfg, self.dataset = cfg, dataset
        self.panoptic_evaluator, others = build_evaluators(cfg, dataset, output_directory)
        self.evaluator = DatasetEvaluators([self.panoptic_evaluator, *others])

    def __call__(self, model: Segmenter) -> dict[str, Any]:
        """Return the evaluators' results on the main process, and an empty dict on the others."""
        outputs = self.panoptic_evaluator.plan_outputs() if comm.is_main_process() else None
        with outputs.replace_files() if outputs else nullcontext():
            comm.synchronize()  # no process writes until the earlier files are deleted
            return self._evaluate_model(model)

    def build_model(self, checkpoint: Checkpoint) -> Segmenter:
        """Return the checkpoint's model with the inference and device keys of this config."""
        run_configs = [step.cfg for step in read_steps(self.cfg)]
        return load_model(replace(checkpoint, cfg=apply_run_configs(checkpoint.cfg, run_configs)))

    def evaluate_and_save(
        self, checkpoint: Checkpoint, run: RunDirectory, reuse_result: bool
    ) -> dict[str, Any]:
        """Save the checkpoint's scores in the run's results, and return that entry.

        With `reuse_result`, an entry for the same weights, data and config is returned instead.
        """
        cfg, step = self.cfg, self.cfg.CONT.TASK
        config = _describe_config(checkpoint.cfg, cfg)
        sources = {WEIGHTS_KEY: checkpoint.digest, **self.fingerprint.compute_digests()}
        reuse_result = (
            reuse_result and (run.get_inference_directory(step) / "panoptic.json").is_file()
        )
        entry = run.load_step_result(step) if reuse_result else None
        comm.synchronize()  # every process reads those files before the main process changes them
        if not entry or entry["sources"] != sources or entry["config"] != config:
            device = describe_device(resolve_device(cfg.MODEL.DEVICE))
            logger.info("Evaluating step %d on %s", step, device)
            entry = {
                "step": step,
                "classes_by_step": [len(classes) for classes in cfg.MODEL.CLASSES],
                **self._evaluate_final_model(checkpoint, run.get_step_directory(step)),
                "config": config,
                "seed": config["SEED"],
                "versions": {
                    "adapt": __version__,
                    "detectron2": detectron2.__version__,
                    "torch": str(torch.__version__),
                },
                "sources": sources,
                "trained_from": checkpoint.sources,
                "stored_bytes": _count_stored_bytes(checkpoint),
                "finished": checkpoint.trainer is None,
            }
            if comm.is_main_process():
                run.save_step_result(entry)
            comm.synchronize()
        if self.dataset.is_fully_annotated:
            for metric in (metric for metric in METRIC_NAMES if metric in entry):
                scores = (f"{group} {x:.1f}" for group, x in entry[metric].items() if x is not None)
                logger.info("Step %d %s: %s", step, METRIC_NAMES[metric], ", ".join(scores))
        return entry

    def _evaluate_final_model(self, checkpoint: Checkpoint, step_directory: Path) -> dict[str, Any]:
        """Return the checkpoint's results and, if its step is finished, send them to TRACKERS."""
        if checkpoint.trainer is not None:
            return self(self.build_model(checkpoint))
        with open_trackers(self.cfg, step_directory, resume=True) as trackers:
            results = self(self.build_model(checkpoint))
            for tracker in trackers:
                tracker.write_scores(results, get_max_iter(checkpoint.cfg))
        return results

    def _evaluate_model(self, model: Segmenter) -> dict[str, Any]:
        cfg, num_workers = self.cfg, get_num_workers(self.cfg)
        head_limits = list_size_limits(read_steps(cfg))
        mapper = InferenceMapper(self.dataset, *get_size_limits(cfg), head_limits)
        # Batches are formed before they are distributed, so they do not depend on the world size.
        local_batches = group_test_batches(mapper)[comm.get_rank() :: comm.get_world_size()]
        loader = MappedDataLoader(mapper, local_batches, num_workers, device=model.device)
        batches = create_progress_bar(loader, "evaluating", disable=not comm.is_main_process())
        self.evaluator.reset()
        with inference_context(model), enable_token_cache(cfg, model):
            pairs = ((batch, model.inference(batch, use_compact_outputs=True)) for batch in batches)
            num_threads = min(1, num_workers)  # the evaluators accumulate in order
            for _ in map_in_threads(lambda p: self.evaluator.process(*p), pairs, num_threads):
                pass
        return dict(self.evaluator.evaluate())


def _describe_config(trained_cfg: CfgNode, cfg: CfgNode) -> dict[str, Any]:
    """Return the values that a model was trained with, and those that `cfg` scores it with."""
    config = select_config_values(trained_cfg)
    config |= select_scope(cfg, Scope.PREDICTION | Scope.EVALUATION)
    if not cfg.CONT.TASK:  # a base model may be another method's
        config["CONT.METHOD"] = cfg.CONT.METHOD
    del config["MODEL.CLASSES"]
    config["MODEL.STEPS"] = [
        {k: v for k, v in select_scope(step.cfg, Scope.INFERENCE).items() if v != config[k]}
        for step in read_steps(cfg)
    ]
    return config


def _count_stored_bytes(checkpoint: Checkpoint) -> int:
    """Return the size of what a method keeps between steps, besides the trunk and one head."""
    _, (first_head, *other_heads) = split_heads(checkpoint)
    prefixes: tuple[str, ...] = ("base_decoder.", "method.")
    # Every method with a frozen trunk stores statistics, so that ADAPT+ can continue from it.
    if other_heads or get_method_class(checkpoint.cfg.CONT.METHOD).uses_backbone_maps:
        prefixes += ("statistics.",)
    tensors = [tensor for key, tensor in first_head.weights.items() if key.startswith(prefixes)]
    tensors += [tensor for head in other_heads for tensor in head.weights.values()]
    external_bytes = int(first_head.weights.get("method.external_bytes", 0))
    return sum(tensor.nbytes for tensor in tensors) + external_bytes
