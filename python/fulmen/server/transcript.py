"""One reply as blocks of reasoning, text and calls. Every chat API writes these steps in its own words."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from fulmen.chat.parser import ReplyParser, Syntax
from fulmen.tokenizer import Tokenizer


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str  # a reply's ids ascend, since DeepSeek's encoder sorts calls by them
    name: str  # of the tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, it is the JSON of the arguments."""
        return "".join(self.pieces)


class Step(NamedTuple):
    phase: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class Transcript:
    def __init__(self, syntax: Syntax, tokenizer: Tokenizer) -> None:
        self.blocks: list[Block] = []
        self._id = uuid.uuid4().hex[-18:]
        self._parser = ReplyParser(syntax)
        self._closing = "" if syntax.reasoning is None else syntax.reasoning.closing
        self._tokenizer = tokenizer

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "call" for block in self.blocks)

    def add(self, text: str, *, last: bool) -> list[Step]:
        """A block stops before the next one starts, and has at most one delta in each result."""
        steps = []
        added: dict[int, list[str]] = {len(self.blocks) - 1: []} if self.blocks else {}
        for kind, piece in self._parser.feed(text, last=last):
            if kind != "arguments" and (kind == "call" or not self.blocks or self.blocks[-1].kind != kind):
                index = len(self.blocks)
                self.blocks.append(Block(kind, index, f"{self._id}{index:06x}", piece if kind == "call" else ""))
            added.setdefault(len(self.blocks) - 1, []).append("" if kind == "call" else piece)
        for index, pieces in added.items():
            block = self.blocks[index]
            if not block.pieces:
                steps.append(Step("start", block))
            if delta := "".join(pieces):
                steps.append(Step("delta", block, delta))
            block.pieces.append(delta)
            if last or index < len(self.blocks) - 1:
                steps.append(Step("stop", block))
        return steps

    def reasoning_tokens(self, output_ids: Sequence[int], count: int) -> int:
        """Among the first `count`, with the tags."""
        if not self.blocks or self.blocks[0].kind != "reasoning":
            return 0
        if (closing := self._tokenizer.control_tokens.get(self._closing)) is not None and closing in output_ids:
            return min(output_ids.index(closing) + 1, count)
        if len(self.blocks) == 1:
            return count
        return min(self._spelt_reasoning_tokens, count)

    @cached_property
    def _spelt_reasoning_tokens(self) -> int:
        return len(self._tokenizer.encode(self.blocks[0].text + self._closing, add_special_tokens=False))
