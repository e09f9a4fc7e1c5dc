"""Each family's form of a call."""

from dataclasses import replace

from fulmen.chat.calls.json_calls import JsonCalls
from fulmen.chat.calls.nested_calls import NestedCalls
from fulmen.chat.calls.paired_calls import PairedCalls

_DSML = "\uff5cDSML\uff5c"  # with full-width bars
_MINIMAX = "]<]minimax[>["


def _dsml(block: str, space: str = "") -> PairedCalls:
    opening, closing = f"<{_DSML}{space}", f"</{_DSML}{space}"
    return PairedCalls(
        lead="\n\n",
        always_leads=True,
        trigger=f"{opening}{block}>",
        shares_a_block=True,
        call_open=f'\n{opening}invoke name="',
        name_close='">\n',
        key_open=f'{opening}parameter name="',
        key_close='"',
        string_open=' string="true">',
        json_open=' string="false">',
        value_close=f"{closing}parameter>\n",
        call_close=f"{closing}invoke>",
        closing=f"\n{closing}{block}>",
        result=("<tool_result>", "</tool_result>"),
    )


DEEPSEEK_V32 = replace(_dsml("function_calls"), no_pairs="\n", result=("<result>", "</result>"))
DEEPSEEK_V4 = _dsml("tool_calls")
DEEPSEEK_V41 = _dsml("calls", " ")
GLM = PairedCalls(
    trigger="<tool_call>",
    key_open="<arg_key>",
    key_close="</arg_key>",
    string_open="<arg_value>",
    json_open="<arg_value>",
    value_close="</arg_value>",
    call_close="</tool_call>",
    result=("<tool_response>", "</tool_response>"),
)
MINIMAX_M3 = NestedCalls(
    mark=_MINIMAX,
    trigger=f"{_MINIMAX}<tool_call>",
    shares_a_block=True,
    call_open=f'\n{_MINIMAX}<invoke name="',
    name_close='">',
    call_close=f"{_MINIMAX}</invoke>",
    closing=f"\n{_MINIMAX}</tool_call>",
    result=("<response>", "</response>"),
)
QWEN3_CODER = PairedCalls(
    lead="\n\n",
    trigger="<tool_call>",
    call_open="\n<function=",
    name_close=">\n",
    key_open="<parameter=",
    key_close=">",
    string_open="\n",
    json_open="\n",
    value_close="\n</parameter>\n",
    has_python_booleans=True,
    call_close="</function>",
    closing="\n</tool_call>",
    joint="\n",
)
HERMES = JsonCalls(
    lead="\n",
    trigger="<tool_call>",
    call_open='\n{"name": "',
    name_close='", "arguments": ',
    call_close="}",
    closing="\n</tool_call>",
    joint="\n",
)
LLAMA = JsonCalls(
    trigger="<|python_tag|>",
    may_omit_trigger=True,
    shares_a_block=True,
    call_open='{"name": "',
    name_close='", "parameters": ',
    call_close="}",
    joint="; ",
)
