"""The engine's commands and plans with `--device cuda`. `make test-cuda` runs this file, which `make test` does not.

tests/cuda/engine_test.cpp checks the arithmetic.
"""

import ctypes
import gc
import json
import logging
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from dense_models import save_dense_model
from gguf_models import Type, write_gguf
from indexer_files import write_indexer
from launching import FULMEN, mpirun, needs_mpi
from published import MIB, items
from quantisers import QUANTISERS, write_both
from serving import serving
from support import CAPTURE, FP32_MODE, GLM, M3, V4_FP4, V32, V32_FP8, greedy, random_ids, refused, repeatable

import fulmen

DRIVER = os.environ.get("FULMEN_CUDA_DRIVER")
SMALL = {"device": "cuda", "threads": 2, "max_total_tokens": 512, "chunked_prefill_size": 20, "max_running_requests": 2}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]
emulated = pytest.mark.skipif(not DRIVER, reason="asks the emulated driver")


@pytest.fixture
def driver():
    fulmen.plan(V32, device="cuda")  # opens the device, which keeps some counters
    gc.collect()
    library = ctypes.CDLL(DRIVER)
    library.emulator_allocated_bytes.restype = library.emulator_count_launches.restype = ctypes.c_int64
    return library


def held(driver):
    count = ctypes.c_int()
    driver.emulator_count_held(ctypes.byref(count))
    return count.value


def command(*words, **environment):
    words = [sys.executable, "-m", "fulmen", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, check=False)


@emulated
@pytest.mark.parametrize("experts", ["cuda", "cpu"])
@pytest.mark.parametrize("folder", [V32_FP8, GLM, V4_FP4, M3], ids=lambda folder: folder.name)
def test_the_driver_counts_what_the_plan_says_and_gets_it_all_back(folder, experts, driver):
    settings = SMALL | CAPTURE | {"experts_device": experts}
    before, things = [driver.emulator_allocated_bytes(device) for device in (0, -1)], held(driver)
    engine = fulmen.Engine(folder, **settings)
    engine.generate(None, greedy(3), random_ids(20), return_logprob=True, logprob_start_len=0, return_indexer_topk=True)
    (stage,) = engine.plan["stages"]
    assert fulmen.plan(folder, **settings)["stages"] == [stage]
    on_gpu, on_host = items(engine.plan), {item["name"]: item["bytes"] for item in stage["host_memory"]}
    assert driver.emulator_allocated_bytes(0) - before[0] == stage["total_bytes"] - on_gpu["reserve"]
    assert driver.emulator_allocated_bytes(-1) - before[1] == on_host["pinned memory"]
    assert engine.allocations.items() <= (on_gpu | on_host).items()
    assert ("expert weights" in on_host) == (experts == "cpu") == (engine.info.experts_device == "cpu")
    assert [item["name"] for item in stage["memory"] if not item["exact"]] == ["reserve"]
    del engine
    gc.collect()
    assert held(driver) == things


@emulated
def test_a_decode_step_is_one_graph_and_the_head(driver):
    engine = fulmen.Engine(V32, **SMALL | {"disable_radix_cache": True})

    def launches(tokens):
        before = driver.emulator_count_launches()
        engine.generate(None, greedy(tokens), random_ids(3))
        return driver.emulator_count_launches() - before

    launches(2)
    assert launches(6) - launches(2) == 4 * 3


@emulated
@pytest.mark.parametrize("experts", ["cuda", "cpu"])
def test_without_graphs_the_reply_is_the_same(experts, driver, caplog):
    def run(**settings):
        engine = fulmen.Engine(GLM, **SMALL | CAPTURE | settings, experts_device=experts)
        yield
        wanted = {"return_logprob": True, "return_indexer_topk": True, "return_routed_experts": True}
        yield repeatable(engine.generate("hello", greedy(4), **wanted)), engine.stats.graph_steps

    _, (expected, steps) = run()
    assert (steps, list(run(enforce_eager=True))[1]) == (3, (expected, 0))
    failing = run()
    next(failing)
    driver.emulator_refuse_graphs(True)
    try:
        assert next(failing) == (expected, 0)
    finally:
        driver.emulator_refuse_graphs(False)
    assert caplog.text.count("will run without CUDA graphs") == 1


@emulated
def test_a_plan_leaves_the_driver_room(driver):
    free = fulmen.plan(V32, device="cuda")["memory"]["bytes"]
    with refused("has only"):
        fulmen.Engine(V32, device="cuda", gpu_memory=free + 600 * MIB)


def test_a_config_alone_gives_the_same_weights(tmp_path):
    (tmp_path / "model.json").write_bytes((V32_FP8 / "config.json").read_bytes())
    from_headers, from_config = (fulmen.plan(path, **SMALL) for path in (V32_FP8, tmp_path / "model.json"))
    assert items(from_config) == items(from_headers)
    assert [plan["stages"][0]["memory"][0]["exact"] for plan in (from_headers, from_config)] == [True, False]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_dense_models_generate_the_cpus_tokens(family, tmp_path):
    save_dense_model(tmp_path, family, head_dim=32)
    for sparse in (
        {},
        {"index_topk": 9},
        {"indexer": write_indexer(tmp_path, tmp_path / "indexer", "FS", index_topk=9)},
    ):
        settings = SMALL | FP32_MODE | sparse
        gpu, cpu = (fulmen.Engine(tmp_path, **settings | {"device": device}) for device in ("cuda", "cpu"))
        replies = [engine.generate(None, greedy(4), random_ids(25))["output_ids"] for engine in (gpu, cpu)]
        assert replies[0] == replies[1]


