"""The training loop of one step, on Detectron2's `SimpleTrainer`. All methods use it."""

import time
from collections.abc import Generator
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.engine.hooks import LRScheduler
from detectron2.utils import comm

from adapt.continual import ContinualMask2Former
from adapt.data.augmentation import TrainAugmentation
from adapt.data.build import MappedDataLoader, sample_train_batches
from adapt.data.dataset_mapper import SampleKey, TrainMapper, collate_examples
from adapt.data.step_dataset import StepDataset
from adapt.engine.feature_cache import FeatureCache
from adapt.engine.iteration import IterationRunner, MicroBatches
from adapt.engine.solver import build_lr_scheduler, build_optimizer, get_max_iter
from adapt.engine.token_cache import uses_token_cache
from adapt.errors import InputError
from adapt.ops.execution import enable_compilation, enable_tf32
from adapt.utils.env import get_num_workers

MIN_ITERATIONS_TO_COMPILE = 2000  # a shorter step would not recover the compilation time


class Trainer(SimpleTrainer):
    """Trains `model` on `step_dataset`, from the beginning or from a `state_dict` in `state`.

    An iteration's images, augmentations, sample points and learning rate depend only on its index
    and the seed, so the weights and the optimizer are the only state that resuming needs.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: ContinualMask2Former,
        step_dataset: StepDataset,
        cache_directory: Path,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.cfg, self.step_dataset, self.device = cfg, step_dataset, model.device
        self.accumulation_steps = cfg.SOLVER.ACCUMULATE
        if cfg.SOLVER.IMS_PER_BATCH % (self.accumulation_steps * comm.get_world_size()):
            raise InputError(
                f"SOLVER.IMS_PER_BATCH {cfg.SOLVER.IMS_PER_BATCH} does not divide into "
                f"{comm.get_world_size()} processes times SOLVER.ACCUMULATE "
                f"{self.accumulation_steps}"
            )
        self.seed = cfg.SEED, cfg.CONT.TASK
        self.first_iteration = state["iteration"] if state else 0
        optimizer = build_optimizer(cfg, model)
        if state:
            optimizer.load_state_dict(state["optimizer"])
        max_norm = cfg.SOLVER.CLIP_GRADIENTS.CLIP_VALUE
        self.runner = IterationRunner(model, optimizer, self.accumulation_steps, max_norm)
        self.scheduler = build_lr_scheduler(cfg, optimizer, self.first_iteration)
        self.uses_tf32 = model.use_tf32 and self.device.type == "cuda"
        is_long_step = get_max_iter(cfg) >= MIN_ITERATIONS_TO_COMPILE
        self.uses_compile = model.uses_cuda_graphs and is_long_step
        super().__init__(self.runner.model, self._load_batches(model, cache_directory), optimizer)
        self.register_hooks([LRScheduler(optimizer, self.scheduler)])

    def fit(self) -> None:
        """Run the step's remaining iterations."""
        try:
            self.train(self.first_iteration, get_max_iter(self.cfg))
        finally:  # break the reference cycles that would retain the workers, cache and model
            self.data_loader.close()
            self._hooks.clear()
            self.runner.graphs = None

    def state_dict(self) -> dict[str, Any]:
        """Return the `state` that resumes after the current iteration."""
        return {"iteration": self.iter + 1, "optimizer": self.optimizer.state_dict()}

    def run_step(self) -> None:
        start_time = time.perf_counter()
        with enable_tf32(self.uses_tf32), enable_compilation(self.uses_compile):
            keys, batches = next(self.data_loader)  # the feature cache may run the trunk here
            data_time = time.perf_counter() - start_time
            try:
                losses = self.runner.run_iteration(batches, (*self.seed, self.iter + 1))
            except FloatingPointError as error:
                names = ", ".join(self.step_dataset.get_image_name(k.image_index) for k in keys)
                raise FloatingPointError(f"{error} at iteration {self.iter}, on {names}") from None
        self.storage.put_scalars(**losses, total_loss=sum(losses.values()))
        self.storage.put_scalars(data_time=data_time, time=time.perf_counter() - start_time)

    def _load_batches(
        self, model: ContinualMask2Former, cache_directory: Path
    ) -> Generator[tuple[list[SampleKey], MicroBatches]]:
        """Yield this process's sample keys and micro-batches for each iteration."""
        cfg, rank, world_size = self.cfg, comm.get_rank(), comm.get_world_size()
        image_indices, num_micro_batches = self.step_dataset.image_indices, self.accumulation_steps
        batch_size, cache_cfg = cfg.SOLVER.IMS_PER_BATCH, cfg.CONT.CACHE
        num_workers = get_num_workers(cfg)
        # Token cache entries serve every step and seed, so their views must not depend on either.
        has_fixed_views = uses_token_cache(cfg, model)
        mapper_seed = None if has_fixed_views else self.seed
        mapper = TrainMapper(
            self.step_dataset, TrainAugmentation(cfg), mapper_seed, cfg.INPUT.KEEP_EMPTY_TARGETS
        )
        # Padding to the step's maximum gives every batch the same shapes.
        has_static_shapes = self.uses_compile or self.runner.graphs is not None
        min_targets = int(self.step_dataset.segment_counts.max()) if has_static_shapes else 1
        sample_batches = partial(
            sample_train_batches, seed=self.seed, start_iter=self.first_iteration
        )
        if cache_cfg.VIEWS and model.trunk_is_frozen:
            # Each process has a disjoint set of images, or every cache would hold all views.
            local_indices = np.array_split(image_indices, world_size)[rank % len(image_indices)]
            cache = FeatureCache(
                model, mapper, cache_directory, cache_cfg.MEMORY_GB, cache_cfg.DISK_GB, min_targets
            )
            batches = sample_batches(
                local_indices, batch_size=batch_size // world_size, num_views=cache_cfg.VIEWS
            )
            yield from cache.load_batches(batches, num_micro_batches, num_workers)
        else:
            num_views = cache_cfg.VIEWS if has_fixed_views else 0
            if num_views:  # each worker has its own cache
                mapper.cache_bytes = cache_cfg.MEMORY_GB * 1e9 / max(1, num_workers)
            batches = sample_batches(image_indices, batch_size=batch_size, num_views=num_views)
            local_keys, loader_keys = tee(batch[rank::world_size] for batch in batches)
            collate = partial(
                collate_examples, num_micro_batches=num_micro_batches, min_targets=min_targets
            )
            loader = MappedDataLoader(mapper, loader_keys, num_workers, collate, self.device)
            yield from zip(local_keys, loader, strict=True)
