"""`adapt learn --update`, which trains on further labels of an existing class."""

import pytest
import torch

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.continual.statistics import ClassStatistics
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import build_inference_input
from adapt.data.synthetic import write_synthetic_dataset


def test_updated_statistics_equal_joint_statistics():
    descriptors, labels = torch.randn(40, 6), torch.arange(40) % 2
    empty = ClassStatistics(0, [6])
    expected = empty.add_classes(range(2), descriptors, labels)
    actual = empty.add_classes(range(2), descriptors[:15], labels[:15])
    actual = actual.add_classes(range(2, 2), descriptors[15:], labels[15:])
    for name in ("counts", "means", "scatter", "discriminant_weight"):
        torch.testing.assert_close(
            getattr(actual, name), getattr(expected, name), atol=1e-4, rtol=1e-4
        )


def test_update_trains_base_and_added_classes(trained_run, run_cli, tmp_path):
    labels_path = write_synthetic_dataset(tmp_path / "data", "more", 60, 64, seed=5)
    args = "--data", labels_path, "--out", tmp_path / "run"
    # The first step adds the two remaining classes beside the update.
    run_cli(
        "learn",
        trained_run.get_final_checkpoint_path(0),
        *args,
        "--update",
        "Ball",
        "SOLVER.MAX_ITER",
        1,
    )
    first_path = tmp_path / "run" / "step1" / "model_final.pth"
    with pytest.raises(SystemExit, match=r"no new class to learn.*--update NAME"):
        run_cli("learn", first_path, *args)
    schedule = "SOLVER.MAX_ITER", 150, "SOLVER.BASE_LR", 0.002
    stdout = run_cli("learn", first_path, *args, "--update", "house", "--update", "star", *schedule)
    rows = {line.split()[0]: line.split()[1:] for line in stdout.splitlines() if line}
    assert float(rows["star"][1]) > float(rows["star"][0]) + 5
    assert float(rows["sky"][1]) > float(rows["sky"][0]) - 5
    checkpoint = load_checkpoint(tmp_path / "run" / "step2" / "model_final.pth")
    assert (checkpoint.cfg.CONT.UPDATE, checkpoint.cfg.MODEL.UPDATED_CLASSES) == ([3, 6], [3, 5, 6])
    model = Predictor(checkpoint.path).model
    images = [load_panoptic_dataset(labels_path).read_sample(index)[0] for index in range(8)]
    inputs = [build_inference_input(image, 64, 64) for image in images]
    probabilities, *_ = model.run_network(model.preprocess_image(inputs))
    student_scores = probabilities[:, 24:].amax((0, 1))  # after the base decoder's queries
    assert student_scores[3] > 0.5 and student_scores[4] == 0  # house is updated, and tree is not


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--update", "bus"], "no such class"),
        (["--update", "sky", "CONT.METHOD", "adapt"], "adapt_plus"),
    ],
)
def test_invalid_update_is_rejected(
    args, message, trained_run, synthetic_dataset, run_cli, tmp_path
):
    with pytest.raises(SystemExit, match=message):
        run_cli(
            "learn",
            trained_run.get_final_checkpoint_path(0),
            "--data",
            synthetic_dataset[0],
            "--out",
            tmp_path,
            *args,
        )
