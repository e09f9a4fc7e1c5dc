"""The demo model's tokens a second in fulmen, dense and sparse, and in llama.cpp on the same GGUF files.

python -m bench.engine_peers [--llama-bench PROGRAM] [--weights Q4_K_M] [--tokens 512] [--only dense sparse]
"""

from __future__ import annotations

import argparse
import math
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import fulmen
from bench.peer.turns import median_ratio, positive, take_turns
from fulmen import _core
from fulmen.cli.demo import MODEL
from fulmen.hub import resolve_model

DENSE = "fulmen dense"
PERPLEXITY_CONTEXT = 512
PERPLEXITY_CHARACTERS = 40_000


class Rates(NamedTuple):
    prefill: float
    decode: float


Contestants = dict[str, Callable[[], Rates]]


def run_fulmen(engine: fulmen.Engine, prompt: list[int], steps: int) -> Rates:
    """The prompt's last step yields a token too, which is not counted as decoded."""
    sampling = {"max_new_tokens": steps + 1, "temperature": 0, "ignore_eos": True}
    times = [time.perf_counter()]
    reply = engine.generate(None, sampling, prompt, on_prefill=lambda *_: times.append(time.perf_counter()))
    ended = time.perf_counter()
    if len(reply["output_ids"]) != steps + 1 or reply["meta_info"]["cached_tokens"]:
        sys.exit(f"fulmen did other work than it was asked to: {reply['meta_info']}")
    return Rates(len(prompt) / (times[-1] - times[0]), steps / (ended - times[-1]))


def fulmen_contestants(folder: Path, tokens: int, arguments: argparse.Namespace) -> Contestants:
    load = partial(fulmen.Engine, folder, dtype=arguments.dtype, threads=arguments.threads, disable_radix_cache=True)
    engines = {DENSE: load()} if "dense" in arguments.only else {}
    if "sparse" in arguments.only:
        engines["fulmen sparse"] = load(indexer="bundled")
    contestants: Contestants = {}
    for name, engine in engines.items():
        if (needed := tokens + arguments.new_tokens + 1) > engine.info.context_length:
            sys.exit(f"the run takes {needed} tokens and the context has {engine.info.context_length}; lower --tokens")
        # Real text, since the cost of sparse attention depends on where the selected positions lie.
        text = "\n\n".join(topics.values())[: 8 * tokens]
        prompt = engine.tokenizer.encode(text)[:tokens]
        run_fulmen(engine, prompt[:8], 1)  # maps the weights
        contestants[name] = partial(run_fulmen, engine, prompt, arguments.new_tokens)
    return contestants


def llama_contestants(program: str, model: Path, tokens: int, arguments: argparse.Namespace) -> Contestants:
    from bench.peer.llama_cpp import llama_bench

    test = partial(llama_bench, program, model, arguments.threads)
    record = test(flash=1, prompt=8, new=0, depth=0)
    print("llama.cpp {build_commit}, {backends}: {model_type}, {type_k} cache".format(**record))

    def run(flash: int) -> Rates:
        prefill = test(flash, prompt=tokens, new=0, depth=0)
        decode = test(flash, prompt=0, new=arguments.new_tokens, depth=tokens)
        return Rates(prefill["avg_ts"], decode["avg_ts"])

    return {f"llama.cpp, flash attention {way}": partial(run, int(way == "on")) for way in arguments.flash_attention}


def compare_perplexity(program: str, model: Path, arguments: argparse.Namespace) -> None:
    from bench.peer.llama_cpp import llama_perplexity

    text = "\n\n".join(topics.values())[:PERPLEXITY_CHARACTERS].strip()
    (path := model.with_suffix(".txt")).write_text(text, encoding="utf-8")
    theirs = llama_perplexity(program, model, path, PERPLEXITY_CONTEXT, arguments.threads)
    engine = fulmen.Engine(model, dtype=arguments.dtype, threads=arguments.threads)
    ids, logprobs = engine.tokenizer.encode(text), []
    for end in range(PERPLEXITY_CONTEXT, len(ids) + 1, PERPLEXITY_CONTEXT):
        piece, start = ids[end - PERPLEXITY_CONTEXT : end], PERPLEXITY_CONTEXT // 2
        reply = engine.generate(None, {"max_new_tokens": 0}, piece, return_logprob=True, logprob_start_len=start)
        logprobs += [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    ours = math.exp(-statistics.fmean(logprobs))
    print(
        f"perplexity of {len(logprobs):,} tokens: fulmen {ours:.3f}, llama.cpp {theirs:.3f} ({ours / theirs - 1:+.2%})"
    )


def compare_on(program: str | None, model: Path, arguments: argparse.Namespace) -> None:
    for tokens in arguments.tokens:
        print(f"\n{model.stem if program else 'BF16'}, {tokens:,} tokens and then {arguments.new_tokens}", flush=True)
        contestants = fulmen_contestants(model, tokens, arguments)
        if program:
            contestants |= llama_contestants(program, model, tokens, arguments)
        if not contestants:
            sys.exit("there is nothing to time")
        report(take_turns(contestants, arguments.rounds))
    if program:
        compare_perplexity(program, model, arguments)


def report(results: dict[str, list[Rates]]) -> None:
    """llama.cpp's better setting is chosen for prefill and for decode apart."""
    for phase in Rates._fields:
        rates = {name: [getattr(result, phase) for result in rounds] for name, rounds in results.items()}
        bases = {"dense": rates[DENSE]} if DENSE in rates else {}
        if theirs := [values for name, values in rates.items() if name.startswith("llama.cpp")]:
            bases["llama.cpp's best"] = max(theirs, key=statistics.median)
        print(f"\n{phase + ', tokens a second':34}{'median':>9}{'most':>9}" + "".join(f"{'/ ' + b:>20}" for b in bases))
        for name, values in rates.items():
            ratios = "".join(f"{median_ratio(values, base):19.2f}x" for base in bases.values())
            print(f"{name:34}{statistics.median(values):9.1f}{max(values):9.1f}{ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    everyone, ways = ["dense", "sparse", "llama.cpp"], ["on", "off"]
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--tokens", type=positive, nargs="+", default=[512, 8064], help="of the prompt, before decode")
    parser.add_argument("--weights", nargs="+", default=["Q4_K_M", "Q8_0", "BF16"], help="as llama-quantize names them")
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--dtype", default="auto", help="of activations")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument(
        "--llama-bench",
        default="llama-bench",
        metavar="PROGRAM",
        help="built for this CPU, beside llama-quantize and llama-perplexity",
    )
    parser.add_argument("--flash-attention", nargs="+", choices=ways, default=ways, help="llama.cpp's settings to try")
    arguments = parser.parse_args()
    print(f"{_core.cpu_name()}, {fulmen.active_isa()}, {arguments.threads} threads, {arguments.rounds} rounds; {MODEL}")
    folder, program = resolve_model(MODEL), shutil.which(arguments.llama_bench)
    if not program or "llama.cpp" not in arguments.only:
        if not program:
            print(f"llama.cpp is absent: there is no program {arguments.llama_bench}; name it with --llama-bench")
        compare_on(None, folder, arguments)
        return
    from bench.peer.llama_cpp import quantise, write_gguf  # fulmen's own rows do not need gguf

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, source := Path(scratch, "BF16.gguf"))
        for kind in map(str.upper, arguments.weights):
            compare_on(program, source if kind == "BF16" else quantise(program, source, kind), arguments)


if __name__ == "__main__":
    try:
        main()
    except fulmen.Error as error:
        sys.exit(str(error))
