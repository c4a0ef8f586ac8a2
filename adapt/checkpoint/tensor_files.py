"""PyTorch, safetensors and pickle files. Loading executes no code from them."""

import hashlib
import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from adapt.errors import InputError
from adapt.utils.file_io import compute_file_digest, open_atomic

_LOAD_ERRORS = (
    pickle.UnpicklingError,
    SafetensorError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
)


def load_tensors(path: Path) -> Any:
    """Return the contents of a PyTorch, safetensors or Detectron2 `.pkl` file."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix == ".pkl":
            with path.open("rb") as stream:
                return _RestrictedUnpickler(stream, encoding="latin1").load()
        return torch.load(path, map_location="cpu", weights_only=True)
    except _LOAD_ERRORS:
        raise InputError(
            f"cannot load {path}: the file is truncated or contains objects other than tensors "
            "and primitive types"
        ) from None


class _RestrictedUnpickler(pickle.Unpickler):
    """Constructs only NumPy arrays and dictionaries."""

    def find_class(self, module: str, name: str) -> Any:
        array = np.empty(0)
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": array.__reduce_ex__(2)[0],
            "numpy.core.numeric._frombuffer": array.__reduce_ex__(5)[0],
            "_codecs.encode": str.encode,  # protocol 2 encodes bytes with it
        }
        if (qualified_name := f"{module.replace('._core', '.core')}.{name}") not in allowed:
            raise pickle.UnpicklingError(qualified_name)
        return allowed[qualified_name]


def save_tensors(path: Path, contents: object) -> None:
    """Write `contents` atomically as a PyTorch file."""
    # When it writes to a file, PyTorch reports a full disk without naming the file or the cause.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    with open_atomic(path) as stream:
        stream.write(buffer.getbuffer())


def compute_weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the keys and values of `weights`."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(key.encode())
        digest.update(weights[key].detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def resolve_model_file(source: str, name: str, prefer_cache: bool = False) -> Path:
    """Return the file `name` of the model in the directory or hub repository `source`.

    With `prefer_cache`, a cached file is returned without a request for a newer revision, and the
    caller must verify it. Otherwise a cached file that is damaged is downloaded again.
    """
    if Path(source).is_dir():
        return Path(source) / name
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import
    from huggingface_hub.utils import httpx

    if prefer_cache and isinstance(cached_path := try_to_load_from_cache(source, name), str):
        return Path(cached_path)
    try:
        for force_download in (False, True):
            path = Path(hf_hub_download(source, name, force_download=force_download))
            if _is_intact_blob(path.resolve()):
                return path
        cause = f"the checksum of {path} is wrong after a new download"
    except errors.GatedRepoError:
        cause = "the repository is gated; request access on its page, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "no such repository; check the name, or run `hf auth login` if it is private"
    except errors.RemoteEntryNotFoundError:
        cause = "the repository has no such file"
    except httpx.RequestError as error:
        cause = f"the download failed ({error}); run the command again"
    except (OSError, ValueError, RuntimeError) as error:  # hf_xet raises RuntimeError
        cause = str(error).partition("\n")[0]
    raise InputError(
        f"{source} is not a file or a directory, and the Hugging Face hub did not supply its "
        f"{name}: {cause}"
    )


def _is_intact_blob(path: Path) -> bool:
    """Check a file in the hub's cache, which names large files by their SHA-256."""
    return not re.fullmatch("[0-9a-f]{64}", path.name) or compute_file_digest(path) == path.name
