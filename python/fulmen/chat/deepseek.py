"""The chat forms of DeepSeek V3.2 and V4, whose checkpoints have no template."""

from itertools import groupby

from fulmen._core import Error
from fulmen.chat import deepseek_tools
from fulmen.chat.calls.families import DEEPSEEK_V4, DEEPSEEK_V32
from fulmen.chat.calls.format import CallFormat
from fulmen.chat.conversation import (
    EFFORTS,
    THINKING_VARIABLES,
    Conversation,
    Message,
    calls_of,
    developer_as_system,
    in_call_order,
)

# DeepSeek spells its tokens with full-width bars and lower blocks.
TOKENS = _BEGIN, _END, _USER, _ASSISTANT = tuple(
    f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")
    for name in ("begin of sentence", "end of sentence", "User", "Assistant")
)
_THINK, _END_THINK = "<think>", "</think>"
_VARIABLES = (*THINKING_VARIABLES, "reasoning_effort", "tools", "response_schema")

# Part of V4's prompt format, as DeepSeek's encoder (deepseek-recipe, MIT) writes it: the model knows these exact bytes.
_HIGH_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, "
    "rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
)
_MAX_EFFORT = (
    "Reasoning Effort: Beyond maximum \u2014 exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the "
    "problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying "
    "cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are certain "
    "that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
_PREAMBLES: dict[str | None, str] = {"minimal": "", "low": "", "max": _MAX_EFFORT}


def render_v32(conversation: Conversation) -> str:
    """Each user message opens the assistant's turn. Only the turns after the last one keep their reasoning."""
    messages = _checked(conversation)
    if instructions := deepseek_tools.for_v32(conversation.variables):
        first = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": first + instructions})
    roles = [message["role"] for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    parts = [_BEGIN]
    for index, message in enumerate(messages):
        thinks, is_last = conversation.thinking and index >= last_user, index == len(messages) - 1
        opens, tag = conversation.add_generation_prompt or not is_last, _THINK if thinks else _END_THINK
        if message["role"] == "user":
            parts += [_USER, message["content"], _ASSISTANT + tag if opens else ""]
        elif message["role"] == "tool":
            parts += ["" if roles[index - 1] == "tool" else "\n\n<function_results>", "\n"]
            parts += [_result(message, DEEPSEEK_V32)]
            if is_last or roles[index + 1] != "tool":
                parts += ["\n</function_results>", "\n\n" + tag if opens else ""]
        elif message["role"] == "system" or (is_last and conversation.continues):
            parts += [_said(message, DEEPSEEK_V32)]
        else:
            parts += [_reasoning(message) + _END_THINK if thinks else "", _said(message, DEEPSEEK_V32), _END]
    return "".join(parts)


def render_v4(conversation: Conversation) -> str:
    """System messages move to the front, and results and a user's messages in a row form one turn.

    It thinks by default. Earlier reasoning is kept only where there are tools.
    """
    messages, thinks = _checked(conversation), conversation.thinking is not False
    turns = [message for message in messages if message["role"] != "system"]
    parts = [
        _BEGIN,
        _PREAMBLES.get(conversation.variables.get("reasoning_effort"), _HIGH_EFFORT) if thinks else "",
        _paragraphs([message["content"] for message in messages if message["role"] == "system"]),
        deepseek_tools.for_v4(conversation.variables),
    ]
    for is_assistant, group in groupby(enumerate(turns), lambda item: item[1]["role"] == "assistant"):
        if not is_assistant:
            said = [each["content"] if each["role"] == "user" else _result(each, DEEPSEEK_V4) for _, each in group]
            parts += [_USER, _paragraphs(said)]
            continue
        for index, message in group:
            goes_on = conversation.continues and index == len(turns) - 1
            keeps = thinks and (goes_on or conversation.variables.get("tools"))
            parts += [_ASSISTANT, _THINK + _reasoning(message) if keeps else "", _END_THINK]
            parts += [_said(message, DEEPSEEK_V4), "" if goes_on else _END]
    if conversation.add_generation_prompt:
        parts += [_ASSISTANT, _THINK if thinks else _END_THINK]
    return "".join(parts)


def _said(message: Message, form: CallFormat) -> str:
    return form.write(calls_of(message), message["content"]) if "tool_calls" in message else str(message["content"])


def _result(message: Message, form: CallFormat) -> str:
    return f"{form.result[0]}{message['content']}{form.result[1]}"


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _reasoning(message: Message) -> str:
    return str(message.get("reasoning_content", ""))


def _checked(conversation: Conversation) -> list[Message]:
    messages, variables = developer_as_system(conversation.messages), conversation.variables
    for name, value in variables.items():
        if name not in _VARIABLES and value not in (None, []):
            raise Error(f"DeepSeek's built-in chat form has no variable {name!r:.80}; it takes {', '.join(_VARIABLES)}")
    if (effort := variables.get("reasoning_effort")) not in (None, *EFFORTS):
        raise Error(f"reasoning_effort is {effort!r:.80}; it must be one of {', '.join(EFFORTS)}")
    for index, message in enumerate(messages):
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise Error(
                f"messages[{index}] has the role {message['role']!r:.80}; "
                "DeepSeek's built-in chat form takes 'system', 'user', 'assistant' and 'tool'"
            )
    return in_call_order(messages)
