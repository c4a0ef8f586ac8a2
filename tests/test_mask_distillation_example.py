"""Tests `examples/mask_distillation.py`, which registers a method from outside the package."""

import subprocess
import sys

from conftest import ROOT


def test_example_method_trains_with_additional_loss(trained_run, make_overrides, tmp_path):
    script_path = ROOT / "examples" / "mask_distillation.py"
    args = "protocol", "demo", "--base", trained_run.get_final_checkpoint_path(0)
    overrides = make_overrides(tmp_path, "CONT.METHOD", "maskdistillation", "CONT.DIST.MASK_KD", 2)
    subprocess.run([sys.executable, script_path, *args, *overrides], check=True)
    assert "loss_mask_kd" in (tmp_path / "step2" / "log.txt").read_text()
