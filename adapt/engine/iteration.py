"""One training iteration: forward and backward passes, clipping and the optimizer's update."""

import gc
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from adapt.continual import ContinualMask2Former, Lesson
from adapt.engine.feature_cache import CachedBatch
from adapt.engine.solver import set_capturable
from adapt.modeling.shares import MicroBatchContext, Normalizer, average_normalizers
from adapt.ops.gpu.cuda_graphs import GraphCache
from adapt.structures import QueryOutputs, TrainBatch

logger = logging.getLogger(__name__)

MicroBatches = Sequence[TrainBatch | CachedBatch]  # one for each accumulation step
StudentOutputs = list[tuple[Lesson, QueryOutputs]]  # the arguments of `Method.update_state`


class _GradientMemoryError(torch.OutOfMemoryError):
    """Memory ran out in a forward or backward pass, so no weight has changed."""


class IterationRunner:
    """Runs iterations, each as one CUDA graph if there is one process and no accumulation.

    Attributes:
        accumulation_steps: The number of micro-batches. It increases when GPU memory runs out.
    """

    def __init__(
        self,
        model: ContinualMask2Former,
        optimizer: torch.optim.Optimizer,
        accumulation_steps: int,
        max_gradient_norm: float,
    ) -> None:
        self.method, self.optimizer = model.method, optimizer
        self.accumulation_steps, self.max_gradient_norm = accumulation_steps, max_gradient_norm
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.point_generator = torch.Generator(model.device)
        self.model: nn.Module = model
        self.graphs: GraphCache | None = None
        if dist.is_initialized():
            self.model = DistributedDataParallel(model, broadcast_buffers=False)
        elif accumulation_steps == 1 and model.can_capture_training():
            self.graphs = GraphCache(model.device, self.point_generator)
        set_capturable(optimizer, self.graphs is not None)

    def run_iteration(self, batches: MicroBatches, seed: Sequence[int]) -> dict[str, float]:
        """Update the weights, and return this process's losses.

        Raises:
            FloatingPointError: A loss or the gradient is not finite. No weight has changed.
            torch.OutOfMemoryError: Memory ran out, and the batch cannot be split further.
        """
        while True:
            batches = split_micro_batches(batches, self.accumulation_steps)
            with suppress(_GradientMemoryError):
                return self._attempt_iteration(batches, seed)
            self._increase_accumulation(len(batches[0].targets.num_targets))
            gc.collect()  # reference cycles in the traceback retain the failed pass's tensors

    def _increase_accumulation(self, micro_batch_size: int) -> None:
        if micro_batch_size == 1:
            raise torch.OutOfMemoryError(
                "CUDA out of memory in training on one image at a time; "
                "lower INPUT.IMAGE_SIZE, or use a GPU with more free memory"
            )
        # Loss normalizers are means over micro-batches, so these must have equal sizes.
        factor = next(n for n in range(2, micro_batch_size + 1) if not micro_batch_size % n)
        self.accumulation_steps *= factor
        if isinstance(self.model, DistributedDataParallel):
            # The other processes are waiting in a collective operation of the failed pass.
            raise torch.OutOfMemoryError(
                "CUDA out of memory in distributed training; resume with SOLVER.ACCUMULATE "
                f"{self.accumulation_steps}, which gives the same gradient"
            )
        self.graphs = None
        logger.warning(
            "CUDA out of memory on %d images at a time; repeating the iteration and continuing "
            "with SOLVER.ACCUMULATE %d",
            *(micro_batch_size, self.accumulation_steps),
        )

    def _attempt_iteration(self, batches: MicroBatches, seed: Sequence[int]) -> dict[str, float]:
        outputs: StudentOutputs | None = [] if self.method.has_state_update else None
        if self.graphs is None:
            tensors = self._update_weights(seed, outputs, batches)
        else:
            self._seed_generators(seed, 0)  # a replay reads their state when it starts
            tensors = self.graphs.run(partial(self._update_weights, None, None), batches)
        scalars = dict(zip(tensors, torch.stack([*tensors.values()]).tolist(), strict=True))
        if scalars.pop("is_non_finite"):
            raise FloatingPointError("the loss or its gradient is not finite")
        with torch.no_grad():
            for lesson, student in outputs or ():
                self.method.update_state(lesson, student)
        return scalars

    def _update_weights(
        self, seed: Sequence[int] | None, outputs: StudentOutputs | None, batches: MicroBatches
    ) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        try:
            losses = self._accumulate_gradients(seed, outputs, batches)
        except torch.OutOfMemoryError as error:
            raise _GradientMemoryError from error
        norm = nn.utils.clip_grad_norm_(self.parameters, self.max_gradient_norm, foreach=True)
        is_non_finite = (~torch.stack([*losses.values(), norm]).isfinite().all()).float()
        # The fused optimizer skips its update on this flag, with no read on the host.
        self.optimizer.found_inf = is_non_finite  # type: ignore[attr-defined]
        self.optimizer.step()
        return losses | {"is_non_finite": is_non_finite}

    def _accumulate_gradients(
        self, seed: Sequence[int] | None, outputs: StudentOutputs | None, batches: MicroBatches
    ) -> dict[str, Tensor]:
        run_forward, num_micro_batches = partial(self._run_forward, seed, batches), len(batches)
        normalizers = None
        if num_micro_batches > 1:
            # Loss normalizers depend on all micro-batches, so compute them in a first pass.
            with torch.no_grad():
                normalizers = average_normalizers(
                    [run_forward(i)[1] for i in range(num_micro_batches)]
                )
        mean_losses: dict[str, Any] = defaultdict(float)
        for index in range(num_micro_batches):
            model, is_last = self.model, index + 1 == num_micro_batches
            defers_sync = isinstance(model, DistributedDataParallel) and not is_last
            with model.no_sync() if defers_sync else nullcontext():  # type: ignore[operator]
                losses, _ = run_forward(index, normalizers, outputs)
                (torch.stack([*losses.values()]).sum() / num_micro_batches).backward()
            for name, loss in losses.items():
                mean_losses[name] += loss.detach() / num_micro_batches
        return dict(mean_losses)

    def _run_forward(
        self,
        seed: Sequence[int] | None,
        batches: MicroBatches,
        batch_index: int,
        normalizers: list[Normalizer] | None = None,
        outputs: StudentOutputs | None = None,
    ) -> tuple[dict[str, Tensor], MicroBatchContext]:
        """Run `batches[batch_index]`. `seed` is None if the generators are already seeded."""
        batch, world_size = batches[batch_index], comm.get_world_size()
        global_index = comm.get_rank() + batch_index * world_size
        if seed is not None:
            self._seed_generators(seed, global_index)
        num_micro_batches = len(batches) * world_size
        context = MicroBatchContext(
            global_index, num_micro_batches, self.point_generator, normalizers
        )
        with context.activate():
            inputs = batch.to_lesson() if isinstance(batch, CachedBatch) else batch
            return self.model(inputs, outputs=outputs), context

    def _seed_generators(self, seed: Sequence[int], micro_batch_index: int) -> None:
        torch.manual_seed(derive_seed(*seed, micro_batch_index + 1))  # for stochastic depth
        self.point_generator.manual_seed(derive_seed(*seed))


def split_micro_batches(batches: MicroBatches, count: int) -> MicroBatches:
    """Return `count` micro-batches, a multiple of `len(batches)`, of the same images.

    In the input and in the result, micro-batch i of n has the images `batch[i::n]`.
    """
    if count == len(batches):
        return batches

    def select_rows(batch: TrainBatch | CachedBatch, start: int) -> Any:
        return tree_map_only(Tensor, lambda t: t[start::factor].contiguous(), batch)

    factor = count // len(batches)
    return [select_rows(batch, start) for start in range(factor) for batch in batches]


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
