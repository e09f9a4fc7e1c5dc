"""How far each lower precision is from fp32 mode."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import DSA_MODELS, FP32_MODE, M3, V4, V4_FP4, V32, each_dsa_model, indexer, load, random_ids, reference

import fulmen

# A rounding to bf16 errs by at most 2^-8, and n independent ones by sqrt(n) times that. A path through three layers
# meets six in the caches (keys and values), and 25 in the products (eight a layer, and the head).
CACHE_ERROR, PRODUCT_ERROR = 6**0.5 * 2**-8, 25**0.5 * 2**-8
# Logits have a spread of about 2. Rounding alone puts none of a million errors 7 deviations out; a wrong row does.
LARGEST_OVER_RMS = 2 * 7
# Settings, and the bound on the logits' relative RMS error.
PRECISIONS = {
    "default": ({}, PRODUCT_ERROR),  # which may be bf16-both
    "bf16-cache": (FP32_MODE | {"kv_cache_dtype": "bf16"}, CACHE_ERROR),
    "bf16-activations": (FP32_MODE | {"dtype": "bf16"}, PRODUCT_ERROR),
    "bf16-both": ({"dtype": "bf16"}, PRODUCT_ERROR),
    # e4m3 has 4 bits fewer than bf16, so 16 times its error.
    "fp8-cache": (FP32_MODE | {"kv_cache_dtype": "fp8"}, 16 * CACHE_ERROR),
}
# The least share of fp32 mode's first-layer selection that is kept, over the rows that have a choice.
# Rounding queries and keys with a relative RMS error e moves a score by sqrt(2) * e of the scores' spread. Where a
# quarter of normal scores is selected, that swaps 0.7 * e of the selection. So a dtype may lose about e, which on
# normal values is 2.7% for fp8, 9.5% for nvfp4 and 11.5% for mxfp4. bf16 (0.17%) and int8 (0.65%) swap so few positions
# that chance dominates the count, and they may lose up to 3 * e.
RECALLS = {"fp32": 1.0, "bf16": 0.995, "int8": 0.985, "fp8": 0.97, "nvfp4": 0.91, "mxfp4": 0.89}


def assert_close(logits, exact, most_rms):
    error = logits - exact
    assert 0 < np.linalg.norm(error) / np.linalg.norm(exact) < most_rms
    assert np.abs(error).max() < LARGEST_OVER_RMS * most_rms


@pytest.mark.parametrize("folder", [*DSA_MODELS, V4, V4_FP4, M3], ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", PRECISIONS)
def test_logits_stay_close_with_selection_and_routing_fixed(folder, name):
    settings, bound = PRECISIONS[name]
    ids = reference(folder)["input_ids"]
    exact = load(folder, **FP32_MODE).forward(ids)
    result = load(folder, **settings).forward(ids, indexer_topk=exact.indexer_topk, routed_experts=exact.routed_experts)
    assert_close(result.logits, exact.logits, bound)


@pytest.mark.parametrize("folder", [*DSA_MODELS, V4, V4_FP4], ids=lambda folder: folder.name)
def test_fp8_ds_mla_lies_between_bf16_and_fp8(folder):
    ids = reference(folder)["input_ids"]
    exact = load(folder, **FP32_MODE).forward(ids)
    fixed = {"indexer_topk": exact.indexer_topk, "routed_experts": exact.routed_experts}
    bf16, packed, fp8 = (
        np.linalg.norm(load(folder, kv_cache_dtype=dtype).forward(ids, **fixed).logits - exact.logits)
        for dtype in ("bf16", "fp8_ds_mla", "fp8")
    )
    assert bf16 < packed < fp8


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_dense_models_logits_stay_close(llama, name):
    settings, bound = PRECISIONS[name]
    ids = random_ids(200)
    assert_close(load(llama, **settings).forward(ids).logits, load(llama, **FP32_MODE).forward(ids).logits, bound)


@each_dsa_model
@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("dtype", RECALLS)
def test_a_quantised_indexer_keeps_most_of_the_selection(folder, dtype, hadamard):
    expected = reference(folder)
    engine = load(folder, dtype="fp32", indexer_hadamard=hadamard, **indexer(dtype))
    selected = engine.forward(expected["input_ids"]).indexer_topk[32:, 0]
    recall = (expected["selected.0"][32:, :, None] == selected[:, None]).any(axis=-1).mean()
    assert recall >= RECALLS[dtype]


@pytest.mark.parametrize("folder", [V4, M3], ids=lambda folder: folder.name)
@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("dtype", RECALLS)
def test_that_holds_for_entries_and_blocks(folder, dtype, hadamard):
    expected = reference(folder)
    engine = load(folder, dtype="fp32", indexer_hadamard=hadamard, **indexer(dtype))
    exact = expected["selected.1"][67:]  # from there on, both have more candidates than they select
    selected = engine.forward(expected["input_ids"]).indexer_topk[67:, 0].reshape(exact.shape)
    assert (exact[..., None] == selected[..., None, :]).any(axis=-1).mean() >= RECALLS[dtype]


@pytest.mark.parametrize(("dtype", "rotates"), [("fp8", True), ("mxfp4", True), ("nvfp4", True), ("bf16", False)])
def test_only_a_scaled_indexer_dtype_is_rotated_by_default(dtype, rotates):
    default, same, other = (
        load(V32, indexer_hadamard=choice, **indexer(dtype)).forward(random_ids(200)).indexer_topk
        for choice in (None, rotates, not rotates)
    )
    assert_array_equal(default, same)
    assert (default != other).any()


@pytest.mark.parametrize(
    ("settings", "resolved"),
    [
        ({}, ("bf16" if fulmen.active_isa() == "avx512bf16" else "fp32", "bf16", "fp8")),
        ({"dtype": "float32"}, ("fp32", "fp32", "fp8")),
        ({"dtype": "bfloat16", "kv_cache_dtype": "float32", **indexer("float32")}, ("bf16", "fp32", "fp32")),
    ],
)
def test_the_precision_in_use_is_reported(settings, resolved):
    info = load(V32, **settings).info
    assert (info.dtype, info.kv_cache_dtype, info.indexer_kv_dtype) == resolved
