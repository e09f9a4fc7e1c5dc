"""SGLang's routes, against a running server."""

import json

import numpy as np
import pytest
from serving import serving
from support import FP32_MODE, GLM, greedy, load, log_softmax, random_ids, repeatable

import fulmen

REFERENCE = json.loads((GLM / "reference.json").read_bytes())
PROMPT, GREEDY = REFERENCE["prompt"], REFERENCE["greedy"]
SETTINGS = {**FP32_MODE, "context_length": 512, "page_size": 8}


@pytest.fixture(scope="module")
def client():
    with serving(GLM, config={"max_batch_size": 8, "max_logprobs": 20}, **SETTINGS) as client:
        yield client


@pytest.fixture(scope="module")
def engine():
    return load(GLM, **SETTINGS)


def test_a_reply_is_the_engines(client, engine):
    reply = client.generate(PROMPT, greedy(16), return_logprob=True)
    assert reply["output_ids"] == GREEDY
    assert repeatable(reply) == repeatable(engine.generate(PROMPT, greedy(16), return_logprob=True))
    assert {"id", "cached_tokens", "weight_version", "e2e_latency"} <= reply["meta_info"].keys()
    assert client.generate(None, greedy(16), input_ids=list(PROMPT.encode()))["output_ids"] == GREEDY


def test_a_batch_takes_lists(client):
    columns = {
        "text": ["ab", "cde"],
        "sampling_params": [greedy(2), greedy(3)],
        "return_logprob": [False, True],
        "logprob_start_len": [-1, 1],
        "top_logprobs_num": [0, 2],
        "token_ids_logprob": [[1], [2, 3]],
        "rid": ["first", "second"],
    }
    replies = client.generate(**columns)
    alone = [client.generate("ab", greedy(2)), client.generate(**{name: column[1] for name, column in columns.items()})]
    assert list(map(repeatable, replies)) == list(map(repeatable, alone))
    assert [reply["meta_info"]["id"] for reply in replies] == ["first", "second"]
    assert ["output_top_logprobs" in reply["meta_info"] for reply in replies] == [False, True]
    assert len(client.generate(["a"], greedy(1))) == 1


def test_samples_are_prompt_major_distinct_and_repeatable(client):
    def samples(seed, n):
        replies = client.generate(["a", "bc"], greedy(12, temperature=1, seed=seed, n=n), rid="r")
        return [reply["meta_info"] for reply in replies], [tuple(reply["output_ids"]) for reply in replies]

    metas, outputs = samples(1, 3)
    assert [meta["prompt_tokens"] for meta in metas] == [1, 1, 1, 2, 2, 2]
    assert [meta["id"] for meta in metas] == ["r_0_0", "r_0_1", "r_0_2", "r_1_0", "r_1_1", "r_1_2"]
    assert samples(1, 3)[1] == outputs
    assert samples(1, 1)[1] == outputs[::3]
    assert len({*outputs, *samples(2, 3)[1]}) == 12
    assert len(client.generate("a", greedy(1, n=2))) == 2


def test_every_logprob_field_holds_the_models_values(client, engine):
    fields = {"logprob_start_len": 1, "top_logprobs_num": 2, "token_ids_logprob": [65, 7]}
    reply = client.generate("abcd", greedy(3), return_logprob=True, return_text_in_logprobs=True, **fields)
    meta, tokens = reply["meta_info"], [*b"abcd", *reply["output_ids"]]
    table = log_softmax(engine.forward(tokens).logits)

    def entry(position, token):
        text = engine.tokenizer.decode([token], skip_special_tokens=False)
        return [pytest.approx(table[position - 1, token], abs=1e-4), token, text]

    for side, positions, opening in (("input", (2, 3), 1), ("output", (4, 5, 6), 0)):
        top = [[entry(p, token) for token in np.argsort(-table[p - 1])[:2]] for p in positions]
        assert meta[f"{side}_token_logprobs"] == [[None, 98, "b"]] * opening + [entry(p, tokens[p]) for p in positions]
        assert meta[f"{side}_top_logprobs"] == [None] * opening + top
        assert meta[f"{side}_token_ids_logprobs"] == [None] * opening + [[entry(p, 65), entry(p, 7)] for p in positions]


