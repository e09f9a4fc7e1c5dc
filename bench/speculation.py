"""Decode with and without speculation, on trained models. It also checks that the replies are equal."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import fulmen
from bench.peer.turns import median_ratio, positive, take_turns
from fulmen import _core
from fulmen.cli.demo import MODEL as SMALL

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DOCUMENT = topics["debugger"][:6000]
_EDIT = f"{_DOCUMENT}\n\nRepeat the document above word for word, but write 'inspector' in place of 'debugger'."
_CODE = "Write a Python function that merges two sorted lists, with a docstring and two examples."
_STORY = "Write a story about a lighthouse keeper."


@dataclass(frozen=True)
class Case:
    model: str
    drafter: dict[str, Any]
    prompt: str
    opening: str = ""  # of the reply
    temperature: float = 0
    requests: int = 1


CASES = {
    "edit": Case(LARGE, {"method": "ngram"}, _EDIT, _DOCUMENT[:60].rstrip()),
    "edit-small": Case(SMALL, {"method": "ngram"}, _EDIT, _DOCUMENT[:60].rstrip()),
    "draft-code": Case(LARGE, {"model": SMALL}, _CODE),
    "draft-story": Case(LARGE, {"model": SMALL}, _STORY),
    # Where drafts cannot pay.
    "hot-ngram": Case(SMALL, {"method": "ngram"}, _STORY, temperature=1.5),
    "hot-batch": Case(SMALL, {"method": "ngram"}, _STORY, temperature=0.7, requests=16),
    "self-draft": Case(SMALL, {"method": "draft_model", "model": SMALL}, _STORY, temperature=1.5),
}


class Run(NamedTuple):
    rate: float
    logprobs: list[Any]


def run(engine: fulmen.Engine, case: Case, tokens: int) -> Run:
    """The time counts from the first token, and so includes all that a draft model does."""
    ids = engine.encode_chat([{"role": "user", "content": case.prompt}]) + engine.encode(case.opening)
    sampling = {"max_new_tokens": tokens + 1, "temperature": case.temperature, "seed": 1, "ignore_eos": True}
    times: list[float] = []
    replies = engine.generate(
        None, [sampling | {"n": case.requests}], [ids], True, on_prefill=lambda *_: times.append(time.perf_counter())
    )
    rate = case.requests * tokens / (time.perf_counter() - times[-1])
    return Run(rate, [reply["meta_info"]["output_token_logprobs"] for reply in replies])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--threads", type=positive, default=2)
    arguments = parser.parse_args()
    print(f"{_core.cpu_name()}, {fulmen.active_isa()}, {arguments.threads} threads, {arguments.rounds} rounds")
    print(f"{'case':14}{'plain tokens/s':>15}{'speculating':>13}{'ratio':>8}{'accepted':>10}{'tokens a step':>15}")
    for name in arguments.only:
        case = CASES[name]
        load = partial(fulmen.Engine, case.model, threads=arguments.threads, max_total_tokens=8192)
        engines = {"plain": load(), "speculating": load(speculative_config=case.drafter)}
        turns = {key: partial(run, engine, case, arguments.new_tokens) for key, engine in engines.items()}
        plain, fast = take_turns(turns, arguments.rounds).values()
        if any(each.logprobs != plain[0].logprobs for each in plain + fast):
            sys.exit(f"{name}: the replies differ")
        rates, stats = [[each.rate for each in runs] for runs in (fast, plain)], engines["speculating"].stats
        print(
            f"{name:14}{statistics.median(rates[1]):15.1f}{statistics.median(rates[0]):13.1f}"
            f"{median_ratio(*rates):7.2f}x"
            f"{stats.accepted_tokens / max(stats.draft_tokens, 1):10.0%}"
            f"{1 + stats.accepted_tokens / stats.verify_steps:15.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
