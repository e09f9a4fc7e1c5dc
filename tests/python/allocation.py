"""Checks of an engine's memory against its plan."""

from published import items
from support import greedy, random_ids

KEY_BYTES = {
    "fp32": 4,
    "bf16": 2,
    "fp8": 1 + 4 / 128,
    "int8": 1 + 4 / 128,
    "nvfp4": 1 / 2 + 1 / 16,
    "mxfp4": 1 / 2 + 1 / 32,
}
KV_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1}


def assert_allocated_as_planned(engine):
    planned = {
        name: size
        for name, size in items(engine.plan).items()
        if name not in ("weights", "draft weights", "reserve", "captures", "replies")
    }
    assert engine.allocations == planned


def run_a_full_step(engine):
    """Every row needs logits."""
    rows = engine.plan["step_rows"]
    options = {"return_logprob": True, "logprob_start_len": 0, "return_indexer_topk": engine.info.captures_indexer_topk}
    steps = []
    reply = engine.generate(None, greedy(2), random_ids(rows), on_prefill=lambda done, _: steps.append(done), **options)
    assert (reply["meta_info"]["finish_reason"]["type"], min(step for step in steps if step)) == ("length", rows)
    assert_allocated_as_planned(engine)
    assert 0 < engine.stats.peak_activation_bytes <= engine.allocations["activations"]
