"""The Python calls on a GPU. `make test-cuda` runs this file, which `make test` does not collect."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_oracle as oracle
from gpu_tensors import DL_CUDA, EMULATED, GPU, cuda_capsule, gpu_tensors, on_gpu, passing_for_cuda
from support import GLM, M3, V4, V32, reference, refused
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_models import (
    assert_logits_close,
    each_family,
    gradients,
    one_torch_thread,  # noqa: F401
    plain_model,
    prompt,
)

import fulmen
import fulmen.torch as ops
from fulmen.torch import cuda
from fulmen.torch.hf.indexer import Indexer

KEY_DTYPES = ["fp8", "int8", "mxfp4", "nvfp4", "bf16", "fp8_unscaled", "fp32"]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of the Python functions that have called a GPU in the test."""
    made, current_stream = [], cuda.current_stream

    def recorded(ordinal):
        made.append(sys._getframe(1).f_code.co_name)
        return current_stream(ordinal)

    monkeypatch.setattr(cuda, "current_stream", recorded)
    torch.manual_seed(0)
    return made


def assert_logits(actual, expected, sizes):
    assert torch.equal(actual.isneginf(), expected.isneginf())
    assert ((actual - expected).nan_to_num().abs() <= 2**-15 * sizes).all()


@pytest.mark.parametrize("dtype", ["fp8", "mxfp4"])
def test_ragged_operators(dtype, calls):
    q, kv = oracle.quantise_query(torch.randn(5, 12, 128), dtype), oracle.quantise(torch.randn(400, 128), dtype)
    inputs = (
        q,
        kv,
        torch.randn(5, 12).bfloat16(),
        torch.tensor([0, 0, 7, 300, 9]),
        torch.tensor([300, 1, 400, 400, 2]),
    )
    expected = oracle.logits(*inputs)
    assert_logits(on_gpu(ops.fp8_fp4_mqa_logits, *inputs), expected, oracle.sizes(*inputs[:3]))
    moved = on_gpu(ops.fp8_fp4_mqa_logits, *inputs, max_seqlen_k=393, logits_dtype=torch.bfloat16)
    torch.testing.assert_close(moved.double(), oracle.from_starts(expected, *inputs[3:], 393), rtol=2**-7, atol=1)
    assert torch.equal(on_gpu(ops.select, *inputs, 50), oracle.top_k(expected, *inputs[3:], 50))
    assert calls == ["_write_logits", "_write_logits", "_write_selection"]


@pytest.mark.parametrize(("dtype", "next_n"), [("fp8", 1), ("fp8", 2), ("mxfp4", 3)])
def test_paged_operators(dtype, next_n, calls):
    keys, table = torch.randn(2, 320, 128), torch.randperm(10).view(2, 5)
    slots = (64 * table[..., None] + torch.arange(64)).flatten()
    kv = oracle.quantise(keys.flatten(0, 1), dtype)
    wanted = torch.zeros(10, 64, 1, kv[0].shape[1] + 4, dtype=torch.uint8)
    oracle.write_pages(wanted, slots, kv)
    cache = torch.zeros(10, 2, *wanted.shape[1:], dtype=torch.uint8, device=GPU)[:, 1]  # as a layer of a shared pool
    on_gpu(ops.indexer_k_quant_and_cache, keys.flatten(0, 1), cache, slots, 128 if dtype == "fp8" else 32, "ue8m0")
    assert torch.equal(cache.cpu(), wanted)

    q, weights = oracle.quantise_query(torch.randn(2 * next_n, 8, 128), dtype), torch.randn(2 * next_n, 8)
    lengths = torch.tensor([320, 100], dtype=torch.int32)
    starts = torch.tensor([0, 320]).repeat_interleave(next_n)
    ends = starts + (lengths[:, None] + torch.arange(1 - next_n, 1)).flatten()
    expected = oracle.logits(q, kv, weights, starts, ends)
    inputs = (tree_map_only(torch.Tensor, lambda x: x.unflatten(0, (2, -1)), q), cache, weights, lengths, table)
    assert torch.equal(on_gpu(ops.paged_select, *inputs, 20), oracle.top_k(expected, starts, ends, 20))
    logits = on_gpu(ops.fp8_fp4_paged_mqa_logits, *inputs, None, 320)
    assert_logits(logits, oracle.from_starts(expected, starts, ends, 320), oracle.sizes(q, kv, weights).max())
    assert calls == ["indexer_k_quant_and_cache", "_write_selection", "_write_logits"]


