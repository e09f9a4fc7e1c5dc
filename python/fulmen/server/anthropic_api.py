"""Anthropic's Messages."""

from __future__ import annotations

import json
import uuid
from typing import Any

from fulmen.chat.calls.schema import json_kind
from fulmen.engine import Engine
from fulmen.server import answers
from fulmen.server.anthropic_bodies import CountBody, MessagesBody, chat_request
from fulmen.server.conversing import BlockCall, blaming, prompt_ids
from fulmen.server.transcript import Block, Step

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(engine: Engine, body: CountBody) -> dict[str, Any]:
    with blaming("messages"):
        return {
            "input_tokens": len(prompt_ids(engine, chat_request(body, engine.chat_style, answers.sole(body.formats))))
        }


class MessagesCall(BlockCall):
    model = MessagesBody

    def _read(self, body: MessagesBody) -> dict[str, Any]:
        answer = self._named(answers.sole(body.formats + answers.of_sampling(body)))
        self.field_names |= {"max_new_tokens": "max_tokens", "stop": "stop_sequences"}
        self._id = body.rid if isinstance(body.rid, str) else f"msg_{uuid.uuid4().hex}"
        own = {"max_new_tokens": body.max_tokens, "stop": body.stop_sequences}
        sampling = self._service.sampling_defaults | body.sampling | own
        return self._converse(chat_request(body, self._engine.chat_style, answer)) | {"sampling_params": sampling}

    def whole(self) -> Any:
        self._advance(None)
        content = [_block(block, is_done=True) for block in self._transcripts[0].blocks]
        return self._message() | {"content": content, "usage": self._final_usage()} | self._stop()

    def _opening(self) -> list[dict[str, Any]]:
        return [{"type": "message_start", "message": self._message()}]

    def _events_of(self, step: Step) -> list[dict[str, Any]]:
        phase, block, text = step
        event: dict[str, Any] = {"type": f"content_block_{phase}", "index": block.index}
        if phase == "start":
            return [event | {"content_block": _block(block, is_done=False)}]
        if phase == "delta":
            kind, key = _DELTAS[block.kind]
            return [event | {"delta": {"type": kind, key: text}}]
        signing = event | {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": block.id}}
        return [signing, event] if block.kind == "reasoning" else [event]

    def _ending(self) -> list[dict[str, Any]]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._final_usage()},
            {"type": "message_stop"},
        ]

    def _message(self) -> dict[str, Any]:
        names = {"id": self._id, "type": "message", "role": "assistant", "model": self._config.served_model_name}
        return names | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}

    def _stop(self) -> dict[str, Any]:
        if self._finish["type"] != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(matched := self._finish["matched"], str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": "tool_use" if self._transcripts[0].has_calls else "end_turn", "stop_sequence": None}

    def _usage(self, output_tokens: int) -> dict[str, Any]:
        """Here `input_tokens` leaves out those that were cached."""
        prompt, cached = self.generations[0].prompt_tokens, self.generations[0].cached_tokens
        cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": prompt - cached, "output_tokens": output_tokens} | cache

    def _final_usage(self) -> dict[str, Any]:
        details = {"output_tokens_details": {"thinking_tokens": self._reasoning_tokens}}
        return self._usage(len(self.generations[0].output_ids)) | details


def _block(block: Block, *, is_done: bool) -> dict[str, Any]:
    text = block.text if is_done else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":  # a client must send some signature back, and nothing checks it
        return {"type": "thinking", "thinking": text, "signature": block.id if is_done else ""}
    arguments = json.loads(text) if json_kind(text) == "object" else {"INVALID_JSON": text} if text else {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
