"""`adapt convert`: create a base checkpoint from official or transformers Mask2Former weights."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from adapt.checkpoint.convert import read_external_model
from adapt.checkpoint.integrity import limit_parameters
from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.engine.build import build_model
from adapt.errors import InputError
from adapt.modeling.state_dict import load_state_dict_strict
from adapt.utils.output_files import check_replaceable


def convert_checkpoint(
    source: str,
    output_path: Path,
    categories_path: Path | None = None,
    task: str | None = None,
    test_size: Sequence[int] | None = None,
) -> CfgNode:
    """Write the model at `source` to `output_path` and return its config.

    See `read_external_model` for the other arguments.
    """
    replaceable_paths = [output_path] if _is_converted_checkpoint(output_path) else []
    check_replaceable([output_path], "convert", replaceable_paths)
    if output_path.suffix in (".pkl", ".safetensors"):
        raise InputError(
            f"{output_path} would be a PyTorch file; use the suffix .pth, not {output_path.suffix}"
        )
    cfg, weights = read_external_model(source, categories_path, task, test_size)
    with limit_parameters(weights, Path(source)):
        model = build_model(cfg)
    load_state_dict_strict(model, weights, source)
    save_checkpoint(output_path, cfg, model.state_dict(), sources={})
    return cfg


def _is_converted_checkpoint(path: Path) -> bool:
    """Return whether `path` is a checkpoint without `sources`, which only training records."""
    try:
        return not load_checkpoint(path).sources
    except InputError:
        return False
