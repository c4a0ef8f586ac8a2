"""Tests of `adapt demo`."""

from PIL import Image

from adapt.run_directory import RunDirectory
from adapt.workflows import demo


def test_demo_trains_both_methods_and_writes_comparison_image(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "NUM_TRAIN_IMAGES", 12)
    monkeypatch.setattr(demo, "NUM_VAL_IMAGES", 3)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()  # must not shadow the built-in `demo` protocol
    stdout = run_cli("demo", "--out", tmp_path, "SOLVER.MAX_ITER", 2)
    assert stdout.count("finetune") == 3
    assert Image.open(stdout.split("Image: ")[1].strip()).height > 800
    for method in ("adapt", "finetune"):
        assert RunDirectory(tmp_path / method).load_results()["method"] == method
