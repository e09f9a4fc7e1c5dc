"""How quickly input past each limit is refused, and how time and memory grow when the input is ten times as large."""

from __future__ import annotations

import base64
import json
import shutil
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fulmen
from bench.oversized import CASES, MEMORY_CAP, run_capped
from bench.process import MIB, Cost, isolated, measure
from fulmen.cli.demo import TINY_MODEL
from fulmen.textfile import read_text

# A refusal must not work through its input: one second is for starting Python, and one for reading up to the limit.
MOST_SECONDS = 2.0  # beyond a template's own 5
# No job may be worse than n log n. From the smallest usual size that is 10 * log(1000) / log(100), and less for others.
MOST_GROWTH = 15.0
# The indexer scores each new token against every earlier one. A reply's time must still be nearer to linear (10) than
# to quadratic (100), so below their geometric mean of 31.6.
MOST_REPLY_GROWTH = 30.0
Job = Callable[[], object]


def _engine(model: Path = TINY_MODEL) -> fulmen.Engine:
    engine = fulmen.Engine(model, threads=1, max_total_tokens=16384)
    engine.generate("warm", {"max_new_tokens": 1})
    return engine


def prompt_file(folder: Path, size: int) -> Job:
    (folder / "a").write_text("Some words, and a line.\r\n" * (size // 25), encoding="utf-16")
    tokenizer = _engine().tokenizer
    return lambda: tokenizer.encode(read_text(folder / "a"))


def tensors(folder: Path, size: int) -> Job:
    model = Path(shutil.copytree(TINY_MODEL, folder / "model"))
    data = (model / "model.safetensors").read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    drafts = {f"mtp.{i}": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]} for i in range(size)}
    header = json.dumps(json.loads(data[8:end]) | drafts).encode()
    (model / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data[end:])
    return lambda: fulmen.Engine(model, threads=1)


def messages(folder: Path, size: int) -> Job:
    model = Path(shutil.copytree(TINY_MODEL, folder / "model"))
    (model / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    template, chat = _engine(model).chat_template, [{"role": "user", "content": "Some words. " * 9}] * size
    template.render(chat[:1])
    return lambda: template.render(chat)


def batch(_: Path, size: int) -> Job:
    engine = _engine()
    return lambda: engine.generate([f"{number}" for number in range(size)], {"max_new_tokens": 2})


def streamed_batch(_: Path, size: int) -> Job:
    engine = _engine()
    return lambda: sum(1 for _ in engine.generate([f"{n}" for n in range(size)], {"max_new_tokens": 2}, stream=True))


def tokens(_: Path, size: int) -> Job:
    engine = _engine()
    return lambda: engine.generate("a", {"max_new_tokens": size, "ignore_eos": True})


def streamed_tokens(_: Path, size: int) -> Job:
    engine = _engine()
    sampling = {"max_new_tokens": size, "ignore_eos": True, "stop": ["never"]}
    return lambda: sum(1 for _ in engine.generate("a", sampling, stream=True))


def _selections(rows: int) -> np.typing.NDArray[np.int32]:
    return np.random.default_rng(0).integers(1, 9, (rows, 4, 256)).cumsum(2).astype(np.int32)


def trace_rows(folder: Path, size: int) -> Job:
    fulmen.Trace.from_array(_selections(size)).save(folder / "a")
    return lambda: fulmen.Trace.open(folder / "a").info()


def saved_reply(folder: Path, size: int) -> Job:
    meta = {"prompt_tokens": size, "completion_tokens": 1, "indexer_topk_num_layers": 4}
    capture = {"indexer_topk": base64.b64encode(_selections(size).tobytes()).decode()}
    (folder / "a").write_text(json.dumps({"meta_info": meta | capture}))
    return lambda: fulmen.Trace.open(folder / "a")


def turns(_: Path, size: int) -> Job:
    rows = _selections(20)
    parts = [fulmen.Trace.from_array(rows, first_row=20 * number) for number in range(size)]
    return lambda: fulmen.Trace.join(parts)


USUAL_SIZES: dict[Callable[[Path, int], Job], int] = {
    prompt_file: 400_000,
    tensors: 20_000,
    messages: 5_000,
    batch: 2_000,
    streamed_batch: 2_000,
    tokens: 500,
    streamed_tokens: 500,
    trace_rows: 4_000,
    saved_reply: 2_000,
    turns: 100,
}
PARTLY_QUADRATIC = {tokens, streamed_tokens}


def cost(prepare: Callable[[Path, int], Job], size: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(Path(folder), size)
        costs = [measure(job) for _ in range(3)]
    return min(seconds for seconds, _ in costs), max(memory for _, memory in costs)


def time_refusals() -> list[str]:
    print(f"| past the limit, within {MEMORY_CAP // MIB} MiB | seconds, with start-up |\n|---|---|")
    misses = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            words, started = case.words(Path(folder)), time.perf_counter()
            result = run_capped(words)
            seconds = time.perf_counter() - started
        print(f"| {name} | {seconds:.2f} |", flush=True)
        if case.refusal not in result.stderr or seconds > MOST_SECONDS + 5 * name.startswith("template"):
            misses.append(name)
    return misses


def time_growth() -> list[str]:
    print("\n| input | usual size | seconds | at 10 times | MiB | at 10 times |\n|---|---|---|---|---|---|")
    misses = []
    for prepare, size in USUAL_SIZES.items():
        (seconds, memory), (more_seconds, more_memory) = (isolated(cost, prepare, n) for n in (size, 10 * size))
        name = prepare.__name__.replace("_", " ")
        print(
            f"| {name} | {size:,} | {seconds:.3f} | {more_seconds:.3f} | {memory / MIB:.1f} | {more_memory / MIB:.1f} |"
        )
        most_seconds = (MOST_REPLY_GROWTH if prepare in PARTLY_QUADRATIC else MOST_GROWTH) * max(seconds, 0.01)
        if more_seconds > most_seconds or more_memory > MOST_GROWTH * max(memory, MIB):
            misses.append(name)
    return misses


if __name__ == "__main__" and (missed := time_refusals() + time_growth()):
    sys.exit(f"too slow or too large: {', '.join(missed)}")
