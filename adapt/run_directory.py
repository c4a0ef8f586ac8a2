"""The layout of a run's output directory, its owner file and `results.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from adapt.errors import InputError
from adapt.utils.file_io import read_bytes, write_json
from adapt.utils.output_files import check_replaceable

FORMAT_VERSION = 1
WEIGHTS_KEY = "weights"  # of the checkpoint's digest in a result's `sources`
# Contains "learn" or "train". Protocols, studies and the demo write "train".
OWNER_FILE = ".adapt-run"
_STEP_OUTPUT_GLOBS = "log.txt", "metrics.json", "inference*/**/*.*", "labels/**/*.*"


class _Step(msgspec.Struct):
    """The fields that readers of `results.json` rely on."""

    step: int
    classes_by_step: list[int]
    pq: dict[str, float | None]
    per_class: list[dict[str, Any]]
    config: dict[str, Any]
    sources: dict[str, str]
    trained_from: dict[str, str]
    finished: bool


class _Results(msgspec.Struct):
    method: str | None
    steps: list[_Step]


@dataclass(frozen=True)
class RunDirectory:
    root: Path

    def get_step_directory(self, step: int) -> Path:
        return self.root / f"step{step}"

    def get_final_checkpoint_path(self, step: int) -> Path:
        return self.get_step_directory(step) / "model_final.pth"

    def get_last_checkpoint_path(self, step: int) -> Path:
        return self.get_step_directory(step) / "model_last.pth"

    def get_training_state_path(self, step: int) -> Path:
        return self.get_step_directory(step) / "training_state.pth"

    def get_inference_directory(self, step: int) -> Path:
        return self.get_step_directory(step) / "inference"

    @property
    def results_path(self) -> Path:
        return self.root / "results.json"

    @property
    def invalid_files_path(self) -> Path:
        return self.root / ".adapt-invalid-files.json"

    def load_results(self) -> dict[str, Any]:
        """Return the validated contents of `results.json`, or empty results if it is absent."""
        path = self.results_path
        if not path.exists():
            return {"format_version": FORMAT_VERSION, "method": None, "steps": []}
        try:
            results: dict[str, Any] = json.loads(read_bytes(path))
            if (version := results["format_version"]) == FORMAT_VERSION:
                msgspec.convert(results, _Results)
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
            raise InputError(f"{path} is truncated, or is not an ADAPT results file") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format {version}; this release reads {FORMAT_VERSION}")
        return results

    def load_step_result(self, step: int) -> dict[str, Any] | None:
        return next(
            (entry for entry in self.load_results()["steps"] if entry["step"] == step), None
        )

    def save_step_result(self, entry: dict[str, Any]) -> None:
        """Insert `entry`, replacing any result of the same step."""
        other_entries = [
            other for other in self.load_results()["steps"] if other["step"] != entry["step"]
        ]
        self._write_results(sorted([*other_entries, entry], key=lambda step: step["step"]))

    def delete_results_from(self, step: int) -> None:
        """Delete the results of `step` and all later steps, which retraining `step` invalidates."""
        if self.results_path.exists():
            self._write_results(
                [entry for entry in self.load_results()["steps"] if entry["step"] < step]
            )

    def _write_results(self, steps: list[dict[str, Any]]) -> None:
        method = steps[-1]["config"]["CONT.METHOD"] if steps else None
        results = {"format_version": FORMAT_VERSION, "method": method, "steps": steps}
        write_json(self.results_path, results, indent=1)

    def check_owner(self, command: str) -> None:
        """Raise `InputError` if the directory has run files that `command` did not write."""
        # `load_results` also rejects a results.json that another program wrote.
        has_results = bool(self.load_results()["steps"])
        owner_path = self.root / OWNER_FILE
        if not owner_path.is_file() or read_bytes(owner_path) != command.encode():
            paths = [p for name in _STEP_OUTPUT_GLOBS for p in self.root.glob(f"step[0-9]*/{name}")]
            check_replaceable([self.results_path] * has_results + paths, command, written_paths=())
