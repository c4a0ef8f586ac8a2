"""Handling of stop signals: finish the iteration, save a checkpoint, then exit."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.engine import HookBase
from detectron2.utils import comm

logger = logging.getLogger(__name__)
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1  # SLURM warns with SIGUSR1


@contextmanager
def install_signal_handler(
    handler: Callable[[int], None], *signals: signal.Signals
) -> Iterator[None]:
    """Install `handler` for `signals` within the block. This is a no-op outside the main thread."""
    handled_signals = signals if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda n, _: handler(n))
        for signal_number in handled_signals
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


class PreemptionHook(HookBase):
    """Saves a checkpoint and exits all ranks at the same iteration if any receives a signal."""

    def __init__(self, save_checkpoint: Callable[[], None]) -> None:
        self.save_checkpoint, self.received_signal = save_checkpoint, 0

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        with install_signal_handler(self._record_signal, *STOP_SIGNALS):
            yield
        if self.received_signal:  # arrived in the last iteration, whose checkpoint is already saved
            sys.exit(128 + self.received_signal)

    def _record_signal(self, signal_number: int) -> None:
        self.received_signal = signal_number

    def after_step(self) -> None:
        signal_number = torch.tensor(self.received_signal)
        if dist.is_initialized():
            dist.all_reduce(signal_number, dist.ReduceOp.MAX)
        iteration_count = self.trainer.iter + 1
        if signal_number and iteration_count < self.trainer.max_iter:
            if comm.is_main_process():
                self.save_checkpoint()
                logger.warning(
                    "Stopped after iteration %d; saved a checkpoint for resuming", iteration_count
                )
            comm.synchronize()
            sys.exit(128 + int(signal_number))
