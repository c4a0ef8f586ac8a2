"""Tests that a run is reproducible, and that its steps are reused only if they match."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOT
from PIL import Image

from adapt.checkpoint.serialization import load_checkpoint
from adapt.engine.trainer import Trainer
from adapt.run_directory import RunDirectory


def build_train_command(step):
    return "train", "--config-file", f"demo/step{step}.yaml"


def load_weight_digests(root):
    return [
        load_checkpoint(RunDirectory(root).get_final_checkpoint_path(step)).digest
        for step in range(3)
    ]


@pytest.fixture(scope="module")
def short_run(make_overrides, tmp_path_factory):
    """The output directory of a `demo` run by tools/run_protocol.sh, in a subprocess."""
    output_directory = tmp_path_factory.mktemp("short")
    script_command = [ROOT / "tools" / "run_protocol.sh", ROOT / "configs" / "demo"]
    process = subprocess.run(
        [*script_command, *make_overrides(output_directory)],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "base PQ" in process.stdout
    assert "Traceback" not in process.stderr
    return output_directory


@pytest.fixture
def finished_run(short_run, tmp_path):
    """A copy of `short_run` that a test may modify."""
    return shutil.copytree(short_run, tmp_path / "run")


def test_same_seed_gives_same_weights(short_run, make_overrides, run_cli, tmp_path):
    run_cli("protocol", "demo", *make_overrides(tmp_path / "same", "TEST.EVAL_PERIOD", 2))
    assert load_weight_digests(tmp_path / "same") == load_weight_digests(short_run)
    run_cli(*build_train_command(0), *make_overrides(tmp_path / "other", "SEED", 1))
    assert (
        load_checkpoint(RunDirectory(tmp_path / "other").get_final_checkpoint_path(0)).digest
        != load_weight_digests(short_run)[0]
    )


def test_finished_steps_are_skipped(finished_run, make_overrides, run_cli):
    paths = [*finished_run.glob("*/model_final.pth"), finished_run / "results.json"]
    expected_mtimes = [path.stat().st_mtime_ns for path in paths]
    assert "base PQ" in run_cli("protocol", "demo", *make_overrides(finished_run))
    assert [path.stat().st_mtime_ns for path in paths] == expected_mtimes


def test_inference_config_change_reevaluates_without_training(
    finished_run, make_overrides, run_cli
):
    expected_digests = load_weight_digests(finished_run)
    run_cli("protocol", "demo", *make_overrides(finished_run, "CONT.FUSION", "plf"))
    assert load_weight_digests(finished_run) == expected_digests
    assert RunDirectory(finished_run).load_step_result(2)["config"]["CONT.FUSION"] == "plf"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ("CONT.ORDER", "[2, 1, 3, 4, 5, 6, 7, 8]"),
            "learned 'sky' .* where CONT.ORDER has 'grass'",
        ),
        (("CONT.MODE", "disjoint"), "CONT.MODE 'overlap', not 'disjoint'"),
        (("CONT.METHOD", "finetune"), "step1.*CONT.METHOD 'adapt', not 'finetune'"),
        (("SOLVER.BASE_LR", "0.1"), "SOLVER.BASE_LR 0.004, not 0.1"),
        (("CONT.BASE_CLS", "5"), r"\[6\] classes by step, not \[5\]"),
    ],
)
def test_config_mismatch_error_names_changed_key(
    finished_run, make_overrides, run_cli, overrides, message
):
    with pytest.raises(SystemExit, match=message):
        run_cli("protocol", "demo", *make_overrides(finished_run, *overrides))


def test_steps_trained_from_other_weights_or_labels_are_rejected(
    finished_run, trained_run, make_overrides, synthetic_dataset, run_cli
):
    with pytest.raises(SystemExit, match="trained from other labels"):
        run_cli(
            "protocol",
            "demo",
            *make_overrides(finished_run, "DATASETS.TRAIN", synthetic_dataset[1]),
        )
    base_args = "--base", trained_run.get_final_checkpoint_path(0)
    with pytest.raises(SystemExit, match=r"weight digest of .* differs"):
        run_cli("protocol", "demo", *base_args, *make_overrides(finished_run))
    shutil.rmtree(finished_run / "step0")
    with pytest.raises(SystemExit, match=r"step1.* trained from other starting weights"):
        run_cli("protocol", "demo", *base_args, *make_overrides(finished_run))


def test_incompatible_base_checkpoint_is_rejected(trained_run, make_overrides, run_cli, tmp_path):
    base_args = "--base", trained_run.get_final_checkpoint_path(0)
    for overrides, message in [
        (("CONT.ORDER", "[8, 2, 3, 4, 5, 6, 7, 1]"), "learned 'sky'"),
        (("MODEL.MASK_FORMER.NHEADS", 2), "NHEADS 4, not 2"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_cli("protocol", "demo", *base_args, *make_overrides(tmp_path, *overrides))


def test_final_checkpoint_is_not_overwritten(finished_run, make_overrides, run_cli):
    with pytest.raises(SystemExit, match=r"model_final.pth exists; pass --resume"):
        run_cli(*build_train_command(1), *make_overrides(finished_run))


def test_eval_only_accepts_only_weights_of_same_step(
    finished_run, trained_run, make_overrides, run_cli
):
    run = RunDirectory(finished_run)
    run.results_path.unlink()
    shutil.rmtree(run.get_inference_directory(2))
    script_command = [
        sys.executable,
        ROOT / "tools" / "train_net.py",
        *build_train_command(2)[1:],
        "--eval-only",
    ]
    subprocess.run(
        [*script_command, *make_overrides(finished_run)], check=True, capture_output=True
    )
    assert run.load_step_result(2)["sources"]["weights"] == load_weight_digests(finished_run)[2]
    assert (run.get_inference_directory(2) / "panoptic" / "val_0000.png").is_file()
    with pytest.raises(SystemExit, match="not the model of step 2"):
        run_cli(
            *build_train_command(2),
            "--eval-only",
            *make_overrides(finished_run, "MODEL.WEIGHTS", run.get_final_checkpoint_path(1)),
        )
    with pytest.raises(SystemExit, match=r"weight digest of .* differs"):
        run_cli(
            *build_train_command(2),
            "--eval-only",
            *make_overrides(
                finished_run, "MODEL.WEIGHTS", trained_run.get_final_checkpoint_path(2)
            ),
        )
    run.get_final_checkpoint_path(2).unlink()
    with pytest.raises(SystemExit, match=r"step2/model_final.pth is missing"):
        run_cli(*build_train_command(2), "--eval-only", *make_overrides(finished_run))


def test_interrupted_step_resumes_to_same_weights(
    finished_run, make_overrides, run_cli, monkeypatch
):
    expected, run_step = load_weight_digests(finished_run), Trainer.run_step
    shutil.rmtree(finished_run / "step2")

    def exit_at_iteration_3(trainer):
        if trainer.iter == 3:
            raise SystemExit("interrupted")
        run_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="interrupted"):
        patch.setattr(Trainer, "run_step", exit_at_iteration_3)
        run_cli(
            *build_train_command(2), *make_overrides(finished_run, "SOLVER.CHECKPOINT_PERIOD", 2)
        )
    with pytest.raises(SystemExit, match="BASE_LR"):
        run_cli(
            *build_train_command(2),
            "--resume",
            *make_overrides(finished_run, "SOLVER.BASE_LR", 0.1),
        )
    run_cli(*build_train_command(2), "--resume", *make_overrides(finished_run))
    assert "resuming after 2" in (finished_run / "step2" / "log.txt").read_text()
    assert load_weight_digests(finished_run) == expected
    assert not RunDirectory(finished_run).get_last_checkpoint_path(2).exists()


def test_changed_images_with_same_labels_are_rejected(
    finished_run, synthetic_dataset, make_overrides, run_cli, tmp_path
):
    image_directory = shutil.copytree(
        synthetic_dataset[0].parent.parent / "train", tmp_path / "moved"
    )
    run_cli(
        "protocol", "demo", *make_overrides(finished_run, "DATASETS.TRAIN_IMAGES", image_directory)
    )
    Image.new("RGB", (64, 64)).save(image_directory / "train_0003.png")
    with pytest.raises(SystemExit, match="trained from other labels or images"):
        run_cli(
            "protocol",
            "demo",
            *make_overrides(finished_run, "DATASETS.TRAIN_IMAGES", image_directory),
        )
    (image_directory / "train_0003.png").unlink()
    with pytest.raises(SystemExit, match=r"train_0003.png, which is missing"):
        run_cli(
            "protocol",
            "demo",
            *make_overrides(finished_run, "DATASETS.TRAIN_IMAGES", image_directory),
        )


def test_retraining_step_deletes_later_results(finished_run, make_overrides, run_cli):
    run = RunDirectory(finished_run)
    shutil.rmtree(run.get_step_directory(1))
    run_cli(*build_train_command(1), *make_overrides(finished_run))
    assert [entry["step"] for entry in run.load_results()["steps"]] == [0, 1]
    assert (run.get_inference_directory(1) / "panoptic.json").is_file()
