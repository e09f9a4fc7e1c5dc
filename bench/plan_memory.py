"""Fills an engine's caches in a fresh process, and compares its peak resident memory with the whole plan.

A plan is a promise, so the peak may not pass it. Its only estimate is the reserve, so the peak may fall short by no
more than that. Otherwise this exits with 1.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import fulmen
from bench.process import MIB, isolated, peak_resident_bytes
from bench.random_model import write_model
from fulmen.cli.demo import MODEL

PROMPT_TOKENS = 512
# Published cache rows under thin matrices, so that gigabytes of cache fill in a minute.
THIN: dict[str, Any] = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 1,
    "q_lora_rank": 64,
    "index_n_heads": 2,
    "index_topk": 16,
}


def fill(model: str, settings: dict[str, Any]) -> tuple[int, int, int, int]:
    """The plan and its reserve, then the peak at the start and with every page written."""
    engine = fulmen.Engine(model, reply_memory_bytes="1MiB", **settings)  # only a server uses that
    idle = peak_resident_bytes()
    random = np.random.default_rng(0)
    while engine.stats.cached_pages < engine.stats.total_pages:
        # The prefix cache keeps each prompt's pages, and log-probabilities use the logits' share of the plan.
        ids = random.integers(0, engine.info.vocab_size, PROMPT_TOKENS)
        engine.generate(None, {"max_new_tokens": 0}, ids, return_logprob=True, logprob_start_len=PROMPT_TOKENS - 128)
    stage = engine.plan["stages"][0]
    reserve = next(item["bytes"] for item in stage["memory"] if item["name"] == "reserve")
    return stage["total_bytes"], reserve, idle, peak_resident_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="measured after the synthetic ones")
    arguments = parser.parse_args()
    print("| model | plan, MiB | resident at the start | at the peak | peak / plan |\n|---|---|---|---|---|")
    misses = []
    with tempfile.TemporaryDirectory() as name:
        thin = str(write_model(Path(name), **THIN))
        small = {"kv_cache_dtype": "fp8_ds_mla", "attention_config": {"indexer_kv_dtype": "mxfp4"}}
        # Each plan has about 2 GiB or more, so that the reserve is under a twentieth of it.
        cases: list[tuple[str, str, dict[str, Any]]] = [
            ("V3.2's caches, bf16 + fp8", thin, {"host_memory": "3GiB", "context_length": 8192}),
            ("the same, fp8_ds_mla + mxfp4", thin, {"host_memory": "2GiB", "context_length": 8192, **small}),
            (arguments.model, arguments.model, {"max_total_tokens": 32768, "index_topk": 1024, "dtype": "fp32"}),
        ]
        for label, model, settings in cases:
            planned, reserve, idle, peak = isolated(fill, model, settings)
            print(f"| {label} | {planned / MIB:,.0f} | {idle / MIB:,.0f} | {peak / MIB:,.0f} | {peak / planned:.3f} |")
            if not planned - min(reserve, planned // 20) <= peak <= planned:
                misses.append(label)
    if misses:
        raise SystemExit(f"the peak is above the plan, or too far below it: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
