"""Tests of the dependencies that commands import, each in a subprocess."""

import subprocess
import sys

from label_files import CHECKPOINT, write_random_image

from adapt import Predictor
from adapt.utils.image_io import read_id_map


def test_missing_detectron2_prints_one_line_error():
    program = (
        "import sys; sys.modules['detectron2'] = None; from adapt.cli import main; main(['demo'])"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith(
        "adapt: detectron2 is not installed; install it with `conda install"
    )
    assert process.stderr.count("\n") == 1


def test_report_does_not_import_torch(tmp_path):
    program = (
        "import sys; from adapt.cli import main; main(sys.argv[1:]); "
        "assert 'torch' not in sys.modules, 'adapt report imported torch'"
    )
    command = [sys.executable, "-c", program, "report", CHECKPOINT.parent, "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "report.html").is_file()


def test_predict_defers_unused_imports_and_matches_python_api(tmp_path):
    write_random_image(image_path := tmp_path / "image.png")
    program = """
import sys
from adapt.cli import main
main(sys.argv[1:])
assert not sys.modules.keys() & {"torch._dynamo", "sympy", "scipy.optimize", "wandb"}
"""
    args = "predict", CHECKPOINT, image_path, "--out", tmp_path / "out", "--threshold", "0"
    process = subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = Predictor(CHECKPOINT, threshold=0)(image_path).ids
    assert expected.any()
    assert (read_id_map(tmp_path / "out" / "panoptic" / "image.png") == expected).all()


def test_deferred_module_is_imported_on_attribute_access(tmp_path):
    (tmp_path / "wandb.py").write_text("version = 1")
    program = """
from adapt.utils.deferred_imports import defer_unused_imports
with defer_unused_imports():
    import wandb
    assert not hasattr(wandb, "__file__") and wandb.version == 1
    import wandb
    assert hasattr(wandb, "__file__")
"""
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}){program}"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
