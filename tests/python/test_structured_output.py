"""A grammar shapes its own reply, and troubles no other."""

import json
import re
import time

import jsonschema
import pytest
from support import GLM, all_pages_free, copy_model, greedy, load, refused, repeatable

from fulmen import sandbox
from fulmen.grammar import constraint

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 4}, "b": {"type": "integer", "minimum": 1, "maximum": 50}},
    "required": ["a", "b"],
}
FLAG = {"type": "json_schema", "json_schema": {"type": "boolean"}}
TAG = {"begin": "<f>", "content": FLAG, "end": "</f>"}
TIDY = {"logit_bias": dict.fromkeys(b" \t\r\n", -100)}


@pytest.fixture(scope="module")
def engine():
    return load(GLM)


def samples(engine, **params):
    replies = engine.generate("a", {"n": 4, "seed": 1, "max_new_tokens": 200, **params})
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"stop"}
    return [reply["text"] for reply in replies]


def test_a_schema_may_be_text_or_a_dict(engine):
    texts = samples(engine, json_schema=SCHEMA, **TIDY)
    assert samples(engine, json_schema=json.dumps(SCHEMA), **TIDY) == texts
    assert len(set(texts)) == 4
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA | {"additionalProperties": False})


def test_parts_of_one_object_do_not_shut_out_each_others_keys(engine):
    parts = [{"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    bias = TIDY["logit_bias"] | {ord("}"): 100}
    assert set(samples(engine, json_schema={"allOf": parts}, logit_bias=bias)) == {'{"a":1,"b":1}'}


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"regex": r"\d{3}/[é😀]"}, "[0-9]{3}/[é😀]"),
        ({"choice": ["yes", 'n"o', "<|user|>"]}, r'yes|n"o|<\|user\|>'),
        ({"ebnf": 'root ::= "(" root ")" | [a-c]'}, r"\(*[a-c]\)*"),
        ({"ebnf": 'start: "x" N\nN: /[1-3]/'}, "x[1-3]"),
        (
            {"structural_tag": {"format": {"type": "tags_with_separator", "tags": [TAG], "separator": ","}}},
            "(,?<f>(true|false)</f>)*",
        ),
        (
            {"structural_tag": {"format": {"type": "or", "elements": [FLAG, {"type": "const_string", "value": "?"}]}}},
            r"true|false|\?",
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_form_is_followed(engine, params, pattern):
    for text in samples(engine, **params, **TIDY):
        assert re.fullmatch(pattern, text)


def test_a_structural_tag_binds_only_after_its_trigger(engine):
    tag = {"structures": [{"begin": "<f>", "schema": {"const": 1}, "end": "</f>"}], "triggers": ["<"]}
    for letter, expected in (("<", "<f>1</f><f"), ("z", "z" * 10)):
        params = greedy(10, structural_tag=json.dumps(tag), logit_bias=TIDY["logit_bias"] | {ord(letter): 100})
        assert engine.generate("a", params)["text"] == expected


def test_a_reply_is_the_same_in_any_batch(engine):
    each = [{"seed": 3, "max_new_tokens": 30} | more for more in ({"json_schema": SCHEMA}, {}, {"regex": "[a-z ]+"})]
    alone = [repeatable(engine.generate("ab", params, return_logprob=True)) for params in each]
    assert list(map(repeatable, engine.generate(["ab"] * 3, each, return_logprob=True))) == alone


def test_ignore_eos_and_the_least_tokens_yield_to_the_end_of_a_grammar(engine):
    eager = {"regex": "a{1,5}", "logit_bias": {257: 100}}
    for params, expected in (({}, "a"), ({"ignore_eos": True}, "aaaaa"), ({"min_new_tokens": 9}, "aaaaa")):
        assert set(samples(engine, **eager, **params)) == {expected}


def chain(count):
    links = {f"a{index}": {"type": "array", "items": {"$ref": f"#/$defs/a{index + 1}"}} for index in range(count)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{count}": {}}}


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": {"type": "text"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {"json_schema": {"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in range(8)]} for i in range(12)]}},
            "large",
        ),
        ({"json_schema": chain(10_000)}, "too deep"),
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": 1}, "must be a string"),
        ({"choice": []}, "non-empty list"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"structural_tag": {"format": {"type": "tag"}}}, "needs 'begin'"),
        ({"regex": "a", "choice": ["a"]}, "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_costly_grammar_is_refused_quickly(engine, params, cause):
    began = time.monotonic()
    with refused(cause):
        engine.generate("a", params)
    assert time.monotonic() - began < 10
    assert all_pages_free(engine)


def test_a_slow_grammar_fails_alone(engine, monkeypatch):
    with monkeypatch.context() as impatient, refused("regex takes more than 0.001 s to compile"):
        impatient.setattr(sandbox, "MAX_GRAMMAR_SECONDS", 0.001)
        engine.generate("a", {"regex": "((a{1000}){1000}){1000}"})
    monkeypatch.setattr(constraint, "_FIRST_SECONDS", -1)
    slow, other = engine.generate(["a", "a"], [{"regex": "a+"}, greedy(5)])
    reason = slow["meta_info"]["finish_reason"]
    assert (reason["status_code"], len(other["output_ids"])) == (400, 5)
    assert "regex takes over" in reason["message"]


def test_a_grammar_needs_a_tokenizer(tmp_path):
    (copy_model(GLM, tmp_path) / "tokenizer.json").unlink()
    with refused("regex needs a tokenizer"):
        load(tmp_path).generate(input_ids=[1], sampling_params={"regex": "a"})
