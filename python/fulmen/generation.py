"""One request in the C++ engine, seen as text and as the reply of SGLang's POST /generate."""

from __future__ import annotations

import base64
import time
import uuid
from collections.abc import Mapping
from typing import Any

from fulmen import _core
from fulmen._core import Error, Finish
from fulmen.text_stream import TextStream
from fulmen.tokenizer import Tokenizer

Reply = dict[str, Any]


def _take_flag(params: dict[str, Any], name: str, default: bool) -> bool:
    value = params.pop(name, None)
    if value is not None and not isinstance(value, bool):
        raise Error(f"{name} is {value!r}; it must be True or False")
    return default if value is None else value


def _entry(logprob: _core.TokenLogprob) -> list[Any]:
    return [logprob.logprob, logprob.token, None]


class Generation:
    """The caller holds the engine's lock for every method."""

    def __init__(
        self, core: _core.Engine, tokenizer: Tokenizer | None, options: dict[str, Any], sampling: Mapping[str, Any]
    ) -> None:
        params = dict(sampling)
        if (count := params.pop("n", None)) not in (None, 1):
            raise Error(f"n is {count!r}; only 1 is supported, so repeat the prompt in a batch")
        stop = params.pop("stop", None)
        self._trim_stop = not _take_flag(params, "no_stop_trim", False)
        skip_special = _take_flag(params, "skip_special_tokens", True)
        self._text: TextStream | None = None
        if tokenizer is not None:
            stop = () if stop is None else stop
            self._text = TextStream(tokenizer, stop=stop, skip_special_tokens=skip_special, trim_stop=self._trim_stop)
        elif stop:
            raise Error("stop strings need a tokenizer, and this model has no tokenizer.json; use stop_token_ids")
        self._core = core
        self._options = options
        self._started = time.monotonic()
        self._seconds = 0.0
        self._name = uuid.uuid4().hex
        self._output: _core.Output | None = None
        self._id = core.submit(options, params)
        self.prompt_tokens = len(options["input_ids"])
        self.computed_tokens = 0
        self.output_ids: list[int] = []

    @property
    def finished(self) -> bool:
        return self._output is not None

    def update(self) -> bool:
        """Takes in what the last step produced, and says whether the reply changed."""
        if self.finished:
            return False
        self.computed_tokens, fresh, ended = self._core.progress(self._id, len(self.output_ids))
        self.output_ids += fresh
        if ended:
            self.close()
        if self._text is not None:
            hide_stop_token = self._trim_stop and self._output is not None and self._output.finish is Finish.stop
            for token in fresh[:-1] if hide_stop_token else fresh:
                self._text.push(token)
            if ended or self._text.matched is not None:
                self._text.finish()
                self.close()
        return bool(fresh) or ended

    def close(self) -> _core.Output:
        """Frees the request's pages, stopping it if it still runs."""
        if self._output is None:
            self._output = self._core.release(self._id)
            self._seconds = time.monotonic() - self._started
        return self._output

    def reply(self) -> Reply:
        meta: dict[str, Any] = {
            "id": self._name,
            "finish_reason": self._finish_reason(),
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": len(self.output_ids),
            "cached_tokens": 0,
            "weight_version": "default",
        }
        if self._options["return_logprob"]:
            meta |= self._logprobs(self._output or self._core.output(self._id))
        if self._output is not None:
            meta["e2e_latency"] = self._seconds
            if self._options["return_indexer_topk"] and self._core.info.captures_indexer_topk:
                meta["indexer_topk"] = base64.b64encode(self._output.indexer_topk.data).decode("ascii")
                meta["indexer_topk_num_layers"] = self._core.info.selecting_layers
        return {"text": self._text.text if self._text else "", "output_ids": list(self.output_ids), "meta_info": meta}

    def _finish_reason(self) -> dict[str, Any] | None:
        if self._output is None:
            return None
        if self._text is not None and self._text.matched is not None:
            return {"type": "stop", "matched": self._text.matched}
        if self._output.finish is Finish.stop:
            return {"type": "stop", "matched": self.output_ids[-1]}
        if self._output.finish is Finish.length:
            return {"type": "length", "length": len(self.output_ids)}
        return {"type": "abort", "message": self._output.error, "status_code": 500, "err_type": "InternalServerError"}

    def _logprobs(self, output: _core.Output) -> dict[str, Any]:
        # As in SGLang, the prompt's list opens with the token at logprob_start_len, which has no log-probability.
        start = self._options["logprob_start_len"]
        opening = [] if start in (None, -1) else self._options["input_ids"][start : start + 1]
        inputs, outputs = output.input_logprobs, output.output_logprobs
        fields: dict[str, Any] = {
            "input_token_logprobs": [[None, int(token), None] for token in opening]
            + [_entry(p.chosen) for p in inputs],
            "output_token_logprobs": [_entry(p.chosen) for p in outputs],
        }
        if self._options["top_logprobs_num"]:
            fields["input_top_logprobs"] = [*(None for _ in opening), *([_entry(t) for t in p.top] for p in inputs)]
            fields["output_top_logprobs"] = [[_entry(t) for t in p.top] for p in outputs]
        return fields
