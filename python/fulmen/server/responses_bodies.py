"""The body of OpenAI's POST /v1/responses, and its items as a conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from fulmen.chat.conversation import Message
from fulmen.server.items import function_tool, member, qualified, refuse, text_parts, tool_call, unsupported
from fulmen.server.openai_bodies import Effort, StreamOptions
from fulmen.server.schema import CallBody, Count, Many, Model, Sampling, only

_STATELESS = "this server stores nothing, so send the whole conversation as input"
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Reasoning(Model):
    param = "reasoning"

    effort: Effort | None = None
    # The reasoning is returned whole, and the template decides how much of it later turns see.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: str | None = None


class Text(Model):
    param = "text"

    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(Sampling, CallBody):
    input: str | Many[dict[str, Any]]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # None of these can change the reply.
    include: Many[str] | None = None
    metadata: dict[str, str] | None = None
    client_metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    stream_options: StreamOptions | None = None
    max_tool_calls: Count | None = None  # counts only the tools that a server runs
    n: Annotated[Any, only(1)] = None
    background: Annotated[Any, only(False)] = None
    truncation: Annotated[Any, only("disabled")] = None
    top_logprobs: Annotated[Any, only(0)] = None
    context_management: Annotated[Any, only([])] = None
    previous_response_id: Annotated[Any, only(remedy=_STATELESS)] = None
    conversation: Annotated[Any, only(remedy=_STATELESS)] = None


class Declared(NamedTuple):
    """A tool as the client knows it, and as a function. A custom tool takes one string."""

    namespace: str | None
    name: str
    is_custom: bool
    function: dict[str, Any]


def declared_tools(tools: list[Any], where: str = "tools", namespace: str | None = None) -> Iterator[Declared]:
    for index, tool in enumerate(tools):
        here = f"{where}[{index}]"
        kind = member(tool, "type", str, here)
        if kind not in ("function", "custom", "namespace") or (namespace and kind == "namespace"):
            raise unsupported(here, kind, "function, custom and namespace, as this server runs no tools itself")
        name, description = member(tool, "name", str, here), member(tool, "description", str, here, None)
        if kind == "namespace":
            yield from declared_tools(member(tool, "tools", list, here), f"{here}.tools", name)
            continue
        if definition := member(member(tool, "format", dict, here, {}), "definition", str, f"{here}.format", ""):
            description = f"{description or ''}\n\nThe input must follow this grammar:\n{definition}".lstrip()
        parameters = _ONE_STRING if kind == "custom" else tool.get("parameters")
        function = function_tool(
            qualified({"namespace": namespace, "name": name}, here), description, parameters, tool.get("strict")
        )
        yield Declared(namespace, name, kind == "custom", function)


def messages_of(body: ResponsesBody) -> list[Message]:
    """The reasoning, text and calls of one turn are items in a row, and become one message."""
    messages: list[Message] = [{"role": "system", "content": text_parts(body.instructions or "", "instructions")}]
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not items:
        raise refuse("input", "is empty; give a string, or a list of messages")
    for index, item in enumerate(items):
        message, last = _message(item, f"input[{index}]"), messages[-1]
        is_text = "tool_calls" not in message
        goes_on = "reasoning_content" not in message and not (is_text and last["content"] and "tool_calls" not in last)
        if message["role"] == last["role"] == "assistant" and goes_on:
            last["content"] += message["content"]
            if not is_text:
                last.setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _message(item: dict[str, Any], where: str) -> Message:
    match kind := member(item, "type", str, where, "message"):
        case "message":
            if (role := member(item, "role", str, where)) not in ("user", "assistant", "system", "developer"):
                raise refuse(f"{where}.role", f"is {role!r:.80}; it must be user, assistant, system or developer")
            return {"role": role, "content": text_parts(item.get("content"), f"{where}.content", *_TEXT_PARTS)}
        case "reasoning":
            given = item.get("content") or item.get("summary") or []
            parts = text_parts(given, f"{where}.content", "reasoning_text", "summary_text", "text")
            return {"role": "assistant", "content": [], "reasoning_content": "".join(part["text"] for part in parts)}
        case "function_call" | "custom_tool_call":
            text = member(item, "arguments" if kind == "function_call" else "input", str, where)
            arguments = text if kind == "function_call" else {"input": text}
            call = tool_call(member(item, "call_id", str, where), qualified(item, where), arguments)
            return {"role": "assistant", "content": [], "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            content = text_parts(item.get("output"), f"{where}.output", *_TEXT_PARTS)
            return {"role": "tool", "tool_call_id": member(item, "call_id", str, where), "content": content}
        case "item_reference":
            raise refuse(where, f"refers to a stored item; {_STATELESS}")
    raise unsupported(where, kind, "messages, reasoning, and calls of function or custom tools with their outputs")
