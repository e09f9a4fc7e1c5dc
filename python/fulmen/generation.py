"""One request in the C++ engine, seen as text and as the reply of SGLang's POST /generate."""

from __future__ import annotations

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fulmen import _core, capture
from fulmen._core import AbortCause, Error, Finish
from fulmen.grammar.constraint import Constraint
from fulmen.lazy import PIECE_BYTES, LazyList, made_whole
from fulmen.logprobs import Logprobs
from fulmen.request import Request, is_sequence, take_flag
from fulmen.text_stream import TextStream
from fulmen.tokenizer import Tokenizer

Reply = dict[str, Any]

# What they take as Python's objects.
_LOGPROB_BYTES = 256
_RAW_COPIES = 4
_TRACE_HEAD_BYTES = 4096  # besides its token ids
_ABORT_STATUSES = {
    AbortCause.engine: HTTPStatus.INTERNAL_SERVER_ERROR,
    AbortCause.request: HTTPStatus.BAD_REQUEST,
    AbortCause.new_weights: None,
}
_NO_ROOM = "the replies under way have filled reply_memory_bytes; try again later, or give a small max_new_tokens"


def _aborted(message: str, status: HTTPStatus | None) -> dict[str, Any]:
    code, kind = (status.value, status.phrase.replace(" ", "")) if status else (None, None)
    return {"type": "abort", "message": message, "status_code": code, "err_type": kind}


