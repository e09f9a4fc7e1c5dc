import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle_models import IDS, build, config_of, save
from serving import answer, serving, until
from support import (
    FP32_MODE,
    GLM,
    V32,
    V32_FP8,
    all_pages_free,
    copy_model,
    edit_tensors,
    greedy,
    load,
    random_ids,
    refused,
    repeatable,
)
from test_speculation import drafting

pytestmark = pytest.mark.usefixtures("one_torch_thread")

UPDATING = {"enable_weight_updates": True, "max_total_tokens": 256, "page_size": 4}
WEIGHTS = "model.safetensors"
PROJECTION = "model.layers.0.self_attn.o_proj.weight"


def logits(engine):
    return engine.forward(IDS).logits.tolist()


def sampled(engine_or_client):
    reply = engine_or_client.generate("A prompt of several pages", greedy(6), return_logprob=True)
    return reply["meta_info"]["output_token_logprobs"], reply["meta_info"]["weight_version"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = copy_model(GLM, tmp_path_factory.mktemp("other"))
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors[PROJECTION].neg_())
    return folder


@pytest.mark.parametrize("family", ["qwen2", "v32", "glm", "v4", "m3-vl"])
def test_a_state_dict_or_a_folder_gives_what_a_fresh_engine_does(family, tmp_path):
    config = config_of(family)
    first = save(tmp_path / "first", config)
    engine = load(first, **UPDATING, **FP32_MODE)
    before = logits(engine)
    trained = build(config, seed=1)
    trained.save_pretrained(tmp_path / "second")
    engine.update_weights(trained.state_dict())
    assert logits(engine) == logits(load(tmp_path / "second", max_total_tokens=256, **FP32_MODE)) != before
    engine.update_weights(first)
    assert logits(engine) == before


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}], ids=["stored", "quantised"])
def test_some_tensors_replace_their_namesakes_and_are_copied(settings, other):
    engine = load(GLM, **UPDATING, **settings)
    expected = sampled(load(other, **settings))[0]
    assert sampled(engine)[0] != expected
    tensors = {}
    edit_tensors(other / WEIGHTS, tensors.update)
    array = np.asfortranarray(tensors[PROJECTION].float().numpy())
    engine.update_weights([(PROJECTION, tensors[PROJECTION].T.contiguous().T)], "step 1")
    tensors[PROJECTION].zero_()
    assert sampled(engine) == (expected, "step 1")
    engine.update_weights({PROJECTION: array})
    assert engine.generate("A", greedy(1))["meta_info"]["weight_version"] == "step 1"


def test_a_tied_head_follows_its_embedding(tmp_path):
    config = config_of("llama", tie_word_embeddings=True)
    engine = load(save(tmp_path, config), **UPDATING, **FP32_MODE)
    before, first = logits(engine), build(config).state_dict()
    engine.update_weights(build(config, seed=1).state_dict())
    engine.update_weights({name: tensor for name, tensor in first.items() if name != "lm_head.weight"})
    assert logits(engine) == before


def test_a_failed_update_leaves_the_old_model_serving(tmp_path):
    own = copy_model(GLM, tmp_path / "own")
    engine = load(own, **UPDATING)
    expected = sampled(engine)
    (own / WEIGHTS).write_bytes((GLM / WEIGHTS).read_bytes()[:9000])  # as a trainer that dies while it saves
    partial = copy_model(GLM, tmp_path / "partial")
    edit_tensors(partial / WEIGHTS, lambda tensors: tensors.pop("model.norm.weight"))
    pickled = copy_model(GLM, tmp_path / "pickled")
    (pickled / WEIGHTS).rename(pickled / "pytorch_model.bin")
    for weights, words in (
        (own, "truncated"),
        (partial, "model.norm.weight is missing"),
        (pickled, "only safetensors"),
        (V32, "differs from the running model"),
        (copy_model(GLM, tmp_path / "eps", rms_norm_eps=0.5), "rms_norm_eps"),
        (tmp_path / "absent", "does not exist"),
        ({PROJECTION: torch.zeros(3, 3)}, "[3, 3]"),
        ({"model.layers.0.surplus.weight": torch.zeros(3)}, "surplus"),
        ({PROJECTION: torch.zeros(3, dtype=torch.float64)}, "float64"),
        ({PROJECTION: [1.0]}, "list"),
        ([(PROJECTION, torch.zeros(1))] * 2, "twice"),
        ({}, "no tensors"),
        (7, "int"),
    ):
        with refused(words):
            engine.update_weights(weights, "new")
        assert sampled(engine) == expected
    with refused("--enable-weight-updates"):
        load(GLM).update_weights(GLM)


