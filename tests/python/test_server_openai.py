"""OpenAI's routes, through the real client."""

import json

import openai
import pytest
from serving import PATIENCE, serving
from support import FP32_MODE, GLM, captured, copy_model, greedy, load

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word on completions

REFERENCE = json.loads((GLM / "reference.json").read_bytes())
PROMPT, GREEDY = REFERENCE["prompt"], REFERENCE["greedy"]
SETTINGS = {**FP32_MODE, "context_length": 256, "page_size": 8}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ opening | default('A:') }}"
MESSAGES = [{"role": "user", "content": "Name a river."}]
RENDERED = "user: Name a river.\nA:"
BASE = {"model": "org/tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = copy_model(GLM, tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serving(folder, "key", {"served_model_name": "org/tiny"}, **SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="key", max_retries=0, timeout=PATIENCE, http_client=direct
    ) as client:
        yield client


@pytest.fixture(scope="module")
def engine():
    return load(GLM, **SETTINGS)


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(prompt=prompt, **BASE | options)


def chat(client, messages=MESSAGES, **options):
    return client.chat.completions.create(messages=messages, **BASE | options)


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.object, model.max_model_len) == ("org/tiny", "model", 256)
    assert client.models.retrieve("org/tiny") == model
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("other")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_a_completion_has_16_tokens_and_counts_cached_ones(client):
    complete(client)
    reply = complete(client, model="default")
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (bytes(GREEDY).decode(errors="replace"), "length")
    assert (reply.object, reply.model, counts(reply.usage)) == ("text_completion", "org/tiny", (203, 16, 219))
    assert reply.usage.prompt_tokens_details.cached_tokens == 200


@pytest.mark.parametrize("prompts", [["a", "bc"], [[97], [98, 99]]], ids=["text", "ids"])
def test_choices_are_prompt_major_and_a_prompt_counts_once(client, engine, prompts):
    reply = complete(client, prompts, n=2, echo=True, max_tokens=3)
    texts = [prompt + engine.generate(prompt, greedy(3))["text"] for prompt in ("a", "a", "bc", "bc")]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert counts(reply.usage) == (3, 12, 15)


def test_a_stop_is_reported(client):
    for options, matched in (({"stop": ":."}, ":."), ({"extra_body": {"stop_token_ids": [58]}}, 58)):
        (choice,) = complete(client, **options).choices
        assert (choice.text, choice.finish_reason, choice.matched_stop) == ("\x17", "stop", matched)


def test_echo_scores_the_prompt(client, engine):
    scored = complete(client, "a\u00e9b", echo=True, logprobs=2, max_tokens=0).choices[0].logprobs
    meta = engine.generate("a\u00e9b", greedy(0), return_logprob=True, logprob_start_len=0, top_logprobs_num=2)[
        "meta_info"
    ]
    assert scored.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert scored.text_offset == [0, 1, 1, 2]
    assert scored.token_logprobs == [entry[0] for entry in meta["input_token_logprobs"]]
    assert scored.top_logprobs[0] is None
    assert scored.top_logprobs[3]["b"] == scored.token_logprobs[3]
    assert set(scored.top_logprobs[3].values()) >= {entry[0] for entry in meta["input_top_logprobs"][3]}


def test_a_completions_deltas_join_to_the_whole(client):
    options = {"echo": True, "logprobs": 1, "stop": "--"}
    whole = complete(client, **options)
    *chunks, last = complete(client, **options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0] for chunk in chunks]
    assert "".join(delta.text for delta in deltas) == whole.choices[0].text
    for name, column in whole.choices[0].logprobs:
        assert [value for delta in deltas for value in getattr(delta.logprobs, name)] == column
    assert [delta.finish_reason for delta in deltas] == [None] * 5 + ["stop"]
    assert (last.choices, counts(last.usage)) == ([], counts(whole.usage))
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert all(chunk.usage is None and chunk.choices for chunk in complete(client, stream=True))


def test_chat_follows_the_template(client, engine):
    reply = chat(client, max_completion_tokens=5, logprobs=True, top_logprobs=3)
    expected = engine.generate(RENDERED, greedy(5), return_logprob=True)
    (choice,) = reply.choices
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert choice.message.content == expected["text"]
    assert [token.logprob for token in choice.logprobs.content] == [
        entry[0] for entry in expected["meta_info"]["output_token_logprobs"]
    ]
    assert [token.bytes for token in choice.logprobs.content] == [[token] for token in expected["output_ids"]]
    assert all(len(t.top_logprobs) == 3 and t.top_logprobs[0].token == t.token for t in choice.logprobs.content)


