"""YAML as kubectl reads it, with the line of every field.

PyYAML differs in ways that change a verdict: it takes `1e-4` and `y` for text and `2026-01-01` for a
date, and it keeps keys as numbers where JSON has only strings.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

Location = tuple[str | int, ...]

_PREFIX = "tag:yaml.org,2002:"
_SCALARS = {
    "bool": r"y|Y|yes|Yes|YES|n|N|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0|[1-9][0-9_]*|0[0-7_]+|0x[0-9a-fA-F_]+|0b[01_]+)",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9]*)?)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_PREFIX + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is set twice; keep one", key.start_mark
                    )
                seen.add(key.value)
        mapping = super().construct_mapping(node, deep)
        return {k if isinstance(k, str) else json.dumps(k, default=str): v for k, v in mapping.items()}

    def construct_number(self, node: yaml.ScalarNode) -> float | int:
        text = str(node.value).lower()
        number = (
            self.construct_yaml_float(node)
            if "inf" in text or "nan" in text
            else float(text.replace("_", ""))
        )
        return int(number) if number.is_integer() else number

    def construct_truth(self, node: yaml.ScalarNode) -> bool:
        return str(node.value).lower() in ("y", "yes", "true", "on")


_Loader.add_constructor(_PREFIX + "float", _Loader.construct_number)
_Loader.add_constructor(_PREFIX + "bool", _Loader.construct_truth)


@dataclass(frozen=True)
class Document:
    value: Any
    node: yaml.Node

    def line_of(self, location: Location) -> int:
        """The line of the field, or of its nearest parent that is written down."""
        node, line = self.node, self.node.start_mark.line
        for step in location:
            if isinstance(node, yaml.MappingNode):
                found = [(key, value) for key, value in node.value if key.value == step]
            elif isinstance(node, yaml.SequenceNode):
                found = [(item, item) for index, item in enumerate(node.value) if index == step]
            else:
                break
            if not found:
                break
            line, node = found[0][0].start_mark.line, found[0][1]
        return line + 1


def documents(content: bytes) -> Iterator[Document]:
    """Skips empty documents and unpacks a `List`. Raises `yaml.YAMLError`."""
    loader = _Loader(content)
    while loader.check_node():
        node = loader.get_node()
        value = node and loader.construct_document(node)
        if node is None or value is None:
            continue
        if isinstance(value, dict) and value.get("kind") == "List" and isinstance(value.get("items"), list):
            items = next(item for key, item in node.value if key.value == "items")
            yield from map(Document, value["items"], items.value)
        else:
            yield Document(value, node)
