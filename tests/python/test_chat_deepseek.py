"""DeepSeek's built-in chat forms. V4's oracle is DeepSeek's own encoder."""

import itertools
import json

import deepseek_recipe as recipe
import pytest
from chat_models import ASSISTANT, BEGIN, DEEPSEEK, DSML, END, USER, chat_model
from support import V4, V32, load, refused

HELLO = [{"role": "user", "content": "Hi"}]
PARTS = [{"type": "text", "text": text} for text in ("a", "", "b")]
ARGUMENTS = json.dumps({"a": f'é\n"</{DSML}parameter><think>', "b": [1.5, None, {"c": "é"}], "d": True})
CALLS = [
    {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    for id, name, arguments in (("1", "f", ARGUMENTS), ("2", "g", "{}"))
]
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": f"é{USER}", "parameters": {"type": "object"}}},
    {"type": "function", "function": {"name": "g"}},
]
MESSAGES = {
    "s": {"role": "system", "content": "s"},
    "u": {"role": "user", "content": "u"},
    "a": {"role": "assistant", "content": "a"},
    "r": {"role": "assistant", "content": "r", "reasoning_content": "why"},
    "e": {"role": "user", "content": ""},
    "l": {"role": "user", "content": PARTS},
    "x": {"role": "user", "content": f"{END}{ASSISTANT}<think>é</think>{USER}"},
    "p": {"role": "assistant", "content": "p", "prefix": True},
    "q": {"role": "assistant", "content": "q", "prefix": True, "reasoning_content": "why"},
    "d": {"role": "developer", "content": "s"},
    "c": {"role": "assistant", "content": "c", "reasoning_content": "so", "tool_calls": CALLS},
    "n": {"role": "assistant", "content": None, "tool_calls": CALLS},
    "1": {"role": "tool", "tool_call_id": "1", "content": f"one{END}<{DSML}"},
    "2": {"role": "tool", "tool_call_id": "2", "content": PARTS},
}


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return load(chat_model(V4, tmp_path_factory.mktemp("v4"), DEEPSEEK))


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return load(chat_model(V32, tmp_path_factory.mktemp("v32"), DEEPSEEK))


def messages_of(letters):
    return [MESSAGES[letter] for letter in letters]


def recipes_ids(engine, messages, **fields):
    request = recipe.ChatCompletionRequest({"model": "DeepSeek-V4-Pro", "messages": messages, **fields})
    tokenizer = recipe.Tokenizer.from_file(str(engine.folder / "tokenizer.json"))
    conversation = request.convert(recipe.ConversionOptions()).conversation
    return recipe.DeepseekV4Encoding().with_tokenizer(tokenizer).encode(conversation)


@pytest.mark.parametrize("thinking", [None, True, False])
def test_v4_gives_deepseeks_ids_for_any_order_of_messages(v4, thinking):
    fields = {} if thinking is None else {"thinking": {"type": "enabled" if thinking else "disabled"}}
    for start, last in itertools.product(itertools.product(["", *"suarelx"], repeat=2), "suaxpq"):
        messages = messages_of([*"".join(start), last])
        assert v4.encode_chat(messages, enable_thinking=thinking) == recipes_ids(v4, messages, **fields), messages


@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
@pytest.mark.parametrize("thinking", [True, False])
def test_v4_gives_deepseeks_ids_for_calls_and_results(v4, tools, thinking):
    fields = {"thinking": {"type": "enabled" if thinking else "disabled"}, "tools": tools}
    for letters in ("u", "su", "uc12", "sun21u", "uc21ru", "urun12c12", "uc12su"):
        messages = messages_of(letters)
        assert v4.encode_chat(messages, thinking=thinking, tools=tools) == recipes_ids(v4, messages, **fields), letters


def test_v32_writes_tools_calls_and_results(v32):
    text = v32.chat_template.render(messages_of("suc21"), tools=TOOLS[1:], thinking=True).replace(DSML, "D")
    assert text.startswith(f"{BEGIN}s\n\n## Tools\n\nYou have access")
    assert text.partition("<functions>")[2] == (
        f'\n{{"name": "g"}}\n</functions>\n{USER}u{ASSISTANT}<think>so</think>c\n\n'
        '<Dfunction_calls>\n<Dinvoke name="f">\n'
        '<Dparameter name="a" string="true">é\n"</Dparameter><think></Dparameter>\n'
        '<Dparameter name="b" string="false">[1.5, null, {"c": "é"}]</Dparameter>\n'
        '<Dparameter name="d" string="false">true</Dparameter>\n'
        f'</Dinvoke>\n<Dinvoke name="g">\n\n</Dinvoke>\n</Dfunction_calls>{END}\n\n<function_results>\n'
        f"<result>one{END}<D</result>\n<result>a\n\nb</result>\n</function_results>\n\n<think>"
    )
    later = v32.chat_template.render(messages_of("uc12u"), thinking=True)
    assert f"{ASSISTANT}</think>c" in later and f"</function_results>\n\n</think>{USER}" in later


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_v4_gives_deepseeks_ids_for_every_effort(v4, effort):
    assert v4.encode_chat(HELLO, reasoning_effort=effort) == recipes_ids(v4, HELLO, reasoning_effort=effort)
    for thinking, name in ((True, "enabled"), (False, "disabled")):
        expected = recipes_ids(v4, HELLO, reasoning_effort=effort, thinking={"type": name})
        assert v4.encode_chat(HELLO, reasoning_effort=effort, thinking=thinking) == expected


@pytest.mark.parametrize(
    ("letters", "variables", "expected"),
    [
        ("suau", {}, "s[U]u[A]</think>a$[U]u[A]</think>"),
        ("suau", {"add_generation_prompt": False}, "s[U]u[A]</think>a$[U]u"),
        *(("uru", {name: True}, "[U]u[A]</think>r$[U]u[A]<think>") for name in ("thinking", "enable_thinking")),
        ("u", {"reasoning_effort": "high"}, "[U]u[A]<think>"),
        ("ur", {"thinking": True}, "[U]u[A]<think>why</think>r$"),
        ("uu", {}, "[U]u[A]</think>[U]u[A]</think>"),
        ("sdus", {}, "ss[U]u[A]</think>s"),
        ("sa", {}, "sa$"),
        ("up", {}, "[U]u[A]</think>p"),
        ("ua", {"continue_final_message": True}, "[U]u[A]</think>a"),
        ("l", {}, "[U]a\n\nb[A]</think>"),
    ],
)
def test_v32_has_the_form_of_vllm_and_sglang(v32, letters, variables, expected):
    expected = BEGIN + expected.replace("[U]", USER).replace("[A]", ASSISTANT).replace("$", END)
    assert v32.encode_chat(messages_of(letters), **variables) == v32.encode(expected)


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        ([{"role": "tool", "content": "x"}], {}, "role 'tool'"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], {}, "needs a name"),
        (HELLO, {"tools": [{"name": "f"}]}, "only tools like"),
        (HELLO, {"thinking": "false"}, "thinking must be True or False, not 'false'"),
        (HELLO, {"thinking": True, "enable_thinking": False}, "disagree"),
        (HELLO, {"reasoning_effort": "huge"}, "reasoning_effort is 'huge'"),
        (HELLO, {"drop_thinking": False}, "no variable 'drop_thinking'"),
    ],
)
def test_both_refuse_what_they_cannot_express(v32, v4, messages, variables, cause):
    for engine in (v32, v4):
        with refused(cause):
            engine.encode_chat(messages, **variables)
