"""YAML parsing without code execution, with limits on input size, node count and depth."""

from collections import Counter
from itertools import chain
from typing import Any

import yaml

MAX_BYTES = 100_000
MAX_NODES = 50_000  # with every alias expanded
MAX_DEPTH = 32


def parse_yaml(text: str | bytes, keeps_text: bool = False) -> Any:
    """Return the value of the YAML document `text`, or raise `yaml.YAMLError`.

    With `keeps_text`, scalars such as `010` and `no` are strings as written. Only the value of a
    top-level key can then be null.
    """
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"the document exceeds the limit of {MAX_BYTES:,} bytes")
    try:
        return yaml.load(text, _TextLoader if keeps_text else _RestrictedLoader)
    except ValueError as error:  # such as a date with month 13
        raise yaml.YAMLError(str(error)) from None


class _RestrictedLoader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        _check_depth(self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Check the node count before construction, since nested aliases expand exponentially."""
        pending, node_count = [(node, 1)], 1
        while pending:
            parent, depth = pending.pop()
            _check_depth(depth)
            if isinstance(parent, yaml.CollectionNode):
                is_mapping = isinstance(parent, yaml.MappingNode)
                children = [*chain.from_iterable(parent.value)] if is_mapping else parent.value
                pending += [(child, depth + 1) for child in children]
                if (node_count := node_count + len(children)) > MAX_NODES:
                    raise yaml.YAMLError(
                        f"the document exceeds the limit of {MAX_NODES:,} values after alias "
                        "expansion"
                    )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys, for which PyYAML would silently use the last value."""
        keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in Counter(keys).most_common(1):
            if count > 1:
                raise yaml.YAMLError(f"the key {key} occurs twice in the same mapping")
        return super().construct_mapping(node, deep)


class _TextLoader(_RestrictedLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_kept = tag.endswith(":merge") or (tag.endswith(":null") and self.depth <= 2)
        return self.DEFAULT_SCALAR_TAG if kind is yaml.ScalarNode and not is_kept else tag


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise yaml.YAMLError(f"the document exceeds the limit of {MAX_DEPTH} levels of nesting")
