"""Tests of config loading, overrides, validation and the built-in protocol configs."""

import ast
from pathlib import Path

import pytest

import adapt
from adapt.config import get_config, load_config, resolve_config_path, select_config_values
from adapt.data.ade20k import CATEGORIES
from adapt.engine.solver import get_lr_multiplier, get_max_iter
from adapt.errors import InputError
from adapt.protocol import split_classes_by_step
from adapt.workflows.protocol_runner import list_step_configs


@pytest.mark.parametrize(
    ("protocol", "step_count", "classes_per_step", "incremental_lr"),
    [
        ("ade20k/100-5", 11, 5, 1e-4),
        ("ade20k/100-10", 6, 10, 1e-4),
        ("ade20k/100-50", 2, 50, 1e-4),
        ("ade20k/50-10", 11, 10, 2e-4),
        ("ade20k/50-20", 6, 20, 2e-4),
        ("ade20k/50-50", 3, 50, 2e-4),
        ("ade20k/joint", 1, None, None),
        ("coco/83-5", 11, 5, 1e-4),
        ("coco/83-10", 6, 10, 1e-4),
        ("coco/joint", 1, None, None),
    ],
)
def test_builtin_protocol_matches_published_schedule(
    protocol, step_count, classes_per_step, incremental_lr
):
    configs = [load_config(path) for path in list_step_configs(resolve_config_path(protocol))]
    categories = CATEGORIES[: 133 if protocol.startswith("coco") else 150]
    assert len(configs) == step_count
    for step, cfg in enumerate(configs):
        classes_by_step = split_classes_by_step(
            categories, cfg.CONT.ORDER, cfg.CONT.BASE_CLS, cfg.CONT.INC_CLS
        )
        cfg.MODEL.CLASSES = classes_by_step[: step + 1]
        assert (cfg.CONT.TASK, len(classes_by_step), cfg.SOLVER.IMS_PER_BATCH) == (
            step,
            step_count,
            16,
        )
        assert get_max_iter(cfg) == (400 * classes_per_step if step else 160_000)
        assert (incremental_lr if step else 1e-4) == cfg.SOLVER.BASE_LR
        assert get_lr_multiplier(cfg, 0) == 1
        assert get_lr_multiplier(cfg, get_max_iter(cfg) // 2) == pytest.approx(0.5**0.9)
        assert not cfg.CONT.CACHE.VIEWS


@pytest.mark.parametrize(
    ("key", "raw_value", "expected"),
    [
        ("SOLVER.BASE_LR", "5e-5", 5e-5),
        ("CONT.DIST.KD_WEIGHT", "10", 10.0),
        ("CONT.DIST.PSEUDO", "False", False),
        ("CONT.INC_CLS", "[2, 3]", [2, 3]),
        ("CONT.ORDER", "ade20k-b", "ade20k-b"),
        ("CONT.FUSION", "none", "none"),
        ("DATASETS.TEST", '("custom",)', ["custom"]),
        ("DATASETS.TEST", "a b/c: d.json", ["a b/c: d.json"]),
        ("OUTPUT_DIR", "2024", "2024"),
    ],
)
def test_override_is_parsed_as_key_type(key, raw_value, expected):
    assert select_config_values(load_config("demo/step0.yaml", [key, raw_value]))[key] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER: {BASE_RL: 1}", "did you mean SOLVER.BASE_LR"),
        ("SOLVER: {BASE_LR: fast}", "must be of type float"),
        ("SOLVER: {MAX_ITER: -1}", "must be non-negative"),
        ("CONT: {MODE: sequential}", "must be one of"),
        ("_BASE_: custom.yaml", "its own _BASE_"),
        ("SEED: !!python/object/apply:os.getpid []", "not plain YAML"),
        ("SOLVER: {BASE_LR: 1}\nSOLVER: {MAX_ITER: 1}", "SOLVER occurs twice"),
        ("", "contains no config keys"),
    ],
)
def test_invalid_config_error_names_file_and_cause(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(InputError, match=f"custom.yaml.*{message}"):
        load_config(tmp_path / "custom.yaml")


def find_config_reads(source):
    """Return the dotted keys that `source` reads from `cfg`, directly or through a local alias."""

    def get_key(node, aliases):
        if isinstance(node, ast.Name):
            return aliases.get(node.id)
        if isinstance(node, ast.Attribute) and node.attr == "cfg":
            return ()
        if isinstance(node, ast.Attribute) and (parent := get_key(node.value, aliases)) is not None:
            return *parent, node.attr
        return None

    def unpack_tuple(node):
        return node.elts if isinstance(node, ast.Tuple) else [node]

    keys = set()
    for function in (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef)):
        aliases = {"cfg": ()}
        for node in (n for n in ast.walk(function) if isinstance(n, ast.Assign)):
            for target, value in zip(
                unpack_tuple(node.targets[0]), unpack_tuple(node.value), strict=False
            ):
                if isinstance(target, ast.Name) and (key := get_key(value, aliases)):
                    aliases[target.id] = key
        reads = (n for n in ast.walk(function) if isinstance(getattr(n, "ctx", None), ast.Load))
        keys |= {".".join(get_key(node, aliases) or ()) for node in reads}
    return keys


def test_find_config_reads_matches_complete_keys():
    source = "def f(cfg):\n  a, b = cfg.TEST.AMP, 1\n  cfg.SEED = a.ENABLED + b.WEIGHTS"
    assert find_config_reads(source) & select_config_values(get_config()).keys() == {
        "TEST.AMP.ENABLED"
    }


def test_every_key_is_read():
    paths = [p for p in Path(adapt.__file__).parent.rglob("*.py") if p.parent.name != "bench"]
    read_keys = set().union(*(find_config_reads(path.read_text()) for path in paths))
    assert select_config_values(get_config()).keys() - read_keys == set()
