"""A disk cache of a frozen ViT's tokens, shared by all steps and runs.

An entry's name is a hash of the ViT's weights and of the input image, so it cannot be stale. Its
content is an .npy file, followed by a checksum of that file and the name.
"""

import hashlib
import io
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from adapt.checkpoint.tensor_files import compute_weights_digest
from adapt.modeling.backbone.vit import ViTBackbone
from adapt.modeling.segmenter import Segmenter
from adapt.utils.file_io import get_cache_directory

TOKEN_FORMAT = 1  # increment it when `ViTBackbone.compute_tokens` changes
CHECKSUM_SIZE = 4  # bytes
SCANS_PER_BUDGET = 64  # each process rescans the directory after writing this part of the budget


class TokenCache:
    """Returns `backbone.compute_tokens(images)`, rounded to fp16 whether or not it is cached.

    When the directory is full, the least recently used entries are deleted. Entries used since this
    cache was created are kept, because cyclic epochs would otherwise evict each before its reuse.
    """

    def __init__(self, backbone: ViTBackbone, directory: Path, max_bytes: float) -> None:
        self.backbone, self.directory, self.max_bytes = backbone, directory, max_bytes
        weights_digest = compute_weights_digest(backbone.state_dict())
        library_versions = torch.__version__, version("timm")
        self.model_key = TOKEN_FORMAT, library_versions, backbone.name, weights_digest
        self.start_time = time.time() - 1  # file times lag behind the clock
        self.free_bytes, self.is_full = 0.0, not max_bytes

    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # so that an entry serves every precision
            tokens = torch.stack([self._get_tokens(image) for image in images])
        return tokens.float()

    def _get_tokens(self, image: Tensor) -> Tensor:
        key = *self.model_key, image.shape
        digest = hashlib.sha256(repr(key).encode())
        digest.update(image.permute(1, 2, 0).contiguous().numpy().data)
        path = self.directory / f"{digest.hexdigest()}.npy"
        if self.max_bytes and (tokens := self._read_entry(path)) is not None:
            return tokens
        # One image at a time, so that the rounding does not depend on the rest of the batch.
        tokens = self.backbone.compute_tokens(image[None])[0].half()
        with suppress(OSError):  # a full or read-only disk only costs time
            self._write_entry(path, tokens)
        return tokens

    def _read_entry(self, path: Path) -> Tensor | None:
        """Return the entry's tokens, or None if it is missing or damaged."""
        with suppress(OSError):
            entry = path.read_bytes()
            content, checksum = memoryview(entry)[:-CHECKSUM_SIZE], entry[-CHECKSUM_SIZE:]
            if checksum == self._compute_checksum(path, content):
                os.utime(path)
                return torch.from_numpy(np.load(io.BytesIO(entry)))
            path.unlink()
            self.free_bytes += len(entry)  # so that a full cache also stores the replacement
        return None

    @staticmethod
    def _compute_checksum(path: Path, content: memoryview) -> bytes:
        return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(CHECKSUM_SIZE)

    def _write_entry(self, path: Path, tokens: Tensor) -> None:
        if self.free_bytes < tokens.nbytes and not self.is_full:
            self._reserve_space(max(tokens.nbytes, self.max_bytes / SCANS_PER_BUDGET))
        if self.free_bytes >= tokens.nbytes:
            self.free_bytes -= tokens.nbytes
            # Other processes may write the same entry, so the temporary name is unique.
            with tempfile.NamedTemporaryFile(dir=self.directory, delete_on_close=False) as stream:
                np.save(content := io.BytesIO(), tokens.numpy())
                stream.write(content.getbuffer())
                stream.write(self._compute_checksum(path, content.getbuffer()))
                stream.close()
                Path(stream.name).replace(path)

    def _reserve_space(self, num_bytes: float) -> None:
        """Delete old entries until `num_bytes` are free, and set `free_bytes`."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        stats = [(entry.stat(), entry.path) for entry in os.scandir(self.directory)]
        free_bytes = self.max_bytes - sum(stat.st_size for stat, _ in stats)
        for stat, path in sorted(stats, key=lambda pair: pair[0].st_mtime):
            if free_bytes >= num_bytes or stat.st_mtime >= self.start_time:
                break
            Path(path).unlink(missing_ok=True)
            free_bytes += stat.st_size
        self.free_bytes, self.is_full = min(free_bytes, num_bytes), free_bytes < num_bytes


def uses_token_cache(cfg: CfgNode, model: Segmenter) -> bool:
    """Return whether `model` has a frozen ViT, and CONT.CACHE.VIEWS makes its inputs repeat."""
    backbone = model.backbone
    is_frozen = not any(parameter.requires_grad for parameter in backbone.parameters())
    return bool(cfg.CONT.CACHE.VIEWS) and isinstance(backbone, ViTBackbone) and is_frozen


@contextmanager
def enable_token_cache(cfg: CfgNode, model: Segmenter) -> Iterator[None]:
    """Serve the tokens of every ViT in `model` from the cache, if `uses_token_cache` on a CPU.

    A GPU computes tokens faster than the host hashes an image and reads a file.
    """
    is_cpu = model.device.type == "cpu"
    if not (is_cpu and uses_token_cache(cfg, model)) or model.backbone.token_source:
        yield
        return
    directory, max_bytes = get_cache_directory() / "tokens", cfg.CONT.CACHE.TOKENS_GB * 1e9
    cache = TokenCache(model.backbone, directory, max_bytes)
    backbones = [module for module in model.modules() if isinstance(module, ViTBackbone)]
    for backbone in backbones:
        backbone.token_source = cache
    try:
        yield
    finally:
        for backbone in backbones:
            backbone.token_source = None
