"""A reply's text as events: reasoning, content and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from fulmen.chat.calls.format import CallFormat
from fulmen.chat.calls.schema import Schema
from fulmen.chat.reader import NEWLINES, SPACES, Event, Reader, Reading

_text = partial(Event, "text")
_BLANKS = ("", "\n", "\n\n")  # that may come before the first tag


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    is_padded: bool = False  # its template puts line ends around the reasoning, and strips any others


class Start(Enum):
    """Where the prompt leaves the model."""

    in_reasoning = auto()
    in_content = auto()
    undecided = auto()


@dataclass(frozen=True)
class Syntax:
    """What one request's replies are read as."""

    reasoning: ReasoningFormat | None
    start: Start
    calls: CallFormat | None
    tools: Mapping[str, Schema]
    has_fixed_answer: bool = False  # then the content is that or calls, and the answer may quote any tag
    separates_reasoning: bool = True


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._reader = Reader()
        self._reading = self._reply()

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """The events that are now certain. Text that could begin a marker is held back until `last`."""
        self._reader.add(text, last=last)
        return list(iter(lambda: next(self._reading, None), None))

    def _reply(self) -> Reading[None]:
        syntax, reader = self._syntax, self._reader
        if syntax.reasoning is not None and syntax.start is not Start.in_content:
            yield from self._reasoning(syntax.reasoning)
        if syntax.calls is not None:
            yield from self._content(syntax.calls)
        yield from reader.until((), _text)

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        reader, separates = self._reader, self._syntax.separates_reasoning
        tag: str | None = ""
        if self._syntax.start is Start.undecided:
            tag = yield from reader.take(*(blank + each for blank in _BLANKS for each in (form.opening, form.closing)))
            if tag is None:
                return
            if not separates:
                yield _text(tag)
        trims = form.is_padded and separates
        if not (tag and tag.endswith(form.closing)):
            if trims:
                yield from reader.run(NEWLINES)
            closings = (form.closing, "\n" * trims + form.closing)
            tag = yield from reader.until(closings, partial(Event, "reasoning") if separates else _text)
            if tag and not separates:
                yield _text(tag)
        if form.is_padded and (blank := (yield from reader.run(NEWLINES))) and not separates:
            yield _text(blank)

    def _content(self, form: CallFormat) -> Reading[None]:
        reader = self._reader
        triggers = (form.trigger, form.lead + form.trigger)
        if self._syntax.has_fixed_answer:
            if trigger := (yield from reader.take(*triggers)):
                yield from self._calls(form, trigger)
            else:
                return
        elif form.may_omit_trigger:
            yield from self._calls(form, "")
        while trigger := (yield from reader.until(triggers, _text)):
            yield from self._calls(form, trigger)

    def _calls(self, form: CallFormat, trigger: str) -> Reading[None]:
        """What turns out to be no call is text."""
        reader = self._reader
        while True:
            reader.record = record = [trigger]
            has_called = yield from form.read(reader, self._syntax.tools)
            reader.record = None
            if not has_called:
                if text := "".join(record):
                    yield _text(text)
                return
            blank = yield from reader.run(SPACES)
            if not (trigger := (yield from reader.take(form.trigger)) or ""):
                if blank and (yield from reader.peek()):
                    yield _text(blank)
                return
