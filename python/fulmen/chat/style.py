"""How one model converses: its template, and its forms for tool calls and reasoning. Settings override each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from fulmen import sandbox
from fulmen._core import EngineSettings, Error
from fulmen.chat.calls import families
from fulmen.chat.calls.format import CallFormat
from fulmen.chat.conversation import THINKING_VARIABLES, Conversation
from fulmen.chat.parser import ReasoningFormat
from fulmen.chat.template import ChatTemplate
from fulmen.chat.tool_prompt import Abilities, with_tools_described
from fulmen.grammar.forms import json_object
from fulmen.textfile import read_model_text

_THINK = ReasoningFormat("<think>", "</think>")
_PADDED_THINK = ReasoningFormat("<think>", "</think>", is_padded=True)
_MINIMAX_THINK = ReasoningFormat("<mm:think>", "</mm:think>")

# Under vLLM's and SGLang's names, which differ also by dashes and underscores.
CALL_FORMATS: dict[str, CallFormat] = {
    "deepseek_v32": families.DEEPSEEK_V32,
    "deepseek_v4": families.DEEPSEEK_V4,
    "deepseek_v41": families.DEEPSEEK_V41,
    "minimax_m3": families.MINIMAX_M3,
    **dict.fromkeys(("glm47", "glm45", "glm"), families.GLM),
    **dict.fromkeys(("hermes", "qwen25", "qwen"), families.HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), families.QWEN3_CODER),
    **dict.fromkeys(("llama3_json", "llama3"), families.LLAMA),
}
REASONING_FORMATS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "deepseek_v4", "deepseek_v41"), _THINK),
    **dict.fromkeys(("qwen3", "qwen3_thinking", "glm45", "glm47", "deepseek_r1"), _PADDED_THINK),
    "minimax_m3": _MINIMAX_THINK,
}
# By the start of `model_type`, for a template that does not tell.
_FAMILIES = {
    "deepseek_v32": (families.DEEPSEEK_V32, _THINK),
    "deepseek_v4": (families.DEEPSEEK_V4, _THINK),
    "glm": (families.GLM, _PADDED_THINK),
    "minimax_m3": (families.MINIMAX_M3, _MINIMAX_THINK),
}

Format = TypeVar("Format")


def _named(setting: str, name: str, formats: Mapping[str, Format]) -> Format | None:
    def bare(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    known = {"auto": None, "none": None} | {bare(key): form for key, form in formats.items()}
    if bare(name) not in known:
        raise Error(f"{setting} is {name!r:.80}; it must be auto, none, or one of {', '.join(sorted(formats))}")
    return known[bare(name)]


def _template_source(given: str) -> str:
    """As in vLLM, it is a file or the template itself."""
    is_source = "{{" in given or "{%" in given
    if not is_source and not os.path.exists(path := os.path.expanduser(given)):  # noqa: PTH110, PTH111 (never raise)
        raise Error(f"chat_template is {given!r:.200}, which is no file; give a Jinja file, or the template itself")
    source = given if is_source else read_model_text(Path(path))
    if "{{" not in source and "{%" not in source:
        raise Error(
            f"chat_template is {given!r:.200}, which holds no Jinja template; give one as transformers has them"
        )
    sandbox.render(f"{{% if false %}}{source}{{% endif %}}", {"messages": []}, "chat_template")
    return source


@dataclass(frozen=True)
class ChatSettings:
    """It needs no model, so a mistake shows before any weights are loaded."""

    calls: CallFormat | None
    detects_calls: bool
    reasoning: ReasoningFormat | None
    detects_reasoning: bool
    template: str | None
    variables: dict[str, Any]

    @classmethod
    def read(cls, settings: EngineSettings) -> "ChatSettings":
        calls, reasoning = settings.tool_call_parser, settings.reasoning_parser
        variables = json_object(settings.default_chat_template_kwargs or "{}", "default_chat_template_kwargs")
        try:
            if taken := {"messages", "tools"} & variables.keys():
                raise Error(f"{min(taken)} must come with each request")
            _ = Conversation.read([{"role": "assistant"}], variables, "").thinking
        except Error as error:
            raise Error(f"default_chat_template_kwargs: {error}") from None
        return cls(
            _named("tool_call_parser", calls, CALL_FORMATS),
            calls.lower() == "auto",
            _named("reasoning_parser", reasoning, REASONING_FORMATS),
            reasoning.lower() == "auto",
            _template_source(settings.chat_template) if settings.chat_template else None,
            variables,
        )


class ChatStyle:
    def __init__(self, template: ChatTemplate, model_type: str, settings: ChatSettings) -> None:
        self.template = template
        self._settings = settings
        self._family = next((forms for start, forms in _FAMILIES.items() if model_type.startswith(start)), None)

    @cached_property
    def abilities(self) -> Abilities:
        return Abilities(self.template)

    @cached_property
    def call_format(self) -> CallFormat | None:
        if not self._settings.detects_calls:
            return self._settings.calls
        if (shown := self.abilities.format_among(CALL_FORMATS.values())) is not None:
            return shown
        if self._family is not None and not self.abilities.calls:
            return self._family[0]
        has_own = self.abilities.calls or (self.abilities.tools and not self.template.mentions(families.HERMES.trigger))
        return None if has_own else families.HERMES

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        if not self._settings.detects_reasoning:
            return self._settings.reasoning
        if self.template.mentions(_MINIMAX_THINK.closing):
            return _MINIMAX_THINK
        if self.template.mentions(_THINK.closing):
            return _THINK if self.abilities.reasoning_as_it_is else _PADDED_THINK
        return None if self._family is None else self._family[1]

    @property
    def template_thinks(self) -> bool:
        return self.reasoning_format is not None and self.template.mentions(self.reasoning_format.closing)

    def required_call_format(self) -> CallFormat:
        if self.call_format is None:
            cause = (
                "this model's template writes calls in an unknown form"
                if self._settings.detects_calls
                else "tool_call_parser is none"
            )
            raise Error(f"tools cannot be used, as {cause}; name a parser with --tool-call-parser, or leave them out")
        return self.call_format

    def read(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> Conversation:
        """A request that says whether to think overrides the defaults for that, under whichever name."""
        given = {name: value for name, value in variables.items() if value is not None}
        overridden = THINKING_VARIABLES if given.keys() & {*THINKING_VARIABLES, "reasoning_effort"} else ()
        defaults = {name: value for name, value in self._settings.variables.items() if name not in overridden}
        return self.template.read(messages, dict(variables) | defaults | given)

    def write(self, conversation: Conversation) -> str:
        """The prompt. What the template would drop of tools, calls and results is put into the messages."""
        tools = conversation.variables.get("tools")
        if self.template.is_built_in or not (tools or any("tool_calls" in each for each in conversation.messages)):
            return self.template.write(conversation)
        text = self.template.write(with_tools_described(conversation, self.abilities, self.required_call_format))
        last = tools[-1] if isinstance(tools, list | tuple) and tools else None
        function = last.get("function") if isinstance(last, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if isinstance(name, str) and name.isascii() and name not in text:
            raise Error(f"the chat template drops the tool {name!r:.80} here; give another with --chat-template")
        return text
