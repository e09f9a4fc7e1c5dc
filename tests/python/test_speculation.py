"""Speculation through Python and the server. tests/cpp/engine drives it through random histories."""

import json

import numpy as np
import pytest
from allocation import assert_allocated_as_planned
from draft_models import VOCABULARY, Drafting
from numpy.testing import assert_allclose
from serving import serving
from support import (
    FP32_MODE,
    GLM,
    M3,
    V4,
    V4_FP4,
    V32,
    V32_FP8,
    copy_model,
    greedy,
    load,
    random_ids,
    refused,
    repeatable,
)

import fulmen
from fulmen.cli import main
from fulmen.request import Request

pytestmark = pytest.mark.usefixtures("one_torch_thread")

# Of three letters, which soon repeat.
FEW = {"logit_bias": {str(ord(letter)): 100 for letter in "abc"}, "ignore_eos": True}


def drafting(method, tokens=3, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": tokens, "adaptive": False, **more}}


def without_counts(reply):
    reply = repeatable(reply)
    return reply | {"meta_info": {key: value for key, value in reply["meta_info"].items() if "spec_" not in key}}


def draft_logits(engine, ids, new_tokens):
    sampling = {"max_new_tokens": new_tokens, "seed": 1, "temperature": 3, "ignore_eos": True}
    with engine.stepper.submitted([Request({"input_ids": ids, "return_draft_logits": True}, sampling)], None) as (
        reply,
    ):
        list(engine.stepper.run([reply], None))
    return ids + reply.output_ids, reply.output.draft_logits


@pytest.mark.parametrize(
    ("family", "changes"),
    [("v32", {}), ("glm", {}), ("glm", {"index_share_for_mtp_iteration": True}), ("v4", {}), ("m3", {})],
    ids=["v32", "glm", "glm-shared", "v4", "m3"],
)
def test_a_draft_layers_logits_follow_vllms_formulas(family, changes, tmp_path):
    oracle = Drafting(family, tmp_path, **changes)
    settings = {"page_size": 4, "chunked_prefill_size": 7, "max_total_tokens": 256, **FP32_MODE}
    engine = load(tmp_path, **settings, **drafting("mtp"))
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=18).tolist()
    for _ in range(2):  # the second finds the layer's rows, and V4's window, in the prefix cache
        tokens, drafts = draft_logits(engine, prompt, 14)
        guesses = []
        for draft in drafts:
            del guesses[draft.depth :]
            assert_allclose(draft.logits, oracle.logits(tokens[: draft.length], guesses), rtol=0, atol=3e-4)
            guesses.append(int(np.argmax(draft.logits)))
    stats = engine.stats
    assert (stats.cached_tokens, {draft.depth for draft in drafts}) == (16, {0, 1, 2})
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_a_draft_models_logits_are_its_own_whatever_its_pages_held_before():
    engine = load(GLM, page_size=2, max_total_tokens=32, **drafting("draft_model", 2, model=M3))
    alone = load(M3, quantization="int8")
    for seed in (0, 1, 0):
        tokens, drafts = draft_logits(engine, random_ids(9) + random_ids(9, seed), 8)
        guesses = []
        for draft in drafts:
            del guesses[draft.depth :]
            assert draft.logits == alone.forward(tokens[: draft.length] + guesses).logits[-1].tolist()
            guesses.append(int(np.argmax(draft.logits)))
        assert len(drafts) > 8


def test_a_model_that_drafts_for_itself_is_always_right():
    meta = load(GLM, **drafting("draft_model", model=GLM)).generate("Once", greedy(13))["meta_info"]
    assert (meta["spec_verify_ct"], meta["spec_draft_token_num"], meta["spec_accept_token_num"]) == (3, 9, 9)


@pytest.mark.parametrize("folder", [V32, V4], ids=["v32", "v4"])
@pytest.mark.parametrize("adaptive", [False, True])
def test_replies_are_those_without_it(folder, adaptive):
    plain, engine = load(folder), load(folder, **drafting("ngram", 5, adaptive=adaptive))
    sampled = FEW | {"max_new_tokens": 70, "seed": 3, "temperature": 0.3}
    for sampling in (
        sampled | {"frequency_penalty": 0.02, "repetition_penalty": 1.05, "top_p": 0.9},
        greedy(70) | {"regex": "(ab|cab|x{3}){20}", "ignore_eos": False},
        *(
            greedy(70) | {"regex": "(abcdefg){3}-(abcdefg){3}", "stop": stop}
            for stop in ("-abcd", "gabc", "-abcdefgab")
        ),
        greedy(70) | {"regex": "(abcdefg){9}", "stop": "ef", "min_new_tokens": 17},
    ):
        for options in (
            {
                "return_logprob": True,
                "top_logprobs_num": 2,
                "return_indexer_topk": True,
                "indexer_topk_format": "trace",
            },
            {"return_routed_experts": True},
        ):
            arguments = ("abcab" * 9, {"seed": 1} | sampling)
            assert without_counts(engine.generate(*arguments, **options)) == repeatable(
                plain.generate(*arguments, **options)
            )
    assert adaptive or engine.stats.accepted_tokens > 100
    assert engine.stats.generated_tokens == plain.stats.generated_tokens


