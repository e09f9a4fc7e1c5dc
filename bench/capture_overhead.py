"""Times the same steps with and without capture, on one V3.2 layer of real size and on the demo model.

Each round runs new tokens after a cached prefix, once each way. The encoder is also timed alone on the captured rows,
since its share can be smaller than the noise between rounds. It exits with 1 if that share of the layer passes 3%.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import fulmen
from bench.random_model import write_model
from fulmen.cli.demo import MODEL, python_reference

PREFIX = 4096


def measure(label: str, engine: fulmen.Engine, ids: list[int], rows: int, new_tokens: int, rounds: int) -> float:
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    engine.generate(None, {"max_new_tokens": 0}, ids[: PREFIX + 1])
    ratios, shares, plain = [], [], []
    for number in range(rounds):
        seconds = {}
        for captures in (True, False) if number % 2 else (False, True):
            # Another first token, or the second run would be a hit.
            prompt = [*ids[:PREFIX], 100 + 2 * number + captures, *ids[PREFIX + 1 : PREFIX + rows]]
            started = time.perf_counter()
            reply = engine.generate(
                None, sampling, prompt, False, captures, indexer_topk_start_len=PREFIX, indexer_topk_format="trace"
            )
            seconds[captures] = time.perf_counter() - started
            if captures:
                selections = fulmen.Trace.from_reply(reply).to_array()
        started = time.perf_counter()
        fulmen.Trace.from_array(selections, first_row=PREFIX)
        shares.append((time.perf_counter() - started) / seconds[False])
        ratios.append(seconds[True] / seconds[False])
        plain.append(1000 * seconds[False] / len(selections))
    ratio, share, milliseconds = map(statistics.median, (ratios, shares, plain))
    print(f"| {label} | {milliseconds:.1f} | {ratio:.3f} | {share:.2%} |", flush=True)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    rounds = parser.parse_args().rounds
    print("| work | ms a token | with capture / without | encoder's share |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(Path(name), num_hidden_layers=1, vocab_size=1024)
        layer = fulmen.Engine(folder, enable_return_indexer_topk=True)
        ids = np.random.default_rng(0).integers(0, 1024, PREFIX + 128).tolist()
        worst = measure("V3.2 layer, prefill", layer, ids, 128, 1, rounds)
    demo = fulmen.Engine(MODEL, indexer="bundled", enable_return_indexer_topk=True)
    ids = demo.encode(python_reference())
    measure("demo, prefill", demo, ids, 256, 1, rounds)
    demo.flush_cache()
    measure("demo, decode", demo, ids, 1, 32, rounds)
    if worst > 0.03:
        raise SystemExit(f"encoding takes {worst:.1%} of the layer's time")


if __name__ == "__main__":
    main()
