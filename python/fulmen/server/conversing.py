"""What the three chat APIs share: a `ChatRequest` becomes a prompt and a grammar, and a reply becomes a transcript."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from fulmen._core import Error
from fulmen.chat.turn import ChatRequest, Turn, markup_tokens
from fulmen.engine import Engine
from fulmen.request import Request
from fulmen.server.call import Call
from fulmen.server.errors import HttpError, fault_in
from fulmen.server.transcript import Step, Transcript
from fulmen.server.wire import Frame


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """An error that does not begin with another field's name is about this one."""
    try:
        yield
    except Error as error:
        first = str(error).split(" ")[0].split("[")[0].split(".")[0]
        if first in ("tools", "tool_choice", "response_format", "text", "output_config", field):
            raise HttpError(str(error), first) from None
        raise HttpError(f"{field}: {error}", field) from None


def prompt_ids(engine: Engine, request: ChatRequest) -> list[int]:
    with blaming("messages"):
        return engine.prompt_of(Turn(request, engine.chat_style).conversation).ids


class ConversingCall(Call):
    needs_json_type = True
    takes_batches = False
    prompt_field = "messages"

    def _converse(self, request: ChatRequest) -> dict[str, Any]:
        """Returns the prompt's argument, which stands in for the conversation until the cheap checks have passed."""
        self._need_tokenizer()
        self.field_names |= {"prompt": self.prompt_field, "tools": "tools"}
        self._unwritten = [request]
        return {"prompt": ""}

    def _encode(self, text: str) -> list[int]:
        with blaming(self.prompt_field):
            turn = Turn(self._unwritten.pop(), self._engine.chat_style)  # not kept while the request waits
            prompt = self._engine.prompt_of(turn.conversation)
            self._syntax, self._grammar = turn.plan(prompt.text)
        self._markup = markup_tokens(self._syntax, self._engine.tokenizer)
        return prompt.ids

    def _completed(self, request: Request) -> Request:
        return dataclasses.replace(super()._completed(request), shown_tokens=self._markup)

    @cached_property
    def _transcripts(self) -> list[Transcript]:
        return [Transcript(self._syntax, self._engine.tokenizer) for _ in self.generations]


class BlockCall(ConversingCall):
    """An API with one reply to a request, whose stream has named events and no last line."""

    last_line = b""
    _characters = 0
    _has_begun = False

    @abstractmethod
    def _opening(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _events_of(self, step: Step) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _ending(self) -> list[dict[str, Any]]: ...

    def frame(self, event: Any) -> Frame:
        return Frame(event, event["type"])

    def events(self, index: int, tokens: int | None) -> list[Any]:
        if tokens is None and (fault := fault_in(self.generations[0])) is not None:
            raise fault
        events = self._begin() + [event for step in self._advance(tokens) for event in self._events_of(step)]
        return events + (self._ending() if tokens is None else [])

    def _begin(self) -> list[dict[str, Any]]:
        has_begun, self._has_begun = self._has_begun, True
        return [] if has_begun else self._opening()

    def _advance(self, tokens: int | None) -> list[Step]:
        text = self.generations[0].reply(tokens, lazy=True)["text"]
        fresh, self._characters = text[self._characters :], len(text)
        return self._transcripts[0].add(fresh, last=tokens is None)

    @property
    def _finish(self) -> dict[str, Any]:
        return self.generations[0].finish_reason or {}

    @property
    def _reasoning_tokens(self) -> int:
        ids = self.generations[0].output_ids
        return self._transcripts[0].reasoning_tokens(ids, len(ids))
