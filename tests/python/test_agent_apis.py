"""The three chat APIs, through their official clients. The model is a tiny V4, and DeepSeek's library is the oracle."""

import json

import anthropic
import deepseek_recipe as recipe
import openai
import pydantic
import pytest
from chat_models import DEEPSEEK, DSML, chat_model
from scripted import Script
from serving import serving
from support import V4

from fulmen.hub import resolve_model

MODEL = "DeepSeek-V4-Pro"
KEY = {"x-api-key": "key"}
USER = {"role": "user", "content": "Weather?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}
CHAT = {"model": MODEL, "tools": [{"type": "function", "function": FUNCTION}], "reasoning_effort": "low"}
RESPONSES = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "low"}}
MESSAGES = {
    "model": MODEL,
    "tools": [{"name": "weather", "description": "Forecasts.", "input_schema": SCHEMA}],
    "output_config": {"effort": "low"},
    "max_tokens": 400,
}
ARGUMENTS = [{"city": 'Nîmes "old"', "days": 2}, {}]
CALLS = (
    '\n\n<Dtool_calls>\n<Dinvoke name="weather">\n<Dparameter name="city" string="true">Nîmes "old"</Dparameter>\n'
    '<Dparameter name="days" string="false">2</Dparameter>\n</Dinvoke>\n'
    '<Dinvoke name="weather">\n</Dinvoke>\n</Dtool_calls>'
).replace("D", DSML)
TURN = f"Look.</think>Wait.{CALLS}"


class Verdict(pydantic.BaseModel):
    fine: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = chat_model(V4, tmp_path_factory.mktemp("agent"), DEEPSEEK)
    with serving(folder, "key", context_length=4096, page_size=128) as client:
        client.engine = client.server._service.worker.engine
        client.script = client.gate._core = Script(client.gate._core, client.engine)
        yield client


@pytest.fixture
def script(server):
    server.script.say(TURN)
    return server.script


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key="key", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def recipes_ids(server, kind, body):
    tokenizer = recipe.Tokenizer.from_file(str(server.engine.folder / "tokenizer.json"))
    conversation = kind(body).convert(recipe.ConversionOptions()).conversation
    return recipe.DeepseekV4Encoding().with_tokenizer(tokenizer).encode(conversation)


def check_next_turn(server, kind, body, send):
    """Its prompt is DeepSeek's, and goes on from the last one and its reply. Returns the reply."""
    before = server.script.prompt + server.script.tokens
    server.script.say("So.</think>Sunny.")
    reply = send(**body)
    assert server.script.prompt[: len(before)] == before
    assert server.script.prompt == recipes_ids(server, kind, body)
    return reply, len(before) - 128


def test_chat_calls_tools_and_takes_their_results(server, script, gpt):
    whole = gpt.chat.completions.create(messages=[USER], n=2, **CHAT)
    with gpt.chat.completions.stream(messages=[USER], n=2, **CHAT) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    assert len(pieces) > 20
    for choice in whole.choices + streamed.choices:
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", "Wait.")
        assert message.reasoning_content == message.reasoning == "Look."
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * 6
    results = [{"role": "tool", "tool_call_id": call.id, "content": call.id} for call in message.tool_calls[::-1]]
    body = CHAT | {"messages": [USER, message.model_dump(exclude_none=True), *results]}
    reply, cached = check_next_turn(server, recipe.ChatCompletionRequest, body, gpt.chat.completions.create)
    assert (reply.choices[0].finish_reason, reply.choices[0].message.content) == ("stop", "Sunny.")
    assert reply.usage.prompt_tokens_details.cached_tokens >= cached


