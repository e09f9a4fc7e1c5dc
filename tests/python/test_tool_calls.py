"""Each family's calls are read, written and constrained alike."""

import json
import random
import time

import jsonschema
import pytest
from chat_models import DSML, chat_model
from scripted import allows
from support import V32, load, refused

from fulmen.chat.calls.schema import Schema
from fulmen.chat.parser import ReplyParser, Start, Syntax
from fulmen.chat.style import CALL_FORMATS, REASONING_FORMATS
from fulmen.chat.tools import ToolChoice
from fulmen.chat.turn import ChatRequest, Turn
from fulmen.grammar.constraint import Constraint
from fulmen.grammar.forms import grammar_of

M = "]<]minimax[>["
DSML_CALL = (
    '\n\n<Dtool_calls>\n<Dinvoke name="f">\n<Dparameter name="s" string="true">12</Dparameter>\n'
    '<Dparameter name="l" string="false">[1, 2]</Dparameter>\n</Dinvoke>\n</Dtool_calls>'
)
# One call, as each family's models write it.
SAMPLES = {
    "deepseek_v4": DSML_CALL.replace("D", DSML),
    "deepseek_v41": DSML_CALL.replace("tool_", "").replace("D", f"{DSML} "),
    "deepseek_v32": DSML_CALL.replace("tool_", "function_").replace("D", DSML),
    "glm47": "<tool_call>f<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>l</arg_key><arg_value>[1, 2]"
    "</arg_value></tool_call>",
    "minimax_m3": '<tool_call>\n<invoke name="f"><s>12</s><l><item>1</item><item>2</item></l></invoke>\n'
    "</tool_call>".replace("<", M + "<"),
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"s": "12", "l": [1, 2]}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=l>\n[1, 2]\n</parameter>\n"
    "</function>\n</tool_call>",
    "llama3_json": '{"name": "f", "parameters": {"s": "12", "l": [1, 2]}}',
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "s": {"type": "string", "maxLength": 6},
        "l": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
        "e": {"enum": ["a", "ab", 3]},
        "p": {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}\\d$"}, {"type": "null"}]},
        "d": {"type": "string", "format": "date"},
        "t": {"$ref": "#/$defs/tree"},
    },
    "required": ["s", "l"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"b": {"type": "boolean"}, "t": {"$ref": "#/$defs/tree"}},
            "required": ["b"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "fg"}},
]
HELLO = [{"role": "user", "content": "Hi"}]
TAGS = {
    "<think>": False,
    "<|end|>": True,
    "</think>": False,
    "<tool_call>": True,
    DSML: True,
    M: True,
    "</arg_value>": False,
}

each_format = pytest.mark.parametrize("name", SAMPLES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}assistant:{{ opening }}"
    return chat_model(V32, tmp_path_factory.mktemp("tools"), TAGS, template)


def syntax_of(name, start=Start.undecided, reasoning="qwen3"):
    return Syntax(REASONING_FORMATS[reasoning], start, CALL_FORMATS[name], {"f": Schema(PARAMETERS), "fg": Schema({})})


def parsed(syntax, *pieces):
    """The events, with neighbours of one kind joined."""
    parser, events = ReplyParser(syntax), []
    for kind, text in [event for piece in pieces for event in parser.feed(piece)] + parser.feed("", last=True):
        if events and events[-1][0] == kind != "call":
            events[-1][1].append(text)
        else:
            events.append((kind, [text]))
    return [(kind, "".join(texts)) for kind, texts in events]


def calls_in(events):
    names, arguments = ([text for kind, text in events if kind == wanted] for wanted in ("call", "arguments"))
    return list(zip(names, map(json.loads, arguments), strict=True))


@each_format
def test_a_familys_call_is_read_and_written(name):
    events = parsed(syntax_of(name), "<think>\nWhy.\n</think>" + SAMPLES[name].lstrip())
    assert events == [("reasoning", "Why."), ("call", "f"), ("arguments", '{"s": "12", "l": [1, 2]}')]
    assert CALL_FORMATS[name].write(calls_in(events)) == SAMPLES[name]


@each_format
def test_any_content_and_arguments_are_read_back(name):
    draw, form = random.Random(0), CALL_FORMATS[name]
    scraps = ["a", " ", "\n", '"', "\\", "<", "</", "{", "}", "é", "😀", "null", "1", "]<]", "<think>"]
    for _ in range(60):
        content, text = ("".join(draw.choices(scraps, k=draw.randrange(6))) for _ in range(2))
        tree = {"b": False, "t": {"b": True}}
        calls = [("f", {"s": text, "l": [7] * draw.randrange(3), "e": 3, "t": tree}), ("fg", {})][: draw.randint(1, 2)]
        content = content and f"So {content}."
        events = parsed(syntax_of(name), *form.write(calls, content))
        assert (calls_in(events), dict(events).get("text", "")) == (calls, content)


