"""Loading and validation of configs. `defaults.yaml` lists and describes the keys."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from adapt.config_keys import Scope, flatten_dict, get_default_values, get_scope
from adapt.config_rules import get_value_type, validate_value
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes
from adapt.utils.yaml_parser import parse_yaml

BUILTIN_CONFIG_DIRECTORY = Path(__file__).parent / "configs"


def get_config(values: Mapping[str, Any] | None = None, source: object = "the config") -> CfgNode:
    """Return the default config with `values`, whose keys are nested or dotted."""
    cfg = add_adapt_config(CfgNode())
    cfg.CONT.ORDER = []
    merge_config_values(cfg, values or {}, source)
    return cfg


def add_adapt_config(cfg: CfgNode) -> CfgNode:
    """Add every key, with its default value, to a config such as Detectron2's `get_cfg()`."""
    for key, value in get_default_values().items():
        set_config_value(cfg, key, value)
    cfg.CONT.ORDER = None  # Detectron2 merges a list or a name only into a key without a type
    return cfg


def add_keys(defaults: Mapping[str, Any]) -> None:
    """Declare config keys, nested or dotted, for a method that is defined outside this package."""
    get_default_values().update(flatten_dict(defaults))


def load_preset_overrides(name: str, protocol: str | Path = "") -> list[str]:
    """Return a YAML file, or the preset of that name in `configs/presets`, as KEY VALUE pairs.

    A file NAME.yaml beside the `protocol` directory replaces the preset of that name.
    """
    path = resolve_config_path(name if Path(name).suffix else f"presets/{name}.yaml")
    if protocol and not Path(name).suffix:
        dataset_path = resolve_config_path(protocol).absolute().parent / path.name
        path = dataset_path if dataset_path.is_file() else path
    files = load_yaml_with_bases(path)
    return [arg for file, values in files for arg in format_overrides(values, file)]


def format_overrides(values: Mapping[str, Any], source: object) -> list[str]:
    """Validate `values`, and return them as the KEY VALUE arguments of a command line."""
    parse_config_values(values, source)
    pairs = ((k, v if isinstance(v, str) else json.dumps(v)) for k, v in flatten_dict(values))
    return [arg for pair in pairs for arg in pair]


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> CfgNode:
    """Load a YAML file over its `_BASE_` files, then apply the KEY VALUE pairs in `overrides`."""
    cfg = get_config()
    for file, values in load_yaml_with_bases(resolve_config_path(path)):
        merge_config_values(cfg, values, file)
    apply_overrides(cfg, overrides)
    return cfg


def apply_overrides(cfg: CfgNode, overrides: Sequence[str]) -> None:
    for key, value in parse_overrides(overrides).items():
        set_config_value(cfg, key, value)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the KEY VALUE arguments of a command line as validated values by key."""
    if len(overrides) % 2:
        raise InputError(f"overrides must be KEY VALUE pairs, got: {' '.join(overrides)}")
    values = dict(zip(overrides[::2], overrides[1::2], strict=True))
    return parse_config_values(values, "the command line")


def resolve_config_path(path: str | Path) -> Path:
    """Return a config file or protocol directory, from its path or its built-in name."""
    for candidate in (Path(path), BUILTIN_CONFIG_DIRECTORY / path):
        if candidate.exists():
            return candidate
    raise InputError(f"{path} does not exist, and no built-in config has that name")


def merge_config_values(cfg: CfgNode, values: Mapping[str, Any], source: object) -> None:
    """Parse, validate and set `values`. An `InputError` names `source` and the key."""
    defaults = get_default_values()
    for key, raw_value in flatten_dict(values):
        if key not in defaults:
            similar_keys = difflib.get_close_matches(key, defaults, n=1, cutoff=0.8)
            hint = f"; did you mean {similar_keys[0]}?" if similar_keys else ""
            raise InputError(f"{source}: {key} is not a config key{hint}")
        value_type = get_value_type(defaults[key])
        is_name = isinstance(raw_value, str) and raw_value[:1] not in "[("
        if key.startswith("DATASETS.") and value_type is list and is_name:
            value = [raw_value]
        else:
            value = _parse_value(raw_value, value_type)
        validate_value(key, value, defaults[key], source)
        set_config_value(cfg, key, value)


def select_config_values(cfg: CfgNode, prefixes: Iterable[str] = ("",)) -> dict[str, Any]:
    """Return the values whose dotted key starts with one of `prefixes`."""
    prefixes = tuple(prefixes)
    return {key: value for key, value in flatten_dict(cfg) if key.startswith(prefixes)}


def select_scope(cfg: CfgNode, scope: Scope) -> dict[str, Any]:
    """Return the values whose key has one of the scopes in `scope`."""
    return {key: value for key, value in flatten_dict(cfg) if get_scope(key) in scope}


def replace_config_values(cfg: CfgNode, values: Mapping[str, Any]) -> CfgNode:
    """Return a frozen copy of `cfg` with `values` by dotted key, which are not validated."""
    result = CfgNode()
    for key, value in {**select_config_values(cfg), **values}.items():
        set_config_value(result, key, value)
    result.freeze()
    return result


def parse_config_values(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return `values`, parsed and validated, by dotted key."""
    parsed = CfgNode()
    merge_config_values(parsed, values, source)
    return select_config_values(parsed)


def set_config_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Set the dotted `key` without validation, and create the nodes that it needs."""
    if cfg.is_frozen():
        raise AttributeError(f"cannot set {key} in a frozen config")
    *node_names, name = key.split(".")
    for node_name in node_names:
        cfg = cfg[node_name] if node_name in cfg else cfg.setdefault(node_name, CfgNode())
    cfg[name] = list(value) if isinstance(value, list) else value


def load_yaml_with_bases(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each file and its values, from the deepest `_BASE_` to `path`."""
    # Detectron2's reader falls back to a YAML loader that executes code.
    if path.resolve() in parents:
        raise InputError(f"{path} is its own _BASE_")
    try:
        values = parse_yaml(read_bytes(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} contains no config keys")
    if (base := values.pop("_BASE_", None)) is not None:
        yield from load_yaml_with_bases(path.parent / str(base), (*parents, path.resolve()))
    yield path, values


def _parse_value(value: Any, value_type: type) -> Any:
    """Convert `value` to `value_type`, parsing text such as `1e-4`, `[a, b]` or `("a",)`."""
    if isinstance(value, str) and value_type is not str:
        try:
            yaml_text = re.sub(r"^\((.*)\)$", r"[\1]", value.strip())
            value = (
                float(value) if value_type is float and value != "null" else parse_yaml(yaml_text)
            )
        except (ValueError, yaml.YAMLError):
            return value
    if isinstance(value, tuple):
        return list(value)
    return float(value) if value_type is float and type(value) is int else value