@pytest.mark.parametrize("text", [TURN, f"a\nb</think>{CALLS}", "a</think> b <c\n", "Unfinished"])
def test_a_reply_is_read_as_deepseek_reads_it(script, gpt, text):
    request = recipe.ChatCompletionRequest(CHAT | {"messages": [USER]}).convert(recipe.ConversionOptions())
    chunks = recipe.ChatCompletionRequest.chunk_generator(request, "id", MODEL)
    parser, theirs = (
        recipe.StreamProcessor(chunks, request.parsing_options),
        recipe.ChatCompletionResponse("id", MODEL, 0, 0, 0),
    )
    kind = recipe.InferenceChunk
    for piece in (kind.ready(), kind.text(text), kind.finish(recipe.InferenceFinishReason.Stop)):
        for chunk in parser.push(piece):
            theirs.accumulate(chunk)

    def summary(reply):
        (choice,) = json.loads(reply)["choices"]
        message = choice["message"]
        calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
        return choice["finish_reason"], message["reasoning_content"], message["content"] or "", calls

    script.say(text)
    assert summary(gpt.chat.completions.create(messages=[USER], **CHAT).to_json()) == summary(theirs.to_json())


def test_responses_call_tools_and_take_their_results(server, script, gpt):
    body = RESPONSES | {"instructions": "Be brief.", "metadata": {"a": "b"}, "store": False}
    whole = gpt.responses.create(input=[USER], include=["reasoning.encrypted_content"], **body)
    with gpt.responses.stream(input="Weather?", **body) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = [event.type.removeprefix("response.") for event in events]
    assert (names[:3], names[-2:]) == (
        ["created", "in_progress", "output_item.added"],
        ["output_item.done", "completed"],
    )
    for kind, expected in (("reasoning_text", "Look."), ("output_text", "Wait.")):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == expected
    for reply in (streamed, whole):
        assert [item.type for item in reply.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (reply.status, reply.output_text, reply.metadata) == ("completed", "Wait.", {"a": "b"})
        assert [json.loads(item.arguments) for item in reply.output[2:]] == ARGUMENTS
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Sun"} for item in reply.output[2:]]
    body["input"] = [USER, *(item.to_dict() for item in reply.output), *results]
    reply, cached = check_next_turn(server, recipe.ResponsesRequest, body, gpt.responses.create)
    assert reply.output_text == "Sunny."
    assert reply.usage.input_tokens_details.cached_tokens >= cached


def test_responses_take_custom_tools_in_a_namespace(script, gpt):
    tools = [
        {"type": "namespace", "name": "fs", "description": "Files.", "tools": [{"type": "custom", "name": "patch"}]}
    ]
    call = '<Dinvoke name="fs.patch">\n<Dparameter name="input" string="true">+a\n</Dparameter>\n</Dinvoke>'
    script.say(f"</think>\n\n<Dtool_calls>\n{call}\n</Dtool_calls>".replace("D", DSML))
    (item,) = list(gpt.responses.create(input=[USER], tools=tools, stream=True))[-1].response.output
    assert (item.type, item.namespace, item.name, item.input) == ("custom_tool_call", "fs", "patch", "+a\n")
    before = script.prompt + script.tokens
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "ok"}
    gpt.responses.create(input=[USER, item.to_dict(), result], tools=tools, max_output_tokens=1)
    assert script.prompt[: len(before)] == before


def test_messages_call_tools_and_take_their_results(server, script, claude):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    body = MESSAGES | {"system": system, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    whole = claude.beta.messages.create(messages=[USER], metadata={"user_id": "u"}, betas=["any"], **body)
    with claude.messages.stream(messages=[USER], **body) as stream:
        streamed = stream.get_final_message()
    counted = claude.messages.count_tokens(messages=[USER], **{key: body[key] for key in body if key != "max_tokens"})
    for reply in (whole, streamed):
        thought, text, *calls = reply.content
        assert (reply.stop_reason, thought.thinking, text.text) == ("tool_use", "Look.", "Wait.")
        assert thought.signature and [call.input for call in calls] == ARGUMENTS
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sun"} for call in calls]
    turn = {"role": "assistant", "content": [block.to_dict() for block in whole.content[:2] + calls]}
    body["messages"] = [USER, turn, {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]}]
    reply, cached = check_next_turn(server, recipe.MessagesRequest, body, claude.messages.create)
    assert (reply.stop_reason, reply.content[-1].text) == ("end_turn", "Sunny.")
    assert reply.usage.cache_read_input_tokens >= cached


