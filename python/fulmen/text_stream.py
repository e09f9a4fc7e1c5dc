"""Generated tokens to text, one token at a time, with stop strings."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence, Set
from typing import Any

from fulmen._core import Error
from fulmen.tokenizer import Tokenizer


class TextStream:
    """An incremental detokeniser. The cost of a token does not depend on the length of the text.

    `text` only grows. An unfinished character, and an ending that may yet become a stop string, are held back.
    Once a stop string is `matched`, the text ends before it (after it, without `trim_stop`) and tokens are ignored.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        trim_stop: bool = True,
        shown_tokens: Set[int] = frozenset(),
    ) -> None:
        """`shown_tokens` are never skipped."""
        self.matched: str | None = None
        self._tokenizer = tokenizer
        self._stops = _checked_stops(stop)
        self._skip_special_tokens = skip_special_tokens
        self._shown_tokens = shown_tokens
        self._trim_stop = trim_stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous_id: int | None = None
        self._shown: list[str] = []
        self._held = ""
        self._may_stop = True
        self._finished = False

    @property
    def text(self) -> str:
        """The text that is safe to show so far."""
        self._shown = ["".join(self._shown)]
        return self._shown[0]

    def follow(self, prompt_ids: Any) -> None:
        """Some decoders drop a space that opens the text, and a reply does not open it."""
        self._previous_id = self._tokenizer.last_shown(prompt_ids, skip_special_tokens=self._skip_special_tokens)

    def push(self, token_id: int, *, may_stop: bool = True) -> None:
        """Take the next token. Without `may_stop`, a stop string that ends in it is plain text."""
        if self._finished:
            raise Error(f"token {token_id} was pushed after finish(); start a new TextStream")
        self._may_stop = may_stop
        may_skip = self._skip_special_tokens and token_id not in self._shown_tokens
        piece = self._tokenizer.token_bytes(token_id, self._previous_id, skip_special_tokens=may_skip)
        if piece is not None:
            self._previous_id = token_id
            self._append(self._utf8.decode(piece))
        elif may_stop and self._stops and self.matched is None:
            # A special token shows no text, but it may be asked for as a stop.
            hidden = self._tokenizer.decode([token_id], skip_special_tokens=False)
            if hidden in self._stops:
                self.matched = hidden

    def finish(self) -> None:
        """Release what was held back; an unfinished character becomes U+FFFD."""
        self._append(self._utf8.decode(b"", final=True))
        self._shown.append(self._held)
        self._held = ""
        self._finished = True

    def _append(self, characters: str) -> None:
        if self.matched is not None:
            return
        # No stop string can begin in what is already shown, so only this window needs a search.
        window = self._held + characters
        matches = [
            (start, stop)
            for stop in (self._stops if self._may_stop else ())
            if (start := window.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            start, self.matched = min(matches)  # of two that begin together, the shorter
            end = start if self._trim_stop else start + len(self.matched)
            self._held = ""
        else:
            end = _unfinished_match(window, self._stops)
            self._held = window[end:]
        self._shown.append(window[:end])


def _unfinished_match(text: str, stops: tuple[str, ...]) -> int:
    """Where the longest ending of `text` that begins one of the sorted `stops` starts; `len(text)` if there is none."""
    for start in range(len(text) if stops else 0):
        index = bisect_left(stops, ending := text[start:])
        if index < len(stops) and stops[index].startswith(ending):
            return start
    return len(text)


def _checked_stops(stop: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(stop, Sequence):
        raise Error(f"stop must be a string or a list of strings, not {stop!r}")
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    for entry in stops:
        if not isinstance(entry, str) or not entry:
            raise Error(f"a stop string must be a non-empty str, not {entry!r}; remove it")
    return tuple(sorted(stops))