def _completed(params: dict[str, Any], info: _core.EngineInfo, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """As in SGLang, a null max_new_tokens is the rest of the context, and the tokenizer's EOS ends a reply too."""
    if params.get("max_new_tokens", 0) is None:
        params["max_new_tokens"] = info.context_length
    eos, stops = tokenizer.eos_token_id if tokenizer else None, params.get("stop_token_ids")
    if eos is None or eos >= info.vocab_size or params.get("ignore_eos") is True:
        return params
    return params | {"stop_token_ids": [eos] if stops is None else [*stops, eos] if is_sequence(stops) else stops}


class Generation:
    """Creating one checks the request, on any thread. The caller holds the engine's lock to start, update or end it.

    One reader on any thread may ask for replies meanwhile: what they show only grows, and `streamed_tokens` and
    `finish_reason` are set after it.
    """

    def __init__(
        self, core: _core.Engine, info: _core.EngineInfo, tokenizer: Tokenizer | None, request: Request
    ) -> None:
        params = dict(request.sampling)
        stop = params.pop("stop", None)
        self._trim_stop = not take_flag(params, "no_stop_trim")
        skip_special = take_flag(params, "skip_special_tokens", True)
        take_flag(params, "spaces_between_special_tokens")  # as in SGLang, it does nothing to a tokenizer.json
        self._decoder: TextStream | None = None
        if tokenizer is not None:
            stop = () if stop is None else stop
            self._decoder = TextStream(
                tokenizer,
                stop=stop,
                skip_special_tokens=skip_special,
                trim_stop=self._trim_stop,
                shown_tokens=request.shown_tokens,
            )
        elif stop:
            raise Error("stop strings need a tokenizer, and this model has no tokenizer.json; use stop_token_ids")
        elif request.text_in_logprobs:
            raise Error("return_text_in_logprobs needs a tokenizer, and this model has no tokenizer.json")
        options = request.options | {"caller_stops": bool(stop)}
        if (grammar := request.grammar) is not None:
            if tokenizer is None:
                raise Error(f"{grammar.field} needs a tokenizer, and this model has no tokenizer.json")
            # Only a stop token can end a grammar, so ignore_eos puts that off for as long as it can.
            options["constraint"] = Constraint(grammar, tokenizer, info, ends_late=take_flag(params, "ignore_eos"))
        self._core = core
        self._info = info
        self._checked = core.check(options, _completed(params, info, tokenizer))
        self._least_tokens = int(params.get("min_new_tokens") or 0)
        self._created = time.monotonic()
        self._seconds = 0.0
        self._text = ""
        self._text_ends: list[int] = []  # of a stream, after each token
        self._failure: dict[str, Any] | None = None
        if self._decoder is not None:
            self._decoder.follow(request.options["input_ids"])
        self.logprobs: Logprobs | None = None
        if request.options.get("return_logprob"):
            self.logprobs = Logprobs(request, tokenizer if request.text_in_logprobs else None)
        self.request = request
        self.id: int | None = None  # the engine's, once it has started
        self.may_keep: Callable[[int], bool] = lambda size: True  # asked about each further bytes that it holds
        self.most_new_tokens = self._checked.most_new_tokens
        self.prompt_tokens = len(request.options["input_ids"])
        self.computed_tokens = 0
        self._counts: dict[str, Any] = {"cached_tokens": 0, "num_retractions": 0, "weight_version": None}
        self.output_ids: list[int] = []
        self.output: _core.Output | None = None  # once it has ended
        self.finish_reason: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def cached_tokens(self) -> int:
        return int(self._counts["cached_tokens"])

    @property
    def weight_version(self) -> str | None:
        """None until it has started."""
        return self._counts["weight_version"] or None

    @property
    def streamed_tokens(self) -> int:
        """The most tokens that a partial reply can show. A stream's last token comes only with the whole reply."""
        return len(self._text_ends)

    def kept_bytes(self, new_tokens: int) -> int:
        """Before it starts: the most that a reply of that length holds until it is read. It is 0 for plain tokens."""
        if size := self._checked.capture_bytes(new_tokens):
            size += _TRACE_HEAD_BYTES + 4 * (self.prompt_tokens + new_tokens)
        if self.logprobs is not None:
            size += (self.logprobs.prompt_positions + new_tokens) * self.logprobs.position_bytes
        return size

    def piece_bytes(self) -> int:
        """About the most that is in memory at once while a lazy reply is read and sent."""
        return 4 * max(PIECE_BYTES, capture.raw_row_bytes(self.request.options, self._info))

    def whole_bytes(self) -> int:
        """What the prompt's log-probabilities and the raw selections may take in a reply that is not lazy."""
        options = self.request.options
        size = 0 if self.logprobs is None else self.logprobs.prompt_positions * self.logprobs.width * _LOGPROB_BYTES
        if self.request.raw_capture:
            end = self.prompt_tokens + self.most_new_tokens
            rows = min(end, options.get("indexer_topk_end_len", end)) - options.get("indexer_topk_start_len", 0)
            size += _RAW_COPIES * int(rows) * capture.raw_row_bytes(options, self._info)
        return size

    def start(self) -> int:
        self.id = self._core.submit(self._checked)
        return self.id

    def update(self) -> bool:
        """Takes in what the last step produced, and says whether the reply changed."""
        if self.finished or self.id is None:
            return False
        self.computed_tokens, fresh, finish = self._core.progress(self.id, len(self.output_ids))
        if self.logprobs is not None:
            inputs, outputs = self._core.take_logprobs(self.id)
            self.logprobs.add(inputs, outputs)
            if not self.may_keep(len(inputs) + len(outputs)):
                self.abort(_NO_ROOM, HTTPStatus.SERVICE_UNAVAILABLE)
                return True
        if not fresh and finish is Finish.running:
            return False
        self._counts = self._core.counts(self.id)
        try:
            is_matched = self._take(fresh, finish)
        except Error as error:  # the tokenizer's fault must not fail the step of all the others
            self.abort(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)
            return True
        if is_matched or finish is not Finish.running:
            self.close()
        return True

    def _take(self, fresh: list[int], finish: Finish) -> bool:
        """Takes tokens up to a stop string, and says whether there was one. With drafts, a step brings several."""
        for left, token in zip(reversed(range(len(fresh))), fresh, strict=True):
            self.output_ids.append(token)
            if self._decoder is not None and not (left == 0 and finish is Finish.stop and self._trim_stop):
                self._decoder.push(token, may_stop=len(self.output_ids) > self._least_tokens)
                if self._decoder.matched is not None:
                    return True
            if self.request.stream and not (left == 0 and finish is not Finish.running):
                self._text = self._decoder.text if self._decoder else ""
                self._text_ends.append(len(self._text))
        return False

    def abort(self, message: str, status: HTTPStatus | None = None) -> None:
        """Ends the reply where it stands. Without a status this is no fault."""
        self._finish(_aborted(message, status))

    def close(self) -> None:
        """Frees the request's pages, stopping it if it still runs."""
        self._finish(None)

    def reply(self, tokens: int | None = None, *, lazy: bool = False) -> Reply:
        """The latest reply, or a stream's partial reply as it stood after that many tokens.

        In a lazy one, the parts that can be large are those of fulmen.lazy.
        """
        reason = self.finish_reason if tokens is None else None
        if reason is not None:
            tokens, text = len(self.output_ids), self._text
        else:
            tokens = tokens or self.streamed_tokens
            text = self._text[: self._text_ends[tokens - 1]]
        meta: dict[str, Any] = {
            "id": self.request.rid,
            "finish_reason": reason,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": tokens,
            **self._counts,
        }
        if self.logprobs is not None:
            meta |= self.logprobs.lazy_fields(tokens) if lazy else self.logprobs.fields(tokens)
        if reason is not None:
            captured = self._capture()
            meta |= {"e2e_latency": self._seconds} | (captured if lazy else made_whole(captured))
        reply: Reply = {"text": text, "output_ids": self.output_ids[:tokens], "meta_info": meta}
        if self.request.with_prompt_ids:
            reply["prompt_token_ids"] = self.prompt_ids() if lazy else self.prompt_ids().whole()
        return reply

    def prompt_ids(self) -> LazyList:
        return LazyList(map(int, self.request.options["input_ids"]))

    def _release(self) -> None:
        if self.output is not None or self._failure is not None or self.id is None:
            return
        try:
            self._counts = self._core.counts(self.id)
            output = self._core.release(self.id, len(self.output_ids) or None)
            if (trace := output.trace) is None or self.may_keep(trace.file_bytes):
                self.output = output
            else:
                self._failure = _aborted(_NO_ROOM, HTTPStatus.SERVICE_UNAVAILABLE)
        except (Error, MemoryError) as error:  # the request is gone all the same, and the others are unharmed
            self._failure = _aborted(f"the reply could not be completed: {error!r}", HTTPStatus.INTERNAL_SERVER_ERROR)

    def _finish(self, reason: dict[str, Any] | None) -> None:
        if self.finished:
            return
        self._release()
        if self._decoder is not None:
            self._decoder.finish()
            self._text = self._decoder.text
        self._seconds = time.monotonic() - self._created
        self.finish_reason = self._failure or reason or self._own_reason()

    def _own_reason(self) -> dict[str, Any]:
        if (output := self.output) is None:
            return _aborted("it ended before it started", None)
        if self._decoder is not None and self._decoder.matched is not None:
            return {"type": "stop", "matched": self._decoder.matched}
        if output.finish is Finish.stop:
            return {"type": "stop", "matched": self.output_ids[-1]}
        if output.finish is Finish.length:
            return {"type": "length", "length": len(self.output_ids)}
        return _aborted(output.error, _ABORT_STATUSES[output.abort_cause])

    def _capture(self) -> dict[str, Any]:
        if self.output is None or (trace := self.output.trace) is None:
            return {}
        if not self.request.raw_capture:
            return capture.trace_field(trace)
        return capture.raw_fields(
            trace, self.request.options, self._info, self.prompt_tokens + len(self.output_ids) - 1
        )