def test_each_api_says_why_a_reply_was_cut(script, gpt, claude):
    cut = script.tokens.index(ord("N"))
    choice = gpt.chat.completions.create(messages=[USER], max_tokens=cut, **CHAT).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "')
    last = list(gpt.responses.create(input=[USER], max_output_tokens=cut, stream=True, **RESPONSES))[-1]
    assert (last.type, last.response.output[-1].status) == ("response.incomplete", "incomplete")
    assert claude.messages.create(messages=[USER], **MESSAGES | {"max_tokens": cut}).stop_reason == "max_tokens"
    reply = claude.messages.create(messages=[USER], stop_sequences=["it."], **MESSAGES)
    assert (reply.stop_reason, reply.stop_sequence, reply.content[-1].text) == ("stop_sequence", "it.", "Wa")


def test_the_thinking_switches_decide_what_is_reasoning(script, gpt, claude):
    script.say("a</think>b")
    for fields, expected in (
        ({}, ("a", "b")),
        ({"reasoning_effort": "none"}, (None, "a</think>b")),
        ({"chat_template_kwargs": {"thinking": False}}, (None, "a</think>b")),
        ({"separate_reasoning": False}, (None, "a</think>b")),
        ({"include_reasoning": False}, (None, "b")),
    ):
        message = gpt.chat.completions.create(model=MODEL, messages=[USER], extra_body=fields).choices[0].message
        assert (getattr(message, "reasoning_content", None), message.content) == expected
    for fields in ({"thinking": {"type": "disabled"}}, {"messages": [USER, {"role": "assistant", "content": "It"}]}):
        assert [block.type for block in claude.messages.create(**MESSAGES | {"messages": [USER]} | fields).content] == [
            "text"
        ]


def test_a_schema_binds_after_the_reasoning_in_every_api(server, script, gpt, claude):
    script.say('Hm.</think>{"fine": true}')
    chat = gpt.chat.completions.parse(model=MODEL, messages=[USER], response_format=Verdict)
    response = gpt.responses.parse(model=MODEL, input=[USER], text_format=Verdict)
    message = claude.messages.parse(model=MODEL, messages=[USER], max_tokens=50, output_format=Verdict)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == Verdict(fine=True)
    script.say("</think>{}")
    for form in ({"type": "json_object"}, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}):
        body = {"model": MODEL, "messages": [{"role": "user", "content": "In json."}], "response_format": form}
        gpt.chat.completions.create(**body)
        assert script.prompt == recipes_ids(server, recipe.ChatCompletionRequest, body)


def test_a_reply_that_fails_midway_ends_in_each_apis_own_way(script, gpt, claude):
    with pytest.raises(openai.APIError, match="forbids"):
        list(gpt.chat.completions.create(messages=[USER], tool_choice="required", stream=True, **CHAT))
    last = list(gpt.responses.create(input=[USER], tool_choice="required", stream=True, **RESPONSES))[-1]
    assert last.type == "response.failed" and "forbids" in last.response.error.message
    with pytest.raises(anthropic.APIStatusError, match="forbids"):
        list(claude.messages.create(messages=[USER], tool_choice={"type": "any"}, stream=True, **MESSAGES))


def test_a_random_model_is_made_to_call_and_to_choose(server, script, gpt, claude):
    script.say(None)
    schema = Verdict.model_json_schema()
    function, off = {"name": "judge", "parameters": schema}, {"reasoning_effort": "none"}
    (call,) = (
        gpt.chat.completions.create(
            messages=[USER],
            tool_choice={"type": "function", "function": {"name": "judge"}},
            **CHAT | off | {"tools": [*CHAT["tools"], {"type": "function", "function": function}]},
        )
        .choices[0]
        .message.tool_calls
    )
    (item,) = gpt.responses.create(
        input=[USER],
        tools=[{"type": "function", **function}],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
    ).output
    (block,) = claude.messages.create(
        messages=[USER],
        tool_choice={"type": "tool", "name": "judge"},
        thinking={"type": "disabled"},
        **MESSAGES | {"tools": [{"name": "judge", "input_schema": schema}]},
    ).content
    for arguments in (call.function.arguments, item.arguments, json.dumps(block.input)):
        Verdict.model_validate_json(arguments, strict=True)
    for fields in (
        {"regex": "on|off"},
        {"ebnf": 'root ::= "on" | "off"'},
        *({"structured_outputs": form} for form in ({"choice": ["on", "off"]}, {"grammar": 'root ::= "on"'})),
    ):
        chat = gpt.chat.completions.create(model=MODEL, messages=[USER], extra_body=fields | off)
        plain = server.fetch("/v1/completions", {"prompt": "a"} | fields, KEY)[1]
        assert {chat.choices[0].message.content, plain["choices"][0]["text"]} <= {"on", "off"}
    assert server.fetch("/generate", {"text": "a", "sampling_params": {"regex": "on"}}, KEY)[1]["text"] == "on"


