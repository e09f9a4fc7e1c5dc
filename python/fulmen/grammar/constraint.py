"""A grammar over one model's tokens, as the masks that the C++ sampler asks for."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary, proxy

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from fulmen import sandbox
from fulmen._core import EngineInfo, Error
from fulmen.grammar.lark import Grammar
from fulmen.tokenizer import WITHIN_A_TURN, Tokenizer

_KEPT_GRAMMARS = 8  # an agent sends the same tools with every turn
# Every request waits while a mask is made. One usually takes well under a millisecond.
_FIRST_SECONDS = 0.5
_SECONDS_A_TOKEN = 0.025
_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches


class _Spelling:
    """The tokenizer as llguidance wants it. Tags within a turn are text to a grammar; other control tokens are not."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stops: Sequence[int]) -> None:
        self._tokenizer = proxy(tokenizer)  # the collector cannot see a cycle through llguidance
        hidden = {token for text, token in tokenizer.control_tokens.items() if not WITHIN_A_TURN.fullmatch(text)}
        hidden.update(stops)
        self._before = next(iter(tokenizer.encode("a", add_special_tokens=False)), None)
        spelt = (tokenizer.token_bytes(token, self._before, skip_special_tokens=False) for token in range(size))
        self.tokens = [
            data if data and token not in hidden and not data.startswith(_SPECIAL) else b"%b<[%d]>" % (_SPECIAL, token)
            for token, data in enumerate(spelt)
        ]
        self.eos_token_id = stops[0]
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Text that a grammar forces is drawn as these tokens, which are those that the next prompt will have."""
        ids = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        if all(token < len(self.tokens) for token in ids) and b"".join(self.tokens[token] for token in ids) == data:
            return list(ids)
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


class _Compiler:
    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        known = (*info.eos_token_ids, tokenizer.eos_token_id)
        self.stops = list(dict.fromkeys(token for token in known if token is not None and token < info.vocab_size))
        if not self.stops:
            raise Error("structured output needs an end-of-sequence token; give config.json an eos_token_id")
        spelling = TokenizerWrapper(_Spelling(tokenizer, info.vocab_size, self.stops))
        self._tokenizer = LLTokenizer(spelling, eos_token=self.stops)
        self._kept: dict[str, LLMatcher] = {}
        self._lock = threading.Lock()

    def matcher(self, grammar: Grammar) -> LLMatcher:
        with self._lock:
            if (kept := self._kept.pop(grammar.lark, None)) is not None:
                self._kept[grammar.lark] = kept
                return kept.deep_copy()
        sandbox.run_grammar_task("compile", grammar.lark, grammar.field)
        matcher = LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # often the slowest, and the copies keep what it has built
        if matcher.is_error():
            raise sandbox.grammar_error(grammar.field, matcher.get_error())
        with self._lock:
            self._kept[grammar.lark] = matcher
            if len(self._kept) > _KEPT_GRAMMARS:
                del self._kept[next(iter(self._kept))]
            return matcher.deep_copy()


_compilers: WeakKeyDictionary[Tokenizer, _Compiler] = WeakKeyDictionary()


class Constraint:
    """One reply's way through a grammar. Making one compiles the grammar, so do that away from the engine's thread."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, info: EngineInfo, *, ends_late: bool = False) -> None:
        """With `ends_late`, a stop token is allowed only once the grammar allows nothing else."""
        compiler = _compilers.get(tokenizer) or _compilers.setdefault(tokenizer, _Compiler(tokenizer, info))
        self._matcher = compiler.matcher(grammar)
        self._field = grammar.field
        self._late_stops = compiler.stops if ends_late else []
        self._seconds_left = _FIRST_SECONDS

    def __call__(self, tokens: list[int]) -> bytes:
        """Takes the tokens that are new since the last call, and returns a bit for each token that may follow."""
        began = time.thread_time()
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise sandbox.grammar_error(self._field, self._matcher.get_error())
        self._seconds_left += _SECONDS_A_TOKEN * len(tokens) - (time.thread_time() - began)
        if self._seconds_left < 0:
            raise Error(f"{self._field} takes over {1000 * _SECONDS_A_TOKEN:g} ms a token to follow; simplify it")
        if not self._late_stops:
            return mask
        others = bytearray(mask)
        for token in self._late_stops:
            others[token // 8] &= ~(1 << token % 8)
        return bytes(others) if others.count(0) < len(others) else mask
