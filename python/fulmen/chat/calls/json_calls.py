"""Calls that are JSON objects with a name and arguments: those of Qwen and Llama."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fulmen.chat.calls.format import NAME, CallFormat, arguments_event
from fulmen.chat.calls.schema import Schema, json_kind, to_json
from fulmen.chat.calls.values import Values
from fulmen.chat.reader import SPACES, Event, Reader, Reading, Sink
from fulmen.grammar.lark import Rules, literal

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_BARE = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN = re.compile(r'[^"{}\[\]<]*')  # no JSON has "<" there, so a closing tag ends what was left open
_SEPARATORS = re.compile(r"[\s,;]*")


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return to_json(dict(arguments))

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Reading[bool]:
        """Some models put a list in one block. Without a tag, only a tool's name tells a call from an answer."""
        record, has_called = reader.record or [], False
        yield from reader.run(SPACES)
        if self.may_omit_trigger and (yield from reader.take(self.trigger)):
            yield from reader.run(SPACES)
        is_list = yield from reader.take("[")
        yield from reader.run(SPACES)
        while (yield from reader.peek()) == "{":
            start = len(record)
            if not (yield from self._read_call(reader, tools)):
                if has_called:
                    yield Event("text", "".join(record[start:]))
                return has_called
            has_called = True
            yield from reader.run(_SEPARATORS)
        if has_called:
            if is_list and (yield from reader.take("]")):
                yield from reader.run(SPACES)
            yield from reader.take(self.closing.strip())
        return has_called

    def read_arguments(self, reader: Reader, schema: Schema) -> Reading[None]:
        if (yield from reader.peek()) == "{":
            yield from _read_value(reader, arguments_event)
        else:
            yield arguments_event(_as_object((yield from _value_text(reader))))

    def arguments_rule(self, values: Values, schema: Schema) -> str:
        takes_none = schema.node.get("properties") == {} and schema.node.keys() <= {
            "type",
            "properties",
            "title",
            "required",
        }
        closing = {"additionalProperties": False} if takes_none and not schema.required else {}
        return values.json(schema.node | closing | {"type": "object"})

    def free_arguments_rule(self, rules: Rules) -> str:
        return f"{Values(rules, is_strict=False).json({'type': 'object'})} {literal(self.call_close)}"

    def _read_call(self, reader: Reader, tools: Mapping[str, Schema]) -> Reading[bool]:
        name, early, has_arguments = None, "{}", False
        while (yield from reader.take("," if name or has_arguments else "{", ",")):
            yield from reader.run(SPACES)
            if (yield from reader.peek()) != '"':
                break
            key = yield from _value_text(reader)
            yield from reader.run(SPACES)
            if not (yield from reader.take(":")):
                break
            yield from reader.run(SPACES)
            if name and key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from self.read_arguments(reader, Schema({}))
            elif not name and key not in ('"name"', '"type"', '"id"', *_ARGUMENT_KEYS):
                return False
            else:
                value = yield from _value_text(reader)
                if key == '"name"' and not name:
                    name = json.loads(value) if json_kind(value) == "string" else ""
                    if not name or not NAME.fullmatch(name) or (self.may_omit_trigger and name not in tools):
                        return False
                    yield Event("call", name)
                    if has_arguments:
                        yield arguments_event(early)
                elif key in _ARGUMENT_KEYS and not name:
                    early, has_arguments = _as_object(value), True
            yield from reader.run(SPACES)
        if (yield from reader.take("}")) and name and not has_arguments:
            yield arguments_event("{}")
        return bool(name)


def _as_object(value: str) -> str:
    """Some models write the arguments as a string of JSON, or as null."""
    kind = json_kind(value)
    return str(json.loads(value) or "{}") if kind == "string" else "{}" if kind == "null" else value


def _value_text(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    yield from _read_value(reader, pieces.append)
    return "".join(pieces)


def _read_value(reader: Reader, sink: Sink) -> Reading[None]:
    """Finds the end of a JSON value by its brackets and quotes alone."""
    if (yield from reader.peek()) not in ("{", "[", '"'):
        yield from reader.run(_BARE, sink)
        return
    depth, in_string = 0, False
    while mark := (yield from reader.take('\\"', "\\\\", "\\", '"', "{", "}", "[", "]")):
        if (event := sink(mark)) is not None:
            yield event
        if mark == '"':
            in_string = not in_string
        elif mark in "{}[]":
            depth += 1 if mark in "{[" else -1
        if depth == 0 and not in_string:
            return
        yield from reader.run(_IN_STRING if in_string else _BETWEEN, sink)