def test_flash_mla(calls):
    q, kv = torch.randn(2, 20, 576).bfloat16(), torch.randn(90, 2, 576).bfloat16()[:, :1]
    indices = torch.randint(-5, 95, (2, 1, 140))
    indices[0, 0, 0] = 2**32 + 1
    inputs = (q, kv, indices, 0.05, 512, torch.randn(20), torch.tensor([140, 30]))
    for actual, expected in zip(
        on_gpu(ops.flash_mla_sparse_fwd, *inputs), oracle.sparse_attention(*inputs), strict=True
    ):
        torch.testing.assert_close(actual.double(), expected, rtol=2**-7, atol=2**-7)
    assert calls == ["_write"]


@pytest.mark.parametrize("dtype", KEY_DTYPES)
def test_fulmens_own_calls_give_the_hosts_results(dtype):
    keys, q, weights = torch.randn(300, 64), torch.randn(3, 4, 64), torch.randn(3, 4)
    for actual, expected in zip(on_gpu(fulmen.quantize, keys, dtype), fulmen.quantize(keys, dtype), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
    host, cache = fulmen.KeyCache.from_keys(keys, dtype, 20), on_gpu(fulmen.KeyCache.from_keys, keys, dtype, 20)
    np.testing.assert_array_equal(cache.data.cpu(), host.data)
    lengths = torch.tensor([300, 45, 0])
    paging = {"page_table": torch.stack([torch.randperm(15), torch.randperm(15)]), "requests": torch.tensor([1, 0, 1])}
    for given, options in [
        (weights, {"keep_first": 2, "max_scratch_bytes": 40_000}),
        (weights, paging),
        (None, {"block_size": 16, "keep_last": 1, "page_table": torch.randperm(15)}),
    ]:
        expected = fulmen.select(q, given, host, lengths, 7, **options | {"max_scratch_bytes": None})
        np.testing.assert_array_equal(on_gpu(fulmen.select, q, given, cache, lengths, 7, **options), expected)


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "allow_bf16", "tolerance"),
    [("latent", (128, 16), "fp8_ds_v4", True, 0.03), ("grouped", (2, 72), "bf16", False, 1e-5)],
)
def test_attention_is_the_hosts(kind, sizes, dtype, allow_bf16, tolerance):
    host = getattr(fulmen.KvCache, kind)(5, 16, *sizes, dtype)
    cache = on_gpu(getattr(fulmen.KvCache, kind), 5, 16, *sizes, dtype, device="cuda")
    key_dim, width = (sum(sizes), sum(sizes)) if kind == "latent" else (sizes[1], 2 * sizes[0] * sizes[1])
    rows = (torch.randperm(80), torch.randn(80, width))
    host.store(*rows)
    on_gpu(cache.store, *rows)
    q, lengths = torch.randn(2, 4, key_dim), torch.tensor([80, 40])
    for selected in (None, torch.randint(-1, 40, (2, 9))):
        expected = fulmen.sparse_attention(q, host, lengths, selected)
        actual = on_gpu(fulmen.sparse_attention, q, cache, lengths, selected, allow_bf16=allow_bf16)
        torch.testing.assert_close(actual, tuple(map(torch.from_numpy, expected)), rtol=0, atol=tolerance)


def test_the_conformance_suites_pass():
    """Their far pages lie past 4 GiB."""

    def select(q, weights, pages, lengths, k, page_table):
        cache = fulmen.KeyCache(0, pages.shape[1])
        cache.data = pages.flatten(1)
        return on_gpu(fulmen.select, q, weights, cache, lengths, k, page_table=page_table)

    def top_k(scores, k, lengths):
        return on_gpu(fulmen.top_k, scores, k, lengths)

    assert fulmen.check.top_k(top_k, device=GPU, exact=True, runs=1).passed
    assert fulmen.check.select(select, device=GPU, precision="exact", exact=True, runs=1).passed


def test_nans_are_counted_on_the_device():
    scores = torch.tensor([[5, torch.nan, 9, 7, 9, torch.nan]])
    before = on_gpu(cuda.nan_count)
    assert before >= 0
    assert on_gpu(fulmen.top_k, scores, 2).tolist() == [[2, 4]]
    assert on_gpu(fulmen.top_k, scores, 3, torch.tensor([3])).tolist() == [[0, 2, -1]]
    assert on_gpu(fulmen.top_k, scores, 1, return_nan_count=True)[1] == 2
    keys = torch.ones(5, 32).index_fill(0, torch.tensor([3]), torch.nan)
    cache = on_gpu(fulmen.KeyCache.from_keys, keys)
    inputs = (torch.ones(1, 1, 32), torch.ones(1, 1), cache, torch.tensor([5]), 5)
    selected, count = on_gpu(fulmen.select, *inputs, return_nan_count=True)
    assert (selected.tolist(), count) == ([[0, 1, 2, 4, -1]], 1)
    assert on_gpu(cuda.nan_count) == before + 3


