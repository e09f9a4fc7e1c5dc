"""What DeepSeek's encoders add to the system text for tools and for a schema. The models know these exact bytes."""

from collections.abc import Mapping
from typing import Any

from fulmen.chat.calls.families import DEEPSEEK_V4, DEEPSEEK_V32
from fulmen.chat.calls.paired_calls import PairedCalls
from fulmen.chat.calls.schema import to_json
from fulmen.chat.tools import functions_of

_SCHEMA = "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
_ANY_OBJECT = (
    "\n\nYou are a helpful assistant designed to output JSON.\n## Response Format:\n\nReply with JSON object ONLY."
)


def _example(form: PairedCalls, kind: str) -> str:
    pair = f'{form.key_open}$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{form.value_close}'
    first = f"{form.call_open}${kind}_NAME{form.name_close}{pair}...\n{form.call_close}"
    second = f"{form.call_open}${kind}_NAME2{form.name_close}...\n{form.call_close}"
    return form.trigger + first + second + form.closing


def for_v32(variables: Mapping[str, Any]) -> str:
    text, form = "", DEEPSEEK_V32
    if variables.get("tools"):
        schemas = "\n".join(map(to_json, functions_of(variables["tools"]).values()))
        text = (
            "\n\n## Tools\n\n"
            "You have access to a set of tools you can use to answer the user's question.\n"
            f'You can invoke functions by writing a "{form.trigger}" block like the following as part of your reply '
            f"to the user:\n{_example(form, 'FUNCTION')}\n\n"
            "String and scalar parameters should be specified as is without any escaping or quotes, while lists and "
            'objects should use JSON format. The "string" attribute should be set to "true" for string type '
            'parameters and "false" for other types (numbers, booleans, arrays, objects).\n\n'
            "If the thinking_mode is enabled, then after function results you should strongly consider outputting a "
            f"thinking block. Here is an example:\n\n{form.trigger}\n...{form.closing}\n\n"
            "<function_results>\n...\n</function_results>\n\n<think>...thinking about results</think>\n\n"
            f"Here are the functions available in JSONSchema format:\n<functions>\n{schemas}\n</functions>\n"
        )
    return text + (_SCHEMA + to_json(schema) if (schema := variables.get("response_schema")) else "")


def for_v4(variables: Mapping[str, Any]) -> str:
    text, form = "", DEEPSEEK_V4
    if variables.get("tools"):
        schemas = "\n".join(
            to_json(
                {"name": name, "description": each.get("description") or "", "parameters": each.get("parameters") or {}}
            )
            for name, each in functions_of(variables["tools"]).items()
        )
        text = (
            "\n\n## Tools\n\n"
            "You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "
            f'"{form.trigger}" block like the following:\n\n{_example(form, "TOOL")}\n\n'
            'String parameters should be specified as is and set `string="true"`. For all other types (numbers, '
            'booleans, arrays, objects), pass the value in JSON format and set `string="false"`.\n\n'
            "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
            "<think>...</think> BEFORE any tool calls or final response.\n\n"
            "Otherwise, output directly after </think> with tool calls or final response.\n\n"
            f"### Available Tool Schemas\n\n{schemas}\n\n"
            "You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
        )
    schema = variables.get("response_schema")
    return text + ("" if schema is None else _SCHEMA + to_json(schema) if schema else _ANY_OBJECT)