def test_logit_bias_takes_json_keys(client):
    assert client.generate("a", greedy(3, logit_bias={"120": 100}))["text"] == "xxx"


def test_a_stream_has_a_cumulative_event_for_each_token(client, engine):
    request = {"sampling_params": greedy(16, stop="--"), "return_logprob": True, "top_logprobs_num": 1}
    replies = list(client.stream(PROMPT, **request))
    assert [reply["output_ids"] for reply in replies] == [GREEDY[:count] for count in range(1, 7)]
    assert list(map(repeatable, replies)) == list(map(repeatable, engine.generate(PROMPT, **request, stream=True)))
    assert repeatable(replies[-1]) == repeatable(client.generate(PROMPT, **request))
    assert not any("-" in reply["text"] for reply in replies)


def test_a_streamed_batch_numbers_its_events(client):
    request = ["a", "bc"], [greedy(4, n=2), greedy(0)]
    ended = [(r["index"], repeatable(r)) for r in client.stream(*request) if r["meta_info"]["finish_reason"]]
    assert sorted(ended) == list(enumerate(map(repeatable, client.generate(*request))))


def test_neutral_values_of_unsupported_fields_pass(client):
    sampling = greedy(2, regex=None, json_schema=None, stop_regex=[], stop=[], spaces_between_special_tokens=True)
    reply = client.generate(PROMPT, sampling, image_data=None, return_hidden_states=False, log_metrics=True)
    assert reply["output_ids"] == GREEDY[:2]


def bad_sampling(**params):
    return {"text": "a", "sampling_params": params}, next(iter(params))


def bad_field(**fields):
    return {"text": "a", **fields}, next(iter(fields))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        *(({"text": text}, "text") for text in ("", [], 5, ["a", None], "\ud800", "a" * 512, "a" * 513, ["a"] * 9)),
        *(({"input_ids": ids}, "input_ids") for ids in ([], [264], [-1], [2**70], [1.5], [True], "a", [[1], 2], [[]])),
        *(bad_sampling(temperature=value) for value in (-1, "hot", [1], 10**400)),
        *(bad_sampling(stop=value) for value in ("", 5, [None], ["a"] * 129, "a" * 1025)),
        *(bad_sampling(logit_bias=value) for value in ({"264": 1}, {"x": 1}, {"\ud800": 1}, {"1": "a"}, [1])),
        *(bad_sampling(n=value) for value in (0, 1.5, True)),
        *(
            bad_sampling(**{name: "a"})
            for name in ("choice", "json_schema", "ebnf", "stop_regex", "seed", "temprature")
        ),
        bad_sampling(top_p=0),
        bad_sampling(max_new_tokens=-1),
        bad_sampling(stop_token_ids=["a"]),
        bad_sampling(skip_special_tokens=1),
        *(bad_field(sampling_params=value) for value in (5, [{}, {}], {"\ud800": 1}, {"top_p\0": 1})),
        *(bad_field(rid=value) for value in ("", 5, ["a", "b"], "a" * 257)),
        *(bad_field(token_ids_logprob=value, return_logprob=True) for value in ([264], [1] * 21)),
        *(bad_field(replay=value) for value in (str(GLM / "config.json"), "AAAA", "\u00e9", 5)),
        *(bad_field(indexer_topk_layers=value, return_indexer_topk=True) for value in ([5], ["a"])),
        bad_field(top_logprobs_num=21),
        bad_field(logprob_start_len=2),
        bad_field(return_logprob="yes"),
        bad_field(indexer_topk_start_len=2),
        bad_field(indexer_topk_format="npy"),
        bad_field(lora_path="adapter"),
        bad_field(return_hidden_states=True),
        bad_field(return_logits=True),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_a_bad_request_gets_400_with_the_fields_name(client, body, name, stream):
    status, reply = client.fetch("/generate", body | {"stream": stream})
    assert (status, reply["object"], reply["code"], reply["param"]) == (400, "error", 400, name)
    assert name in reply["error"]["message"] == reply["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff{}", b"[" * 100_000, b'{"text": NaN}'], ids=lambda b: b[:12])