@pytest.mark.hub
def test_a_real_model_without_a_form_for_tools_makes_a_required_call():
    body = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}], "tools": CHAT["tools"]}
    with serving(resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct"), context_length=512) as client:
        reply = client.ok("/v1/chat/completions", body | {"tool_choice": "required", "temperature": 0})
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["city"] == "Paris"


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "text"}}
BAD_TOOL = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "text"}}}}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat/completions", {"tool_choice": "required"}, "no tools"),
        ("chat/completions", {"tool_choice": {"type": "function", "function": {"name": "x"}}}, "names 'x'"),
        ("chat/completions", {"tools": CHAT["tools"] * 2}, "two tools named"),
        ("chat/completions", {"tools": [{"type": "function", "function": BAD_TOOL}]}, "cannot be used"),
        ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": BAD_SCHEMA}}, "cannot be used"),
        ("chat/completions", {"response_format": {"type": "json_object"}, "regex": "a"}, "only one"),
        ("chat/completions", {"structured_outputs": {"regex": "("}}, "cannot be used"),
        ("responses", {"previous_response_id": "resp_1"}, "stores nothing"),
        ("responses", {"tools": [{"type": "web_search"}]}, "'web_search'"),
        ("responses", {"input": IMAGE}, "'image'"),
        ("responses", {"text": {"format": BAD_SCHEMA}}, "cannot be used"),
        ("responses", {"max_output_tokens": 5000}, "--allow-auto-truncate"),
        ("messages", {"messages": IMAGE}, "'image'"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ("messages", {"output_config": {"format": BAD_SCHEMA}}, "cannot be used"),
        ("messages", {"max_tokens": 5000}, "--allow-auto-truncate"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_refusal_names_the_field_in_the_apis_own_shape(server, route, fields, cause):
    body = {"input": "a"} if route == "responses" else {"messages": [USER], "max_tokens": 1}
    status, reply = server.fetch(f"/v1/{route}", body | fields, KEY)
    name, error = next(iter(fields)), reply["error"]
    assert status == 400 and name in error["message"] and cause in error["message"]
    if route == "messages":
        assert anthropic.types.ErrorResponse.model_validate(reply, strict=True).error.type == "invalid_request_error"
    else:
        assert error["param"] == name


def test_a_wrong_key_is_refused_in_anthropics_shape(claude):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="other").messages.create(messages=[USER], **MESSAGES)
    assert caught.value.body["error"]["type"] == "authentication_error"


def test_tokenize_and_detokenize_answer_both_engines_clients(server):
    def ok(path, **body):
        status, reply = server.fetch(path, body, KEY)
        assert status == 200, reply
        return reply

    expected = {"tokens": [97, 260], "count": 2, "token_strs": ["a", "<think>"], "max_model_len": 4096}
    assert ok("/tokenize", prompt="a<think>", return_token_strs=True) == expected
    assert ok("/v1/tokenize", prompt=["a", "bc"])["count"] == [1, 2]
    body = CHAT | {"messages": [USER]}
    assert ok("/tokenize", **body)["tokens"] == recipes_ids(server, recipe.ChatCompletionRequest, body)
    assert ok("/detokenize", tokens=[97, 262]) == {"prompt": f"a{DSML}", "text": "a"}
    assert ok("/detokenize", tokens=[[97], [262]], skip_special_tokens=False)["text"] == ["a", DSML]
    assert server.fetch("/detokenize", {"tokens": [264]}, KEY)[0] == server.fetch("/tokenize", {}, KEY)[0] == 400
