"""`adapt learn --update`: the choice of the heads that predict each updated class."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from statistics import fmean
from typing import Any

from detectron2.config import CfgNode

from adapt.categories import Category
from adapt.checkpoint.serialization import Checkpoint
from adapt.data.dataset import PanopticDataset
from adapt.errors import InputError
from adapt.inference.scoring import PredictorEvaluator
from adapt.steps import TrainedClass, read_steps, write_steps

logger = logging.getLogger(__name__)
# Over the square root of a class's held-out segment count, it is about the standard error of a
# difference in PQ. A smaller gain is likely to be a loss on other images.
GAIN_MARGIN = 20.0
Scores = dict[int, float]  # PQ by category id


class Choice(Enum):
    """Which heads predict an updated class."""

    EARLIER = "the earlier head"
    BOTH = "both heads"
    NEW = "the new head"


class UpdateSelector:
    """Scores each `Choice` on held-out images, and returns the config of the best ones.

    No updated class then scores below the previous model, and neither does the mean of its classes.
    """

    def __init__(
        self,
        val_dataset: PanopticDataset,
        updated_classes: Sequence[Category],
        previous_results: Sequence[Mapping[str, Any]],
    ) -> None:
        self.val_dataset, self.previous_scores = val_dataset, _select_scores(previous_results)
        self.updated_ids = [category["id"] for category in updated_classes]
        self.margins = {
            row["id"]: GAIN_MARGIN / max(1, row["tp"] + row["fn"]) ** 0.5
            for row in previous_results
        }
        for category in updated_classes:
            if category["id"] not in self.previous_scores:
                raise InputError(
                    f"--update {category['name']}: no held-out image has that class, so the update "
                    "cannot be checked; label more images, or pass --val"
                )

    def __call__(self, checkpoint: Checkpoint) -> CfgNode:
        required_scores = {i: pq + self.margins[i] for i, pq in self.previous_scores.items()}
        scores_by_choice = {Choice.EARLIER: required_scores}
        for choice in (Choice.BOTH, Choice.NEW):
            logger.info("Scoring the update with %s", choice.value)
            cfg = apply_choices(checkpoint.cfg, dict.fromkeys(self.updated_ids, choice))
            scores_by_choice[choice] = self._compute_scores(checkpoint, cfg)
        choices = {
            category_id: max(Choice, key=lambda choice: scores_by_choice[choice][category_id])
            for category_id in self.updated_ids
        }
        cfg = apply_choices(checkpoint.cfg, choices)
        # Classes compete for pixels, so a combination of choices has scores of its own.
        choice, *other_choices = set(choices.values())
        if choice is Choice.EARLIER and not other_choices:
            return cfg
        scores = (
            self._compute_scores(checkpoint, cfg) if other_choices else scores_by_choice[choice]
        )
        changes = {i: scores[i] - previous for i, previous in self.previous_scores.items()}
        if min(fmean(changes.values()), *(changes[i] for i in self.updated_ids)) >= 0:
            return cfg
        return apply_choices(checkpoint.cfg, dict.fromkeys(self.updated_ids, Choice.EARLIER))

    def _compute_scores(self, checkpoint: Checkpoint, cfg: CfgNode) -> Scores:
        with tempfile.TemporaryDirectory() as directory:
            evaluator = PredictorEvaluator(cfg, self.val_dataset, Path(directory))
            results = evaluator(evaluator.build_model(replace(checkpoint, cfg=cfg)))
        return _select_scores(results["per_class"])


def apply_choices(cfg: CfgNode, choices: Mapping[int, Choice]) -> CfgNode:
    """Return `cfg` with `choices`, by category id, applied to its last step."""

    def apply_choice(trained: TrainedClass) -> TrainedClass:
        choice = choices.get(trained.category["id"])
        return replace(
            trained, is_removed=choice is Choice.EARLIER, is_replacement=choice is Choice.NEW
        )

    *earlier_steps, step = read_steps(cfg)
    step = replace(step, classes=tuple(map(apply_choice, step.classes)))
    return write_steps(cfg, [*earlier_steps, step])


def get_choice(cfg: CfgNode, category: Category) -> Choice:
    """Return the choice that the last step of `cfg` stores for the updated `category`."""
    for trained in read_steps(cfg)[-1].classes:
        if trained.category == category:
            return Choice.NEW if trained.is_replacement else Choice.BOTH
    return Choice.EARLIER


def _select_scores(per_class: Sequence[Mapping[str, Any]]) -> Scores:
    return {row["id"]: row["pq"] for row in per_class if row["pq"] is not None}
