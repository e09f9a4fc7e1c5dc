"""Keeps a conversation's text from spelling control tokens, such as those that open a turn.

Before a template sees the text, the first character of each such spelling gives way to a stand-in. So the control
tokens in what it writes are its own. The stand-ins then become their characters again, to be tokenized as text.
"""

import dataclasses
import json
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fulmen._core import Error
from fulmen.chat.conversation import Conversation
from fulmen.tokenizer import WITHIN_A_TURN, Tokenizer

_OWN_ROLES = ("assistant", "system", "developer")
# Rare ideographs: they have no letter case and print as themselves, so a template's filters leave them alone.
_STAND_INS = range(0x20000, 0x2A6D0)
_ATTEMPTS = 100


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    offsets: list[tuple[int, int]]  # of each token in the text, if they were asked for


def _alternatives(words: list[str]) -> str:
    """A pattern for the longest of the words, shaped as a trie, since some models have a thousand control tokens."""
    tails: dict[str, list[str]] = {}
    for word in filter(None, words):
        tails.setdefault(word[0], []).append(word[1:])
    branches = [
        re.escape(head + rest[0]) if len(rest) == 1 else re.escape(head) + _alternatives(rest)
        for head, rest in tails.items()
    ]
    return f"(?:{'|'.join(branches) or '(?!)'}){'?' if '' in words else ''}"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):
        yield "0" * int(value.bit_length() * math.log10(2) + 1)  # its digits would be slow to work out
    elif isinstance(value, Mapping):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list | tuple) else value


def _changed(conversation: Conversation, change: Callable[[str, bool], str]) -> Conversation:
    """`change` gets each text, and whether it is the model's or the system's own. Arguments of calls are not."""

    def changed(value: Any, is_own: bool) -> Any:
        return _mapped(value, lambda text: change(text, is_own))

    messages = [
        {
            changed(key, False): changed(value, message["role"] in _OWN_ROLES and key != "tool_calls")
            for key, value in message.items()
        }
        for message in conversation.messages
    ]
    return dataclasses.replace(conversation, messages=messages, variables=changed(conversation.variables, False))


def _with_stand_ins(text: str, positions: Iterable[int], stand_ins: dict[str, str]) -> str:
    pieces, done = [], 0
    for position in positions:
        pieces += [text[done:position], stand_ins[text[position]]]
        done = position + 1
    return "".join(pieces) + text[done:]


def _escaped(letter: str) -> str:
    return json.dumps(letter)[1:-1]


class Guard:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tokens = list(tokenizer.control_tokens)
        self._ids = set(tokenizer.control_tokens.values())
        self._openers = {token[0] for token in tokens}
        self._beginnings = {token[:length] for token in tokens for length in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)
        self._any_token = re.compile(_alternatives(tokens))
        self._turn_token = re.compile(_alternatives([token for token in tokens if not WITHIN_A_TURN.fullmatch(token)]))
        marks = _alternatives([opener for opener in self._openers if not opener.isalnum()])
        self._any_opener = re.compile(marks)
        self._turn_opener = re.compile(f"(?!{_alternatives(list(filter(WITHIN_A_TURN.fullmatch, tokens)))}){marks}")

    def encode(
        self,
        conversation: Conversation,
        render: Callable[[Conversation], str],
        most_characters: int,
        check_length: Callable[[str], None],
        *,
        offsets: bool = False,
    ) -> Prompt:
        given = "".join(_strings([conversation.messages, conversation.variables]))
        if len(given) > most_characters:
            raise Error(
                f"the prompt's messages and variables have {len(given):,} characters, and this context allows "
                f"{most_characters:,}; shorten the prompt"
            )
        stand_ins = self._choose_stand_ins(given)
        has_openers = any(opener in given for opener in self._openers)
        written = self._render_guarded(conversation, render, stand_ins) if has_openers else render(conversation)
        text = written
        for opener, stand_in in stand_ins.items():
            text = text.replace(stand_in, opener)
        check_length(text)
        own = [match.span() for match in self._any_token.finditer(written)]
        if text == written or own == [match.span() for match in self._any_token.finditer(text)]:
            ids, spans = self._tokenizer.encode_chat_text(text, offsets=offsets)
            if self._count_controls(ids) <= len(own):  # a normaliser can make one out of other characters
                return Prompt(ids, text, spans)
        return self._encode_as_text(text, own, stand_ins, offsets)

    def _render_guarded(
        self, conversation: Conversation, render: Callable[[Conversation], str], stand_ins: dict[str, str]
    ) -> str:
        """A template that edits text could make a token out of what spelt none, but not with every opener hidden.

        That would keep it from finding other markup, so it is done only where the control tokens would differ.
        """

        def write(hidden: Conversation) -> str:
            written = render(hidden)
            for stand_in in stand_ins.values():  # as `tojson` may have written it
                written = written.replace(_escaped(stand_in), stand_in)
            return written

        def hide_tokens(text: str, is_own: bool) -> str:
            return self._hide(text, self._turn_token if is_own else self._any_token, stand_ins)

        def hide_openers(text: str, is_own: bool) -> str:
            return (self._turn_opener if is_own else self._any_opener).sub(lambda match: stand_ins[match[0]], text)

        without_tokens = _changed(conversation, hide_tokens)
        without_openers = _changed(without_tokens, hide_openers)
        written = write(without_tokens)
        safe = written if without_openers == without_tokens else write(without_openers)
        return written if self._any_token.findall(written) == self._any_token.findall(safe) else safe

    def _encode_as_text(
        self, text: str, own: list[tuple[int, int]], stand_ins: dict[str, str], offsets: bool
    ) -> Prompt:
        """Now it is the template's own tokens that begin with a stand-in, and the tokenizer knows them only so."""
        marked = _with_stand_ins(text, (start for start, _ in own), stand_ins)
        ids, spans = self._tokenizer.encode_chat_text(marked, stand_ins, offsets=offsets)
        if self._count_controls(ids) > len(own):
            raise Error("a message spells a control token, which this tokenizer cannot write as text; remove it")
        return Prompt(ids, text, spans)

    def _count_controls(self, ids: list[int]) -> int:
        return sum(map(self._ids.__contains__, ids))

    def _choose_stand_ins(self, given: str) -> dict[str, str]:
        drawn = map(chr, random.SystemRandom().sample(_STAND_INS, len(self._openers) + _ATTEMPTS))
        unused = (letter for letter in drawn if letter not in given and _escaped(letter) not in given)
        stand_ins = dict(zip(self._openers, unused, strict=False))
        if len(stand_ins) < len(self._openers):
            raise Error("the prompt holds nearly every ideograph from U+20000 to U+2A6CF; send it as a raw prompt")
        return stand_ins

    def _hide(self, text: str, tokens: re.Pattern[str], stand_ins: dict[str, str]) -> str:
        starts = set()
        position = 0
        while match := tokens.search(text, position):  # not finditer, which would miss those that overlap
            starts.add(match.start())
            position = match.start() + 1
        # The text that the template puts next could finish a token.
        end = len(text.rstrip())
        for opener in self._openers:
            start = end
            while (start := text.rfind(opener, max(end - self._longest, 0), start)) >= 0:
                if text[start:end] in self._beginnings:
                    starts.add(start)
        return _with_stand_ins(text, sorted(starts), stand_ins)
