"""Training under held-out images, which choose the weights, the duration and the thresholds."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from adapt.checkpoint.tensor_files import load_tensors, save_tensors
from adapt.config import replace_config_values
from adapt.continual import ContinualMask2Former
from adapt.data.dataset import PanopticDataset
from adapt.engine.best_weights import BestWeightsHook, Progress
from adapt.engine.head_scoring import HeadScorer
from adapt.errors import InputError
from adapt.run_directory import RunDirectory
from adapt.steps import read_steps, write_steps
from adapt.thresholds import replace_class_thresholds

TIMED_MAX_ITER = 10**9  # the time limit ends the training first
STATE_KEY = "best_weights"  # in the trainer's state


@dataclass
class HeldOutTraining:
    """The part of a step's training that `adapt learn` adds to that of a protocol.

    Attributes:
        dataset: The held-out images, cut into tiles if the head trains on tiles. It may be empty.
        minutes: If set, the step trains for this long in all, also after it has finished.
        stops_early: Whether training ends when the score levels off.
        selects_thresholds: Whether the held-out images choose the classes' thresholds.
    """

    dataset: PanopticDataset
    run: RunDirectory
    step: int
    minutes: float | None
    stops_early: bool
    selects_thresholds: bool
    thresholds: dict[str, float] = field(default_factory=dict, init=False)

    @property
    def state_path(self) -> Path:
        return self.run.get_training_state_path(self.step)

    def load_progress(self) -> Progress | None:
        """Return the progress of the finished step, or None if its state file was deleted."""
        if not self.state_path.exists():
            return None
        return Progress(**load_tensors(self.state_path)[STATE_KEY]["progress"])

    def load_extension_state(self) -> dict[str, Any] | None:
        """Return the trainer state from which the finished step continues, if `minutes` remain."""
        if self.minutes is None:
            return None
        if not self.state_path.exists():
            raise InputError(f"--minutes cannot extend the step: {self.state_path} is missing")
        state: dict[str, Any] = load_tensors(self.state_path)
        if Progress(**state[STATE_KEY]["progress"]).seconds >= 60 * self.minutes:
            return None
        if (next_directory := self.run.get_step_directory(self.step + 1)).exists():
            raise InputError(
                f"--minutes cannot extend step {self.step}: {next_directory} continues from it"
            )
        return state

    def save_state(self, trainer_state: dict[str, Any]) -> None:
        save_tensors(self.state_path, trainer_state)

    def plan_schedule(self, head_cfg: CfgNode) -> CfgNode:
        """Return the config of the trainer, in which `minutes` replace the iteration limit."""
        values = {} if self.minutes is None else {"SOLVER.MAX_ITER": TIMED_MAX_ITER}
        return replace_config_values(head_cfg, values)

    def build_hook(
        self,
        head_cfg: CfgNode,
        head: ContinualMask2Former,
        trainer_state: dict[str, Any] | None,
    ) -> BestWeightsHook:
        self.scorer = HeadScorer(head_cfg, self.dataset)
        self.hook = BestWeightsHook(
            [parameter for parameter in head.parameters() if parameter.requires_grad],
            partial(self.scorer.compute_mean_pq, head) if self.scorer.classes else None,
            self.minutes and 60 * self.minutes,
            self.stops_early,
            trainer_state and trainer_state.get(STATE_KEY),
        )
        return self.hook

    def finish_training(self, head: ContinualMask2Former, trainer_state: dict[str, Any]) -> None:
        """Save the state that extends the step, give `head` its best weights, and tune it."""
        self.save_state(trainer_state | {"iteration": self.hook.progress.iterations[-1]})
        self.hook.load_best_weights()
        head.eval()  # clears the caches of converted weights
        if self.selects_thresholds and self.scorer.classes:
            self.thresholds = self.scorer.select_thresholds(head)

    def store_thresholds(self, cfg: CfgNode) -> CfgNode:
        if not self.thresholds:
            return cfg
        *earlier_steps, step = read_steps(cfg)
        return write_steps(cfg, [*earlier_steps, replace_class_thresholds(step, self.thresholds)])
