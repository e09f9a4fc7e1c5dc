"""A conversation to prompt text, by the model's own chat template."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fulmen import sandbox
from fulmen._core import Error, gguf_metadata, is_gguf
from fulmen.chat import deepseek
from fulmen.chat.conversation import Conversation, Message, developer_as_system
from fulmen.textfile import read_json_object, read_model_text
from fulmen.tokenizer import named_special_tokens, read_tokenizer_config

_TELLING_LENGTH = 24  # a shorter text may be in a prompt by chance


class ChatTemplate:
    """The chat format of the model in a folder. Its files are read on first use.

    It comes from chat_template.jinja, else from tokenizer_config.json. DeepSeek V3.2 and V4 ship no template,
    and are known by their tokens. A Jinja `source` replaces all of those.
    """

    def __init__(self, folder: str | os.PathLike[str], source: str | None = None) -> None:
        self._folder = Path(folder)
        self._given = source

    @property
    def is_built_in(self) -> bool:
        return self._deepseek_type is not None

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The prompt as the template alone writes it. `Engine.encode_chat` also guards it, and adds dropped tools.

        `variables` go to the template, for example `tools` or `enable_thinking`.
        """
        return self.write(self.read(messages, variables))

    def read(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> Conversation:
        return Conversation.read(messages, variables, "\n\n" if self._deepseek_type == "deepseek_v4" else "\n")

    def write(self, conversation: Conversation) -> str:
        if self._sources:
            return self._render_jinja(conversation)
        if self._deepseek_type is not None:
            return (deepseek.render_v4 if self._deepseek_type == "deepseek_v4" else deepseek.render_v32)(conversation)
        raise Error(
            f"the model in {str(self._folder)!r} has no chat template; "
            f"{'choose a file with one' if is_gguf(self._folder) else 'put a chat_template.jinja in that folder'}, "
            "give one with --chat-template, or generate from a plain prompt"
        )

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_tokenizer_config(self._folder)

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The model's Jinja templates, by name."""
        if self._given is not None:
            return {"default": self._given}
        path = self._folder / "chat_template.jinja"
        if path.exists():
            others = sorted((self._folder / "additional_chat_templates").glob("*.jinja"))
            return {other.stem: read_model_text(other) for other in others} | {"default": read_model_text(path)}
        entry = self._config.get("chat_template") or []
        if isinstance(entry, str):
            return {"default": entry}
        if isinstance(entry, list) and all(map(_is_named_template, entry)):
            return {item["name"]: item["template"] for item in entry}
        raise Error(
            f"chat_template in {str(self._folder / 'tokenizer_config.json')!r} must be a string "
            f"or a list of objects with a name and a template, not {entry!r:.80}"
        )

    @cached_property
    def _deepseek_type(self) -> str | None:
        """The `model_type` of a model that needs one of DeepSeek's forms."""
        if is_gguf(self._folder) and not self._sources:
            architecture = gguf_metadata(self._folder, "general.").get("architecture")
            return {"deepseek32": "deepseek_v32", "deepseek4": "deepseek_v4"}.get(str(architecture))
        path, config = self._folder / "tokenizer.json", self._folder / "config.json"
        added = read_json_object(path).get("added_tokens") if not self._sources and path.exists() else None
        contents = [token.get("content") for token in added or [] if isinstance(token, dict)]
        if not all(token in contents for token in deepseek.TOKENS):
            return None
        return str(read_json_object(config).get("model_type")) if config.exists() else "deepseek_v32"

    def _render_jinja(self, conversation: Conversation) -> str:
        subject = f"the chat template in {str(self._folder)!r}" if self._given is None else "the given chat template"
        variables = conversation.variables
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise Error(f"{subject} has the variants {sorted(self._sources)} but no 'default'; give one that name")
        source = self._sources[name]
        messages = conversation.messages if "developer" in source else developer_as_system(conversation.messages)
        end = uuid.uuid4().hex  # shows where the last message stops and the template's own text resumes
        if conversation.continues:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + end}]
        context: dict[str, Any] = {"tools": None, "documents": None, **named_special_tokens(self._config)}
        if (thinks := conversation.thinking) is not None:  # each family's template has its own name for it
            context |= {
                "thinking": thinks,
                "enable_thinking": thinks,
                "thinking_mode": "enabled" if thinks else "disabled",
            }
        context |= {name: value for name, value in variables.items() if value is not None or name not in context}
        context |= {"messages": messages, "add_generation_prompt": conversation.add_generation_prompt}
        text = sandbox.render(source, context, subject)
        _check_roles(
            messages, text, lambda marked: sandbox.render(source, context | {"messages": marked}, subject), subject
        )
        if conversation.continues and end not in text:
            raise Error(f"{subject} leaves out the last message, so that cannot be continued")
        return text.partition(end)[0]


def _check_roles(messages: list[Message], text: str, render: Callable[[list[Message]], str], subject: str) -> None:
    """Many templates skip a role that they do not know. Where a role's text is not in sight, a marker shows why."""

    def said(message: Message) -> str:  # templates may write an assistant's tool calls in place of its text
        return "" if "tool_calls" in message else str(message["content"]).strip()

    latest = {message["role"]: said(message) for message in messages if said(message)}
    further = {role: last for role, last in latest.items() if role not in ("user", "assistant")}
    if not (doubtful := [role for role, last in further.items() if len(last) < _TELLING_LENGTH or last not in text]):
        return
    markers = {role: uuid.uuid4().hex for role in latest}
    marked = [m | {"content": m["content"] + markers[m["role"]]} if said(m) else m for m in messages]
    try:
        written = render(marked).lower()
    except Error:  # so the template does read the text
        return
    shown = {role for role, marker in markers.items() if marker in written}
    for role in doubtful:
        is_meant = not shown and role in ("system", "developer")  # as the template shows no message's text at all
        if role not in shown and not is_meant:
            raise Error(f"{subject} drops the messages of the role {role!r:.80}; send them under a role that it knows")


def _is_named_template(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str) and isinstance(item.get("template"), str)
