"""Tools for a template that would drop them: finds what it can write, and puts the rest into plain messages."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from fulmen._core import Error
from fulmen.chat.calls.format import CallFormat
from fulmen.chat.calls.schema import to_json
from fulmen.chat.conversation import Conversation, Message, calls_of, in_call_order
from fulmen.chat.template import ChatTemplate
from fulmen.chat.tools import functions_of

_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"type": "function", "function": {"name": "probed_tool", "description": "A tool.", "parameters": _PARAMETERS}}
_CALL = ("probed_call", {"key": "value"})
_USER = {"role": "user", "content": "Hello"}
_EXAMPLE = ("function_name", {"parameter_name": "value"})


def _exchange(count: int) -> list[Message]:
    ids = [f"call0000{index}" for index in range(count)]
    calls = [{"id": id, "type": "function", "function": {"name": _CALL[0], "arguments": _CALL[1]}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "probed_result"} for id in ids]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


class Abilities:
    """What a template shows, found by trying it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def tools(self) -> bool:
        return "probed_tool" in self._tried([_USER])

    @property
    def calls(self) -> bool:
        return _CALL[0] in self._one_call

    @cached_property
    def several_calls(self) -> bool:
        return self._tried(_exchange(2)).count(_CALL[0]) >= 2 * self._one_call.count(_CALL[0]) > 0

    @cached_property
    def results(self) -> bool:
        return self.calls and "probed_result" in self._tried(_exchange(1))

    @cached_property
    def late_system(self) -> bool:
        late = [_USER, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "probed_system"}, _USER]
        return "probed_system" in self._tried(late)

    @cached_property
    def reasoning_as_it_is(self) -> bool:
        user, call, result = _exchange(1)
        return ">\nprobed\n\n<" in self._tried([user, call | {"reasoning_content": "\nprobed\n\n"}, result])

    def format_among(self, formats: Iterable[CallFormat]) -> CallFormat | None:
        shown = "".join(self._one_call.split())
        return next((form for form in formats if "".join(form.write([_CALL]).split()) in shown), None)

    @cached_property
    def _one_call(self) -> str:
        return self._tried(_exchange(1)[:2], add_generation_prompt=False)

    def _tried(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages, tools=[_TOOL], **variables)
        except Error:
            return ""


def with_tools_described(
    conversation: Conversation, abilities: Abilities, call_format: Callable[[], CallFormat]
) -> Conversation:
    messages, variables = conversation.messages, dict(conversation.variables)
    moves_results = any(message["role"] == "tool" for message in messages) and not abilities.results
    messages = [dict(message) for message in (in_call_order(messages) if moves_results else messages)]
    for message in messages:
        count = len(message.get("tool_calls", ()))
        if count and not (abilities.calls if count == 1 else abilities.several_calls):
            message["content"] = call_format().write(calls_of(message), message["content"])
            del message["tool_calls"]
    if moves_results:
        messages = _results_from_user(messages, call_format())
    if variables.get("tools") and not abilities.tools:
        description = _description(variables.pop("tools"), call_format())
        if messages[0]["role"] in ("system", "developer"):
            messages[0] = messages[0] | {"content": f"{messages[0]['content']}\n\n{description}"}
        else:
            messages.insert(0, {"role": "system", "content": description})
    return dataclasses.replace(conversation, messages=messages, variables=variables)


def _results_from_user(messages: list[Message], form: CallFormat) -> list[Message]:
    opening, closing = form.result
    changed: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            changed.append(
                {"role": "user", "content": "\n".join(opening + each["content"] + closing for each in group)}
            )
        else:
            changed += group
    return changed


def _description(tools: Any, form: CallFormat) -> str:
    functions = (
        to_json({key: value for key, value in function.items() if key != "strict"})
        for function in functions_of(tools).values()
    )
    return (
        "You can call the functions below. Each line gives one, with a JSON schema of its parameters.\n"
        "<tools>\n" + "\n".join(functions) + "\n</tools>\n\n"
        "When a function would help with the request, call it in exactly this form, and then stop:\n"
        f"{form.write([_EXAMPLE]).strip()}\n\n"
        "You will then be given its result. Once you have all that you need, answer in plain words."
    )
