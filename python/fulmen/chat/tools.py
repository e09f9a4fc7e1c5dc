"""The tools of a request, and what it asks the model to do with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fulmen._core import Error
from fulmen.chat.calls.format import NAME

_LONGEST_NAME = 256
_EXAMPLE = "{'type': 'function', 'function': {'name': 'f', 'parameters': {'type': 'object'}}}"


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # if only these may be called
    is_single: bool = False


def functions_of(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Checks tools in the form of OpenAI's chat, and returns each one's function by its name."""
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise Error(f"tools must be a list like [{_EXAMPLE}], not {tools!r:.80}")
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise Error(f"tools[{index}] is {tool!r:.80}; only tools like {_EXAMPLE} are supported")
        name = function.get("name")
        if not (
            isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and NAME.fullmatch(name) and name.isprintable()
        ):
            raise Error(
                f"tools[{index}] has the name {name!r:.80}; give it 1 to {_LONGEST_NAME} characters, "
                "without spaces, quotes, backslashes or angle brackets"
            )
        if name in functions:
            raise Error(f"tools has two tools named {name!r}; rename one")
        for key, kind, what in (
            ("description", str, "a string"),
            ("parameters", dict, "a JSON schema, as an object"),
            ("strict", bool, "true or false"),
        ):
            if not isinstance(value := function.get(key), kind | None):
                raise Error(f"tools[{index}] has the {key} {value!r:.80}; it must be {what}")
        if (told := (function.get("parameters") or {}).get("type", "object")) != "object":
            raise Error(f"tools[{index}] has parameters of the type {told!r:.80}; they must be of the type 'object'")
        functions[name] = function
    return functions