def test_chat_takes_parts_and_template_variables(client, engine):
    parts = [{"type": "text", "text": "Name "}, {"type": "text", "text": "a river."}]
    extra = {"chat_template_kwargs": {"opening": "Well,"}, "ignore_eos": True}
    reply = chat(client, [{"role": "user", "content": parts}], max_tokens=6, extra_body=extra)
    assert reply.choices[0].message.content == engine.generate("user: Name \na river.\nWell,", greedy(6))["text"]
    assert reply.usage.prompt_tokens == 26


def test_chat_may_fill_the_context(client):
    assert chat(client, tools=[], response_format={"type": "text"}, store=False, user="u").usage.total_tokens == 256


def test_the_clients_stream_helper_rebuilds_every_choice(client):
    options = {"n": 2, "temperature": 1, "seed": 5, "max_tokens": 12, "logprobs": True}
    with client.chat.completions.stream(messages=MESSAGES, **BASE | options) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def outcome(reply):
        return [(c.message.role, c.message.content, c.finish_reason) for c in reply.choices]

    assert outcome(streamed) == outcome(chat(client, **options))
    assert len(set(outcome(streamed))) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_carries_its_capture(client, engine, stream):
    extra = {"return_indexer_topk": True, "return_meta_info": True, "ignore_eos": True}
    reply = chat(client, max_tokens=20, extra_body=extra, stream=stream)
    *partial, last = [chunk.choices[0].to_dict() for chunk in (reply if stream else [reply])]
    expected = engine.generate(RENDERED, greedy(20), return_indexer_topk=True)
    assert captured(engine, last).tolist() == captured(engine, expected).tolist()
    assert not any("meta_info" in choice for choice in partial)


@pytest.mark.parametrize(
    ("route", "options", "name"),
    [
        *((complete, {"prompt": prompt}, "prompt") for prompt in (None, "", [], [264], [2**70], ["a", 1], "a" * 300)),
        *((complete, {name: -1}, name) for name in ("max_tokens", "logprobs", "temperature", "n")),
        (complete, {"extra_body": {"min_tokens": -1}}, "min_tokens"),
        (complete, {"best_of": 2}, "best_of"),
        (complete, {"suffix": "x"}, "suffix"),
        (complete, {"stream": True, "top_p": 2}, "top_p"),
        (complete, {"stream_options": {"include_usage": 1}}, "include_usage"),
        *(
            (chat, {name: -1, "logprobs": True}, name)
            for name in ("max_tokens", "max_completion_tokens", "top_logprobs")
        ),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [{"role": "user", "content": "a" * 300}]}, "messages"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (chat, {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools"),
        (chat, {"response_format": {"type": "yaml"}}, "response_format"),
        (chat, {"extra_body": {"chat_template_kwargs": {"messages": []}}}, "chat_template_kwargs"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:50]),
)
def test_a_refusal_names_the_field_as_the_client_spelt_it(client, route, options, name):
    with pytest.raises(openai.BadRequestError) as caught:
        route(client, **options)
    assert caught.value.param == name
    assert name in caught.value.body["message"]


def test_the_content_type_must_be_json(server):
    for kind, expected in (("text/plain", 400), ("Application/JSON; charset=utf-8", 200)):
        headers = {"Content-Type": kind, "Authorization": "Bearer key"}
        assert server.fetch("/v1/completions", {"prompt": "a"}, headers)[0] == expected


def test_the_clients_own_accumulator_counts_each_streamed_log_probability_once(client):
    with client.chat.completions.stream(messages=MESSAGES, n=2, max_tokens=3, logprobs=True, **BASE) as stream:
        stream.until_done()
        choices = stream.current_completion_snapshot.choices
    assert [(choice.message.role, len(choice.logprobs.content)) for choice in choices] == [("assistant", 3)] * 2


def test_fields_that_change_nothing_are_taken(client):
    options = {"safety_identifier": "a", "prompt_cache_key": "b", "max_tokens": 1}
    assert len(client.chat.completions.create(messages=MESSAGES, **options, **BASE).choices) == 1
    assert len(complete(client, n=2, best_of=2).choices) == 2