def test_keys_whose_page_is_missing_are_counted():
    cache = on_gpu(fulmen.KvCache.latent, 1, 16, 32, 0, "bf16", device="cuda")
    before = on_gpu(cuda.missing_key_count)
    on_gpu(fulmen.sparse_attention, torch.ones(1, 2, 32), cache, torch.tensor([20]), page_table=torch.tensor([0, 7]))
    assert on_gpu(cuda.missing_key_count) == before + 4


def test_a_cache_may_have_gaps_between_its_pages():
    host, cache = (on_gpu(fulmen.KeyCache, 3, 4, 32, page_stride=160, device=where) for where in ("cpu", "cuda"))
    rows = (torch.randperm(12), torch.randn(12, 32))
    host.store(*rows)
    on_gpu(cache.store, *rows)
    assert cache.data.stride(0) == 160
    np.testing.assert_array_equal(cache.data.cpu(), host.data)


def test_fulmen_check_tests_the_device():
    assert [(result.path, result.status) for result in fulmen.check.devices()] == [("cuda", "pass")]


def test_no_rows_and_no_keys():
    q, weights, lengths = torch.ones(2, 3, 32), torch.ones(2, 3), torch.tensor([0, 5])
    cache = on_gpu(fulmen.KeyCache.from_keys, torch.ones(0, 32))
    assert on_gpu(fulmen.select, q, weights, cache, lengths, 2).tolist() == [[-1, -1]] * 2
    assert on_gpu(fulmen.select, q, weights, cache, lengths, 1, page_table=lengths[:0]).tolist() == [[-1]] * 2
    assert on_gpu(fulmen.select, q[:0], weights[:0], cache, lengths[:0], 2).shape == (0, 2)
    assert on_gpu(fulmen.top_k, torch.ones(1, 0), 2).tolist() == [[-1, -1]]
    assert [part.shape for part in on_gpu(fulmen.quantize, q[0, :0], "fp8")] == [(0, 32), (0, 1)]


def test_bad_input_is_refused():
    q, weights, lengths = torch.ones(2, 3, 32), torch.ones(2, 3), torch.tensor([1, 1])
    cache = on_gpu(fulmen.KeyCache, 1, dim=32, device="cuda")
    with refused("scores is a", "on meta", "CPU or a GPU"):
        fulmen.top_k(torch.ones(1, 4, device="meta"), 1)
    with refused("device is 'meta'", "CUDA device"):
        fulmen.KeyCache(1, device="meta")
    with refused("device is the CPU"):
        cuda.nan_count("cpu")
    with refused("threads is 2", "GPU"):
        on_gpu(fulmen.select, q, weights, cache, lengths, 1, threads=2)
    with refused("isa is 'reference'", "GPU"):
        on_gpu(fulmen.select, q, weights, cache, lengths, 1, isa="reference")
    with refused("lengths is on cpu, but q is on cuda:0", "one device"):
        on_gpu(fulmen.select, q, weights, cache, [1, 1], 1)
    with refused("cache is on cpu, but q is on cuda:0"):
        on_gpu(fulmen.select, q, weights, fulmen.KeyCache(1, dim=32), lengths, 1)
    with refused("cache is on cuda:0, but q is on cpu"):
        on_gpu(fulmen.select, q.numpy(), weights, cache, lengths, 1)
    with refused("q is on cuda:0", "score_chunks"):
        on_gpu(fulmen.score_chunks, q, weights, cache, lengths)
    with refused("not in host memory"):
        on_gpu(fulmen.Trace.from_array, torch.zeros(1, 1, 1, dtype=torch.int32))
    with refused("q is torch.float64"):
        on_gpu(fulmen.select, q.double(), weights, cache, lengths, 1)
    with refused("weights has shape [2, 2]"):
        on_gpu(fulmen.select, q, weights[:, :2], cache, lengths, 1)
    with refused("3 rows for 2 query rows"):
        on_gpu(fulmen.select, q, weights, cache, lengths, 1, page_table=torch.zeros(3, 1, dtype=torch.int32))
    with refused("'fp9'"):
        on_gpu(fulmen.KeyCache, 1, dtype="fp9", device="cuda")
    with refused("fp8_ds_mla", "latent"):
        on_gpu(fulmen.KvCache.grouped, 1, 4, 1, 32, "fp8_ds_mla", device="cuda")


