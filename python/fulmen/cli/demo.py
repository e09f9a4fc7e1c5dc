"""Answer a question from a long document, with attention chosen by the indexer."""

from __future__ import annotations

import argparse
import logging
import platform
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from fulmen._core import Error
from fulmen.cli.arguments import add_engine_settings, add_revision, engine_settings
from fulmen.cli.passages import Passage, PassageFinder
from fulmen.cli.terminal import TimedReply, printable, run_generation
from fulmen.companions import DENSE_FAMILIES
from fulmen.engine import Engine
from fulmen.hub import HubUnreachableError, resolve_model
from fulmen.planner import plan
from fulmen.textfile import read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_MODEL = Path(__file__).parents[1] / "tiny_v32"
_DERIVED_TOPK = 1024
QUESTION = "The debugger is extensible. Which two modules does the extension interface use?"
_TOPICS = ("objects", "exceptions", "debugger")
_DOCUMENT_CHARACTERS = 28_000
_UNTRAINED_CHARACTERS = 8_000  # each is a token to that model
_TIMED_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a folder or Hub name with a chat template (default: {MODEL})")
    add_revision(parser)
    parser.add_argument("--document", metavar="FILE", help="your own text (default: part of the Python reference)")
    parser.add_argument("--question", metavar="TEXT", help="your own question")
    add_engine_settings(parser)
    parser.set_defaults(log_level=logging.WARNING)  # it tells the rest in its own words


def python_reference() -> str:
    """About 7,000 tokens of the Python documentation, which every Python carries for help()."""
    try:
        from pydoc_data.topics import topics

        text = "\n\n".join(topics[name].strip() for name in _TOPICS)
    except (ImportError, KeyError) as error:
        raise Error(f"this Python lacks its help topics ({error}); give --document and --question") from None
    return text[: text.rfind("\n\n", 0, _DOCUMENT_CHARACTERS)]


def _find_model(name: str | None, revision: str | None, console: Console) -> str | Path:
    if name is not None or revision is not None:  # the bundled model is no stand-in for a chosen one
        return MODEL if name is None else name
    try:
        return resolve_model(MODEL)
    except Error as error:  # a proxy may refuse where a dead network would not answer
        console.print(
            f"{'No network' if isinstance(error, HubUnreachableError) else 'No download'}: {error}", style="yellow"
        )
        console.print(
            "Running the bundled tiny DeepSeek V3.2 checkpoint instead. It is UNTRAINED (random weights), so its "
            "answer and its passages mean nothing; the kernels and caches are the real ones.\n",
            style="bold yellow",
        )
        return TINY_MODEL


def _load(model: str | Path, is_ours: bool, given: dict[str, Any]) -> Engine:
    """A model that has an indexer, or is given one, keeps it."""
    settings: dict[str, Any] = {"enable_return_indexer_topk": True}
    of_model = {name: given.get(name) for name in ("revision", "json_model_override_args", "indexer")}
    if not plan(model, **of_model)["index_topk"]:
        settings |= {"indexer": "bundled"} if is_ours else {"index_topk": _DERIVED_TOPK}
    return Engine(model, **settings | given)


def _time_decoding(engine: Engine, input_ids: list[int]) -> TimedReply:
    sampling = {"temperature": 0, "max_new_tokens": _TIMED_TOKENS, "ignore_eos": True}
    return run_generation(engine, echo=False, input_ids=input_ids, sampling_params=sampling)