def test_generate_says_where_it_runs():
    result = command(
        "generate", "--model", V32, "--prompt", "hi", "--max-new-tokens", 2, *FLAGS, "--experts-device", "cpu"
    )
    assert result.returncode == 0, result.stderr
    assert "bf16 activations; cuda:0, " in result.stderr
    assert "; experts with " in result.stderr
    assert "left idle" not in result.stderr


def test_the_log_says_when_a_gpu_is_left_idle(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "fulmen")
    fulmen.Engine(V32)
    assert "is left idle; use it with device cuda (--device cuda)" in caplog.text
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fulmen.Engine(V32)
    assert "idle" not in caplog.text


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        ([], {"FULMEN_CUDA_DRIVER": "/no/such/libcuda.so"}, "the NVIDIA driver cannot be loaded"),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "no CUDA-capable device"),
        (["--device", "cuda:99"], {}, "there is no CUDA device 99"),
        (["--gpu-memory", "100MiB"], {}, "there is no room for a cache"),
        (["--host-memory", "100MiB"], {}, "the host needs"),
    ],
)
def test_an_error_says_what_is_missing(flags, environment, words):
    result = command("generate", "--model", V32, "--prompt", "hi", *FLAGS, *flags, **environment)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert words in result.stderr


def test_a_gpu_must_have_the_memory_that_it_is_said_to():
    with refused("gpu_memory is 1.00 TiB", "has only", "--gpu-memory"):
        fulmen.Engine(V32, device="cuda", gpu_memory="1TiB")
    engine = fulmen.Engine(V32, device="cuda", gpu_memory="400MiB", reserve="1MiB", chunked_prefill_size=16)
    assert 0 <= 400 * MIB - engine.plan["stages"][0]["total_bytes"] < engine.plan["bytes_per_block"]


def test_compare_runs_on_the_gpu(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog")
    result = command(
        "compare", "--model", V32, "--text", tmp_path / "text.txt", "--dtypes", "fp8", "int8", "--json", *FLAGS
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["device"] == "cuda:0"


def test_the_server_gives_the_engines_replies():
    request = {"sampling_params": {"max_new_tokens": 3, "seed": 1}, "return_indexer_topk": True, "return_logprob": True}
    expected = fulmen.Engine(V32, **SMALL, **CAPTURE).generate("hello", **request)
    with serving(V32, **SMALL) as client:
        assert repeatable(client.ok("/generate", {"text": "hello", **request})) == json.loads(
            json.dumps(repeatable(expected))
        )


@needs_mpi
@emulated
@pytest.mark.parametrize(("folder", "experts"), [(GLM, "cpu"), (V4_FP4, "cuda")], ids=["glm", "v4"])
def test_each_rank_takes_a_gpu_and_changes_no_bit(folder, experts, tmp_path):
    words = ["generate", "--model", folder, "--prompt", "Once upon a time " * 3, "--max-new-tokens", 4, *FLAGS]
    words += ["--experts-device", experts, "--page-size", 16, "--json", "--logprobs"]
    alone = json.loads(command(*words, "--trace", tmp_path / "alone.trace").stdout)
    for flags in ([], ["--replay", tmp_path / "alone.trace"]):
        out, log = mpirun("-n", 2, *FULMEN, *words, "--pp", 2, "--trace", tmp_path / "ranks.trace", *flags)
        assert [f"on cuda:{rank}," in log for rank in (0, 1)] == [True, True]
        assert json.loads(out)["meta_info"]["output_token_logprobs"] == alone["meta_info"]["output_token_logprobs"]
        assert (tmp_path / "ranks.trace").read_bytes() == (tmp_path / "alone.trace").read_bytes()


def as_q5_1(name, values):
    return (
        (gguf.quantize(values, Type.Q5_1), Type.Q5_1)
        if values.ndim > 1 and values.shape[-1] % 32 == 0
        else (values, None)
    )


@emulated
@pytest.mark.parametrize("source", ["GGUF", "safetensors", "at load"])
def test_quantised_weights_give_the_cpus_logits_in_the_planned_memory(source, tmp_path, driver):
    settings = FP32_MODE | {"quantization": "int4" if source == "at load" else "auto"}
    model = write_gguf(GLM, tmp_path / "model.gguf", as_q5_1) if source == "GGUF" else M3
    if source == "safetensors":
        names = ["GPTQ", "NVFP4", "int8 with zero points", "GPTQ in activation order", "MXFP8"]
        model, _ = write_both(V32, tmp_path, *(QUANTISERS[name] for name in names))
    before, ids = driver.emulator_allocated_bytes(0), random_ids(5)
    engine = fulmen.Engine(model, **SMALL, **settings)
    (stage,) = fulmen.plan(model, **SMALL, **settings)["stages"]
    np.testing.assert_allclose(
        engine.forward(ids).logits, fulmen.Engine(model, **settings).forward(ids).logits, atol=1e-3
    )
    assert driver.emulator_allocated_bytes(0) - before == stage["total_bytes"] - items(engine.plan)["reserve"]
