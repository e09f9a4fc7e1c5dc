"""Reads a model's text as it arrives, in time that is linear in its length.

A parser is a generator. It yields an event, or None to wait for more text. It sees the text only through `Reader`,
whose methods wait until their answer is certain. So no split of the text into pieces can change what it finds.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

Kind = Literal["reasoning", "text", "call", "arguments"]


class Event(NamedTuple):
    """A piece of reasoning or of text, the name that opens a call, or a piece of the JSON of that call's arguments."""

    kind: Kind
    text: str


Result = TypeVar("Result")
Reading = Generator[Event | None, None, Result]
Sink = Callable[[str], Event | None]

SPACES = re.compile(r"\s*")
NEWLINES = re.compile(r"\n*")


@lru_cache(maxsize=256)
def _search(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for the longest marker and for an unfinished one at the end, and the greatest length."""
    beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, unfinished = (
        "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) if texts else "(?!)"
        for texts in (markers, beginnings)
    )
    return re.compile(whole), re.compile(rf"(?:{unfinished})\Z"), max(map(len, markers), default=0)


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._is_whole = False
        self.record: list[str] | None = None  # if it is a list, it gets all that is read

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._is_whole = self._text[self._at :] + text, 0, last

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._is_whole:
            yield None
        return self._text[self._at : self._at + 1]

    def take(self, *options: str) -> Reading[str | None]:
        """Reads the longest of the options that comes next, if any does."""
        whole, unfinished, _ = _search(options)
        yield from self.peek()
        while not self._is_whole and unfinished.match(self._text, self._at):
            yield None
        found = whole.match(self._text, self._at)
        return self._advance(found.end()) if found else None

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Reads what a pattern such as `[a-z]*` matches. It returns that, unless there is a `sink` to take it."""
        pieces: list[str] = []
        while True:
            found = characters.match(self._text, self._at)
            yield from self._pass(found.end() if found else self._at, sink or pieces.append)
            if self._at < len(self._text) or self._is_whole:
                return "".join(pieces)
            yield None

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the first marker, and returns that marker, or None at the end."""
        whole, unfinished, longest = _search(markers)
        while True:
            end = len(self._text)
            found = whole.search(self._text, self._at)
            if not self._is_whole and (found is None or found.start() > end - longest):
                held = unfinished.search(self._text, max(self._at, end - longest))
                end = held.start() if held else end
            if found and found.start() < end:
                yield from self._pass(found.start(), sink)
                return self._advance(found.end())
            yield from self._pass(end, sink)
            if self._is_whole:
                return None
            yield None

    def text_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def _pass(self, end: int, sink: Sink) -> Reading[None]:
        if end > self._at and (event := sink(self._advance(end))) is not None:
            yield event

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.record is not None:
            self.record.append(text)
        return text
