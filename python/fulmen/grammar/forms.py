"""The forms in which a request may say what its reply must look like."""

import json
from collections.abc import Mapping
from typing import Any

from fulmen import sandbox
from fulmen._core import Error
from fulmen.grammar.lark import ANY_TEXT, FREE_LAYOUT, Grammar, Rules, either, json_value, literal, pattern

FORMS = ("json_schema", "regex", "choice", "ebnf", "structural_tag")


def take_grammar(params: dict[str, Any]) -> Grammar | None:
    """Removes the forms from sampling parameters."""
    given = {form: value for form in FORMS if not is_unset(value := params.pop(form, None))}
    if len(given) > 1:
        raise Error(f"{' and '.join(given)} each constrain the reply; give only one of them")
    return next((grammar_of(form, value, form) for form, value in given.items()), None)


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def grammar_of(form: str, value: Any, field: str) -> Grammar:
    """`field` is the request's name for the value."""
    rules = Rules(field)
    try:
        return rules.grammar(_expression(rules, form, value))
    except RecursionError:
        raise Error(f"{field} is nested too deeply; simplify it") from None


def _expression(rules: Rules, form: str, value: Any) -> str:
    if form == "json_schema":
        return json_value({} if value is True else json_object(value, rules.field), FREE_LAYOUT)
    if form == "structural_tag":
        return _structure(rules, _as_format(json_object(value, rules.field), rules.field))
    if form == "choice":
        if not isinstance(value, list | tuple) or not value or not all(isinstance(item, str) for item in value):
            raise Error(f"{rules.field} is {value!r:.80}; it must be a non-empty list of strings")
        return rules.lexeme(either(map(literal, value)))
    if not isinstance(value, str):
        raise Error(f"{rules.field} is {value!r:.80}; it must be a string")
    if form == "regex":
        return pattern(value)
    return Grammar(rules.field, sandbox.run_grammar_task("convert", value, rules.field)).nested


def json_object(value: Any, field: str) -> dict[str, Any]:
    try:
        found = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"{field} is not valid JSON ({error}); give an object, or its JSON text") from None
    if not isinstance(found, dict):
        raise Error(f"{field} is {value!r:.80}; it must be an object, or its JSON text")
    return found


def _part(node: Any, key: str, kind: type, field: str) -> Any:
    if not isinstance(node, Mapping) or not isinstance(value := node.get(key), kind) or value == []:
        raise Error(
            f"{field} has {node!r:.80}, which needs {key!r} as a {'non-empty ' * (kind is list)}{kind.__name__}"
        )
    return value


def _as_format(tag: dict[str, Any], field: str) -> Any:
    """The older form lists `structures`, and is one case of the newer."""
    if "format" in tag:
        return tag["format"]
    tags = [
        {"begin": _part(each, "begin", str, field), "end": each.get("end")}
        | {"content": {"type": "json_schema", "json_schema": each.get("schema", {})}}
        for each in _part(tag, "structures", list, field)
    ]
    return tag | {"type": "triggered_tags", "tags": tags}


def _structure(rules: Rules, node: Any) -> str:
    def part(key: str, kind: type) -> Any:
        return _part(node, key, kind, rules.field)

    kind = part("type", str)
    if node.get("excludes") or node.get("style", "json") != "json":
        raise Error(f"{rules.field} has excludes or a style, which are not supported; leave them out")
    match kind:
        case "const_string":
            return literal(part("value", str))
        case "any_text":
            return ANY_TEXT
        case "json_schema":
            return rules.rule(_expression(rules, kind, node.get(kind)))
        case "regex":
            return pattern(part("pattern", str))
        case "grammar":
            return rules.rule(_expression(rules, "ebnf", part(kind, str)))
        case "sequence" | "or":
            parts = [_structure(rules, each) for each in part("elements", list)]
            return rules.rule((" | " if kind == "or" else " ").join(parts))
        case "tag":
            return _tag(rules, node)
        case "tags_with_separator":
            one = rules.rule(either(_tag(rules, tag) for tag in part("tags", list)))
            more = "" if node.get("stop_after_first") else f"({literal(part('separator', str))} {one})*"
            return rules.rule(f"({one} {more}){'' if node.get('at_least_one') else '?'}")
        case "triggered_tags":
            return _triggered(rules, node, part("tags", list), part("triggers", list))
    raise Error(f"{rules.field} has a part of the type {kind!r:.80}, which is not supported; see docs/server.md")


def _tag(rules: Rules, tag: Any, written: int = 0) -> str:
    """Less the characters of its beginning that are already `written`."""
    begin, end = (_part(tag, key, str, rules.field) for key in ("begin", "end"))
    content = _part(tag, "content", dict, rules.field)
    inner = _structure(rules, content)
    rest = rules.up_to(end) if inner == ANY_TEXT and end else f"{inner} {literal(end)}"
    return rules.rule(f"{literal(begin[written:])} {rest}")


def _triggered(rules: Rules, node: dict[str, Any], tags: list[Any], triggers: list[Any]) -> str:
    by_trigger: dict[str, list[Any]] = {}
    for tag in tags:
        begin = _part(tag, "begin", str, rules.field)
        trigger = next((each for each in triggers if isinstance(each, str) and each and begin.startswith(each)), None)
        if trigger is None:
            raise Error(
                f"{rules.field} has a tag that begins with {begin!r:.80}, which starts with no trigger; add one"
            )
        by_trigger.setdefault(trigger, []).append(tag)
    after_text = rules.rule(
        either(
            f"{rules.up_to(trigger)} {either(_tag(rules, tag, len(trigger)) for tag in own)}"
            for trigger, own in by_trigger.items()
        )
    )
    more = "" if node.get("stop_after_first") else f"{after_text}* {ANY_TEXT}"
    if node.get("at_least_one"):
        return rules.rule(f"{either(_tag(rules, tag) for tag in tags)} {more}")
    return rules.rule(more or f"{after_text} | {ANY_TEXT}")
