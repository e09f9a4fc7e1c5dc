"""Calls with a tag for each parameter, whose value is plain text or JSON: those of DeepSeek, GLM and Qwen3-Coder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fulmen.chat.calls.format import CallFormat, arguments_event, string_event
from fulmen.chat.calls.schema import Schema, json_kind, to_json
from fulmen.chat.calls.values import ANY_KEY, Values
from fulmen.chat.reader import SPACES, Reader, Reading
from fulmen.grammar.lark import Rules, either, literal


@dataclass(frozen=True, kw_only=True)
class PairedCalls(CallFormat):
    key_open: str
    key_close: str
    string_open: str
    json_open: str  # if it is the same as `string_open`, the schema tells the two apart
    value_close: str
    no_pairs: str = ""
    has_python_booleans: bool = False

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        pairs = (
            self.key_open
            + f"{key}{self.key_close}"
            + (self.string_open + value if isinstance(value, str) else self.json_open + to_json(value))
            + self.value_close
            for key, value in arguments.items()
        )
        return "".join(pairs) or self.no_pairs

    def read_arguments(self, reader: Reader, schema: Schema) -> Reading[None]:
        markers = tuple(filter(None, (self.key_open, self.call_close, self.closing.strip())))
        joint = "{"
        while (marker := (yield from reader.until(markers, lambda _: None))) == self.key_open:
            key, found = yield from reader.text_until(self.key_close)
            if found is None:
                return
            yield arguments_event(f"{joint}{to_json(key)}: ")
            joint = ", "
            yield from self._read_value(reader, schema.member(key))
        if marker is not None:
            yield arguments_event("{}" if joint == "{" else "}")

    def _read_value(self, reader: Reader, schema: Schema) -> Reading[None]:
        if not self.string_open.isspace():
            yield from reader.run(SPACES)
        opening = yield from reader.take(self.string_open.lstrip(" "), self.json_open.lstrip(" "))
        is_typed = self.string_open != self.json_open and opening is not None
        closings = (self.value_close.rstrip(), self.value_close.strip())
        if opening == self.string_open.lstrip(" ") if is_typed else schema.kinds == {"string"}:
            yield arguments_event('"')
            if (yield from reader.until(closings, string_event)):
                yield arguments_event('"')
            return
        text, closing = yield from reader.text_until(*closings)
        if closing is not None:
            yield arguments_event(text.strip() if is_typed and json_kind(text) else schema.json_of(text))

    def arguments_rule(self, values: Values, schema: Schema) -> str:
        return either(self._pairs_rule(values, branch) for branch in values.branches(schema))

    def free_arguments_rule(self, rules: Rules) -> str:
        """A tag comes first, or GLM's name could go on."""
        pairs = f"{literal(self.key_open)} {rules.up_to(self.call_close)}"
        return either([pairs, literal(self.no_pairs + self.call_close)])

    def _pairs_rule(self, values: Values, branch: Schema) -> str:
        if branch.is_open:
            value = self._value_rule(values, branch.member(""))
            pairs = f"({literal(self.key_open)} {ANY_KEY} {literal(self.key_close)} {value})*"
        else:
            required = set(branch.required)
            pairs = " ".join(
                f"({literal(self.key_open + key + self.key_close)} {self._value_rule(values, branch.member(key))})"
                + ("" if key in required else "?")
                for key in branch.keys
            )
        options = [pairs] if branch.required else [pairs, literal(self.no_pairs)]
        return values.rules.rule(either(filter(None, options)))

    def _value_rule(self, values: Values, schema: Schema) -> str:
        branches, closing = values.branches(schema), self.value_close
        options = [
            f"{literal(self.string_open)} {values.string(branch, closing.strip(), closing)}"
            for branch in branches
            if branch.kind in ("string", None)
        ]
        if others := [branch.node for branch in branches if branch.kind != "string"]:
            value = values.json(schema.standalone({"anyOf": others} if options else None))
            if self.has_python_booleans and any(
                node.get("type") == "boolean" and "enum" not in node for node in others
            ):
                value = f'({value} | "True" | "False")'
            options.append(f"{literal(self.json_open)} {value} {literal(closing)}")
        return values.rules.rule(either(options))
