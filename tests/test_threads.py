"""Tests of `map_in_threads`, and of the commands that use it."""

import os
import threading

import pytest

from adapt.run_directory import RunDirectory
from adapt.utils.threads import get_cpu_count, map_in_threads


@pytest.mark.parametrize("num_threads", [0, 1, 3])
def test_results_are_ordered_and_prefetch_is_bounded(num_threads):
    items = iter(range(50))
    results = map_in_threads(str, items, num_threads)
    assert [next(results) for _ in range(10)] == [str(index) for index in range(10)]
    assert next(items) == 9 + max(1, 2 * num_threads)


def test_cpu_count_follows_the_affinity_mask():
    cpus = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(cpus)])
        assert get_cpu_count() == 1
    finally:
        os.sched_setaffinity(0, cpus)


def test_calls_run_concurrently():
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(map_in_threads(lambda _: barrier.wait(), range(2), 2)) == [0, 1]


def test_exception_propagates_to_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda divisor: 1 / divisor, [1, 0, 2], 2))


def test_thread_count_does_not_change_predicted_files_or_scores(
    trained_run, synthetic_dataset, make_overrides, run_cli, tmp_path, monkeypatch
):
    def run_commands(num_threads):
        for module in ("inference.predict_files", "engine.step_evaluation"):
            monkeypatch.setattr(f"adapt.{module}.get_num_workers", lambda _: num_threads)
        output_directory = tmp_path / str(num_threads)
        checkpoint_path = trained_run.get_final_checkpoint_path(2)
        image_directory = synthetic_dataset[1].parent.parent / "val"
        run_cli("predict", checkpoint_path, image_directory, "--out", output_directory / "files")
        overrides = make_overrides(output_directory / "run", "MODEL.WEIGHTS", checkpoint_path)
        run_cli("train", "--config-file", "demo/step2.yaml", "--eval-only", *overrides)
        paths = sorted(p for p in output_directory.rglob("*") if p.suffix in (".png", ".jpg"))
        paths += sorted(output_directory.rglob("panoptic.json"))
        assert len(paths) > 3 * 7
        scores = RunDirectory(output_directory / "run").load_step_result(2)["per_class"]
        return scores, {path.relative_to(output_directory): path.read_bytes() for path in paths}

    assert run_commands(2) == run_commands(0)
