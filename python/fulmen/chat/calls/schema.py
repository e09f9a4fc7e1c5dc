"""What the forms without types need to know of a JSON schema. It may be malformed: only llguidance judges that."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

_MOST_STEPS = 2000
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_TELLING_KEYS = {"properties": "object", "items": "array", "pattern": "string"}
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}  # Qwen3-Coder's template writes these


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "object")


def _typed(node: Node, key: str, kind: type) -> Any:
    return value if isinstance(value := node.get(key), kind) else kind()


def _merged(outer: Node, inner: Node) -> Node:
    both = {"properties": _typed(outer, "properties", dict) | _typed(inner, "properties", dict)}
    both["required"] = _typed(outer, "required", list) + _typed(inner, "required", list)
    return outer | inner | {key: value for key, value in both.items() if value}


class Schema:
    def __init__(self, node: Any, root: Node | None = None) -> None:
        self.node: Node = node if isinstance(node, dict) else {}
        self._root = self.node if root is None else root
        self._inner: dict[str | None, Schema] = {}
        self.is_too_complex = False

    @cached_property
    def branches(self) -> list[Schema]:
        """The alternatives, without references or combinators. Each has one `type`, or none if it allows any."""
        found: list[Node] = []
        waiting: list[tuple[Node, list[Any]]] = [({}, [self.node])]  # a merged part, and what is still to join it
        for _ in range(_MOST_STEPS):
            if not waiting:
                return [Schema(typed, self._root) for node in found for typed in _by_type(node)] or [Schema({})]
            done, rest = waiting.pop()
            if not rest:
                found.append(done)
                continue
            node = dict(rest[0]) if isinstance(rest[0], dict) else {}
            rest = [*_typed(node, "allOf", list), *rest[1:]]
            if isinstance(reference := node.pop("$ref", None), str):
                rest = [self._target(reference), *rest]
            options = _typed(node, "anyOf", list) or _typed(node, "oneOf", list)
            done = _merged(done, {key: value for key, value in node.items() if key not in ("allOf", "anyOf", "oneOf")})
            waiting += [(done, [option, *rest]) for option in reversed(options[:_MOST_STEPS])] or [(done, rest)]
        self.is_too_complex = True
        return [Schema({})]

    @property
    def kind(self) -> str | None:
        """Of a branch."""
        return kind if isinstance(kind := self.node.get("type"), str) else None

    @cached_property
    def kinds(self) -> set[str | None]:
        return {branch.kind for branch in self.branches}

    @property
    def required(self) -> list[str]:
        """Of a branch."""
        return [key for key in _typed(self.node, "required", list) if isinstance(key, str)]

    @property
    def keys(self) -> list[str]:
        """Of a branch, in order."""
        return list(dict.fromkeys([*_typed(self.node, "properties", dict), *self.required]))

    @property
    def is_open(self) -> bool:
        """Whether a branch is an object with keys of the model's choice."""
        extra = self.node.get("additionalProperties")
        return not self.keys and extra is not False and (extra is not None or "properties" not in self.node)

    def member(self, key: str | None) -> Schema:
        """What an object has under a key, or with None what an array holds."""
        if key not in self._inner:
            nodes = [
                node.get("items")
                if key is None
                else _typed(node, "properties", dict).get(key, node.get("additionalProperties"))
                for node in (branch.node for branch in self.branches)
            ]
            nodes = [node for node in nodes if isinstance(node, dict)]
            self._inner[key] = Schema({"anyOf": nodes} if len(nodes) > 1 else next(iter(nodes), {}), self._root)
        return self._inner[key]

    def standalone(self, node: Node | None = None) -> Node:
        """This schema, or another part of the same whole, with all that it refers to."""
        node = self.node if node is None else node
        if node is self._root or '"$ref"' not in json.dumps(node):
            return node
        text = json.dumps({"allOf": [node], "$defs": {"whole": self._root}})
        rebased: Node = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        return rebased

    def json_of(self, text: str) -> str:
        """The JSON of a value that was written without its type. What fits no other type is a string."""
        spelt = _PYTHON_SPELLINGS.get(text.strip(), text.strip())
        kind = json_kind(spelt)
        if kind in (None, "string") or (None in self.kinds and spelt != text):
            return to_json(text)
        fits = kind in self.kinds or (kind == "integer" and "number" in self.kinds)
        return spelt if fits or "string" not in self.kinds else to_json(text)

    def _target(self, reference: str) -> Any:
        node: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        if node is None or reference.partition("/")[0] != "#":
            self.is_too_complex = True
        return node


def json_kind(text: str) -> str | None:
    """None if the text is not JSON."""
    try:
        return _kind_of(json.loads(text, parse_constant=int))  # which refuses NaN
    except (ValueError, RecursionError):
        return None


def _by_type(node: Node) -> list[Node]:
    values = [node["const"]] if "const" in node else _typed(node, "enum", list)
    if values:
        kinds = dict.fromkeys(map(_kind_of, values))
        return [{"type": kind, "enum": [value for value in values if _kind_of(value) == kind]} for kind in kinds]
    told = node.get("type") or next((kind for key, kind in _TELLING_KEYS.items() if key in node), None)
    return [node | {"type": kind} if kind else node for kind in (told if isinstance(told, list) else [told])]
