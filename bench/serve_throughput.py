"""Tokens per second of `fulmen serve` for one stream and for many, beside the same batches without HTTP.

python bench/serve_throughput.py [--model M] [--streams 16] [engine settings]
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any

import fulmen
from fulmen.cli.arguments import add_engine_settings, add_revision, engine_settings
from fulmen.cli.demo import MODEL


@contextmanager
def served(model: str, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "fulmen", "serve", model, "--port", "0", "--log-level", "warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                sys.exit("the server did not start")
            yield line.split("http://")[-1].strip()
        finally:
            process.terminate()


def stream(address: str, sampling: dict[str, Any], prompt: str) -> int:
    """Reads one stream to its end, and returns its number of tokens."""
    with closing(HTTPConnection(address)) as connection:
        body = {"text": prompt, "sampling_params": sampling, "stream": True}
        connection.request("POST", "/generate", json.dumps(body))
        last = [line for line in connection.getresponse() if line.startswith(b"data: {")][-1]
    return len(json.loads(last.removeprefix(b"data: "))["output_ids"])


def over_http(address: str, sampling: dict[str, Any], prompts: list[str]) -> int:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(partial(stream, address, sampling), prompts))


def in_process(engine: fulmen.Engine, sampling: dict[str, Any], prompts: list[str]) -> int:
    return sum(len(reply["output_ids"]) for reply in engine.generate(prompts, sampling))


def rate(run: Callable[[list[str]], int], streams: int, round_number: int) -> float:
    """Prefill included. The prompts differ from their first token on, so the prefix cache does not help."""
    prompts = [f"{index}.{streams}.{round_number}. A story about a river:" for index in range(streams)]
    started = time.perf_counter()
    return run(prompts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="new tokens in each stream")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    _, flags = parser.parse_known_args()
    add_revision(parser)
    add_engine_settings(parser)
    arguments = parser.parse_args()
    sampling = {"max_new_tokens": arguments.tokens, "temperature": 0, "ignore_eos": True}
    engine = fulmen.Engine(arguments.model, **engine_settings(arguments))
    with served(arguments.model, flags) as address:
        ways = {"server": partial(over_http, address, sampling), "library": partial(in_process, engine, sampling)}
        rates: dict[tuple[str, int], list[float]] = {(way, n): [] for way in ways for n in (1, arguments.streams)}
        for run in ways.values():
            run(["Warm up"])
        for round_number in range(arguments.rounds):  # interleaved, so that a busy moment hits all alike
            for (way, streams), values in rates.items():
                values.append(rate(ways[way], streams, round_number))
    print(f"{engine.info.isa}, {engine.info.threads} threads; new tokens a second")
    print(f"{'':8}{'1 stream':>12}{f'{arguments.streams} streams':>12}{'ratio':>8}")
    for way in ways:
        one, many = (statistics.median(rates[way, streams]) for streams in (1, arguments.streams))
        print(f"{way:8}{one:12.1f}{many:12.1f}{many / one:8.2f}")


if __name__ == "__main__":
    main()
