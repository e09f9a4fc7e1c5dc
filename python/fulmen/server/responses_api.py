"""OpenAI's Responses, without stored state."""

from __future__ import annotations

import json
import time
import uuid
from itertools import count
from typing import Any

from starlette.types import Scope

from fulmen.chat.calls.schema import json_kind
from fulmen.chat.turn import ChatRequest
from fulmen.server import answers
from fulmen.server.conversing import BlockCall
from fulmen.server.errors import HttpError
from fulmen.server.items import openai_choice, with_one_system
from fulmen.server.responses_bodies import Reasoning, ResponsesBody, Text, declared_tools, messages_of
from fulmen.server.transcript import Block, Step
from fulmen.server.wire import Frame

_ECHOED = ("instructions", "max_output_tokens", "metadata", "user", "prompt_cache_key", "safety_identifier")


class ResponsesCall(BlockCall):
    model = ResponsesBody
    prompt_field = "input"

    def _read(self, body: ResponsesBody) -> dict[str, Any]:
        if "message.output_text.logprobs" in (body.include or ()):
            raise HttpError("include asks for log-probabilities, which only /v1/chat/completions returns", "include")
        text, reasoning = body.text or Text(), body.reasoning or Reasoning()
        answer = self._named(answers.sole(answers.of_format(text.format, "text.format") + answers.of_sampling(body)))
        tools = list(declared_tools(body.tools or []))
        self._tools = {tool.function["function"]["name"]: tool for tool in tools}
        request = ChatRequest(
            with_one_system(messages_of(body), has_late_system=self._engine.chat_style.abilities.late_system),
            (body.chat_template_kwargs or {}) | ({"reasoning_effort": reasoning.effort} if reasoning.effort else {}),
            [tool.function for tool in tools],
            openai_choice(body.tool_choice, body.parallel_tool_calls),
            None if answer is None else answer.grammar,
            None if answer is None else answer.told,
        )
        sampling = self._service.sampling_defaults | body.sampling | {"max_new_tokens": body.max_output_tokens}
        self.field_names["max_new_tokens"] = "max_output_tokens"
        self._numbers = count()
        self._fixed = {name: getattr(body, name) for name in _ECHOED} | {
            "id": body.rid if isinstance(body.rid, str) else f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._config.served_model_name,
            "temperature": sampling.get("temperature", 1.0),
            "top_p": sampling.get("top_p", 1.0),
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": {"effort": reasoning.effort, "summary": None},
            "text": {"format": text.format or {"type": "text"}},
            "truncation": "disabled",
            "store": False,
        }
        return self._converse(request) | {"sampling_params": sampling}

    def whole(self) -> Any:
        self._advance(None)
        return self._finished()

    def frame(self, event: Any) -> Frame:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def failure_events(self, error: HttpError, scope: Scope) -> list[Any]:
        fault = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        return [*self._begin(), {"type": "response.failed", "response": self._response("failed") | {"error": fault}}]

    def _opening(self) -> list[dict[str, Any]]:
        response = self._response("in_progress")
        return [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]

    def _ending(self) -> list[dict[str, Any]]:
        response = self._finished()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _response(self, status: str) -> dict[str, Any]:
        return self._fixed | {"status": status, "output": [], "error": None, "incomplete_details": None, "usage": None}

    def _finished(self) -> dict[str, Any]:
        generation, kind = self.generations[0], self._finish["type"]
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(generation.output_ids),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": generation.prompt_tokens + len(generation.output_ids),
        }
        return self._response("completed" if kind == "stop" else "incomplete") | {
            "output": [self._item(block, is_done=True) for block in self._transcripts[0].blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if kind == "length" else None,
            "usage": usage,
        }

    def _item(self, block: Block, *, is_done: bool) -> dict[str, Any]:
        is_cut = self._finish.get("type") != "stop" and block is self._transcripts[0].blocks[-1]
        item = {"status": "in_progress" if not is_done else "incomplete" if is_cut else "completed"}
        text = block.text if is_done else ""
        if block.kind != "call":
            content = {"content": [_part(block, text)] * is_done}
            if block.kind == "reasoning":
                return {"id": f"rs_{block.id}", "type": "reasoning", "summary": []} | content | item
            return {"id": f"msg_{block.id}", "type": "message", "role": "assistant"} | content | item
        tool = self._tools.get(block.name)
        item |= {"id": f"fc_{block.id}", "call_id": f"call_{block.id}", "name": tool.name if tool else block.name}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if tool and tool.is_custom:
            return item | {"type": "custom_tool_call", "input": _custom_input(text)}
        return item | {"type": "function_call", "arguments": text}

    def _events_of(self, step: Step) -> list[dict[str, Any]]:
        phase, block, delta = step
        item = self._item(block, is_done=phase == "stop")
        place: dict[str, Any] = {"item_id": item["id"], "output_index": block.index}
        events: list[tuple[str, dict[str, Any]]] = []
        if item["type"] == "custom_tool_call":  # its input is known only once the arguments are whole
            if phase == "stop":
                events = [("custom_tool_call_input.delta", {"delta": item["input"]})]
                events += [("custom_tool_call_input.done", {"input": item["input"]})]
        elif block.kind == "call":
            if phase != "start":
                done = ("function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]})
                events = [done if phase == "stop" else ("function_call_arguments.delta", {"delta": delta})]
        else:
            place["content_index"] = 0
            name = "output_text" if block.kind == "text" else "reasoning_text"
            extra: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
            if phase == "start":
                events = [("content_part.added", {"part": _part(block, "")})]
            elif phase == "delta":
                events = [(f"{name}.delta", {"delta": delta} | extra)]
            else:
                events = [(f"{name}.done", {"text": block.text} | extra)]
                events += [("content_part.done", {"part": item["content"][0]})]
        inner = [{"type": f"response.{name}"} | place | fields for name, fields in events]
        outer = {"output_index": block.index, "item": item}
        if phase == "start":
            return [{"type": "response.output_item.added"} | outer, *inner]
        return inner + [{"type": "response.output_item.done"} | outer] * (phase == "stop")


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    value = json.loads(arguments).get("input") if json_kind(arguments) == "object" else None
    return value if isinstance(value, str) else arguments
