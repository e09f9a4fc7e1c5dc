"""The OpenAPI document says what the server does. `make fuzz-http` draws requests from it."""

import math
import re

import pytest
from serving import serving
from support import GLM
from test_docs import ROOT

VALID = {
    "/generate": {"text": "a"},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    "/tokenize": {"messages": [{"role": "user", "content": "a"}]},
    "/detokenize": {"tokens": [1]},
}
ODD_VALUES = [True, -1, 2**63, -(2**70), 1e308, 0.5, "", "\ud800", "\0", [], [[]], [None], [2**40], {}, {"a": {}}]


@pytest.fixture(scope="module")
def client():
    with serving(GLM, context_length=12) as client:
        yield client


def fields_of(client, path):
    operation = client.ok("/openapi.json")["paths"][path]["post"]
    return operation["requestBody"]["content"]["application/json"]["schema"]["properties"]


def test_it_lists_the_routes_of_the_manual(client):
    manual = set(re.findall(r"`(/[\w./]+)`", (ROOT / "docs" / "server.md").read_text()))
    assert {path.replace("{name}", "NAME") for path in client.ok("/openapi.json")["paths"]} == manual


def test_its_ranges_are_the_engines(client):
    bounds, valid = 0, {"prompt": "a", "return_indexer_topk": True, "return_routed_experts": True}
    for name, field in fields_of(client, "/v1/completions").items():
        schema = field.get("anyOf", [{}])[0]
        for keyword, outwards in (("minimum", -math.inf), ("maximum", math.inf)):
            if (edge := schema.get(keyword)) is not None and name != "best_of":
                past = int(edge) - 1 if schema["type"] == "integer" else math.nextafter(edge, outwards)
                edge = int(edge) if schema["type"] == "integer" else edge
                statuses = [client.fetch("/v1/completions", valid | {name: value})[0] for value in (edge, past)]
                assert statuses == [200, 400], name
                bounds += 1
    assert bounds > 15


@pytest.mark.parametrize("path", VALID)
def test_no_odd_value_of_any_field_fails_the_server(client, path):
    for name in fields_of(client, path):
        for value in ODD_VALUES:
            status, reply = client.fetch(path, VALID[path] | {name: value})
            assert status in (200, 400), (name, value, reply)
    client.wait_until_idle()
