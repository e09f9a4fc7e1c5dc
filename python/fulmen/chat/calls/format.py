"""What all forms of a call share."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fulmen.chat.calls.schema import Schema, to_json
from fulmen.chat.calls.values import Values
from fulmen.chat.reader import SPACES, Event, Reader, Reading
from fulmen.grammar.lark import Rules, literal

NAME = re.compile(r'[^\s<>"\\]*')

_BLANK_LINE = r"/\n{1,2}/"

Call = tuple[str, Mapping[str, Any]]


def arguments_event(text: str) -> Event:
    return Event("arguments", text)


def string_event(text: str) -> Event:
    """A piece of the inside of a JSON string."""
    return Event("arguments", to_json(text)[1:-1])


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """A block: `trigger`, calls, `closing`. A call: `call_open`, a name, `name_close`, arguments, `call_close`."""

    trigger: str
    call_open: str = ""
    name_close: str = ""
    call_close: str = ""
    closing: str = ""
    lead: str = ""  # between the content and the first block
    always_leads: bool = False  # even without content
    joint: str = ""  # between two calls, or their blocks
    shares_a_block: bool = False
    may_omit_trigger: bool = False
    result: tuple[str, str] = ("<tool_response>\n", "\n</tool_response>")  # for a template that has no form for it

    @abstractmethod
    def write_arguments(self, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def read_arguments(self, reader: Reader, schema: Schema) -> Reading[None]:
        """Up to and with `call_close`. If the text ends before that, the JSON stays unfinished."""

    @abstractmethod
    def arguments_rule(self, values: Values, schema: Schema) -> str: ...

    def free_arguments_rule(self, rules: Rules) -> str:
        """Any arguments, and `call_close`."""
        return rules.up_to(self.call_close)

    def write(self, calls: Sequence[Call], content: str = "") -> str:
        each = [
            f"{self.call_open}{name}{self.name_close}{self.write_arguments(arguments)}{self.call_close}"
            for name, arguments in calls
        ]
        lead = self.lead if content or self.always_leads else ""
        trigger = "" if self.may_omit_trigger and not content else self.trigger
        return f"{content}{lead}{trigger}{self._between.join(each)}{self.closing}"

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Reading[bool]:
        """Reads a block after its trigger, and says whether that had a call."""
        has_called = False
        while self.shares_a_block or not has_called:
            yield from reader.run(SPACES)
            if (yield from reader.take(self.call_open.strip())) is None:
                break
            if not (name := (yield from reader.run(NAME))) or not (yield from self._ends_name(reader)):
                break
            yield Event("call", name)
            yield from self.read_arguments(reader, tools.get(name) or Schema({}))
            has_called = True
        if has_called and self.closing:
            yield from reader.run(SPACES)
            yield from reader.take(self.closing.strip())
        return has_called

    def call_rule(self, rules: Rules, name: str, schema: Schema | None, *, is_strict: bool) -> str:
        """Without a schema, it takes any arguments."""
        if schema is None:
            rest = self.free_arguments_rule(rules)
        else:
            rest = f"{self.arguments_rule(Values(rules, is_strict=is_strict), schema)} {literal(self.call_close)}"
        return rules.rule(f"{literal(self.call_open + name + self.name_close)} {rest}")

    def block_rule(self, rules: Rules, calls: Iterable[str], *, is_single: bool) -> str:
        """All that follows the first trigger."""
        call = rules.rule(" | ".join(calls))
        if self.shares_a_block:
            more = f"({literal(self.joint)} {call})*"
        else:
            call = rules.rule(f"{call} {literal(self.closing)}")
            # A model that wants to go on in prose begins a paragraph. That ends the reply, and forces no further call.
            more = f"({literal(self.joint + self.trigger)} {call})* {_BLANK_LINE}?"
        return rules.rule(f"{call} {'' if is_single else more} {literal(self.closing * self.shares_a_block)}")

    @property
    def _between(self) -> str:
        return self.joint if self.shares_a_block else self.closing + self.joint + self.trigger

    def _ends_name(self, reader: Reader) -> Reading[bool]:
        if self.name_close:
            return (yield from reader.take(self.name_close.strip())) is not None
        yield from reader.run(SPACES)
        return (yield from reader.peek()) == "<"