def test_only_experts_are_captured_up_to_a_stop_string():
    arguments = ("x", greedy(30) | {"regex": "(abcdefg){3}", "stop": "gabcd"})
    plain, engine = (load(V32, enable_return_indexer_topk=False, **more) for more in ({}, drafting("ngram", 6)))
    replies = [each.generate(*arguments, return_routed_experts=True) for each in (engine, plain)]
    assert without_counts(replies[0]) == repeatable(replies[1])


def test_the_server_streams_and_counts():
    sampling = greedy(40) | {"regex": "(abcdefg){5}"}
    expected = [without_counts(reply) for reply in load(GLM).generate("x", sampling, return_logprob=True, stream=True)]
    with serving(GLM, **drafting("ngram")) as client:
        *_, last = events = list(client.stream("x", sampling, return_logprob=True))
        metrics = client.metrics()
    assert [without_counts(event) for event in events] == [expected[len(each["output_ids"]) - 1] for each in events]
    meta = last["meta_info"]
    assert meta["spec_verify_ct"] == meta["completion_tokens"] - 1 - meta["spec_accept_token_num"] < 20
    assert metrics["sglang:spec_accept_rate"].value == meta["spec_accept_token_num"] / meta["spec_draft_token_num"]


@pytest.mark.parametrize(
    ("folder", "speculation"),
    [
        (V32_FP8, drafting("mtp")),
        (V4_FP4, drafting("mtp")),
        (V4, drafting("ngram")),
        (V4, drafting("draft_model", model=M3)),
    ],
    ids=["v32-mtp", "v4-mtp", "v4-ngram", "v4-model"],
)
def test_the_plan_is_the_allocation(folder, speculation):
    settings = {"max_total_tokens": 1024, "max_running_requests": 3, "chunked_prefill_size": 8}
    engine = load(folder, **settings, **speculation)
    engine.generate(["ab" * 20, "c" * 9, "d"], greedy(12) | FEW)
    assert_allocated_as_planned(engine)
    plan, plain = (fulmen.plan(folder, **settings, **more) for more in (speculation, {}))
    assert plan["stages"][0]["total_bytes"] > plain["stages"][0]["total_bytes"]
    assert plan["bytes_per_token"] == engine.info.bytes_per_token


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("""--speculative-config {"method":"deepseek_mtp","num_speculative_tokens":2}""", ("mtp", 2)),
        ("-sc.method ngram -sc.prompt_lookup_max 4", ("ngram", 7)),
        ("--speculative-config.num_speculative_tokens 1", ("mtp", 1)),
        (
            "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            ("mtp", 3),
        ),
        (f"--speculative-algorithm EAGLE --speculative-draft-model-path {V32_FP8}", ("mtp", 3)),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 12", ("ngram", 11)),
        (f"--speculative-algorithm STANDALONE --speculative-draft-model-path {GLM}", ("draft_model", 3)),
    ],
    ids=range(7),
)
def test_the_server_takes_both_engines_flags(flags, expected, monkeypatch):
    seen = []
    monkeypatch.setattr("fulmen.server.lifecycle.Server.run", lambda _, make, __: seen.append(make().settings))
    assert main(["serve", str(V32_FP8), "--port=0", "--threads=1", *flags.split()]) == 0
    assert tuple(seen[0][f"speculative_config.{key}"] for key in ("method", "num_speculative_tokens")) == expected


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "eagle3"}, ["eagle3", "ngram"]),
        ({"method": "ngram", "num_speculative_tokens": 0}, ["num_speculative_tokens", "0"]),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, ["prompt_lookup_min", "5"]),
        ({"method": "ngram", "model": "other"}, ["model has no effect"]),
        ({"method": "ngram", "num_speculative_tokens": 3, "num_draft_tokens": 8}, ["no tree"]),
        ({"prompt_lookup_max": 3}, ["method to ngram"]),
        ({"metod": "ngram"}, ["speculative_config.method"]),
        ({"method": "draft_model"}, ["speculative_config.model"]),
        ({"model": "/no/such/folder"}, ["speculative_config.model", "/no/such/folder"]),
        ({"model": V4}, ["V4 cannot draft"]),
        ({"method": "mtp"}, ["has no draft (MTP) layer", "ngram"]),
    ],
)
def test_a_faulty_config_is_refused(config, words):
    with refused(*words):
        load(GLM, speculative_config=config)


def test_a_drafter_that_cannot_fit_the_model_is_refused(llama, tmp_path):
    with refused("llama", "ngram or draft_model"):
        load(llama, **drafting("mtp"))
    tokenizer = json.loads((copy_model(V32, tmp_path) / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with refused("another tokenizer", "token 97"):
        load(GLM, **drafting("draft_model", model=tmp_path))
