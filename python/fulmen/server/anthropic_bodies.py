"""The bodies of Anthropic's POST /v1/messages and its count_tokens, as a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fulmen.chat.calls.schema import to_json
from fulmen.chat.conversation import Message
from fulmen.chat.style import ChatStyle
from fulmen.chat.tools import ToolChoice
from fulmen.chat.turn import ChatRequest
from fulmen.server import answers
from fulmen.server.items import function_tool, member, refuse, text_parts, tool_call, unsupported, with_one_system
from fulmen.server.openai_bodies import Effort, Thinking
from fulmen.server.schema import CallBody, Count, Many, Model, Sampling, Stops, only

# Claude Code begins its system text with this line. It changes with each request, so nothing would ever be cached.
_BILLING_LINE = "x-anthropic-billing-header:"


class OutputConfig(Model):
    param = "output_config"

    effort: Effort | None = None
    format: dict[str, Any] | None = None


class Choice(Model):
    param = "tool_choice"

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class CountBody(Model):
    messages: Annotated[Many[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    system: str | Many[dict[str, Any]] | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the beta's name for output_config.format
    chat_template_kwargs: dict[str, Any] | None = None
    # These have no effect.
    metadata: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None
    diagnostics: dict[str, Any] | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    store: bool | None = None
    betas: Many[str] | None = None
    mcp_servers: Annotated[Any, only([])] = None

    @property
    def formats(self) -> list[answers.Answer]:
        given = self.output_config.format if self.output_config else None
        return answers.of_format(given, "output_config.format") + answers.of_format(self.output_format, "output_format")


class MessagesBody(CountBody, Sampling, CallBody):
    max_tokens: Count
    stop_sequences: Stops | None = None
    n: Annotated[Any, only(1)] = None
    stop: Annotated[Any, only(remedy="use stop_sequences")] = None


def chat_request(body: CountBody, style: ChatStyle, answer: answers.Answer | None) -> ChatRequest:
    system = text_parts(body.system or "", "system", "text")
    messages = [{"role": "system", "content": [part for part in system if not part["text"].startswith(_BILLING_LINE)]}]
    for index, message in enumerate(body.messages):
        messages += _messages(message, f"messages[{index}]")
    variables = (body.chat_template_kwargs or {}) | (body.thinking.variables if body.thinking else {})
    if body.output_config and body.output_config.effort:
        variables["reasoning_effort"] = body.output_config.effort
    if messages[-1]["role"] == "assistant" and messages[-1]["content"] and not messages[-1].get("tool_calls"):
        variables["continue_final_message"] = True
    return ChatRequest(
        with_one_system(messages, has_late_system=style.abilities.late_system),
        variables,
        [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ())],
        _choice(body.tool_choice or Choice(type="auto")),
        None if answer is None else answer.grammar,
        None if answer is None else answer.told,
    )


def _tool(tool: dict[str, Any], where: str) -> dict[str, Any]:
    if (kind := member(tool, "type", str, where, "custom")) != "custom":
        raise unsupported(where, kind, "tools with an input_schema, as this server knows and runs none itself")
    description = member(tool, "description", str, where, None)
    if examples := member(tool, "input_examples", list, where, []):
        description = "\n".join([description or "", "Examples of its input:", *map(to_json, examples)]).lstrip()
    name, schema = member(tool, "name", str, where), member(tool, "input_schema", dict, where)
    return function_tool(name, description, schema, tool.get("strict"))


def _choice(given: Choice) -> ToolChoice:
    if (given.type == "tool") != (given.name is not None):
        raise refuse("tool_choice", "must have a name if its type is 'tool', and only then")
    if given.name is not None:
        return ToolChoice("required", (given.name,), is_single=True)
    mode: Any = "required" if given.type == "any" else given.type
    return ToolChoice(mode, is_single=bool(given.disable_parallel_tool_use))


def _messages(given: dict[str, Any], where: str) -> list[Message]:
    """A user's results become messages of their own, before the rest."""
    if (role := member(given, "role", str, where)) not in ("user", "assistant", "system"):
        raise refuse(f"{where}.role", f"is {role!r:.80}; it must be user, assistant or system")
    if not isinstance(blocks := given.get("content"), list):
        return [{"role": role, "content": text_parts(blocks, f"{where}.content")}]
    parts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate(blocks):
        here = f"{where}.content[{index}]"
        match member(block, "type", str, here), role:
            case "text", _:
                parts += text_parts(member(block, "text", str, here), here)
            case "thinking", "assistant":
                thoughts.append(member(block, "thinking", str, here))
            case "redacted_thinking", "assistant":  # only Anthropic can read it
                pass
            case "tool_use", "assistant":
                id, name = member(block, "id", str, here), member(block, "name", str, here)
                calls.append(tool_call(id, name, member(block, "input", dict, here)))
            case "tool_result", "user":
                results.append(_result(block, here))
            case kind, _:
                raise unsupported(here, kind, "text, a user's tool_result, and an assistant's thinking and tool_use")
    message = {"role": role, "content": parts, "reasoning_content": "".join(thoughts) or None, "tool_calls": calls}
    return results + [message] * bool(parts or not results)


def _result(block: dict[str, Any], where: str) -> Message:
    parts = text_parts(block.get("content") or "", f"{where}.content", "text")
    if member(block, "is_error", bool, where, False):  # no template has a field for it
        parts[0]["text"] = f"Error: {parts[0]['text']}"
    return {"role": "tool", "tool_call_id": member(block, "tool_use_id", str, where), "content": parts}
