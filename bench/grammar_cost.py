"""What a grammar costs decode: one prompt is continued with it and without it, in turns.

python -m bench.grammar_cost [--model M] [engine settings]
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import time
from typing import Any

import fulmen
from fulmen.chat.tools import ToolChoice
from fulmen.chat.turn import ChatRequest, Turn
from fulmen.cli.arguments import add_engine_settings, add_revision, engine_settings
from fulmen.cli.demo import MODEL
from fulmen.grammar.constraint import Constraint
from fulmen.grammar.forms import grammar_of
from fulmen.grammar.lark import Grammar
from fulmen.request import Request

MESSAGES = [{"role": "user", "content": "List ten rivers as JSON, each with its length and a note."}]
RIVER = {"name": {"type": "string"}, "km": {"type": "integer", "maximum": 9999}, "note": {"type": "string"}}
ITEM = {"type": "object", "properties": RIVER, "required": list(RIVER), "additionalProperties": False}
SCHEMA = {
    "type": "object",
    "properties": {"rivers": {"type": "array", "items": ITEM, "minItems": 10}},
    "required": ["rivers"],
}
TOOLS = [{"type": "function", "function": {"name": "record", "parameters": SCHEMA, "strict": True}}]
CASES = {
    "JSON schema": ChatRequest(MESSAGES, answer=grammar_of("json_schema", SCHEMA, "json_schema")),
    "regex": ChatRequest(MESSAGES, answer=grammar_of("regex", r"(\d+\. [A-Z][a-z ]+, \d+ km\n){30}", "regex")),
    "required call": ChatRequest(MESSAGES, tools=TOOLS, choice=ToolChoice("required")),
    "text or call": ChatRequest([{"role": "user", "content": "Tell a long story."}], tools=TOOLS),
}


def decode(engine: fulmen.Engine, request: Request) -> tuple[float, list[int]]:
    """Seconds for each token after the first, and the tokens."""
    with engine.stepper.submitted([request], engine.tokenizer) as generations:
        times = [time.perf_counter() for _ in engine.stepper.run(generations, None)]
    return (times[-1] - times[0]) / (len(generations[0].output_ids) - 1), generations[0].output_ids


def mask_seconds(engine: fulmen.Engine, grammar: Grammar, ids: list[int]) -> float:
    """For each token, without the model, so that a busy machine matters less."""
    constraint, began = Constraint(grammar, engine.tokenizer, engine.info), time.thread_time()
    for token in ids[:-1]:
        constraint([token])
    return (time.thread_time() - began) / (len(ids) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9, help="the median is shown")
    add_revision(parser)
    add_engine_settings(parser)
    arguments = parser.parse_args()
    engine = fulmen.Engine(arguments.model, **engine_settings(arguments))
    sampling: dict[str, Any] = {"max_new_tokens": arguments.tokens, "temperature": 0, "ignore_eos": True}
    print(f"{engine.info.isa}, {engine.info.threads} threads; milliseconds a token")
    print(f"{'':16}{'free':>8}{'grammar':>9}{'cost':>8}{'masks alone':>13}")
    for name, chat in CASES.items():
        turn = Turn(chat, engine.chat_style)
        prompt = engine.prompt_of(turn.conversation)
        grammar = turn.plan(prompt.text)[1]
        assert grammar is not None
        free = Request({"input_ids": prompt.ids}, sampling)
        bound = dataclasses.replace(free, grammar=grammar)
        masks = mask_seconds(engine, grammar, decode(engine, bound)[1])
        rounds = [(decode(engine, free)[0], decode(engine, bound)[0]) for _ in range(arguments.rounds)]
        without, within = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
        cost = statistics.median(second / first - 1 for first, second in rounds)
        print(f"{name:16}{without:8.2f}{within:9.2f}{cost:8.1%}{1000 * masks:13.3f}", flush=True)


if __name__ == "__main__":
    main()