def test_a_body_that_is_no_json_object_gets_400(client, body):
    status, reply = client.fetch("/generate", body)
    assert (status, reply["type"]) == (400, "BadRequestError")
    assert "JSON" in reply["message"]


def test_a_huge_n_is_refused_before_it_is_expanded(client):
    status, reply = client.fetch("/generate", {"text": "a", "sampling_params": {"n": 10**15}})
    assert status == 400
    assert "max_batch_size is 8" in reply["message"]


def test_an_error_does_not_repeat_a_huge_value(client):
    status, reply = client.fetch("/generate", {"text": "a", "sampling_params": {"top_p": "x" * 100_000}})
    assert (status, reply["param"]) == (400, "top_p")
    assert len(reply["message"]) < 2000


def test_unknown_routes_and_methods_get_an_error_body(client):
    for path, expected in (("/nothing", 404), ("/health/", 404), ("/docs", 404), ("/generate", 405)):
        status, reply = client.fetch(path)
        assert status == reply["code"] == expected


def test_the_information_routes(client):
    assert client.ok("/health") == client.ok("/health_generate") == ""
    model, server = client.ok("/model_info"), client.ok("/get_server_info")
    assert model == client.ok("/get_model_info")
    assert (model["model_path"], model["tokenizer_path"], model["is_generation"]) == (str(GLM), str(GLM), True)
    assert (server["version"], server["page_size"], server["max_batch_size"]) == (fulmen.__version__, 8, 8)
    assert client.url == f"http://{server['host']}:{server['port']}"


def test_the_cache_serves_a_repeated_prompt_until_it_is_flushed(client):
    def cached():
        replies = client.stream(None, greedy(2), input_ids=random_ids(100, seed=7))
        return {reply["meta_info"]["cached_tokens"] for reply in replies}

    assert (cached(), cached()) == ({0}, {96})
    for body in (None, b""):
        assert client.ok("/flush_cache", body).startswith("Cache flushed.")
        assert cached() == {0}


def test_metrics_count_tokens_and_requests():
    name = 'a "name"\\\nsglang:num_queue_reqs 7'
    with serving(GLM, config={"served_model_name": name}, page_size=8) as client:
        for _ in range(2):
            client.generate("a" * 20, greedy(3))
        client.wait_until_idle()
        samples = client.metrics()
    assert {sample.labels["model_name"] for sample in samples.values()} == {name}
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 6,
        "cached_tokens_total": 16,
        "cache_hit_rate": 0.4,
        "num_running_reqs": 0,
        "num_queue_reqs": 0,
        "token_usage": 0,
        "num_requests_total": 2,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {key: samples[f"sglang:{key}"].value for key in expected} == expected
    assert "sglang:gen_throughput" in samples


def test_a_model_without_a_tokenizer_is_served_by_ids(llama):
    with serving(llama) as client:
        assert len(client.generate(None, greedy(2), input_ids=[1])["output_ids"]) == 2
        for path, body in (("/generate", {"text": "a"}), ("/v1/completions", {"prompt": [1]})):
            status, reply = client.fetch(path, body)
            assert status == 400
            assert "tokenizer.json" in reply["message"]


def test_sglangs_own_client(client, engine):
    sglang = pytest.importorskip("sglang")

    @sglang.function
    def program(s):
        s += PROMPT
        s += sglang.gen("reply", max_tokens=3, temperature=0)
        s += sglang.select("choice", choices=["a", "b", "c"])

    backend = sglang.RuntimeEndpoint(client.url)
    best = max(b"abc", key=engine.forward([*PROMPT.encode(), *GREEDY[:3]]).logits[-1].__getitem__)
    expected = PROMPT + bytes([*GREEDY[:3], best]).decode()
    assert program.run(backend=backend).text() == expected
    assert "".join(program.run(backend=backend, stream=True).text_iter()) == expected
    assert backend.get_server_info()["version"] == fulmen.__version__
    backend.flush_cache()
