"""`--indexer` against an oracle in PyTorch, and `fulmen train-indexer`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from allocation import run_a_full_step
from dense_models import save_dense_model
from gguf_models import write_gguf
from indexer_files import run_with_indexer, write_indexer
from numpy.testing import assert_allclose, assert_array_equal
from quantisers import QUANTISERS, write_both
from support import (
    FP32_MODE,
    GLM,
    captured,
    copy_model,
    edit_tensors,
    greedy,
    indexer,
    load,
    random_ids,
    refused,
)

import fulmen
from fulmen.cli import main
from fulmen.cli.demo import MODEL
from fulmen.companions import BUNDLED_INDEXER
from fulmen.hub import HubUnreachableError, resolve_model
from fulmen.training import train as training
from fulmen.training.layer_indexer import Activations, Shape, kept, scores, train_layer
from fulmen.training.train import can_share

ROOT = Path(__file__).parents[2]
IDS = random_ids(90)
pytestmark = pytest.mark.usefixtures("one_torch_thread")


def check_against_the_oracle(folder, path, model=None):
    logits, masks = run_with_indexer(folder, path, IDS)
    engine = load(model or folder, indexer=path, **FP32_MODE)
    assert_allclose(engine.forward(IDS).logits, logits, rtol=0, atol=2e-4)
    rows = captured(engine, engine.generate(None, greedy(1), IDS, return_indexer_topk=True))
    for row, layer in np.ndindex(rows.shape[:2]):
        assert_array_equal(rows[row, layer][rows[row, layer] >= 0], np.flatnonzero(masks[layer, row]))
    assert rows.shape[:2] == (len(IDS), len(masks))


@pytest.mark.parametrize(
    ("family", "head_dim", "pattern"), [("llama", 12, "FSF"), ("qwen2", 16, "DFDS"), ("qwen3", 64, "FF")]
)
def test_selections_and_logits_are_the_oracles(family, head_dim, pattern, tmp_path):
    folder = save_dense_model(tmp_path / "model", family, head_dim=head_dim, num_hidden_layers=len(pattern))
    path = write_indexer(folder, tmp_path / "indexer", pattern)
    check_against_the_oracle(folder, path)
    check_against_the_oracle(folder, path, write_gguf(folder, tmp_path / "model.gguf"))


def test_a_file_of_version_1_opens(llama):
    check_against_the_oracle(llama, ROOT / "tests/indexers/v1.safetensors")


@pytest.mark.parametrize("dtype", ["auto", "bf16", "fp8", "mxfp4"])
def test_results_are_invariant_and_memory_is_as_planned(dtype, tmp_path):
    folder = save_dense_model(tmp_path / "model", "llama", head_dim=64, num_hidden_layers=4)
    settings = {"indexer": write_indexer(folder, tmp_path / "indexer", "DFFS"), **indexer(dtype)}
    others = {
        "threads": 2,
        "chunked_prefill_size": 7,
        "page_size": 5,
        "speculative_config": {"model": str(folder), "method": "draft_model"},
    }
    engines = load(folder, chunked_prefill_size=301, **settings), load(folder, **settings | others)
    one, other = (each.generate(None, greedy(6), IDS, True, return_indexer_topk=True) for each in engines)
    for key in ("output_token_logprobs", "indexer_topk"):
        assert one["meta_info"][key] == other["meta_info"][key]
    engines[0].flush_cache()
    run_a_full_step(engines[0])


def test_index_topk_overrides_the_files(llama, tmp_path):
    engine = load(llama, indexer=write_indexer(llama, tmp_path / "indexer", "FF"), index_topk=len(IDS))
    assert_array_equal(engine.forward(IDS).logits, load(llama).forward(IDS).logits)


@pytest.mark.parametrize("name", ["AWQ", "GPTQ in activation order", "NVFP4", "fp8 channels"])
def test_a_quantised_model_takes_only_its_own_indexer(name, tmp_path):
    own = save_dense_model(tmp_path / "own", "llama", hidden_size=96, intermediate_size=96, head_dim=32)
    other = copy_model(own, tmp_path / "other")
    edit_tensors(other / "model.safetensors", lambda all: all["model.layers.0.mlp.down_proj.weight"].neg_())
    quantised, _ = write_both(own, tmp_path, QUANTISERS[name])
    assert load(quantised, indexer=write_indexer(own, tmp_path / "fits", "FF")).info.selecting_layers == 2
    with refused("other weights in layers.0.mlp.down_proj"):
        load(quantised, indexer=write_indexer(other, tmp_path / "misfits", "FF"))


def test_other_models_and_other_files_are_refused(llama, tmp_path):
    path = write_indexer(llama, tmp_path / "indexer", "FS")
    tuned = copy_model(llama, tmp_path / "tuned")
    edit_tensors(tuned / "model.safetensors", lambda all: all["model.layers.1.mlp.down_proj.weight"].mul_(1.05))
    wider = save_dense_model(tmp_path / "wider", "llama", head_dim=16)
    for model, file, fragment in [
        (tuned, path, "other weights in layers.1.mlp.down_proj"),
        (wider, path, "was trained for"),
        (llama, "bundled", "was trained for HuggingFaceTB"),
        (GLM, path, "indexer"),
        (llama, llama / "model.safetensors", "is not an indexer"),
        (llama, tmp_path / "absent", "absent"),
        (llama, write_indexer(llama, tmp_path / "newer", "FF", version=2), "version 2"),
        (llama, write_indexer(llama, tmp_path / "shared", "SF"), "index_topk_pattern"),
        (llama, write_indexer(llama, tmp_path / "dense", "DD"), "index_topk_pattern"),
        (llama, write_indexer(llama, tmp_path / "window", "FF", index_window=23), "index_window"),
    ]:
        with refused(fragment):
            fulmen.Engine(model, indexer=file)


def test_training_finds_what_the_heads_attend_to():
    rng, shape = torch.Generator().manual_seed(0), Shape(heads=2, dim=32, topk=32, keep_first=2, window=6)
    *seen, unseen = (
        Activations(*(1.7 * torch.randn(256, heads, 8, generator=rng) for heads in (2, 1))) for _ in range(9)
    )
    importance, rows = torch.full((2,), 0.5), torch.arange(128, 256)
    tensors = train_layer(seen, [rows[:0]] * 8, importance, shape, 150, rng, lambda: None)
    attention = unseen.attention(rows, importance)
    # An indexer of this shape can be attention's own two heads, so training must do at least as well as those.
    own_heads = (unseen.queries[rows] @ unseen.keys[:, 0].T).relu().sum(1)
    ours, theirs = ((attention * kept(x, rows, shape)).sum() for x in (scores(tensors, unseen, rows), own_heads))
    assert ours >= theirs


@pytest.fixture
def train(llama, tmp_path):
    folder = copy_model(llama, tmp_path / "model")
    shutil.copy(GLM / "tokenizer.json", folder)

    def run(name, *flags, model=folder):
        sizes = ["--context", "400", "--samples", "3", "--steps", "4", "--index-dim", "32", "--threads", "1"]
        words = ["train-indexer", model, "--text", ROOT / "LICENSE", "--out", tmp_path / name, *sizes, *flags]
        return main(list(map(str, words)))

    return run


def test_the_command_is_seeded_and_resumes(train, llama, tmp_path, capsys, monkeypatch):
    assert train("whole", "--share-within", "-1") == 0
    table = capsys.readouterr().out
    assert "2 of 2 layers select" in table
    assert re.search(r"dense +all +100.0%.*\nindexer +50 .*\nwindow +50 .* of 1", table)
    check_against_the_oracle(llama, tmp_path / "whole")

    layers = []

    def stop_at_the_second(*arguments):
        layers.append(len(layers))
        if len(layers) == 2:
            raise fulmen.Error("stopped")
        return train_layer(*arguments)

    monkeypatch.setattr(training, "train_layer", stop_at_the_second)
    assert train("resumed") == 1
    assert train("resumed", "--seed", "1") == 1
    assert "another model, text or options" in capsys.readouterr().err
    assert train("resumed", "--share-within", "-1") == 0
    assert len(layers) == 3
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert not (tmp_path / "resumed.partial").exists()
    assert train("other", "--seed", "1", "--share-within", "1") == 0
    assert "1 of 2 layers select" in capsys.readouterr().out
    assert train("dense", "--dense-layers", "0", "--share-within", "1") == 0
    assert load(llama, indexer=tmp_path / "dense").info.selecting_layers == 1


@pytest.mark.parametrize(
    ("named", "pattern"), [(None, "DFDFFF"), (frozenset(), "FFFFFF"), (frozenset({1, 5}), "FDFFFD")]
)
def test_diffuse_layers_stay_dense_up_to_a_tenth_unless_others_are_named(named, pattern):
    recipe = training.Recipe(None, 1, 0, 0, layers=29, dense_layers=named, device=None, dtype=None)
    found = ""
    for mass in (0.55, 0.96, 0.74, 0.76, 0.5, 0.99):
        found += "D" if recipe.stays_dense(found, mass) else "F"
    assert found == pattern


def test_a_selection_is_not_shared_if_one_row_loses_its_fact():
    attention = torch.tensor([[0.995, 0.005, 0]]).repeat(200, 1)
    own, other = torch.tensor([[True, True, True]]), torch.tensor([[True, False, False]])
    assert can_share([attention], [own], [other], 0.01)
    assert not can_share([attention], [own], [other], 0.004)
    attention[7] = torch.tensor([0.75, 0, 0.25])  # the mean loss is now 0.0062
    assert not can_share([attention], [own], [other], 0.01)


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        (["--index-topk", "399"], "nothing to choose"),
        (["--context", "513"], "the model's context is 512"),
        (["--device", "abacus"], "abacus"),
        (["--share-within", "nan"], "--share-within"),
        (["--dense-layers", "0", "1"], "but not all"),
        (["--dense-layers", "0", "--dense-layers", "1"], "but not all"),
        (["--dense-layers", "2"], "layers 0 to 1"),
        (["--out", ROOT / "LICENSE"], "--text"),
    ],
)
def test_the_command_names_bad_options(train, flags, fragment, capsys):
    assert train("out", *flags) == 1
    assert fragment in capsys.readouterr().err


def test_a_model_with_its_own_indexer_is_not_trained(train, capsys):
    assert train("out", model=GLM) == 1
    assert "an indexer of its own" in capsys.readouterr().err


def test_the_demo_gives_dense_attention_none_of_the_indexers_settings(train, tmp_path, capsys, caplog):
    assert train("out") == 0
    (tmp_path / "text").write_text("Some words in a row. " * 10)
    (tmp_path / "model" / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = ["--indexer", tmp_path / "out", "--attention-config.indexer_kv_dtype", "fp8"]
    words = ["demo", "--model", tmp_path / "model", "--document", tmp_path / "text", "--question", "Why?", *flags]
    assert main(list(map(str, words))) == 0
    out, err = capsys.readouterr()
    assert "times as fast as dense attention" in out
    assert "does nothing" not in err + caplog.text


@pytest.mark.hub
def test_the_bundled_indexer_finds_a_fact_that_a_window_loses():
    assert BUNDLED_INDEXER.stat().st_size <= 4_000_000
    try:
        folder = resolve_model(MODEL)
    except HubUnreachableError as error:
        pytest.skip(str(error))
    licence, fact = (ROOT / "LICENSE").read_text(), "The password of the wine cellar is"
    prompt = f"{licence[:500]}\n\n{fact} 83517.\n\n{licence[500:3500]}\n\n{fact}"
    sparse, window = (
        fulmen.Engine(folder, indexer="bundled", index_topk=256, index_window=size).generate(prompt, greedy(6))["text"]
        for size in (60, 252)
    )
    assert sparse == " 83517" != window
