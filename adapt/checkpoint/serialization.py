"""The checkpoint format: the weights, config and classes of a model."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.file_io import PathHandler, PathManager
from torch import Tensor

from adapt.checkpoint.integrity import validate_contents, verify_archive
from adapt.checkpoint.migration import FORMAT_VERSION, migrate_contents
from adapt.checkpoint.starter import (
    STARTER_DIRECTORY,
    download_backbone,
    find_starter_model,
    is_starter_model,
)
from adapt.checkpoint.tensor_files import compute_weights_digest, load_tensors, save_tensors
from adapt.config import get_config, select_config_values
from adapt.errors import InputError
from adapt.steps import read_steps
from adapt.utils.output_files import check_replaceable

STARTER_URI_PREFIX = "adapt://"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    cfg: CfgNode  # as trained, with each step in MODEL.CLASSES and MODEL.STEPS
    weights: dict[str, Tensor]
    digest: str  # of the weights in the file
    sources: dict[str, str]  # digests of the data and of the step's initial weights
    trainer: dict[str, Any] | None  # iteration and optimizer, while the step is unfinished


def save_checkpoint(
    path: Path,
    cfg: CfgNode,
    weights: Mapping[str, Tensor],
    sources: Mapping[str, str],
    trainer: dict[str, Any] | None = None,
) -> None:
    """Write a checkpoint atomically. It has the teacher only with a `trainer` state to resume."""
    weights = {k: t.cpu() for k, t in weights.items() if trainer or not k.startswith("teacher")}
    config = select_config_values(cfg)
    contents = {
        "format_version": FORMAT_VERSION,
        "classes": config.pop("MODEL.CLASSES"),
        "config": config,
        "model": weights,
        "digest": compute_weights_digest(weights),
        "sources": dict(sources),
        "trainer": trainer,
    }
    save_tensors(path, contents)


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Load and verify a starter model or a checkpoint of any version, or raise `InputError`."""
    path = find_starter_model(Path(path)) or Path(path)
    verify_archive(path)
    contents = load_tensors(path)
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise InputError(f"{path} is not an ADAPT checkpoint; `adapt convert` reads Mask2Former's")
    if (version := contents["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format {version}; this release reads 1 to {FORMAT_VERSION}")
    validate_contents(path, contents)
    if is_starter_model(path):  # no other file may cause a download
        contents["model"] |= download_backbone(contents)
    if compute_weights_digest(contents["model"]) != contents["digest"]:
        raise InputError(f"{path} is corrupt or was edited: its weights do not match its digest")
    contents = migrate_contents(contents)
    cfg = get_config(contents["config"] | {"MODEL.CLASSES": contents["classes"]}, path)
    read_steps(cfg, path)  # validates the records
    try:
        return Checkpoint(
            path, cfg, *(contents[k] for k in ("model", "digest", "sources", "trainer"))
        )
    except KeyError as error:
        raise InputError(f"{path} is not a complete ADAPT checkpoint: it lacks {error}") from None


def check_output_path(path: Path, command: str, sources: Mapping[str, str]) -> None:
    """Raise `InputError` unless `command`, whose checkpoints have `sources`, may write `path`."""
    is_own_output = False
    if path.is_file():
        with suppress(InputError):
            is_own_output = load_checkpoint(path).sources == sources
    check_replaceable([path], command, [path] if is_own_output else [])
    if path.suffix in (".pkl", ".safetensors"):
        raise InputError(f"{path} would be a PyTorch file; use the suffix .pth, not {path.suffix}")


def get_weights_uri(checkpoint: Checkpoint) -> str:
    """Return the MODEL.WEIGHTS from which Detectron2's checkpointer loads all of `checkpoint`."""
    path = checkpoint.path
    return STARTER_URI_PREFIX + path.stem if is_starter_model(path) else str(path)


class _StarterHandler(PathHandler):
    """Resolves a starter model's URI to a temporary checkpoint that includes the backbone."""

    def _get_supported_prefixes(self) -> list[str]:
        return [STARTER_URI_PREFIX]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        name = path.removeprefix(STARTER_URI_PREFIX)
        checkpoint = load_checkpoint(STARTER_DIRECTORY / f"{name}.pth")
        self.directory = tempfile.TemporaryDirectory()  # deleted on exit, or by the next call
        local_path = Path(self.directory.name, checkpoint.path.name)
        save_checkpoint(local_path, checkpoint.cfg, checkpoint.weights, checkpoint.sources)
        return str(local_path)


PathManager.set_logging(False)  # iopath's telemetry logger prints a traceback
PathManager.register_handler(_StarterHandler())
