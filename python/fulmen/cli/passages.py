"""Maps captured selections back onto the sentences of a prompt."""

from __future__ import annotations

import base64
import bisect
import re
from dataclasses import dataclass

from fulmen._core import EngineInfo

_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|(?=\n\s*\n)|$)", re.DOTALL)
_LEAST_TOKENS = 8  # headings and fragments say little


@dataclass(frozen=True)
class Passage:
    text: str
    first_token: int
    share: float  # of the selections that held its tokens, over rows and layers


def favourite_passages(
    prompt: str, characters: range, offsets: list[tuple[int, int]], indexer_topk: str, info: EngineInfo, count: int = 3
) -> list[Passage]:
    """The most selected sentences among `characters`, leaving out those that are always attended."""
    import numpy as np  # slow to import, and no other command needs it

    selected = np.frombuffer(base64.b64decode(indexer_topk), dtype=np.int32)
    shares = np.bincount(selected[selected >= 0], minlength=len(offsets)) / (len(selected) / info.index_topk)
    token_ends = [end for _, end in offsets]
    sparse = len(offsets) > info.index_topk
    passages = []
    for sentence in _SENTENCE.finditer(prompt, characters.start, characters.stop):
        first, last = bisect.bisect_right(token_ends, sentence.start()), bisect.bisect_left(token_ends, sentence.end())
        if last + 1 - first >= _LEAST_TOKENS and not (sparse and last >= len(offsets) - info.index_window):
            passages.append(Passage(sentence[0], first, float(shares[first : last + 1].mean())))
    return sorted(passages, key=lambda passage: -passage.share)[:count]
