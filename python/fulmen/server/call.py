"""What the generating routes have in common: a body becomes checked requests, within the limits."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from starlette.types import Scope

from fulmen._core import Error
from fulmen.generation import Generation
from fulmen.grammar.lark import Grammar
from fulmen.request import Request, expand
from fulmen.server.answers import Answer
from fulmen.server.errors import HttpError, refusal
from fulmen.server.job import Job
from fulmen.server.schema import LEAST_LONGEST_LIST, Arguments, CallBody, Delivery, parse, read_trace
from fulmen.server.service import Service
from fulmen.server.wire import Frame

_LONG_BODY_BYTES = 1 << 14
_ENTRY_BYTES = 64  # of a list among the sampling parameters, in the engine


class HasReplayError(Exception):
    """The body has to be read again, in the lane for replays."""


class Call(ABC):
    """One HTTP request in a route's dialect. It is built off the event loop, since it tokenises."""

    model: ClassVar[type[CallBody]]
    needs_json_type = False
    takes_batches = True
    last_line = b"data: [DONE]\n\n"  # of a stream
    _grammar: Grammar | None = None  # unless the sampling parameters have it

    def __init__(self, data: bytes, service: Service, job: Job, *, may_replay: bool) -> None:
        self._service = service
        self._owner = job.owner
        self._engine = engine = service.worker.engine
        self._config = service.config
        self._limit_is_given = True
        self.field_names: dict[str, str] = {}  # the engine's names, as this request spells them
        tokens, vocabulary = engine.token_limit, engine.info.vocab_size
        prompts = self._config.max_batch_size if self.takes_batches else 1
        # Besides its own ids, a prompt may have two lists of tokens: to stop at, and to score.
        body = parse(
            data, self.model, max(tokens, vocabulary, prompts, LEAST_LONGEST_LIST), prompts * (tokens + 2 * vocabulary)
        )
        replay = body.replay if isinstance(body, Arguments) else None
        if replay is not None and not may_replay:
            raise HasReplayError
        try:
            arguments = body.given(Arguments if isinstance(body, Arguments) else Delivery) | self._read(body)
            self.field_names = _own_names(arguments) | self.field_names
            if replay is not None:
                arguments["replay"] = list(map(read_trace, replay)) if isinstance(replay, list) else read_trace(replay)
            self.stream = bool(body.stream)
            tenant = (job.owner, body.user, body.prompt_cache_key, body.safety_identifier)
            # Texts stay as they are until all else has passed.
            self.requests, self.is_batch = expand(str, arguments, self._check_count, tenant)
            for request in {id(request.options): request for request in self.requests}.values():
                self._check_fields(request, with_engine=len(data) > _LONG_BODY_BYTES)
            self.generations = self._checked(job, 0 if replay is None else len(data))
        except Error as error:
            raise refusal(error, self.field_names) from None

    @abstractmethod
    def _read(self, body: Any) -> dict[str, Any]:
        """Returns the dialect's own arguments of `Engine.generate`, and sets `field_names["prompt"]`."""

    def _encode(self, text: str) -> list[int]:
        return self._engine.encode(text)

    def _completed(self, request: Request) -> Request:
        """Once its prompt is encoded."""
        return request if self._grammar is None else dataclasses.replace(request, grammar=self._grammar)

    def _named(self, answer: Answer | None) -> Answer | None:
        """Lets an error in its grammar be laid to its field."""
        if answer is not None:
            name = answer.field.partition(".")[0]
            self.field_names[name] = name
        return answer

    def _need_tokenizer(self) -> None:
        if self._engine.optional_tokenizer is None:
            raise HttpError("this model has no tokenizer.json; send input_ids to /generate")

    @abstractmethod
    def whole(self) -> Any:
        """The body of a reply that is not streamed. Its large parts are lazy."""

    @abstractmethod
    def events(self, index: int, tokens: int | None) -> list[Any]:
        """A stream's events for `generations[index]` after that many tokens, or with None at its end."""

    def closing_events(self) -> list[Any]:
        return []

    def failure_events(self, error: HttpError, scope: Scope) -> list[Any]:
        return [error.body(scope)]

    def frame(self, event: Any) -> Frame:
        """Called once for each event, in order."""
        return Frame(event)

    def _check_count(self, count: int) -> None:
        name = min("max_batch_size", "max_queued_requests", key=lambda name: getattr(self._config, name))
        if count == 0:
            raise Error("the prompt list is empty")
        if count > (most := getattr(self._config, name)):
            raise Error(f"the prompt count times n is {count}, but {name} is {most}; split the request")
        self._service.check_room(count - 1, self._owner)

    def _check_fields(self, request: Request, *, with_engine: bool) -> None:
        options, most = request.options, self._config.max_logprobs
        if options.get("top_logprobs_num", 0) > most:
            raise Error(f"top_logprobs_num is {options['top_logprobs_num']}, but max_logprobs is {most}")
        if len(asked := options.get("token_ids_logprob", ())) > most:
            raise Error(f"token_ids_logprob has {len(asked)} ids, but max_logprobs is {most}")
        if with_engine:  # on a prompt of one token, and without the fields that depend on the real one
            rest = {name: value for name, value in options.items() if name != "replay" and not name.endswith("_len")}
            sampling = {**request.sampling, "max_new_tokens": 0, "min_new_tokens": 0}
            trial = dataclasses.replace(request, options=rest | {"input_ids": [0]}, sampling=sampling)
            self._engine.stepper.check(trial, self._engine.optional_tokenizer)

    def _checked(self, job: Job, held: int) -> list[Generation]:
        """One prompt at a time and further samples last, so that the first fault spares the work on the others."""
        checked: dict[int, Generation] = {}
        one_of_each = {id(request.options): index for index, request in enumerate(self.requests)}
        for index in dict.fromkeys([*one_of_each.values(), *range(len(self.requests))]):
            request = self.requests[index]
            options = request.options  # the samples of one prompt share them
            if isinstance(options["input_ids"], str):
                options["input_ids"] = np.array(self._encode(options["input_ids"]), np.int32)
            lists = [value for value in request.sampling.values() if isinstance(value, list | dict)]
            held += 4 * len(options["input_ids"]) + _ENTRY_BYTES * sum(map(len, lists))
            self._service.hold_input(job.input_share, max(held, job.input_share.size))
            checked[index] = self._engine.stepper.check(self._completed(request), self._engine.optional_tokenizer)
            self._check_limit(checked[index])
        generations = [checked[index] for index in range(len(checked))]
        job.set_aside(generations)
        self._service.hold_input(job.input_share, held)
        return generations

    def _check_limit(self, generation: Generation) -> None:
        asked, room = generation.request.sampling.get("max_new_tokens") or 0, generation.most_new_tokens
        if asked > room and self._limit_is_given and not self._config.allow_auto_truncate:
            raise Error(
                f"max_new_tokens is {asked}, but the context of {self._engine.token_limit} tokens leaves {room} after "
                "this prompt; lower it, or start the server with --allow-auto-truncate"
            )


def _own_names(arguments: Mapping[str, Any]) -> dict[str, str]:
    sampling = arguments.get("sampling_params", {})
    groups = [arguments, *(sampling if isinstance(sampling, list) else [sampling])]
    return {name: name for group in groups for name in group}
