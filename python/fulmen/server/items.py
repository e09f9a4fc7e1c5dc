"""Reads the items inside a body. Unlike its fields they may have further keys, as clients send back all they got."""

from typing import Any

from fulmen.chat.conversation import Message
from fulmen.chat.tools import ToolChoice
from fulmen.server.errors import HttpError

_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


def refuse(where: str, problem: str) -> HttpError:
    return HttpError(f"{where} {problem}", where.split("[")[0].split(".")[0])


def member(item: Any, key: str, kind: type, where: str, default: Any = ...) -> Any:
    """Without a default it is required."""
    if not isinstance(item, dict):
        raise refuse(where, f"is {item!r:.80}; it must be an object")
    if (value := item.get(key)) is None and default is not ...:
        return default
    if not isinstance(value, kind):
        raise refuse(f"{where}.{key}", f"is {value!r:.80}; it must be {_KINDS[kind]}")
    return value


def unsupported(where: str, kind: Any, supported: str) -> HttpError:
    return refuse(where, f"has the type {kind!r:.80}, which is not supported; use only {supported}")


def text_parts(content: Any, where: str, *kinds: str) -> list[dict[str, str]]:
    """A string, or parts of those types, as the parts of a chat message."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise refuse(where, f"is {content!r:.80}; it must be a string or a list of parts")
    parts = []
    for index, part in enumerate(content):
        if (kind := member(part, "type", str, f"{where}[{index}]")) not in kinds:
            raise unsupported(f"{where}[{index}]", kind, ", ".join(kinds))
        parts.append(
            {"type": "text", "text": member(part, kind if kind == "refusal" else "text", str, f"{where}[{index}]")}
        )
    return parts


def function_tool(name: str, description: Any, parameters: Any, strict: Any = None) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def openai_choice(given: Any, parallel: bool | None) -> ToolChoice:
    """Chat nests a choice's details under its type, and Responses does not."""

    def details(item: Any) -> Any:
        kind = member(item, "type", str, "tool_choice")
        if kind not in ("function", "custom", "allowed_tools"):
            raise unsupported("tool_choice", kind, "function or allowed_tools")
        return item.get(kind, item)

    def name(item: Any) -> str:
        return qualified(details(item), "tool_choice")

    mode: Any = "auto" if given is None else given
    names = None
    if isinstance(given, dict) and given.get("type") == "allowed_tools":
        mode = member(details(given), "mode", str, "tool_choice", "auto")
        names = tuple(map(name, member(details(given), "tools", list, "tool_choice")))
    elif isinstance(given, dict):
        return ToolChoice("required", (name(given),), is_single=True)
    if mode not in ("none", "auto", "required"):
        raise refuse("tool_choice", f"is {mode!r:.80}; it must be none, auto, required or an object that names a tool")
    return ToolChoice(mode, names, is_single=parallel is False)


def qualified(item: Any, where: str) -> str:
    """The name under which the model knows a tool."""
    namespace, name = member(item, "namespace", str, where, ""), member(item, "name", str, where)
    return f"{namespace}.{name}" if namespace else str(name)


def with_one_system(messages: list[Message], *, has_late_system: bool) -> list[Message]:
    """Agents send several system messages, of which many templates take only one, and only first."""
    count = next((i for i, each in enumerate(messages) if each["role"] not in ("system", "developer")), len(messages))
    parts = [part for message in messages[:count] for part in message["content"] if part["text"]]
    late = "system" if has_late_system else "user"
    rest = [each | {"role": late} if each["role"] in ("system", "developer") else each for each in messages[count:]]
    return [{"role": "system", "content": "\n\n".join(part["text"] for part in parts)}] * bool(parts) + rest