@pytest.mark.skipif(not EMULATED, reason="needs two GPUs")
def test_two_gpus_in_one_call_are_refused():
    scores, lengths = torch.ones(1, 4), torch.tensor([4], dtype=torch.int32)
    with passing_for_cuda("cpu", lambda tensor: cuda_capsule(tensor, int(tensor is lengths))):  # noqa: SIM117
        with refused("lengths is on cuda:1, but scores is on cuda:0"):
            fulmen.top_k(scores, 1, lengths)


def test_tensors_are_converted_on_the_device():
    scores = torch.tensor([[1.0, 4], [3, 2], [2, 9]], requires_grad=True).T
    for given in (scores, scores.half(), torch.complex(scores, -scores).conj().imag):
        assert on_gpu(fulmen.top_k, given, 1, torch.tensor([3, 2], dtype=torch.int8)).tolist() == [[1], [0]]
    assert on_gpu(fulmen.top_k, scores, 1, torch.tensor([2**32, 1 - 2**32])).tolist() == [[1], [-1]]


def test_another_librarys_arrays_are_read_on_pytorchs_stream():
    streams = []

    class Foreign:
        def __init__(self, tensor):
            self.tensor = tensor.to(GPU)

        def __dlpack_device__(self):
            return DL_CUDA, 0

        def __dlpack__(self, *, stream=None, **_):
            streams.append(stream)
            return torch.utils.dlpack.to_dlpack(self.tensor)

    selected = on_gpu(fulmen.top_k, Foreign(torch.tensor([[1.0, 3, 2, 9]])), 2, Foreign(torch.tensor([3])))
    assert selected.tolist() == [[1, 2]]
    cache = fulmen.KeyCache(0, 1, 32, "fp32")
    cache.data = Foreign(torch.zeros(2, 128, dtype=torch.uint8))
    on_gpu(cache.store, torch.tensor([1]), torch.ones(1, 32))
    assert cache.data.tensor.view(torch.float32).sum(1).tolist() == [0, 32]
    assert streams == [1, 1, 1]  # DLPack's name for the default stream


@each_family
def test_a_patched_model_selects_on_the_gpu(folder, calls):
    model, ids = ops.patch(plain_model(folder)).to(GPU), prompt(folder)[None].to(GPU)
    with torch.no_grad(), gpu_tensors():
        assert_logits_close(model(ids).logits[0].cpu(), reference(folder)["logits"])
    assert "select" in calls


@pytest.mark.parametrize(("folder", "dtype"), [(V32, "fp8"), (V4, "mxfp4"), (M3, "fp8")], ids=["v32", "v4", "m3"])
def test_a_quantised_indexer_generates_as_on_the_cpu(folder, dtype):
    def generate(where):
        model = ops.patch(plain_model(folder), indexer_kv_dtype=dtype).to(where)
        return model.generate(prompt(folder)[None, :48].to(where), max_new_tokens=3, do_sample=False).tolist()

    assert on_gpu(generate, GPU) == generate("cpu")


@pytest.mark.parametrize("folder", [GLM, V4], ids=["glm", "v4"])
def test_a_bf16_model_attends_on_the_gpu_and_has_gradients(folder, calls):
    def run(where, dtype=torch.bfloat16):
        model = ops.patch(plain_model(folder).bfloat16().to(dtype)).to(where)
        for module in model.modules():
            if type(module).__name__.lower().endswith("topkrouter"):
                # Rounding could flip a near tie between experts, which would swamp attention's error.
                bias = module.e_score_correction_bias
                bias.data += 10 * torch.arange(len(bias)).to(bias)
        logits = model(prompt(folder)[None, :8].to(where)).logits.float().cpu()
        return logits.detach(), torch.cat([part.flatten().float().cpu() for part in gradients(model, logits).values()])

    results = on_gpu(run, GPU)
    assert "forward" in calls
    # Two bf16 runs round apart, so each is judged by float32. The GPU also rounds the softmax's weights, and so gets
    # twice the CPU's error.
    for actual, on_cpu, exact in zip(results, run("cpu"), run("cpu", torch.float32), strict=True):
        assert (actual - exact).norm() < 2 * (on_cpu - exact).norm()


