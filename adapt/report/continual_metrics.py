"""Metrics that summarize all steps of a run: forgetting, transfer and storage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from adapt.report.collect import RunResult

COLUMN_TITLES = {  # by CSV header
    "mean_over_steps": "step mean",
    "forgetting": "forgetting",
    "backward_transfer": "BWT",
    "all_percent_of_joint": "all % of joint",
    "new_percent_of_joint": "new % of joint",
    "kilobytes_per_class": "kB per class",
}
CAPTION = (
    "Metrics after the last step. Step mean is the mean over steps of {metric} on all classes. "
    "Forgetting is an old class's best earlier score minus its final one, and backward transfer "
    "(BWT) is its final score minus its first. kB per class is what is stored besides the trunk "
    "and the last decoder."
)


def compute_forgetting(result: RunResult, step: dict[str, Any]) -> float | None:
    """Return the mean decrease of the old classes' scores in `step`, each from its maximum."""
    return _compute_mean(max(scores[:-1]) - scores[-1] for scores in _list_histories(result, step))


def compute_continual_metrics(
    result: RunResult, joint_runs: Sequence[RunResult]
) -> list[float | None]:
    """Return the values of `COLUMN_TITLES`, with None for those that lack a result."""
    last_step = result.last_step
    has_all_steps = len(result.steps) == last_step["step"] + 1

    def get_percent_of_joint(group: str) -> float | None:
        joint_score = _compute_mean(run.last_step[run.metric][group] for run in joint_runs)
        score = last_step[result.metric][group]
        return 100 * score / joint_score if joint_score and score is not None else None

    history_metrics = [
        _compute_mean(step.get(result.metric, {}).get("all") for step in result.steps),
        compute_forgetting(result, last_step),
        _compute_mean(scores[-1] - scores[0] for scores in _list_histories(result, last_step)),
    ]
    stored_bytes = last_step.get("stored_bytes")
    return [
        *(value if has_all_steps else None for value in history_metrics),
        get_percent_of_joint("all"),
        get_percent_of_joint("new"),
        None if stored_bytes is None else stored_bytes / 1000 / len(result.class_ids),
    ]


def _list_histories(result: RunResult, step: dict[str, Any]) -> list[list[float]]:
    """Return the scores up to `step` of each class that an earlier step scored."""
    histories = defaultdict(list)
    for previous_step in (entry for entry in result.steps if entry["step"] < step["step"]):
        for class_id, score in result.get_class_scores(previous_step).items():
            if score is not None:
                histories[class_id].append(score)
    scores = result.get_class_scores(step)
    return [[*history, scores[i] or 0] for i, history in histories.items() if i in scores]


def _compute_mean(values: Iterable[float | None]) -> float | None:
    samples = [value for value in values if value is not None]
    return fmean(samples) if samples else None
