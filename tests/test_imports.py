"""Tests of the dependencies that commands import, each in a subprocess."""

import subprocess
import sys

from label_files import CHECKPOINT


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
