"""OpenAI's completions, and what chat shares with them, with SGLang's extras."""

from __future__ import annotations

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fulmen.generation import Generation
from fulmen.lazy import LazyText
from fulmen.server.call import Call
from fulmen.server.errors import HttpError, fault_in
from fulmen.server.job import Job
from fulmen.server.openai_bodies import CompletionBody, OpenAiBody, StreamOptions
from fulmen.server.openai_logprobs import ChoiceLogprobs
from fulmen.server.service import Service


@dataclass
class _Choice:
    """How much of one choice has been sent."""

    logprobs: ChoiceLogprobs | None
    begun: bool = False
    characters: int = 0
    tokens: int = 0
    cached_tokens: int = 0


class OpenAiCall(Call):
    needs_json_type = True
    _echo = False
    _ID_PREFIX: str
    _WHOLE_OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(self, data: bytes, service: Service, job: Job, *, may_replay: bool) -> None:
        super().__init__(data, service, job, may_replay=may_replay)
        self._id = self._rid if isinstance(self._rid, str) else self._ID_PREFIX + uuid.uuid4().hex
        self._created = int(time.time())
        self._choices = [_Choice(self._logprobs_of(generation)) for generation in self.generations]

    @abstractmethod
    def _content(self, index: int, text: str, tokens: int, *, last: bool) -> dict[str, Any]:
        """The text and log-probabilities that a choice has gained, now that it has that many tokens."""

    def _read_shared(self, body: OpenAiBody, max_tokens: int | None, defaults: dict[str, Any]) -> dict[str, Any]:
        self._need_tokenizer()
        if body.best_of not in (None, 1, body.n):
            raise HttpError("best_of is not supported; leave it out, or make it equal to n", "best_of")
        self.field_names["min_new_tokens"] = "min_tokens"
        self._stream_options = body.stream_options or StreamOptions()
        self._with_meta = body.return_meta_info or body.return_indexer_topk or body.return_routed_experts
        self._with_ids = body.return_token_ids
        self._with_prompt_ids = body.return_token_ids or body.return_prompt_token_ids
        self._rid = body.rid
        self._samples = body.n or 1
        self._skip_special = body.skip_special_tokens is not False
        limits = {"max_new_tokens": max_tokens, "min_new_tokens": body.min_tokens}
        return {"sampling_params": defaults | body.sampling | limits}

    def _logprobs_of(self, generation: Generation) -> ChoiceLogprobs | None:
        if generation.logprobs is None:
            return None
        tokenizer, before = self._engine.tokenizer, () if self._echo else generation.request.options["input_ids"]
        previous = tokenizer.last_shown(before, skip_special_tokens=self._skip_special)
        return ChoiceLogprobs(tokenizer, self._skip_special, generation.logprobs.width, previous)

    def whole(self) -> Any:
        choices = [self._choice(index, None) for index in range(len(self.generations))]
        version = {"metadata": {"weight_version": self.generations[0].weight_version}}  # as in SGLang
        return self._envelope(choices) | {"usage": self._usage()} | version

    def events(self, index: int, tokens: int | None) -> list[Any]:
        if tokens is None and (fault := fault_in(self.generations[index])) is not None:
            raise fault
        opening = [] if self._choices[index].begun else self._opening(index)
        chunks = [self._envelope([choice]) for choice in (*opening, self._choice(index, tokens))]
        if self._stream_options.continuous_usage_stats:
            return [chunk | {"usage": self._usage()} for chunk in chunks]
        return [chunk | {"usage": None} if self._stream_options.include_usage else chunk for chunk in chunks]

    def _opening(self, index: int) -> list[dict[str, Any]]:
        """What a choice's stream begins with."""
        return []

    def closing_events(self) -> list[Any]:
        return [self._envelope([]) | {"usage": self._usage()}] if self._stream_options.include_usage else []

    def _envelope(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": self._CHUNK_OBJECT if self.stream else self._WHOLE_OBJECT,
            "created": self._created,
            "model": self._config.served_model_name,
            "choices": choices,
        }

    def _choice(self, index: int, tokens: int | None) -> dict[str, Any]:
        sent, generation = self._choices[index], self.generations[index]
        reply = generation.reply(tokens, lazy=True)
        meta = reply["meta_info"]
        reason = meta["finish_reason"] or {}
        fresh = reply["text"][sent.characters :]
        choice = {"index": index, **self._content(index, fresh, meta["completion_tokens"], last=bool(reason))}
        choice |= {
            "finish_reason": self._finish_reason(index, reason.get("type")),
            "matched_stop": reason.get("matched"),
        }
        if reason.get("type") == "abort":  # OpenAI has no such reason, and this one too says that the text is cut short
            choice |= {"finish_reason": "length", "abort_message": reason["message"]}
        if reason and self._with_meta:
            choice["meta_info"] = meta
        if self._with_prompt_ids and not sent.begun:
            choice["prompt_token_ids"] = generation.prompt_ids()
        if self._with_ids:  # vLLM's name, and SGLang's
            choice |= dict.fromkeys(("token_ids", "response_token_ids"), reply["output_ids"][sent.tokens :])
        sent.begun, sent.characters = True, len(reply["text"])
        sent.tokens, sent.cached_tokens = meta["completion_tokens"], meta["cached_tokens"]
        return choice

    def _finish_reason(self, index: int, kind: str | None) -> str | None:
        return kind

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        prompt = sum(generation.prompt_tokens for generation in self.generations[:: self._samples])
        completion = sum(choice.tokens for choice in self._choices)
        cached = sum(choice.cached_tokens for choice in self._choices[:: self._samples])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class CompletionCall(OpenAiCall):
    _ID_PREFIX = "cmpl-"
    _WHOLE_OBJECT = _CHUNK_OBJECT = "text_completion"
    model = CompletionBody

    def _read(self, body: CompletionBody) -> dict[str, Any]:
        self.field_names |= dict.fromkeys(("prompt", "input_ids"), "prompt")
        self.field_names |= {"max_new_tokens": "max_tokens", "top_logprobs_num": "logprobs"}
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        is_text = all(isinstance(prompt, str) for prompt in prompts)
        if body.tools and body.tool_choice != "none":
            raise HttpError("tools need a conversation; send them to /v1/chat/completions", "tools")
        if (answer := self._named(body.answer)) is not None:
            self._grammar = answer.grammar
        self._echo = bool(body.echo)
        self._texts = prompts if is_text and self._echo else None
        self._limit_is_given = body.max_tokens is not None
        arguments = self._read_shared(body, 16 if body.max_tokens is None else body.max_tokens, {})
        arguments["prompt" if is_text else "input_ids"] = body.prompt
        if (top := body.logprobs) is not None:
            arguments |= {"return_logprob": True, "top_logprobs_num": top, "logprob_start_len": 0 if self._echo else -1}
        return arguments

    def _content(self, index: int, text: str, tokens: int, *, last: bool) -> dict[str, Any]:
        sent, source = self._choices[index], self.generations[index].logprobs
        echo, first, logprobs = self._echo and not sent.begun, sent.tokens, None
        if source is not None and sent.logprobs is not None:
            logprobs = sent.logprobs.for_completion(
                lambda: chain(source.positions("input") if echo else (), source.positions("output", first, tokens))
            )
        return {"text": LazyText(self._echoed(index, text)) if echo else text, "logprobs": logprobs}

    def _echoed(self, index: int, text: str) -> Iterator[str]:
        if self._texts is not None:
            yield str(self._texts[index // self._samples])
        else:
            ids = self.requests[index].options["input_ids"]
            yield self._engine.tokenizer.decode(ids, skip_special_tokens=self._skip_special)
        yield text
