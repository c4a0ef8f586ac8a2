#!/usr/bin/env python3
"""Train or evaluate one step. The same as `adapt train`."""

import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENV_DIRECTORY = ROOT / ".conda"

if __name__ == "__main__":
    is_env_inactive = ENV_DIRECTORY.is_dir() and not ENV_DIRECTORY.samefile(sys.prefix)
    if is_env_inactive and importlib.util.find_spec("detectron2") is None:
        python_path = ENV_DIRECTORY / "bin" / "python"  # from `make env`, which needs no activation
        os.execv(python_path, [python_path, *sys.argv])
    sys.path.insert(0, str(ROOT))

    from adapt.cli import main

    main(["train", *sys.argv[1:]])