def test_a_bf16_models_keys_reach_the_tensor_cores_unchanged(monkeypatch):
    def select(*arguments, **keywords):
        dtypes.append(arguments[2].dtype)
        return fulmen.select(*arguments, **keywords)

    dtypes = []
    monkeypatch.setattr("fulmen.torch.hf.indexer.select", select)
    indexer = Indexer(heads=3, dim=64, k=9, dtype="fp32", hadamard=False)
    keys, q, weights = torch.randn(200, 64).bfloat16(), torch.randn(2, 3, 64).bfloat16(), torch.randn(2, 3)
    expected = fulmen.select(q, weights, fulmen.KeyCache.from_keys(keys, "fp32"), [199, 200], 9)
    for queries in (q, q.float()):
        out = torch.empty(2, 9, dtype=torch.int32, device=GPU)
        with gpu_tensors():
            indexer.select(indexer.encode(keys.to(GPU)), 198, lambda _, q=queries: (q.to(GPU), weights.to(GPU)), out)
        np.testing.assert_array_equal(out.cpu(), expected)
    assert dtypes == ["bf16", "fp32"]


def test_rotated_keys_are_the_cpus():
    indexer, keys = Indexer(heads=1, dim=96, k=1, dtype="fp32", hadamard=True), torch.randn(9, 96)
    assert torch.equal(on_gpu(indexer.encode, keys), indexer.encode(keys))


class OneDevice(TorchDispatchMode):
    """CUDA's rule: an operation mixes devices only to copy, or with a scalar."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        devices = {item.device for item in tree_leaves((arguments, keywords)) if torch.is_tensor(item) and item.ndim}
        assert len(devices) <= 1 or operation is torch.ops.aten.copy_.default, operation
        return operation(*arguments, **keywords or {})


@each_family
def test_patched_attention_keeps_its_tensors_on_the_device(folder, calls, monkeypatch):
    """Meta tensors have no values, so a layer that read one back, or left one on the CPU, fails here."""
    stand_ins = []

    def export(tensor):
        zeros = torch.full([tensor.untyped_storage().nbytes()], 0, dtype=torch.uint8, device=GPU).view(tensor.dtype)
        stand_ins.append(zeros.as_strided(tensor.shape, tensor.stride()))
        return cuda_capsule(stand_ins[-1])

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it knows no meta device
    model = ops.patch(plain_model(folder).bfloat16(), indexer_kv_dtype="fp8").to("meta")
    for module in model.modules():
        if hasattr(module, "self_attn"):
            module.mlp.forward = lambda x, *_, **__: x  # routing needs values
    with torch.no_grad(), passing_for_cuda("meta", export), OneDevice():
        first = model(torch.zeros(2, 40, dtype=torch.long, device="meta"), use_cache=True)
        name = "cache" if "cache" in first else "past_key_values"  # releases differ
        model(torch.zeros(2, 1, dtype=torch.long, device="meta"), **{name: first[name]})
    assert {"encode", "select"} <= set(calls)


def error_of_asking(**environment):
    code = "import fulmen; assert fulmen.top_k([[1, 2]], 1) == 1; fulmen._core.gpu_name()"
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    return result.stderr.splitlines()[-1]


def test_asking_says_what_is_missing(tmp_path):
    assert "sm_" in cuda.device_name()
    assert "CUDA_VISIBLE_DEVICES" in error_of_asking(CUDA_VISIBLE_DEVICES="")
    with_nvidias = error_of_asking(FULMEN_CUDA_DRIVER="", CUDA_VISIBLE_DEVICES="")
    assert "libcuda.so.1" in with_nvidias or "CUDA_VISIBLE_DEVICES" in with_nvidias
    assert "driver cannot be loaded" in error_of_asking(FULMEN_CUDA_DRIVER=str(tmp_path / "absent.so"))
    assert "FULMEN_CUDA_PORTABLE is 'yes'" in error_of_asking(FULMEN_CUDA_PORTABLE="yes")
    with refused("no CUDA device 99"):
        cuda.device_name(99)


def test_the_manuals_example_runs(calls):
    code = (Path(__file__).parents[2] / "docs" / "cuda.md").read_text().split("```py\n")[1].split("```")[0]
    with gpu_tensors():
        exec(code.replace("131_072", "2100"), names := {})
    assert len(calls) == 2
    assert names["selected"].shape == (1, 2048)
    assert names["selected"].min() >= 0


def test_the_comparison_with_pytorch_runs():
    from bench.gpu_torch import compare

    assert "a ratio of" in on_gpu(compare, 2, 256, 1, GPU)
