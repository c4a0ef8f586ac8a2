"""One training iteration: forward and backward passes, clipping and the optimizer's update."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from adapt.continual import ContinualMask2Former, Lesson
from adapt.engine.feature_cache import CachedBatch
from adapt.engine.solver import set_capturable
from adapt.modeling.shares import MicroBatchContext, Normalizer, average_normalizers
from adapt.ops.gpu.cuda_graphs import GraphCache
from adapt.structures import QueryOutputs, TrainBatch

MicroBatches = Sequence[TrainBatch | CachedBatch]  # one for each accumulation step
StudentOutputs = list[tuple[Lesson, QueryOutputs]]  # the arguments of `Method.update_state`


class IterationRunner:
    """Runs iterations, each as one CUDA graph if there is one process and no accumulation."""

    def __init__(
        self,
        model: ContinualMask2Former,
        optimizer: torch.optim.Optimizer,
        accumulation_steps: int,
        max_gradient_norm: float,
    ) -> None:
        self.method, self.optimizer = model.method, optimizer
        self.max_gradient_norm = max_gradient_norm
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
        """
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
        losses = self._accumulate_gradients(seed, outputs, batches)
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


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
