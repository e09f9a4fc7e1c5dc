"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from fulmen._core import Error
from fulmen.grammar.closing import closed

ANY_TEXT = "/(?s:.*)/"
MOST_CHARACTERS = 1 << 20

# Bounded, since a weak model would write white space for ever.
FREE_LAYOUT = {"whitespace_pattern": r"[ \t\r\n]{1,32}"}
# As templates write arguments, so that a call is rendered back as it was generated.
FIXED_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Grammar:
    field: str  # of the request, for errors
    lark: str

    @property
    def nested(self) -> str:
        """As an expression in another grammar."""
        return f"%lark {{\n{self.lark}\n}}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str) -> str:
    """As in JSON Schema, \\d and \\w are ASCII."""
    return f"/{regex_to_lark(regex.encode(errors='backslashreplace').decode(), 'dw')}/" if regex else '""'


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_value(schema: dict[str, Any], options: dict[str, Any]) -> str:
    own = schema.get("x-guidance")
    return "%json " + json.dumps(closed(schema) | {"x-guidance": options | (own if isinstance(own, dict) else {})})


class Rules:
    """A grammar in the making. Each method returns the name of what it adds."""

    def __init__(self, field: str) -> None:
        self.field = field
        self._lines: list[str] = []
        self._names = 0
        self._characters = 0

    def name(self) -> str:
        """For a rule that refers to itself."""
        self._names += 1
        return f"r{self._names}"

    def rule(self, expression: str, name: str | None = None) -> str:
        return self._add(name or self.name(), "", expression)

    def lexeme(self, expression: str) -> str:
        """It is matched in one piece. The lexer takes the longest match, and never goes back."""
        return self._add(self.name().upper(), "", expression)

    def up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that ends with the first `marker` in it."""
        return self._add(self.name(), "[lazy]", f"{text} {literal(marker)}")

    def grammar(self, start: str) -> Grammar:
        self._add("start", "", start)
        return Grammar(self.field, "\n".join(reversed(self._lines)))

    def _add(self, name: str, attributes: str, expression: str) -> str:
        self._characters += len(expression)
        if self._characters > MOST_CHARACTERS:
            raise Error(f"{self.field} makes a grammar of over {MOST_CHARACTERS:,} characters; simplify it")
        self._lines.append(f"{name}{attributes}: {expression}")
        return name
