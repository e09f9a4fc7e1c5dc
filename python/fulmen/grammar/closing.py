"""Keeps a model from inventing keys, as vLLM and SGLang do. What a closed schema allows, the original allows too."""

import json
from collections.abc import Iterator
from typing import Any

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "allOf", "prefixItems")
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy in which an object that lists properties has no others, unless it says so."""
    copy: dict[str, Any] = json.loads(json.dumps(schema))
    nodes = list(_nodes(copy))
    if any(map(_combines_objects, nodes)):  # one part may then list what another has not
        return copy
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        is_plain = listed and isinstance(listed, dict) and isinstance(required, list) and not _OPENING & node.keys()
        if is_plain and all(str(key) in node["properties"] for key in required):
            node["additionalProperties"] = False
    return copy


def _combines_objects(node: dict[str, Any]) -> bool:
    parts = len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
    parts += ("$ref" in node) + ("anyOf" in node) + ("properties" in node or "required" in node)
    return parts > 1 or "oneOf" in node


def _nodes(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting: list[Any] = [root]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting += [node.get("items"), node.get("additionalProperties")]
            waiting += [inner for key in _MAPS if isinstance(node.get(key), dict) for inner in node[key].values()]
            waiting += [inner for key in _LISTS if isinstance(node.get(key), list) for inner in node[key]]
