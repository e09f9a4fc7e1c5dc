"""Grammars for the values of a call whose strings are written as they are, between tags."""

from typing import Any

from fulmen._core import Error
from fulmen.chat.calls.schema import Schema
from fulmen.grammar.lark import ANY_TEXT, FIXED_LAYOUT, Rules, either, json_value, literal, pattern

ANY_KEY = r'/[^\s<>"\/][^\s<>"]*/'

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Values:
    """For one tool. Only for a strict one is a keyword that cannot be enforced an error."""

    def __init__(self, rules: Rules, *, is_strict: bool) -> None:
        self.rules = rules
        self.known: dict[Any, str] = {}  # rules that a schema may come back to
        self._is_strict = is_strict

    def branches(self, schema: Schema) -> list[Schema]:
        branches = schema.branches
        if schema.is_too_complex and self._is_strict:
            raise Error(
                f"{self.rules.field} has the schema {schema.node!r:.80}, which refers to nothing or has too many "
                "alternatives; simplify it, or leave strict out"
            )
        return branches

    def json(self, node: dict[str, Any]) -> str:
        leniency = {} if self._is_strict else {"lenient": True, "coerce_one_of": True}
        return self.rules.rule(json_value(node, FIXED_LAYOUT | leniency))

    def string(self, branch: Schema, forbidden: str, ending: str) -> str:
        """One lexeme with its `ending`, as the lexer could not find the end of the text alone."""
        node = branch.node
        conditions = [f"~({ANY_TEXT} {literal(forbidden)} {ANY_TEXT})", ANY_TEXT]
        if branch.kind == "string" and node.get("enum") and isinstance(node["enum"], list):
            conditions = [either(map(literal, node["enum"]))]
        if "minLength" in node or "maxLength" in node:
            conditions.append(pattern(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})"))
        if isinstance(regex := node.get("pattern"), str):
            conditions.append(_searched(regex))
        if regex := _FORMATS.get(str(node.get("format"))):
            conditions.append(pattern(regex))
        return self.rules.lexeme(f"({' & '.join(conditions)}) {literal(ending)}")


def _searched(regex: str) -> str:
    """A schema's pattern may match anywhere, unless it has anchors."""
    is_closed = regex.endswith("$") and not regex.endswith("\\$")
    return f"({'' if regex.startswith('^') else ANY_TEXT} {pattern(regex)} {'' if is_closed else ANY_TEXT})"
