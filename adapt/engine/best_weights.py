"""A hook that averages the weights, keeps the average that scores best, and ends the training.

Under a constant learning rate, the average gains what a decaying rate would. It does so at every
iteration, so training can stop at any of them, and continue later.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor

AVERAGE_POWER = 8  # iteration i has the weight i ** AVERAGE_POWER in the average
MIN_SCORING_PERIOD, SCORING_PERIOD_FRACTION = 50, 0.1  # of the iterations so far
# The score has levelled off if the second half of the iterations added less than this PQ.
MIN_GAIN, MIN_PLATEAU_ITERATIONS = 0.5, 600
MIN_PLATEAU_PQ = 5.0  # small objects score about 0 for a long time before they are learned


class StopTraining(BaseException):
    """Leaves Detectron2's training loop, which would log an `Exception` as a failure."""


@dataclass
class Progress:
    """What a run has done. The lists have one entry for each time that it was scored."""

    seconds: float = 0.0
    iterations: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # held-out PQ; empty without such images
    losses: list[float] = field(default_factory=list)

    @property
    def best_index(self) -> int:
        """The index of the last entry that has the highest score."""
        indices = reversed(range(len(self.scores)))
        return max(indices, key=self.scores.__getitem__, default=len(self.iterations) - 1)

    @property
    def has_levelled_off(self) -> bool:
        if not self.scores or self.iterations[-1] < MIN_PLATEAU_ITERATIONS:
            return False
        pairs = zip(self.iterations, self.scores, strict=True)
        earlier_pq = max((pq for i, pq in pairs if 2 * i <= self.iterations[-1]), default=0.0)
        return earlier_pq >= MIN_PLATEAU_PQ and max(self.scores) < earlier_pq + MIN_GAIN


class BestWeightsHook(HookBase):
    """Tracks `parameters`. `compute_score` scores their present values, if there are images.

    Training ends after `max_seconds` if that is set, and otherwise at the trainer's last iteration
    or, with `stops_early`, when the score levels off.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        compute_score: Callable[[], float] | None,
        max_seconds: float | None,
        stops_early: bool,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.parameters = [parameter.detach() for parameter in parameters]
        self.compute_score, self.max_seconds = compute_score, max_seconds
        self.stops_early = stops_early and max_seconds is None
        self.average, self.best = ([p.clone() for p in self.parameters] for _ in range(2))
        self.progress = Progress()
        if state:
            self.progress = Progress(**state["progress"])
            for name in ("parameters", "average", "best"):
                _copy_tensors(getattr(self, name), state[name])

    def state_dict(self) -> dict[str, Any]:
        tensors = {"parameters": self.parameters, "average": self.average, "best": self.best}
        return tensors | {"progress": asdict(self.progress)}

    def load_best_weights(self) -> None:
        _copy_tensors(self.parameters, self.best)

    def before_train(self) -> None:
        self.start_time = time.perf_counter() - self.progress.seconds

    def after_step(self) -> None:
        progress, iteration_count = self.progress, self.trainer.iter + 1
        weight = (AVERAGE_POWER + 1) / (iteration_count + AVERAGE_POWER)
        torch._foreach_lerp_(self.average, self.parameters, weight)
        progress.seconds = time.perf_counter() - self.start_time
        is_last = iteration_count == self.trainer.max_iter
        is_timeout = self.max_seconds is not None and progress.seconds >= self.max_seconds
        previous_count = progress.iterations[-1] if progress.iterations else 0
        period = max(MIN_SCORING_PERIOD, SCORING_PERIOD_FRACTION * previous_count)
        if is_last or is_timeout or iteration_count >= previous_count + period:
            self._score_average(iteration_count)
            if is_timeout or (self.stops_early and progress.has_levelled_off):
                raise StopTraining

    def _score_average(self, iteration_count: int) -> None:
        progress, storage = self.progress, self.trainer.storage
        if self.compute_score:
            with self._use_average():
                progress.scores.append(self.compute_score())
            storage.put_scalar("pq/held_out", progress.scores[-1], smoothing_hint=False)
        progress.iterations.append(iteration_count)
        progress.losses.append(float(storage.history("total_loss").avg(MIN_SCORING_PERIOD)))
        if progress.best_index == len(progress.iterations) - 1:
            _copy_tensors(self.best, self.average)

    @contextmanager
    def _use_average(self) -> Iterator[None]:
        current = [parameter.clone() for parameter in self.parameters]
        _copy_tensors(self.parameters, self.average)
        try:
            yield
        finally:
            _copy_tensors(self.parameters, current)


def _copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
