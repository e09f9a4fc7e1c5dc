"""Measures the trace codec's size and speed, on synthetic rows, on the demo or on the captures that you name.

Speed is the best of several runs in thread CPU time, through `fulmen.Trace`, so it includes the checksums.
With the zstandard package, it also gives the size of the raw array under zstd.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fulmen import Engine, Trace
from fulmen._core import cpu_name
from fulmen.cli import demo

K = 2048
ROWS, LAYERS = 128, 16
Rows = NDArray[np.int32]


def synthetic(n: int, *, kept: float = 0.0, run: int = 1) -> Rows:
    """Each list keeps a share of the token before it, and draws the rest uniformly, in aligned runs."""
    random = np.random.default_rng(0)
    starts = np.empty((ROWS, LAYERS, K // run), np.int32)
    for row, layer in np.ndindex(ROWS, LAYERS):
        before = starts[row - 1, layer] if row and kept else np.empty(0, np.int32)
        old = random.permutation(before)[: round(kept * len(before))]
        drawn = random.choice(n // run, min(n // run, 2 * K // run), replace=False)
        starts[row, layer] = np.concatenate([old, drawn[~np.isin(drawn, before)]])[: K // run]
    return np.asarray(np.sort(starts)[..., None] * run + np.arange(run), np.int32).reshape(ROWS, LAYERS, K)


def cases() -> Iterator[tuple[str, Rows, int | None]]:
    """The last item is the number of positions, where the rows are uniform."""
    for n in (2056, 2304, 4096, 5362, 16384, 131072, 1 << 20):
        yield f"uniform of {n:,}", synthetic(n), n
    for n, kept in ((8192, 0.7), (131072, 0.35), (131072, 0.7), (131072, 0.9)):
        yield f"{kept:.0%} kept of {n:,}", synthetic(n, kept=kept), None
    yield "runs of 16 of 131,072", synthetic(131072, run=16), None


def demo_rows(k: int) -> Rows:
    """The run of `fulmen demo`: its document, its question and the answer."""
    engine = Engine(demo.MODEL, indexer="bundled", index_topk=k, enable_return_indexer_topk=True)
    question = f"{demo.python_reference()}\n\nAnswer in one sentence, using the document above. {demo.QUESTION}"
    prompt = engine.chat_template.render([{"role": "user", "content": question}])
    reply = engine.generate(
        input_ids=engine.tokenizer.encode(prompt, add_special_tokens=False),
        sampling_params={"temperature": 0, "max_new_tokens": 64, "stop": ["\n"]},
        return_indexer_topk=True,
    )
    return Trace.from_reply(reply).to_array()


def captures(paths: list[Path], demo_ks: list[int]) -> Iterator[tuple[str, Rows, None]]:
    for path in paths:
        yield path.name, Trace.open(path).to_array(), None
    for k in demo_ks:
        array = demo_rows(k)
        yield f"demo, k = {k:,}, all {len(array):,} rows", array, None
        yield f"demo, k = {k:,}, last 512 rows", array[-512:], None


def best_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        action()
        times.append(time.thread_time() - start)
    return min(times)


def zstd_bits(array: Rows, level: int, indices: int) -> str:
    if importlib.util.find_spec("zstandard") is None:
        return "-"
    compressor = importlib.import_module("zstandard").ZstdCompressor(level=level)
    return f"{8 * len(compressor.compress(array.tobytes())) / indices:.2f}"


def measure(name: str, array: Rows, uniform_of: int | None, arguments: argparse.Namespace) -> str:
    indices = int((array >= 0).sum())
    data = Trace.from_array(array).to_bytes()
    if not np.array_equal(Trace.from_bytes(data), array):
        raise SystemExit(f"{name} did not come back exactly")
    bits = 8 * len(data) / indices
    excess = "-" if uniform_of is None else f"{bits * K / math.log2(math.comb(uniform_of, K)) - 1:.1%}"
    encode = best_seconds(lambda: Trace.from_array(array), arguments.repeats)
    decode = best_seconds(lambda: Trace.from_bytes(data).to_array(), arguments.repeats)
    sizes = " | ".join(zstd_bits(array, level, indices) for level in arguments.zstd)
    return f"| {name} | {bits:.2f} | {excess} | {sizes} | {indices / encode / 1e6:.0f} | {indices / decode / 1e6:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captures", nargs="*", type=Path, help="anything that fulmen.Trace.open reads")
    parser.add_argument("--demo", type=int, nargs="+", default=[], metavar="K", help="run the demo model at each k")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--zstd", type=int, nargs="+", default=[3], metavar="LEVEL")
    arguments = parser.parse_args()
    real = arguments.captures or arguments.demo
    levels = " | ".join(f"zstd -{level}" for level in arguments.zstd)
    print(f"{cpu_name()}\n\n| rows | bits an index | over log2 C(n, k) | {levels} | encode, M/s | decode, M/s |")
    print("|---" * (5 + len(arguments.zstd)) + "|")
    for name, array, uniform_of in captures(arguments.captures, arguments.demo) if real else cases():
        print(measure(name, array, uniform_of, arguments), flush=True)


if __name__ == "__main__":
    main()
