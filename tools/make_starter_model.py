"""Write a checkpoint with a frozen ViT as a starter model, which omits the ViT's weights.

python tools/make_starter_model.py output/voc/joint/step0/model_final.pth voc
"""

import sys
from pathlib import Path

import torch

from adapt.checkpoint.serialization import load_checkpoint
from adapt.checkpoint.starter import BACKBONE_PREFIX, STARTER_DIRECTORY
from adapt.checkpoint.tensor_files import compute_weights_digest, load_tensors
from adapt.config_keys import Scope, get_default_values, get_scope

STARTER_VALUES = {
    "MODEL.MASK_FORMER.TEST.SEMANTIC_ON": False,  # VOC's protocols score mIoU
    "CONT.ITERS_PER_CLASS": 600,  # a class from another domain needs more than one of VOC's
}


def write_starter_model(checkpoint_path: Path, name: str) -> Path:
    contents = load_tensors(checkpoint_path)
    weights = contents["model"]
    backbone = {key: weights.pop(key) for key in list(weights) if key.startswith(BACKBONE_PREFIX)}
    contents["backbone_digest"] = compute_weights_digest(backbone)
    scope, defaults = Scope.RUNTIME | Scope.DEVICE, get_default_values().items()
    contents["config"] |= {key: value for key, value in defaults if get_scope(key) in scope}
    contents["config"] |= STARTER_VALUES
    output_path = STARTER_DIRECTORY / f"{name}.pth"
    torch.save(contents, output_path)
    load_checkpoint(name)  # verifies that the hub has the same backbone
    return output_path


if __name__ == "__main__":
    print(f"Wrote {write_starter_model(Path(sys.argv[1]), sys.argv[2])}")