def _print_speeds(
    console: Console, engine: Engine, given: dict[str, Any], input_ids: list[int], answer: TimedReply
) -> None:
    """Dense attention gets every setting that is not the indexer's."""
    # The answer is too short to time, and its time includes gathering the selections. Its prompt is cached by now.
    sparse = replace(_time_decoding(engine, input_ids), prefill_seconds=answer.prefill_seconds)
    console.print(f"Speed     {sparse.speed()}")
    settings = {name: value for name, value in given.items() if "index" not in name}
    dense = _time_decoding(Engine(engine.folder, **settings), input_ids)
    console.print(f"Dense     {dense.speed()}")
    console.print(
        f"          In this one run, sparse attention read {dense.prefill_seconds / sparse.prefill_seconds:.2f} times "
        f"as fast as dense attention, and wrote {dense.decode_seconds / sparse.decode_seconds:.2f} times as fast."
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.document is not None and not arguments.question:
        raise Error("--document needs a --question about it")
    document = python_reference() if arguments.document is None else read_text(arguments.document).strip()
    if not document:
        raise Error(f"{arguments.document} is empty; give a file with some text")
    title = arguments.document or f"the Python {platform.python_version()} reference on {', '.join(_TOPICS)}"
    question = arguments.question or QUESTION
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    model, given = _find_model(arguments.model, arguments.revision, console), engine_settings(arguments)
    engine = _load(model, model != TINY_MODEL and arguments.model in (None, MODEL), given)
    untrained = engine.folder == TINY_MODEL
    if untrained and arguments.document is None:
        document = document[:_UNTRAINED_CHARACTERS]

    prompt = f"{document}\n\nAnswer in one sentence, using the document above. {question}"
    if untrained:
        engine.check_length(prompt)
        input_ids, offsets = engine.tokenizer.encode_with_offsets(prompt, add_special_tokens=False)
    else:
        input_ids, prompt, offsets = engine.chat_prompt([{"role": "user", "content": prompt}], {}, offsets=True)
    start = max(prompt.find(document), 0)
    finder = PassageFinder(prompt, range(start, start + len(document)), offsets)
    console.print(f"Model     {'tiny DeepSeek V3.2, untrained' if untrained else arguments.model or MODEL}")
    console.print(f"          {engine.info.summary}")
    console.print(f"Document  {printable(title)} ({len(input_ids):,} tokens with the question)")
    console.print(f"Question  {printable(question)}\n")

    engine.forward(input_ids[:1])  # reads the weights from the disk, which should not count against either attention
    result = run_generation(
        engine,
        echo=True,
        lead="Answer (untrained model)  " if untrained else "Answer    ",
        input_ids=input_ids,
        # A model this small repeats itself after its first line.
        sampling_params={"temperature": 0, "max_new_tokens": 16 if untrained else 64, "stop": ["\n"]},
        return_indexer_topk=True,
        indexer_topk_start_len=finder.first_row,
    )

    info, meta = engine.info, result.reply["meta_info"]
    cached = meta["prompt_tokens"] + meta["completion_tokens"] - 1
    console.print(
        f"\nCache     {cached * info.bytes_per_token / 2**20:.1f} MiB for {cached:,} tokens, of which the indexer's "
        f"keys are {cached * info.indexer_bytes_per_token / 2**20:.1f} MiB"
    )
    if info.model_type in DENSE_FAMILIES:
        _print_speeds(console, engine, given, input_ids, result)
    else:
        console.print(f"Speed     {result.speed()}")
    if info.index_unit != "token":
        console.print("\nPassages are shown only for indexers that select single tokens; see `fulmen trace view`.")
        return
    _print_passages(console, finder.find(meta["indexer_topk"], info), len(input_ids), info.index_topk)


def _print_passages(console: Console, passages: list[Passage], prompt_tokens: int, index_topk: int) -> None:
    if prompt_tokens <= index_topk:
        console.print(f"\nThe indexer chose every passage: the whole prompt fits in its {index_topk:,} positions.")
        return
    if not passages:
        console.print("\nThe document is too short to show passages from.")
        return
    verb = "turned to" if passages[0].answering > passages[0].reading else "chose most"
    console.print(f"\nPassages that the indexer {verb} for the answer (each layer picks {index_topk:,} positions):")
    for passage in passages:
        console.print(
            f"  {prompt_tokens - passage.first_token:,} tokens back, chosen by {passage.answering:.0%} of layers "
            f"({passage.reading:.0%} before the question)",
            style="bold",
        )
        console.print(textwrap.indent(textwrap.fill(printable(" ".join(passage.text.split())[:300]), 100), " " * 6))
