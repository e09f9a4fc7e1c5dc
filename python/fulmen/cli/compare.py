"""Measure each indexer dtype on your model and text: recall against fp32, perplexity, bytes and speed."""

from __future__ import annotations

import argparse
import json
import logging
import math
import time
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import Console

from fulmen import _core
from fulmen._core import AttentionConfig, Error
from fulmen.cli.arguments import add_engine_settings, add_revision, engine_settings, indexer_dtype, integer
from fulmen.cli.terminal import PrefillBar, plain_table
from fulmen.engine import Engine
from fulmen.settings import read_settings
from fulmen.textfile import read_text
from fulmen.trace import Trace

_REFERENCE = "fp32"
_DTYPES = ["bf16", "int8", "fp8", "nvfp4", "mxfp4"]
_SELECT_ROWS, _SELECT_SECONDS = 64, 0.5
_MOST_CHARACTERS_A_TOKEN = 32


@dataclass(frozen=True)
class Measurement:
    indexer_kv_dtype: str
    indexer_bytes_per_token: int
    recall: float
    worst_layer_recall: float
    perplexity: float
    tokens_per_second: float
    select_microseconds_per_row: float | None  # not timed on a GPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", "--model-path", required=True, help="a folder, or a Hugging Face Hub name")
    add_revision(parser)
    parser.add_argument("--text", metavar="FILE", required=True, help="a text file, or - for standard input")
    parser.add_argument("--tokens", type=integer, default=4096, metavar="N", help="its first N (default: 4096)")
    parser.add_argument("--dtypes", nargs="+", metavar="DTYPE", help=f"beside fp32 (default: {' '.join(_DTYPES)})")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_engine_settings(parser)
    parser.set_defaults(log_level=logging.WARNING)


def _chosen_dtypes(listed: list[str] | None, settings: dict[str, Any]) -> list[str]:
    """The indexer's setting, where it is given, joins the list."""
    given = {name: settings.pop(name) for name in list(settings) if name.startswith("attention_config.")}
    names = [*(listed or []), *({indexer_dtype(read_settings(_core.EngineSettings(), given)[0])} - {"auto"})] or _DTYPES
    return list(dict.fromkeys(AttentionConfig(name).resolve_indexer_kv_dtype("fp8") for name in [_REFERENCE, *names]))


def _reach(info: _core.EngineInfo) -> int:
    """The tokens that index_topk covers."""
    return info.index_topk * info.index_unit_size


def _read_tokens(engine: Engine, text: str, count: int) -> list[int]:
    info = engine.info
    if not info.selecting_layers:
        raise Error(f"this {info.model_type} model has no indexer to compare; give it --indexer or --index-topk")
    if count < 1:
        raise Error(f"--tokens is {count}; it must be above {_reach(info):,}")
    ids = engine.tokenizer.encode(text[: count * _MOST_CHARACTERS_A_TOKEN])[:count]
    if len(ids) < _reach(info) + info.index_unit_size + 1:
        raise Error(
            f"{len(ids):,} tokens are too few: up to {_reach(info):,}, every dtype selects them all; "
            "give a longer text, raise --tokens or lower --index-topk"
        )
    return ids


def _run(engine: Engine, ids: list[int]) -> tuple[Trace, float, float]:
    """The selections and the perplexity from the first token that has to choose, and the seconds for all."""
    first, bar = _reach(engine.info), PrefillBar(f"{engine.info.indexer_kv_dtype:5}")
    started = time.perf_counter()
    try:
        reply = engine.generate(
            input_ids=ids,
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=first,
            return_indexer_topk=True,
            indexer_topk_start_len=first,
            indexer_topk_format="trace",
            on_prefill=bar,
        )
    finally:
        bar.close()
    seconds, meta = time.perf_counter() - started, reply["meta_info"]
    if meta["finish_reason"]["type"] == "abort":
        raise Error(meta["finish_reason"]["message"])
    logprobs = [entry[0] for entry in meta["input_token_logprobs"][1:]]
    return Trace.from_reply(reply), math.exp(min(-math.fsum(logprobs) / len(logprobs), 700)), seconds


def _time_select(info: _core.EngineInfo, tokens: int) -> float | None:
    if info.device != "cpu":
        return None
    block_size = info.index_unit_size if info.index_unit == "block" else 0
    keys = tokens if block_size else tokens // info.index_unit_size
    shape = (_SELECT_ROWS, keys, info.index_heads, info.index_dim, info.index_topk, block_size)
    result = _core.bench_select(
        info.indexer_kv_dtype, *shape, "random", "plain", _SELECT_SECONDS, info.threads, info.isa
    )
    return float(1000 * result["milliseconds"] / _SELECT_ROWS)


def _print_table(heading: str, results: list[Measurement]) -> None:
    table = plain_table(["indexer"], ["bytes a token", "recall", "worst layer", "perplexity", "tokens/s", "select, us"])
    for result in results:
        table.add_row(
            result.indexer_kv_dtype,
            f"{result.indexer_bytes_per_token:,}",
            f"{result.recall:.2%}",
            f"{result.worst_layer_recall:.2%}",
            f"{result.perplexity:.3f}",
            f"{result.tokens_per_second:,.0f}",
            "" if result.select_microseconds_per_row is None else f"{result.select_microseconds_per_row:,.1f}",
        )
    console = Console(highlight=False, markup=False, width=100)
    console.print(heading, table)
    console.print(
        "Recall is the share of fp32's selections that the same token and layer also chose. It and the perplexity "
        "cover the tokens past k. tokens/s is one run of the whole model; select is one row of the kernel alone, at "
        "the full length, on a CPU."
    )


def run(arguments: argparse.Namespace) -> None:
    settings = engine_settings(arguments)
    settings["enable_return_indexer_topk"] = True
    dtypes = _chosen_dtypes(arguments.dtypes, settings)
    text = read_text(arguments.text)
    results: list[Measurement] = []
    for dtype in dtypes:
        engine = Engine(arguments.model, attention_config={"indexer_kv_dtype": dtype}, **settings)
        info, ids = engine.info, _read_tokens(engine, text, arguments.tokens)
        trace, perplexity, seconds = _run(engine, ids)
        del engine  # one set of caches at a time
        if dtype == _REFERENCE:
            reference = trace
        recalls = [layer["overlap"] for layer in reference.diff(trace)["layers"]]
        recall, speed = math.fsum(recalls) / len(recalls), len(ids) / seconds
        results.append(
            Measurement(
                dtype,
                info.indexer_bytes_per_token,
                recall,
                min(recalls),
                perplexity,
                speed,
                _time_select(info, len(ids)),
            )
        )
    if arguments.json:
        facts = {"tokens": len(ids), "index_topk": info.index_topk, "isa": info.isa, "threads": info.threads}
        print(json.dumps(facts | {"device": info.device, "results": [asdict(result) for result in results]}, indent=2))
    else:
        where = f"{info.isa}, {info.threads} threads" if info.device == "cpu" else info.device
        heading = f"{info.model_type} on {len(ids):,} tokens, k = {info.index_topk:,}; {where}"
        _print_table(heading, results)
