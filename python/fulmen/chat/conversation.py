"""Messages and switches as clients send them, checked and brought into the one form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from fulmen._core import Error, JsonExtent

Message = dict[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MOST_ARGUMENTS = 500_000  # values; Python builds them in one go, and no other thread runs meanwhile
_THINKING_SWITCHES = ("thinking", "enable_thinking")
_THINKING_MODES = {"enabled": True, "adaptive": True, "disabled": False}
THINKING_VARIABLES = (*_THINKING_SWITCHES, "thinking_mode")
TOO_DEEP = "the messages or their variables are nested too deeply"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: dict[str, Any]
    add_generation_prompt: bool
    continues: bool  # the reply goes on with the last message

    @classmethod
    def read(cls, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], joint: str) -> "Conversation":
        """`joint` goes between a message's text parts."""
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise Error(
                f"messages must be a non-empty list like [{{'role': 'user', 'content': 'Hi'}}], not {messages!r:.80}"
            )
        calls = _Calls()
        try:
            checked = [_checked_message(message, f"messages[{i}]", joint, calls) for i, message in enumerate(messages)]
        except RecursionError:
            raise Error(TOO_DEEP) from None
        rest = dict(variables)
        for name in ("add_generation_prompt", "continue_final_message", *_THINKING_SWITCHES):
            if not isinstance(rest.get(name), bool | None):
                raise Error(f"{name} must be True or False, not {rest[name]!r:.80}")
        continues = bool(rest.pop("continue_final_message", None) or checked[-1].get("prefix"))
        if any(message.get("prefix") for message in checked[:-1]) or (continues and checked[-1]["role"] != "assistant"):
            raise Error("prefix and continue_final_message apply only to the last message, from the assistant")
        return cls(checked, rest, rest.pop("add_generation_prompt", None) is not False and not continues, continues)

    @property
    def thinking(self) -> bool | None:
        """Whether the model is to think, under any of the names for that; None if that is not said."""
        switches = {self.variables.get(name) for name in _THINKING_SWITCHES} - {None}
        if len(switches) > 1:
            raise Error("thinking and enable_thinking disagree; give only one of them")
        effort = self.variables.get("reasoning_effort")
        by_effort = None if effort is None else effort != "none"
        return switches.pop() if switches else _THINKING_MODES.get(str(self.variables.get("thinking_mode")), by_effort)


def developer_as_system(messages: list[Message]) -> list[Message]:
    """OpenAI's newer name for the system, which most templates would drop without a word."""
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def calls_of(message: Message) -> list[tuple[str, Mapping[str, Any]]]:
    """The name and the arguments of each of a checked message's calls."""
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    for function in functions:
        if not isinstance(function.get("name"), str) or not isinstance(function["arguments"], Mapping):
            raise Error(f"a call in tool_calls is {function!r:.80}; it needs a name, and an object as its arguments")
    return [(function["name"], function["arguments"]) for function in functions]


def in_call_order(messages: list[Message]) -> list[Message]:
    """For a form without ids, in which only its place says which call a result answers."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result:
            if not (calls := ordered[-1].get("tool_calls") if ordered else None):
                raise Error("a message has the role 'tool' but follows no tool_calls; put it right after its call")
            places = {str(call.get("id")): place for place, call in enumerate(calls)}
            run.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        ordered += run
    return ordered


class _Calls:
    """Reads one conversation's tool calls. OpenAI's clients send arguments as JSON text; templates expect a mapping."""

    def __init__(self) -> None:
        self._values = 0

    def checked(self, call: Any, where: str) -> dict[str, Any]:
        if not isinstance(call, Mapping):
            raise Error(f"{where} must be an object, not {call!r:.80}")
        if "function" in call:
            return {**call, "function": self.checked(call["function"], f"{where}.function")}
        if not isinstance(text := call.get("arguments") or "{}", str):
            return dict(call)
        self._values += JsonExtent(text.encode(errors="replace")).values
        if self._values > _MOST_ARGUMENTS:
            raise Error(f"{where} brings the tool calls' arguments past {_MOST_ARGUMENTS:,} values; send fewer")
        try:
            arguments = json.loads(text, parse_int=lambda digits: int(digits))  # a call lets other threads run
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise Error(f"{where}.arguments must be the JSON text of an object, not {text!r:.80}")
        return {**call, "arguments": arguments}


def _checked_message(given: Any, where: str, joint: str, reader: _Calls) -> Message:
    """A copy whose content is a string. Nulls are left out: templates test for a key, and clients write them all."""
    if not isinstance(given, Mapping):
        raise Error(f"{where} must be an object with a role and a content, not {given!r:.80}")
    message = {key: value for key, value in given.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise Error(f"{where} needs a role such as 'system', 'user' or 'assistant', not {role!r:.80}")
    if isinstance(content, list):
        content = joint.join(_part_text(part, where) for part in content)
    elif content is None and role == "assistant":
        content = message.get("refusal", "")
    if not isinstance(content, str):
        raise Error(f"{where} needs a string or a list of text parts as its content, not {content!r:.80}")
    if "function_call" in message or "audio" in message:
        raise Error(f"{where} has a function_call or audio, which templates do not read; use tool_calls, or text")
    if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
        raise Error(f"{where}.tool_calls must be a list, not {calls!r:.80}")
    if calls:
        message["tool_calls"] = [reader.checked(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    if "reasoning" in message:  # vLLM's name for it
        message.setdefault("reasoning_content", message["reasoning"])
    for name, kind in (("prefix", bool), ("reasoning_content", str)):
        if name in message and not isinstance(message[name], kind):
            raise Error(f"{where}.{name} must be a {kind.__name__}, not {message[name]!r:.80}")
    return message | {"content": content}


def _part_text(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("text", "refusal") and isinstance(text := part.get(kind), str):
        return text
    raise Error(f"{where} has the part {part!r:.80}; only parts like {{'type': 'text', 'text': 'Hi'}} are supported")
