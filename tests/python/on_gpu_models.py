"""`select` on a GPU gives the CPU's rows for a trained model's queries and keys, and at the published shape.

As on_gpu.py. On the emulator it runs as an H100 and as an A100.
"""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from gpu_tensors import EMULATED, on_gpu
from on_gpu import KEY_DTYPES, calls  # noqa: F401
from torch_models import one_torch_thread  # noqa: F401
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fulmen
from fulmen.hub import HubUnreachableError, resolve_model

TOKENS, ROWS = 1500, 6
FIRST, LAST = 4, 60  # the positions that the derived indexer always keeps


@pytest.fixture(params=[4, 5] if EMULATED else [0], ids=["H100", "A100"] if EMULATED else ["gpu"])
def card(request):
    return request.param


def derived_inputs(queries, keys):
    """As src/model/derived_indexer.h defines them, from [heads, rows, 64] and [KV heads, tokens, 64]."""
    heads, share = len(queries), len(queries) // len(keys)
    index_keys, index_queries = torch.zeros(TOKENS, 224), torch.zeros(ROWS, heads, 224)
    index_keys[:, :193] = torch.cat([*keys, torch.full((TOKENS, 1), 16.0)], dim=1)
    for head, row in np.ndindex(heads, ROWS):
        query, group = queries[head, row] / 8, head // share
        logits = keys[group, : TOKENS - ROWS + row + 1] @ query
        index_queries[row, head, 64 * group : 64 * group + 64] = query
        index_queries[row, head, 192] = (10 - torch.cat([logits[:FIRST], logits[-LAST:]]).logsumexp(0)) / 16
    return index_queries, index_keys


@pytest.fixture(scope="module")
def demo_layers():
    """The index queries and keys of an early and a later layer of the demo model, on the demo's text."""
    try:
        folder = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    except HubUnreachableError as error:
        pytest.skip(str(error))
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    del model.layers[12:]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(topics["specialnames"]).input_ids[:TOKENS]
    layers = []

    def record(module, _, given):
        projections = (module.q_proj, module.k_proj)
        q, k = (each(given["hidden_states"]).unflatten(-1, (-1, 64)).transpose(1, 2) for each in projections)
        q, k = apply_rotary_pos_emb(q, k, *given["position_embeddings"])
        layers.append(derived_inputs(q[0, :, -ROWS:], k[0]))

    for layer in (0, 11):
        model.layers[layer].self_attn.register_forward_pre_hook(record, with_kwargs=True)
    with torch.no_grad():
        model(torch.tensor([ids]))
    return layers


def assert_same_rows(card, q, weights, keys, dtype, k, **options):
    lengths = torch.arange(1 - len(q), 1) + len(keys)
    expected = fulmen.select(q, weights, fulmen.KeyCache.from_keys(keys, dtype), lengths, k, **options)
    cache = on_gpu(fulmen.KeyCache.from_keys, keys, dtype, ordinal=card)
    actual = on_gpu(fulmen.select, q, weights, cache, lengths, k, ordinal=card, **options)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", KEY_DTYPES)
def test_the_demo_models_rows_are_the_cpus(card, demo_layers, dtype):
    assert len(demo_layers) == 2
    for q, keys in demo_layers:
        assert_same_rows(card, q, torch.ones(q.shape[:2]), keys, dtype, 512, keep_first=FIRST, keep_last=LAST)
        # Its real channels, outliers and all, in the shape that has kernels of its own.
        narrow = q[:, :6, :128].flatten(0, 1)[None, :32]
        assert_same_rows(card, narrow, torch.ones(1, 32), keys[:, :128], dtype, 512)


@pytest.mark.parametrize("dtype", KEY_DTYPES)
def test_rows_at_the_published_shape_are_the_cpus(card, dtype):
    assert_same_rows(card, torch.randn(5, 64, 128), torch.randn(5, 64), torch.randn(3000, 128), dtype, 2048)
