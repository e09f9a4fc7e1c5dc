"""Perplexity and recall of some samples, measured on an engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fulmen.engine import Engine
from fulmen.training.samples import Sample


@dataclass(frozen=True)
class Quality:
    perplexity: float  # of all but the answers
    recalled: int  # answers of which every token is the likeliest
    answers: int


def measure(engine: Engine, samples: Sequence[Sample]) -> Quality:
    logprobs: list[float] = []
    recalled = 0
    for sample in samples:
        meta = engine.generate(
            None, {"max_new_tokens": 0}, sample.ids, return_logprob=True, logprob_start_len=0, top_logprobs_num=1
        )["meta_info"]
        given, best = meta["input_token_logprobs"], meta["input_top_logprobs"]
        in_answers = {position for answer in sample.answers for position in answer}
        logprobs += [given[position][0] for position in range(1, len(sample.ids)) if position not in in_answers]
        recalled += sum(all(best[at][0][1] == sample.ids[at] for at in answer) for answer in sample.answers)
    return Quality(math.exp(-sum(logprobs) / len(logprobs)), recalled, sum(len(sample.answers) for sample in samples))
