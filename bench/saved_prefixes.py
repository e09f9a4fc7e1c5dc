"""The time to the first token of a long turn: warm, and after a restart with and without `prefix_cache_dir`."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import fulmen
from bench.peer.turns import median_ratio, positive, take_turns
from fulmen import _core
from fulmen.cli.demo import MODEL, python_reference


def turn(engine: fulmen.Engine, ids: list[int]) -> tuple[float, Any]:
    started = time.perf_counter()
    reply = engine.generate(None, {"max_new_tokens": 1, "temperature": 0}, ids, True)
    return time.perf_counter() - started, reply["meta_info"]["output_token_logprobs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=positive, default=3569)
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    load = partial(fulmen.Engine, arguments.model, max_total_tokens=arguments.tokens + 128)
    warm = load()
    ids = warm.encode(python_reference())[: arguments.tokens]
    expected = turn(warm, ids)[1]
    with tempfile.TemporaryDirectory() as saved, tempfile.TemporaryDirectory() as empty:
        turn(load(prefix_cache_dir=saved), ids)
        size = sum(file.stat().st_size for file in Path(saved).rglob("*"))
        results = take_turns(
            {
                "restart": lambda: turn(load(), ids),
                "restart, saving": lambda: turn(load(prefix_cache_dir=tempfile.mkdtemp(dir=empty)), ids),
                "restart, restoring": lambda: turn(load(prefix_cache_dir=saved), ids),
                "warm": lambda: turn(warm, ids),
            },
            arguments.rounds,
        )
    print(f"{_core.cpu_name()}, {arguments.rounds} rounds; {len(ids):,} tokens take {size / 2**20:.0f} MiB on disk")
    for name, runs in results.items():
        if any(logprobs != expected for _, logprobs in runs):
            sys.exit(f"{name}: the reply differs")
        seconds, restart = ([each for each, _ in some] for some in (runs, results["restart"]))
        print(f"{name:20}{statistics.median(seconds):7.2f} s{median_ratio(restart, seconds):8.2f} times as fast")


if __name__ == "__main__":
    main()