def test_an_open_stream_ends_rather_than_mix_two_versions(other, tmp_path):
    engine = load(GLM, **UPDATING, prefix_cache_dir=tmp_path)
    stream = engine.generate("A prompt of several pages", greedy(50), stream=True)
    begun = next(stream)
    engine.update_weights(other, "2")
    *_, last = stream
    meta = last["meta_info"]
    assert (last["output_ids"], meta["weight_version"], meta["finish_reason"]["type"]) == (
        begun["output_ids"],
        "default",
        "abort",
    )
    assert all_pages_free(engine)
    assert sampled(engine) == (sampled(load(other))[0], "2")
    assert engine.stats.cached_tokens == 0


def test_a_draft_layer_outlives_an_update_that_lacks_it(tmp_path):
    engine = load(V32_FP8, **UPDATING, **drafting("mtp"))
    expected = repeatable(engine.generate(None, greedy(9), random_ids(9)))
    copy_model(V32_FP8, tmp_path)
    for shard in tmp_path.glob("model-*.safetensors"):
        edit_tensors(shard, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers.2." in name])
    engine.update_weights(tmp_path)
    assert repeatable(engine.generate(None, greedy(9), random_ids(9))) == expected


def in_flight(client, **fields):
    """A request that has some of its tokens. The gate must be shut."""
    connection = client.submit({"text": "x", "sampling_params": greedy(30, **fields)})
    client.gate.let_through(3)
    return connection


def test_the_server_finishes_what_has_begun_and_holds_the_rest_for_the_new_weights(other):
    with serving(GLM, **UPDATING, max_running_requests=1) as client:
        with client.gate.shut():
            begun = in_flight(client, n=2)
            update = client.send("/update_weights_from_disk", {"model_path": str(other), "weight_version": "2"})
            until(lambda: not client.server._service.worker._orders.empty())
            later = client.submit({"text": "x", "sampling_params": greedy(30)})
        assert answer(update) == (
            200,
            {"success": True, "message": "The weights are updated.", "num_paused_requests": 1},
        )
        for reply, folder, version in ((answer(begun)[1][1], GLM, "default"), (answer(later)[1], other, "2")):
            assert reply["output_ids"] == load(folder).generate("x", greedy(30))["output_ids"]
            assert reply["meta_info"]["weight_version"] == version
        assert client.ok("/model_info")["weight_version"] == "2"
        assert client.ok("/v1/completions", {"prompt": "x", "max_tokens": 1})["metadata"] == {"weight_version": "2"}
        status, reply = client.fetch("/update_weights_from_disk", {"model_path": str(V32), "weight_version": "3"})
        assert (status, reply["success"], sampled(client)) == (400, False, (sampled(load(other))[0], "2"))


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
@pytest.mark.parametrize("updates", [False, True])
def test_a_pause(mode, updates, other):
    whole = load(GLM).generate("x", greedy(30))["output_ids"]
    with serving(GLM, **UPDATING) as client:
        with client.gate.shut():
            begun = in_flight(client)
            pause = client.send("/pause_generation", {"mode": mode})
            until(lambda: not client.server._service.worker._orders.empty())
        assert answer(pause)[0] == 200
        later = client.submit({"text": "y", "sampling_params": greedy(3)})
        assert client.fetch("/flush_cache", b"")[0] == (400 if mode == "in_place" else 200)
        if updates:
            client.ok("/update_weights_from_disk", {"model_path": str(other), "weight_version": "2"})
        assert client.state()["generated_tokens"] == 4
        client.ok("/continue_generation", b"")
        status, reply = answer(begun)
        is_cut = updates or mode == "abort"
        assert (status, reply["output_ids"]) == (200, whole[:4] if is_cut else whole)
        assert reply["meta_info"]["finish_reason"]["type"] == ("abort" if is_cut else "length")
        assert answer(later)[1]["meta_info"]["weight_version"] == ("2" if updates else "default")
        client.wait_until_idle()


def test_the_routes_are_off_unless_asked_for():
    with serving(GLM) as client:
        for path in ("/pause_generation", "/continue_generation", "/update_weights_from_disk"):
            status, reply = client.fetch(path, {"model_path": str(GLM)})
            assert (status, "--enable-weight-updates" in str(reply)) == (404, True)


def test_the_example_learns_on_every_family():
    script = Path(__file__).parents[2] / "examples" / "rl_loop.py"
    output = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    rows = [line.split() for line in output.splitlines()[1:]]
    assert len({row[0] for row in rows}) == 4
    for first, last in zip(rows[::4], rows[3::4], strict=True):
        assert float(last[3]) > float(first[3])
    assert max(float(row[4]) for row in rows) < 1e-3
