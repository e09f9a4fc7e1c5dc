"""OpenAI's chat completions."""

from __future__ import annotations

from typing import Any

from fulmen.chat.turn import ChatRequest
from fulmen.server.answers import Answer
from fulmen.server.conversing import ConversingCall
from fulmen.server.errors import HttpError
from fulmen.server.items import openai_choice, tool_call
from fulmen.server.openai_api import OpenAiCall
from fulmen.server.openai_bodies import ChatBody, ChatFields, TemplateSwitches, Thinking
from fulmen.server.transcript import Step


def chat_request(body: ChatFields, messages: Any, answer: Answer | None = None) -> ChatRequest:
    return ChatRequest(
        messages,
        _variables(body),
        body.tools or (),
        openai_choice(body.tool_choice, body.parallel_tool_calls),
        None if answer is None else answer.grammar,
        None if answer is None else answer.told,
        body.separate_reasoning is not False,
    )


def _variables(body: ChatFields) -> dict[str, Any]:
    own, variables = body.given(TemplateSwitches), body.chat_template_kwargs or {}
    if isinstance(body.thinking, Thinking):
        own |= body.thinking.variables
    elif body.thinking is not None:
        own["thinking"] = body.thinking
    for name in ("messages", "tools") if body.tools else ("messages",):
        if name in variables:
            raise HttpError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
    for name, value in own.items():
        if variables.get(name) not in (None, value):
            raise HttpError(f"{name} and chat_template_kwargs disagree about {name}; give it only once", name)
    return variables | own


class ChatCall(ConversingCall, OpenAiCall):
    _ID_PREFIX = "chatcmpl-"
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    model = ChatBody

    def _read(self, body: ChatBody) -> dict[str, Any]:
        if body.top_logprobs and not body.logprobs:
            raise HttpError("top_logprobs needs logprobs to be true", "top_logprobs")
        name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        self.field_names |= {"max_new_tokens": name, "top_logprobs_num": "top_logprobs"}
        self._shows_reasoning = body.include_reasoning is not False
        self._call_numbers: dict[int, dict[str, int]] = {}
        arguments = self._read_shared(body, getattr(body, name), self._service.sampling_defaults)
        arguments |= self._converse(chat_request(body, body.messages, self._named(body.answer)))
        return arguments | {"return_logprob": body.logprobs, "top_logprobs_num": body.top_logprobs}

    def whole(self) -> Any:
        ids = {"prompt_token_ids": self.generations[0].prompt_ids()} if self._with_prompt_ids else {}  # as in vLLM
        return super().whole() | ids

    def _content(self, index: int, text: str, tokens: int, *, last: bool) -> dict[str, Any]:
        sent, source = self._choices[index], self.generations[index].logprobs
        first, logprobs = sent.tokens, None
        if source is not None and sent.logprobs is not None:
            logprobs = sent.logprobs.for_chat(lambda: source.positions("output", first, tokens))
        fields = self._fields(self._transcripts[index].add(text, last=last), self._call_numbers.setdefault(index, {}))
        if self.stream:
            return {"delta": fields or {"content": ""}, "logprobs": logprobs}
        message = {"role": "assistant", "content": None if "tool_calls" in fields else ""}
        return {"message": message | fields, "logprobs": logprobs}

    def _fields(self, steps: list[Step], numbers: dict[str, int]) -> dict[str, Any]:
        texts: dict[str, list[str]] = {"text": [], "reasoning": []}
        calls: dict[str, dict[str, Any]] = {}
        for phase, block, text in steps:
            if block.kind != "call":
                texts[block.kind].append(text)
            elif phase != "stop":
                place = {"index": numbers.setdefault(block.id, len(numbers))} if self.stream else {}
                opening = tool_call(f"call_{block.id}", block.name, "") if phase == "start" else {"function": {}}
                calls.setdefault(block.id, place | opening)["function"]["arguments"] = text
        reasoning = "".join(texts["reasoning"]) * self._shows_reasoning  # under SGLang's name, and vLLM's
        fields = {"content": "".join(texts["text"]), "reasoning_content": reasoning, "reasoning": reasoning}
        return {name: value for name, value in (fields | {"tool_calls": [*calls.values()]}).items() if value}

    def _finish_reason(self, index: int, kind: str | None) -> str | None:
        return "tool_calls" if kind == "stop" and self._transcripts[index].has_calls else kind

    def _usage(self) -> dict[str, Any]:
        if self._syntax.reasoning is None:
            return super()._usage()
        replies = zip(self._transcripts, self.generations, self._choices, strict=True)
        count = sum(each.reasoning_tokens(generation.output_ids, sent.tokens) for each, generation, sent in replies)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": count}}

    def _opening(self, index: int) -> list[dict[str, Any]]:
        """OpenAI's client would count the log-probabilities of a choice's first chunk twice."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None, "matched_stop": None}]
