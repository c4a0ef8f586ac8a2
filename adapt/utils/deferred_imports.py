"""Placeholders for slow imports that third-party packages make and that inference does not use.

torchvision and PyTorch's custom operators import TorchDynamo, and timm imports wandb if it is
installed. Together they take about as long as `import torch`.
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class _DeferredModule(ModuleType):
    """Imports the module of its name on the first access to an attribute that it lacks."""

    def __getattr__(self, name: str) -> Any:
        # `inspect` probes every module for `__file__`, and `from ... import` probes for `__path__`.
        is_package = self.__name__ in _PACKAGE_NAMES
        if name.startswith("__") and not (name == "__path__" and is_package):
            raise AttributeError(name)
        return getattr(_import_module(self.__name__), name)


def _return_undecorated(function: Any = None, *_: object, **__: object) -> Any:
    return _return_undecorated if function is None else function


def _is_compile_supported(device_type: str) -> Any:
    return _import_module("torch._dynamo.utils").is_compile_supported(device_type)


_PACKAGE_NAMES = "torch._dynamo", "wandb"
# The attributes that each placeholder has without its module.
_ATTRIBUTES: Mapping[str, Mapping[str, object]] = {
    "torch._dynamo": {
        "disable": _return_undecorated,
        "assume_constant_result": _return_undecorated,
    },
    "torch._dynamo.utils": {"is_compile_supported": _is_compile_supported},
    "wandb": {},
}


@contextmanager
def defer_unused_imports() -> Iterator[None]:
    """Replace the modules with placeholders, if the process has not imported PyTorch yet.

    TorchDynamo's decorators have no effect within the block, so the process must never call
    `torch.compile`.
    """
    if "torch" not in sys.modules:
        for name, attributes in _ATTRIBUTES.items():
            vars(placeholder := _DeferredModule(name)).update(attributes)
            sys.modules.setdefault(name, placeholder)
    try:
        yield
    finally:
        _remove_placeholders()


def _import_module(name: str) -> ModuleType:
    _remove_placeholders()
    return importlib.import_module(name)


def _remove_placeholders() -> None:
    for name in _ATTRIBUTES:
        if isinstance(sys.modules.get(name), _DeferredModule):
            del sys.modules[name]
