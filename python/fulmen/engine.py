"""The C++ engine, adapted to text and to Python's containers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fulmen import _core
from fulmen._core import Error
from fulmen.chat import ChatTemplate
from fulmen.chat.conversation import TOO_DEEP, Conversation
from fulmen.chat.guard import Guard, Prompt
from fulmen.chat.style import ChatSettings, ChatStyle
from fulmen.companions import check_same_tokenizer, locate_companions
from fulmen.generation import Reply
from fulmen.hub import resolve_model
from fulmen.load_progress import quantising_bar
from fulmen.named_tensors import NamedTensors, as_bytes
from fulmen.request import Request, expand
from fulmen.settings import read_settings
from fulmen.stepper import PrefillCallback, Stepper
from fulmen.tokenizer import Tokenizer, has_tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from fulmen.trace import Trace

    Replay = Trace | str | os.PathLike[str] | None

_LEAST_PREFIX = 65_536
_CHAT_CHARACTERS = 32  # for each token of the context; text has about four
_LEAST_CHAT_CHARACTERS = 1 << 20
_CUT_MARGIN = 256  # cutting a word can add tokens

Sampling = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class ForwardPass:
    """One row for each input token. The choices are None unless the engine captures them."""

    logits: NDArray[np.float32]
    indexer_topk: NDArray[np.int32] | None
    routed_experts: NDArray[np.int32] | None


class Engine:
    """Runs the model in a folder or under a Hub name. docs/settings.md lists the settings.

    Python threads may share an engine: their calls take turns.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        dtype: str | None = None,
        *,
        revision: str | None = None,
        ranks: _core.Ranks | None = None,
        **settings: Any,
    ) -> None:
        resolved, revision = read_settings(_core.EngineSettings(), {"dtype": dtype, "revision": revision, **settings})
        if ranks is None and resolved.pipeline_parallel_size > 1:
            ranks = _core.Ranks(resolved.pipeline_parallel_size)
            weakref.finalize(self, ranks.close)
        self.ranks = ranks
        try:
            self._chat_settings = ChatSettings.read(resolved)
            draft = locate_companions(resolved, model_path, resolve_model)
            self.folder = resolve_model(
                model_path, revision=revision, check_config=lambda path: _core.check_model_config(path, resolved)
            )
            if draft is not None:
                check_same_tokenizer(self.folder, draft)
        except Error as error:
            if ranks is not None:
                ranks.close(str(error))
            raise
        with quantising_bar(resolved.quantization) as on_quantise:
            self._core = _core.Engine(self.folder, resolved, os.fspath(model_path), ranks, on_quantise)
        self._stepper = Stepper(self._core)
        self.info = self._core.info
        self.plan = self._core.plan

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    @cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """A model without one works on token ids."""
        return self.tokenizer if has_tokenizer(self.folder) else None

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.folder, self._chat_settings.template)

    @cached_property
    def chat_style(self) -> ChatStyle:
        return ChatStyle(self.chat_template, self.info.model_type, self._chat_settings)

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self.tokenizer)

    @property
    def stats(self) -> _core.EngineStats:
        with self._stepper.lock:
            return self._core.stats

    @property
    def allocations(self) -> dict[str, int]:
        """The bytes that the engine has mapped, under the names of the plan's items."""
        with self._stepper.lock:
            return self._core.allocations

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, with each "auto" resolved."""
        with self._stepper.lock:
            return self._core.settings

    @property
    def token_limit(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return min(self.info.context_length, self.info.max_total_tokens)

    @property
    def stepper(self) -> Stepper:
        """For a caller that drives the steps itself, as the server does."""
        return self._stepper

    @property
    def rank(self) -> int:
        """In a pipeline, rank 0 takes the requests and the others `follow`. See docs/engine.md."""
        return 0 if self.ranks is None else self.ranks.rank

    def follow(self) -> None:
        """Runs this rank's layers until rank 0 closes its engine. Raises if the job fails."""
        self._core.follow()

    def close(self) -> None:
        """Ends a pipeline on all of its ranks, as the program's end does. It does nothing to a single process."""
        if self.ranks is not None:
            self.ranks.close()

    def check_ranks(self) -> None:
        """Raises once a rank of the pipeline has stopped or died."""
        if self.ranks is not None:
            self.ranks.check()

    def check_weights(self) -> None:
        """Raises, with the file's name, once the weights have been changed on disk. Every step checks this too."""
        self._core.check_weights()

    def flush_cache(self) -> bool:
        """Empties the prefix cache in memory. Returns False, and does nothing, while requests are queued or running."""
        with self._stepper.lock:
            return self._core.flush_cache()

    def update_weights(self, weights: str | os.PathLike[str] | NamedTensors, weight_version: str | None = None) -> None:
        """Replaces all weights by those of a folder or Hub name, or some by named tensors, such as a `state_dict()`.

        If it raises, the old ones still serve. Otherwise replies that have begun end with an abort.
        """
        if not isinstance(weight_version, str | None):
            raise Error(f"weight_version is {weight_version!r:.80}; it must be a string")
        version = weight_version and weight_version.encode(errors="backslashreplace").decode()
        if isinstance(weights, str | os.PathLike):
            self._stepper.between_steps(partial(self._core.update_weights, resolve_model(weights), version))
        else:
            self._stepper.between_steps(partial(self._core.update_tensors, as_bytes(weights), version))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenises a prompt. One far past the context is refused from its beginning alone."""
        self.check_length(text)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def check_length(self, text: str) -> None:
        """Tokenising takes some 200 bytes a character, so a long text is first tried in growing prefixes."""
        limit = self.token_limit
        size = max(limit, _LEAST_PREFIX)
        while 2 * size < len(text):
            if (count := len(self.tokenizer.encode(text[:size]))) > limit + _CUT_MARGIN:
                raise Error(
                    f"the prompt has {len(text):,} characters, and its first {size:,} are already {count:,} tokens; "
                    f"context_length and max_total_tokens allow {limit}, so shorten the prompt"
                )
            size *= 2

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The `input_ids` that ask for the assistant's next message. A message's text never becomes control tokens."""
        return self.chat_prompt(messages, variables).ids

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], *, offsets: bool = False
    ) -> Prompt:
        """The same ids, with their text."""
        return self.prompt_of(self.chat_style.read(messages, variables), offsets=offsets)

    def prompt_of(self, conversation: Conversation, *, offsets: bool = False) -> Prompt:
        most = max(_CHAT_CHARACTERS * self.token_limit, _LEAST_CHAT_CHARACTERS)
        try:
            return self._guard.encode(conversation, self.chat_style.write, most, self.check_length, offsets=offsets)
        except RecursionError:
            raise Error(TOO_DEEP) from None

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Sampling = None,
        input_ids: Any = None,
        return_logprob: bool | Sequence[bool] = False,
        return_indexer_topk: bool = False,
        *,
        logprob_start_len: int | Sequence[int] = -1,
        top_logprobs_num: int | Sequence[int] = 0,
        token_ids_logprob: Sequence[int] | Sequence[Sequence[int]] | None = None,
        return_text_in_logprobs: bool = False,
        indexer_topk_format: str = "raw",
        indexer_topk_start_len: int = 0,
        indexer_topk_end_len: int | None = None,
        indexer_topk_layers: Sequence[int] | None = None,
        return_routed_experts: bool = False,
        routed_experts_start_len: int | None = None,
        replay: Replay | Sequence[Replay] = None,
        rid: str | Sequence[str] | None = None,
        cache_salt: str | Sequence[str] | None = None,
        extra_key: str | Sequence[str] | None = None,
        return_prompt_token_ids: bool = False,
        stream: bool = False,
        on_prefill: PrefillCallback | None = None,
    ) -> Any:
        """Returns the reply of POST /generate as a dict, or a list of them for a batch or for `n` above 1.

        With `stream` it returns an iterator of cumulative replies, which in a batch carry their `index`.
        `on_prefill(done, total)` counts the prompts' tokens.
        """
        arguments = {
            "prompt": prompt,
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "token_ids_logprob": token_ids_logprob,
            "return_text_in_logprobs": return_text_in_logprobs,
            "return_indexer_topk": return_indexer_topk,
            "indexer_topk_format": indexer_topk_format,
            "indexer_topk_start_len": indexer_topk_start_len,
            "indexer_topk_end_len": indexer_topk_end_len,
            "indexer_topk_layers": indexer_topk_layers,
            "return_routed_experts": return_routed_experts,
            "routed_experts_start_len": routed_experts_start_len,
            "replay": replay,
            "rid": rid,
            "cache_salt": cache_salt,
            "extra_key": extra_key,
            "return_prompt_token_ids": return_prompt_token_ids,
            "stream": stream,
        }
        requests, is_batch = expand(self.encode, arguments)
        if stream:
            partials = self._stream(requests, is_batch, on_prefill)
            next(partials)
            return partials
        with self._stepper.submitted(requests, self.optional_tokenizer) as generations:
            for _ in self._stepper.run(generations, on_prefill):
                pass
            replies = [generation.reply() for generation in generations]
        return replies if is_batch else replies[0]

    def forward(self, input_ids: Any, *, indexer_topk: Any = None, routed_experts: Any = None) -> ForwardPass:
        """Runs the tokens and returns every row's logits and choices. Given choices replace the model's own."""
        info = self.info
        rows = len(input_ids)
        shapes = {
            "indexer_topk": (rows, info.selecting_layers, info.index_groups * info.index_topk),
            "routed_experts": (rows, info.layers if info.expert_layers else 0, info.experts_per_token),
        }
        options = {
            "input_ids": input_ids,
            "return_logits": True,
            "return_indexer_topk": info.captures_indexer_topk,
            "return_routed_experts": info.captures_routed_experts,
        }
        for name, forced in (("indexer_topk", indexer_topk), ("routed_experts", routed_experts)):
            if forced is not None:
                if tuple(getattr(forced, "shape", ())) != shapes[name]:
                    raise Error(f"{name} must be an array of shape {shapes[name]}")
                options[name] = forced.reshape(-1)
        # With one new token, which never runs, every input token has its row.
        request = Request(options, {"max_new_tokens": 1, "temperature": 0})
        with self._stepper.submitted([request], None) as (generation,):
            for _ in self._stepper.run([generation], None):
                pass
        output, reason = generation.output, generation.finish_reason or {}
        if output is None or reason["type"] == "abort":
            raise Error(reason["message"])
        return ForwardPass(
            output.logits.reshape(rows, info.vocab_size),
            output.indexer_topk.reshape(shapes["indexer_topk"]) if info.captures_indexer_topk else None,
            output.routed_experts.reshape(shapes["routed_experts"]) if info.captures_routed_experts else None,
        )

    def _stream(self, requests: list[Request], is_batch: bool, on_prefill: PrefillCallback | None) -> Iterator[Reply]:
        with self._stepper.submitted(requests, self.optional_tokenizer) as generations:
            yield {}  # taken by generate(), so that a bad request fails at the call
            ended = set()  # another thread's step may end a reply before its last change is reported here
            sent = [0] * len(generations)
            for index in self._stepper.run(generations, on_prefill):
                generation = generations[index]
                is_due = generation.streamed_tokens >= sent[index] + generation.request.stream_interval
                if index not in ended and (is_due or generation.finished):
                    reply = generation.reply()
                    sent[index] = len(reply["output_ids"])
                    if reply["meta_info"]["finish_reason"] is not None:
                        ended.add(index)
                    yield reply | {"index": index} if is_batch else reply
