"""prefix_cache_dir. tests/cpp/engine damages every byte of an entry, and drives it through random histories."""

import os
import shutil
import subprocess
import sys

import pytest
from support import (
    GLM,
    M3,
    V4,
    V4_FP4,
    V32,
    V32_FP8,
    copy_model,
    edit_tensors,
    greedy,
    indexer,
    load,
    random_ids,
    refused,
    repeatable,
)
from test_speculation import draft_logits, drafting

PROMPT = random_ids(150)
FULL = {"return_logprob": True, "return_indexer_topk": True, "return_routed_experts": True}


def saving(folder, directory, **settings):
    return load(folder, **{"prefix_cache_dir": directory, "page_size": 16, "max_total_tokens": 256} | settings)


def ask(engine, ids=PROMPT, **options):
    """The reply, and how many of its tokens were cached."""
    reply = engine.generate(None, greedy(5), ids, **FULL | options)
    return repeatable(reply), reply["meta_info"]["cached_tokens"]


def entries(directory):
    return sorted((directory / "prefixes").iterdir())


@pytest.mark.parametrize("folder", [V32, GLM, V4, M3], ids=lambda folder: folder.name)
def test_a_prefix_gives_the_same_bits_after_a_restart_and_after_an_eviction(folder, tmp_path):
    expected, cached = ask(saving(folder, tmp_path))
    assert cached == 0
    engine = saving(folder, tmp_path, threads=2, chunked_prefill_size=7)
    assert ask(engine) == (expected, 144)
    ask(engine, random_ids(250, 1))
    assert ask(engine) == (expected, 144)
    assert engine.stats.restored_tokens == 288
    longer = PROMPT + expected["output_ids"] + random_ids(30, 2)
    assert ask(saving(folder, tmp_path), longer) == (ask(load(folder), longer)[0], 144)
    assert {entry.stat().st_mode & 0o777 for entry in entries(tmp_path)} == {0o600}


@pytest.mark.parametrize("folder", [V32_FP8, V4_FP4], ids=lambda folder: folder.name)
def test_a_draft_layers_rows_are_restored_too(folder, tmp_path):
    engines = [saving(folder, tmp_path, **drafting("mtp")) for _ in range(2)]
    first, second = ([draft.logits for draft in draft_logits(engine, PROMPT, 4)[1]] for engine in engines)
    assert (first, engines[1].stats.restored_tokens) == (second, 144)


def test_pages_that_were_saved_without_a_capture_do_not_serve_one(tmp_path):
    ask(saving(GLM, tmp_path), return_indexer_topk=False, return_routed_experts=False)
    expected, cached = ask(saving(GLM, tmp_path))
    assert (expected, cached) == ask(load(GLM))
    assert ask(saving(GLM, tmp_path)) == (expected, 144)


def test_entries_belong_to_the_weights_the_settings_and_the_salt(tmp_path):
    model, directory = copy_model(GLM, tmp_path / "model"), tmp_path / "saved"
    ask(saving(model, directory), cache_salt="a")
    assert ask(saving(GLM, directory), cache_salt="a")[1] == 144  # a copy is the same model
    assert ask(saving(model, directory), cache_salt="b")[1] == 0
    for other in (
        indexer("mxfp4"),
        {"kv_cache_dtype": "fp8"},
        {"index_topk": 8},
        {"indexer_hadamard": False},
        {"quantization": "int8"},
        {"json_model_override_args": {"rms_norm_eps": 0.1}},
    ):
        assert ask(saving(model, directory, **other), cache_salt="a")[1] == 0, other

    before = (model / "model.safetensors").stat()
    edit_tensors(
        model / "model.safetensors", lambda tensors: tensors["model.layers.3.self_attn.o_proj.weight"][-1, -1].add_(1)
    )
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(saving(model, directory), cache_salt="a")[1] == 0


@pytest.mark.parametrize("folder", [GLM, V4], ids=lambda folder: folder.name)
def test_damaged_entries_are_misses_and_are_written_again(folder, tmp_path):
    expected, _ = ask(saving(folder, tmp_path))
    for damage in (lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: b""):
        for entry in entries(tmp_path)[::2]:
            entry.write_bytes(damage(entry.read_bytes()))
        assert ask(saving(folder, tmp_path))[0] == expected
        assert ask(saving(folder, tmp_path)) == (expected, 144)


def test_the_limit_holds_and_keeps_the_start_of_the_latest_prefix(tmp_path):
    limit = 100_000
    for seed in range(3):
        ask(saving(GLM, tmp_path, prefix_cache_dir_bytes=limit), random_ids(150, seed))
        assert sum(entry.stat().st_size for entry in entries(tmp_path)) <= limit
    reply, cached = ask(saving(GLM, tmp_path, prefix_cache_dir_bytes=limit), random_ids(150, 2))
    assert reply == ask(load(GLM), random_ids(150, 2))[0]
    assert 0 < cached < 144


def test_a_folder_that_is_deleted_meanwhile_is_made_again(tmp_path):
    engine = saving(GLM, tmp_path)
    shutil.rmtree(tmp_path / "prefixes")
    expected, _ = ask(engine)
    assert ask(saving(GLM, tmp_path)) == (expected, 144)


def test_what_a_killed_process_had_computed_is_there(tmp_path):
    program = f"""
import os, fulmen
engine = fulmen.Engine({str(GLM)!r}, prefix_cache_dir={str(tmp_path)!r}, page_size=16, chunked_prefill_size=40)
engine.generate(input_ids={PROMPT}, on_prefill=lambda done, _: done >= 80 and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    plain = {"return_indexer_topk": False, "return_routed_experts": False}
    assert ask(saving(GLM, tmp_path), **plain) == (ask(load(GLM), **plain)[0], 80)


def test_settings_that_cannot_work_are_refused(tmp_path):
    (tmp_path / "file").touch()
    for settings, words in (
        ({"prefix_cache_dir": tmp_path / "file"}, "file"),
        ({"prefix_cache_dir": tmp_path, "prefix_cache_dir_bytes": 100}, "at least one page"),
        ({"prefix_cache_dir": tmp_path, "disable_radix_cache": True}, "disable_radix_cache"),
        ({"prefix_cache_dir_bytes": "1GiB"}, "without prefix_cache_dir"),
    ):
        with refused(words):
            load(GLM, **settings)
