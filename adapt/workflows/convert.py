"""`adapt convert`: create a base checkpoint from official or transformers Mask2Former weights."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from adapt.checkpoint.convert import read_external_model
from adapt.checkpoint.integrity import limit_parameters
from adapt.checkpoint.serialization import check_output_path, save_checkpoint
from adapt.engine.build import build_model
from adapt.modeling.state_dict import load_state_dict_strict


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
    check_output_path(output_path, "convert", sources={})
    cfg, weights = read_external_model(source, categories_path, task, test_size)
    with limit_parameters(weights, Path(source)):
        model = build_model(cfg)
    load_state_dict_strict(model, weights, source)
    save_checkpoint(output_path, cfg, model.state_dict(), sources={})
    return cfg
