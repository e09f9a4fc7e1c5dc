"""MiniMax M3's calls, in which objects and lists are elements too, and one token comes before every tag."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fulmen.chat.calls.format import CallFormat, arguments_event, string_event
from fulmen.chat.calls.schema import Schema, to_json
from fulmen.chat.calls.values import ANY_KEY, Values
from fulmen.chat.reader import Reader, Reading
from fulmen.grammar.lark import either, literal

_MOST_DEPTH = 64
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass(frozen=True, kw_only=True)
class NestedCalls(CallFormat):
    """It has no null: such a member is left out."""

    mark: str

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return self._written(arguments)

    def _written(self, value: Any) -> str:
        if isinstance(value, Mapping):
            members = [(key, item) for key, item in value.items() if item is not None]
        elif isinstance(value, list | tuple):
            members = [("item", item) for item in value]
        else:
            return value if isinstance(value, str) else "" if value is None else to_json(value)
        return "".join(f"{self.mark}<{key}>{self._written(item)}{self.mark}</{key}>" for key, item in members)

    def read_arguments(self, reader: Reader, schema: Schema) -> Reading[None]:
        yield from self._read_members(reader, schema, (yield from self._next_tag(reader)), False, 0)

    def _next_tag(self, reader: Reader) -> Reading[str | None]:
        yield from reader.until((self.mark + "<",), lambda _: None)
        return (yield from self._tag(reader))

    def _tag(self, reader: Reader) -> Reading[str | None]:
        name, found = yield from reader.text_until(">")
        return name if found else None

    def _read_members(
        self, reader: Reader, schema: Schema, tag: str | None, is_list: bool, depth: int
    ) -> Reading[None]:
        """From the first tag inside an element to the one that closes it."""
        seen: dict[str, None] = {}
        yield arguments_event("[" if is_list else "{")
        while tag is not None and not tag.startswith("/"):
            if start := ", " * bool(seen) + ("" if is_list else f"{to_json(tag)}: "):
                yield arguments_event(start)
            seen[tag] = None
            yield from self._read_value(reader, schema.member(None if is_list else tag), depth + 1)
            tag = yield from self._next_tag(reader)
        if tag is not None:
            required = schema.branches[0].required if len(schema.kinds - {"null"}) == 1 and not is_list else []
            nulls = [
                f"{to_json(key)}: null" for key in required if key not in seen and "null" in schema.member(key).kinds
            ]
            yield arguments_event(", ".join([""] * bool(seen) + nulls) + ("]" if is_list else "}"))

    def _read_value(self, reader: Reader, schema: Schema, depth: int) -> Reading[None]:
        if schema.kinds == {"string"} or depth > _MOST_DEPTH:
            yield arguments_event('"')
            if (yield from reader.until((self.mark + "</",), string_event)) and (yield from self._tag(reader)):
                yield arguments_event('"')
            return
        text, _ = yield from reader.text_until(self.mark + "<")
        if (tag := (yield from self._tag(reader))) is None:
            return
        if not tag.startswith("/"):
            is_list = tag == "item" and ("array" in schema.kinds or "object" not in schema.kinds)
            yield from self._read_members(reader, schema, tag, is_list, depth)
        elif text:
            yield arguments_event(schema.json_of(text))
        elif (kind := next((kind for kind in _EMPTY if kind in schema.kinds), "string")) == "object":
            yield from self._read_members(reader, schema, tag, False, depth)
        else:
            yield arguments_event(_EMPTY[kind])

    def arguments_rule(self, values: Values, schema: Schema) -> str:
        return either(self._members_rule(values, branch) for branch in values.branches(schema))

    def _members_rule(self, values: Values, branch: Schema) -> str:
        if branch.is_open:  # no grammar can make a closing tag repeat its opening one
            value = self._value_rule(values, branch.member(""), self.mark + "</")
            return f'({literal(self.mark + "<")} {ANY_KEY} ">" {value} {ANY_KEY} ">")*'
        required = set(branch.required)
        members = (
            f"({self._element(values, key, branch.member(key))})"
            + ("" if key in required and "null" not in branch.member(key).kinds else "?")
            for key in branch.keys
            if branch.member(key).kinds != {"null"}
        )
        return values.rules.rule(" ".join(members) or '""')

    def _element(self, values: Values, key: str, schema: Schema) -> str:
        return f"{literal(f'{self.mark}<{key}>')} {self._value_rule(values, schema, f'{self.mark}</{key}>')}"

    def _value_rule(self, values: Values, schema: Schema, closing: str) -> str:
        if (identity := (json.dumps(schema.node), closing)) in values.known:
            return values.known[identity]
        name = values.known[identity] = values.rules.name()
        branches = [branch for branch in values.branches(schema) if branch.kind != "null"]
        options = [self._branch_rule(values, branch, closing) for branch in branches]
        return values.rules.rule(either(options or [literal(closing)]), name)

    def _branch_rule(self, values: Values, branch: Schema, closing: str) -> str:
        node = branch.node
        if branch.kind in ("string", None):
            return values.string(branch, self.mark, closing)
        if branch.kind in ("object", "array") and "enum" in node:
            inner = either(literal(self._written(value)) for value in node["enum"])
        elif branch.kind == "object":
            inner = self._members_rule(values, branch)
        elif branch.kind == "array":
            item = values.rules.rule(self._element(values, "item", branch.member(None)))
            inner = f"{item}{{{node.get('minItems', 0)},{node.get('maxItems', '')}}}"
        else:
            inner = values.json(branch.standalone())
        return f"{inner} {literal(closing)}"