@each_format
def test_any_split_of_any_text_gives_the_same_events(name):
    draw, sample = random.Random(1), SAMPLES[name]
    scraps = ["<think>", "</think>", "\n", "\n\n", " ", "a", "\\", '"', "[", ";", "<|python_tag|>", sample]
    for _ in range(150):
        cuts = [sample[draw.randrange(len(sample)) :], sample[: draw.randrange(len(sample))]]
        text = "".join(draw.choices(scraps + cuts * 3, k=draw.randrange(7)))
        ends = sorted(draw.choices(range(len(text) + 1), k=4))
        syntax = syntax_of(name, draw.choice(list(Start)))
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        assert parsed(syntax, text) == parsed(syntax, *text) == parsed(syntax, *pieces), text


@each_format
def test_a_long_string_streams_in_linear_time(name):
    def seconds(count):
        text = CALL_FORMATS[name].write([("f", {"s": "x</\n" * count})])
        parser, began = ReplyParser(syntax_of(name)), time.process_time()
        events = [event for start in range(0, len(text), 40) for event in parser.feed(text[start : start + 40])]
        assert len(events) > count // 10
        return time.process_time() - began

    assert min(seconds(10_000) for _ in range(2)) < 30 * max(seconds(1000), 0.005)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", "Use <tool_call> tags.", [("text", "Use <tool_call> tags.")]),
        ("glm47", "Use <tool_call> tags.", [("text", "Use <tool_call> tags.")]),
        ("llama3_json", '{"name": "Ann", "age": 3}', [("text", '{"name": "Ann", "age": 3}')]),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "fg"}', [("call", "fg"), ("arguments", "{}")]),
        ("hermes", '<tool_call>[{"arguments": "{}", "name": "x"}]</tool_call>', [("call", "x"), ("arguments", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a', [("call", "f"), ("arguments", '{"s": "a')]),
        (
            "glm47",
            "<tool_call>f\n<arg_key>p</arg_key>\n<arg_value>null</arg_value>\n</tool_call> Done.",
            [("call", "f"), ("arguments", '{"p": null}'), ("text", " Done.")],
        ),
    ],
)
def test_what_is_no_call_stays_text_and_variants_are_read(name, text, expected):
    assert parsed(syntax_of(name), text) == expected


def test_reasoning_starts_where_the_prompt_leaves_it():
    for start, text, expected in (
        (Start.in_reasoning, "a\n</mm:think>\nb", [("reasoning", "a\n"), ("text", "\nb")]),
        (Start.in_reasoning, "a</mm:thi", [("reasoning", "a</mm:thi")]),
        (Start.undecided, "</mm:think>b", [("text", "b")]),
        (Start.undecided, "\nb<mm:think>", [("text", "\nb<mm:think>")]),
        (Start.in_content, "<mm:think>a", [("text", "<mm:think>a")]),
    ):
        assert parsed(syntax_of("minimax_m3", start, "minimax_m3"), text) == expected


def planned(engine, variables=None, tools=TOOLS, **fields):
    turn = Turn(ChatRequest(HELLO, variables or {}, tools, **fields), engine.chat_style)
    return turn.plan(engine.prompt_of(turn.conversation).text)


def accepts(engine, grammar, text):
    constraint, last = Constraint(grammar, engine.tokenizer, engine.info), []
    for token in [*engine.encode(text), engine.info.eos_token_ids[0]]:
        if not allows(constraint(last), token):
            return False
        last = [token]
    return True


@each_format
def test_whatever_the_grammar_allows_is_a_valid_call(folder, name):
    engine, draw = load(folder, tool_call_parser=name), random.Random(2)
    syntax, grammar = planned(engine, choice=ToolChoice("required"))
    seen = set()
    for _ in range(80):
        constraint, ids = Constraint(grammar, engine.tokenizer, engine.info), []
        while not ids or ids[-1] not in engine.info.eos_token_ids:
            mask = int.from_bytes(constraint(ids[-1:]), "little")
            ids.append(draw.choice([token for token in (*range(128), *range(256, 264)) if mask >> token & 1]))
        text = engine.tokenizer.decode(ids[:-1], skip_special_tokens=False)
        events = parsed(syntax, text)
        assert calls_in(events) and "text" not in dict(events), text
        for tool, arguments in calls_in(events):
            jsonschema.validate(arguments, PARAMETERS if tool == "f" else {"maxProperties": 0})
            seen |= arguments.keys()
    assert seen == PARAMETERS["properties"].keys()


@each_format
def test_the_grammar_follows_the_choice(folder, name):
    engine, form = load(folder, tool_call_parser=name), CALL_FORMATS[name]
    good, bad, other = ("f", {"s": "a", "l": [1]}), ("f", {"s": "a"}), ("fg", {})
    replies = {
        "text": "No.",
        "one": form.write([good]),
        "two": form.write([good, other]),
        "other": form.write([other]),
        "both": form.write([good], "Yes."),
        "bad": form.write([bad]),
        "unknown": form.write([("fgh", {})]),
        "thought": f"<think>{form.trigger}?</think>" + form.write([good]),
    }
    for fields, expected in (
        ({}, "text one two other both"),
        ({"variables": {"thinking": True}}, "text one two other both thought"),
        ({"choice": ToolChoice(is_single=True)}, "text one other both"),
        ({"choice": ToolChoice(names=("fg",))}, "text other"),
        ({"choice": ToolChoice("required")}, "one two other"),
        ({"choice": ToolChoice("required", ("f",), True), "variables": {"thinking": True}}, "one thought"),
        ({"choice": ToolChoice("required"), "variables": {"opening": "<think>"}}, "thought"),
    ):
        grammar = planned(engine, **fields)[1]
        assert [key for key, text in replies.items() if accepts(engine, grammar, text)] == expected.split(), fields
    syntax, grammar = planned(engine, answer=grammar_of("choice", [f"a{form.trigger}"], "choice"))
    call = form.trigger * form.may_omit_trigger + replies["one"]
    assert [accepts(engine, grammar, text) for text in (f"a{form.trigger}", call, "No.")] == [True, True, False]
    assert calls_in(parsed(syntax, call)) == [good]
    assert planned(engine, tools=TOOLS[1:])[1] is None


@each_format
def test_a_template_without_tools_gets_them_described_and_a_turn_renders_back(folder, name):
    engine = load(folder, tool_call_parser=name.replace("_", "-"))
    prompt = engine.chat_prompt(HELLO, {"tools": TOOLS})
    assert json.dumps(PARAMETERS) in prompt.text
    ((tool, arguments),) = calls_in(parsed(syntax_of(name), SAMPLES[name]))
    call = {"id": "1", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "".join(TAGS)}]
    ids, before = engine.encode_chat(HELLO + turn, tools=TOOLS), prompt.ids + engine.encode(SAMPLES[name])
    assert ids[: len(before)] == before
    assert [token for token in ids[len(before) :] if token >= 256] == [257, 257], "a result stays text"


def test_the_parsers_follow_from_the_template(folder):
    head = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
    )
    for source, calls, reasoning in (
        (
            '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments }}}</tool_call></think>',
            "hermes",
            "qwen3",
        ),
        ('{"name": "{{ f.name }}", "parameters": {{ f.arguments }}}</mm:think>', "llama3", "minimax_m3"),
    ):
        style = load(folder, chat_template=head + source + "{% endfor %}{% endfor %}").chat_style
        assert (style.call_format, style.reasoning_format) == (CALL_FORMATS[calls], REASONING_FORMATS[reasoning])
    assert load(folder).chat_style.call_format == CALL_FORMATS["deepseek_v32"], "or else from the family"
    with refused("unknown form", "--tool-call-parser"):
        planned(load(folder, chat_template=head + "[CALL]{{ f.name }}{% endfor %}{% endfor %}"))


def test_the_chat_settings_are_checked_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "plain.txt").write_text("chatml")
    for settings, cause in (
        ({"tool_call_parser": "mistral"}, "one of deepseek_v32"),
        ({"reasoning_parser": "x"}, "reasoning_parser is 'x'"),
        ({"chat_template": "chatml"}, "no file"),
        ({"chat_template": tmp_path / "plain.txt"}, "no Jinja template"),
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
        ({"default_chat_template_kwargs": "[]"}, "must be an object"),
        ({"default_chat_template_kwargs": {"thinking": 1}}, "True or False"),
    ):
        with refused(cause):
            load(tmp_path / "absent", **settings)


def test_a_request_overrides_the_default_variables(folder, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ thinking }} {{ tone }}")
    defaults = {"thinking": True, "tone": "dry"}
    engine = load(folder, chat_template=tmp_path / "own.jinja", default_chat_template_kwargs=defaults)
    for variables, expected in (
        ({"enable_thinking": None}, "True dry"),
        ({"enable_thinking": False, "tone": "warm"}, "False warm"),
        ({"reasoning_effort": "none"}, "False dry"),
    ):
        assert engine.chat_prompt(HELLO, variables).text == expected
