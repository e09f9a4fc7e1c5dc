"""Maps captured selections back onto the sentences of a prompt."""

from __future__ import annotations

import base64
import bisect
import re
from dataclasses import dataclass

from fulmen._core import EngineInfo

# Up to a full stop (CJK ones too) or a blank line; text with neither is cut every 300 characters.
_SENTENCE = re.compile(r"\S.{0,299}?(?:[.!?](?=\s)|[\u3002\uff01\uff1f]|(?=\n\s*\n)|$)|\S.{0,299}", re.DOTALL)
_LEAST_TOKENS = 8  # headings and fragments say little
_READING_ROWS = 96


@dataclass(frozen=True)
class Passage:
    """Shares are of layers: each token's highest over the rows, averaged over the passage's tokens."""

    text: str
    first_token: int
    answering: float
    reading: float


class PassageFinder:
    """Finds the sentences whose selection rose most from the document's last tokens to the answer.

    The plain count would only show the latest sentences, which are selected whatever the question.
    It is used only if nothing rose.
    """

    def __init__(self, prompt: str, document: range, offsets: list[tuple[int, int]]) -> None:
        self._prompt, self._document = prompt, document
        self._token_ends = [end for _, end in offsets]
        document_end = max(min(bisect.bisect_right(self._token_ends, document.stop), len(offsets) - 1), 1)
        self._reading_rows = max(min(_READING_ROWS, document_end // 8), 1)
        self.first_row = document_end - self._reading_rows

    def find(self, indexer_topk: str, info: EngineInfo, count: int = 4) -> list[Passage]:
        """`indexer_topk` is the capture from `first_row` on."""
        import numpy as np  # slow to import, and no other command needs it

        tokens = len(self._token_ends)
        rows = np.frombuffer(base64.b64decode(indexer_topk), np.int32).reshape(
            -1, info.selecting_layers * info.index_topk
        )
        shares = (
            np.array([np.bincount(row[row >= 0], minlength=tokens)[:tokens] for row in rows]) / info.selecting_layers
        )
        reading, answering = shares[: self._reading_rows].max(0), shares[tokens - 1 - self.first_row :].max(0)
        passages = []
        for sentence in _SENTENCE.finditer(self._prompt, self._document.start, self._document.stop):
            first = bisect.bisect_right(self._token_ends, sentence.start())
            end = bisect.bisect_left(self._token_ends, sentence.end()) + 1
            if end - first >= _LEAST_TOKENS and end <= self.first_row:
                passages.append(Passage(sentence[0], first, answering[first:end].mean(), reading[first:end].mean()))
        risen = [passage for passage in passages if passage.answering > passage.reading]
        if not risen:
            return sorted(passages, key=lambda passage: -passage.answering)[:count]
        return sorted(risen, key=lambda passage: passage.reading - passage.answering)[:count]
