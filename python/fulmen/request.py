"""The arguments of `generate`, expanded into one request for each reply."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fulmen._core import Error
from fulmen.grammar.forms import take_grammar
from fulmen.grammar.lark import Grammar
from fulmen.trace import Trace

# Sampling parameters of SGLang's that fulmen lacks, with the values besides None that ask for nothing.
UNSUPPORTED_SAMPLING: dict[str, tuple[Any, ...]] = {
    "stop_regex": ("", []),
    "custom_params": ({},),
}
_SALTS = ("cache_salt", "extra_key")
_PER_PROMPT = ("return_logprob", "logprob_start_len", "top_logprobs_num", "replay", *_SALTS)


@dataclass(frozen=True)
class Request:
    """`options` go to the C++ engine as they are; `sampling` still holds the parameters that concern text."""

    options: dict[str, Any]
    sampling: Mapping[str, Any]
    rid: str = field(default_factory=lambda: uuid.uuid4().hex)
    given_rid: str | None = None  # in a batch, the name that `rid` was made from
    stream: bool = False
    stream_interval: int = 1  # tokens between a stream's events
    text_in_logprobs: bool = False
    raw_capture: bool = False
    with_prompt_ids: bool = False
    grammar: Grammar | None = None
    shown_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text


def take_flag(values: dict[str, Any], name: str, default: bool = False) -> bool:
    value = values.pop(name, None)
    if value is not None and not isinstance(value, bool):
        raise Error(f"{name} is {value!r:.80}; it must be True or False")
    return default if value is None else value


def expand(
    encode: Callable[[str], Any],
    arguments: Mapping[str, Any],
    check_count: Callable[[int], None] | None = None,
    tenant: Sequence[str | None] = (),
) -> tuple[list[Request], bool]:
    """Returns the requests, prompt-major, and whether their replies form a list. An argument of None is left out.

    `check_count` may refuse the number of requests before any prompt is tokenised. Requests share cached prefixes only
    with those of an equal `tenant`.
    """
    shared = {name: value for name, value in arguments.items() if value is not None}
    prompts, is_batch, is_text = _prompts(shared.pop("prompt", None), shared.pop("input_ids", None))
    if check_count is not None:
        check_count(len(prompts))
    samplings = _samplings(shared.pop("sampling_params", {}), len(prompts))
    counts = [_at_least_one("n", sampling.pop("n", None)) for sampling in samplings]
    if check_count is not None:
        check_count(sum(counts))
    manner: dict[str, Any] = {
        "stream": take_flag(shared, "stream"),
        "text_in_logprobs": take_flag(shared, "return_text_in_logprobs"),
        "with_prompt_ids": take_flag(shared, "return_prompt_token_ids"),
        "raw_capture": _is_raw(shared),
    }
    rids = _rids(shared.pop("rid", None), counts, is_batch)
    requests = []
    for prompt, options, sampling, names in zip(prompts, _options(shared, len(prompts)), samplings, rids, strict=True):
        manner["stream_interval"] = _at_least_one("stream_interval", sampling.pop("stream_interval", None))
        manner["grammar"] = take_grammar(sampling)
        options["cache_salt"] = _salt(tenant, {name: options.pop(name, None) for name in _SALTS})
        options["input_ids"] = encode(prompt) if is_text else prompt
        for sample, (rid, given_rid) in enumerate(names):
            requests.append(Request(options, _reseeded(sampling, sample), rid, given_rid, **manner))
    return requests, is_batch or len(requests) > 1


def _is_raw(shared: dict[str, Any]) -> bool:
    form = shared.pop("indexer_topk_format", "raw")
    if form not in ("raw", "trace"):
        raise Error(f"indexer_topk_format is {form!r:.80}; it must be 'raw' or 'trace'")
    if form == "trace" and not (shared.get("return_indexer_topk") or shared.get("return_routed_experts")):
        raise Error("indexer_topk_format has no effect unless return_indexer_topk is true; set that too")
    shared["compact_capture"] = True  # raw rows are decoded as the reply is read
    return bool(form == "raw")


def _salt(tenant: Sequence[str | None], salts: dict[str, Any]) -> str:
    """A hash of the list, so that no two different lists run together and none takes much memory."""
    for name, value in salts.items():
        if not isinstance(value, str | None):
            raise Error(f"{name} is {value!r:.80}; it must be a string")
    parts = [part or "" for part in (*tenant, *salts.values())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _is_nested(value: Any) -> bool:
    return is_sequence(value) and len(value) > 0 and is_sequence(value[0])


def _prompts(prompt: Any, input_ids: Any) -> tuple[list[Any], bool, bool]:
    if (prompt is None) == (input_ids is None):
        raise Error("give either prompt or input_ids, and not both")
    if prompt is None:
        return (list(input_ids), True, False) if _is_nested(input_ids) else ([input_ids], False, False)
    is_batch = isinstance(prompt, list | tuple)
    texts = list(prompt) if is_batch else [prompt]
    for text in texts:
        if not isinstance(text, str):
            raise Error(f"a prompt must be a string, not {type(text).__name__}; pass token ids as input_ids")
    return texts, is_batch, True


def _per_prompt(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise Error(f"{name} has {len(value)} entries; give one value, or a list of {count}: one for each prompt")
    return list(value)


def _samplings(given: Any, count: int) -> list[dict[str, Any]]:
    each = _per_prompt("sampling_params", given, count)
    if not all(isinstance(params, Mapping) for params in each):
        raise Error(f"sampling_params must be a dict, or a list of {count}: one for each prompt")
    for params in each:
        for name, value in params.items():
            if not (isinstance(name, str) and name.isidentifier()):
                raise Error(f"sampling_params has the key {name!a:.80}, which is not the name of a parameter")
            if name in UNSUPPORTED_SAMPLING and value not in (None, (), *UNSUPPORTED_SAMPLING[name]):
                raise Error(f"{name} is not supported; leave it out")
        if None not in (seeds := (params.get("seed"), params.get("sampling_seed"))) and seeds[0] != seeds[1]:
            raise Error("seed and sampling_seed are two names for one thing, and they differ; give only one")
    return [{name: value for name, value in params.items() if name not in UNSUPPORTED_SAMPLING} for params in each]


def _at_least_one(name: str, value: Any) -> int:
    if value is not None and (type(value) is not int or value < 1):
        raise Error(f"{name} is {value!r:.80}; it must be a whole number of at least 1")
    return value or 1


def _reseeded(sampling: dict[str, Any], sample: int) -> dict[str, Any]:
    """Hashed, since seed + sample would repeat the samples of the next seed. The first keeps the given one."""
    derived = {
        name: int.from_bytes(hashlib.sha256(f"{sampling[name]} {sample}".encode()).digest()[:8], "little") >> 1
        for name in ("seed", "sampling_seed")
        if sample > 0 and sampling.get(name) is not None
    }
    return sampling | derived


def _rids(given: Any, counts: list[int], is_batch: bool) -> list[list[tuple[str, str | None]]]:
    """For each prompt's samples: its name, and the given name that this was made from."""
    if given is None:
        return [[(uuid.uuid4().hex, None) for _ in range(count)] for count in counts]
    names = _per_prompt("rid", given, len(counts))
    if not all(isinstance(name, str) and 0 < len(name) <= 256 for name in names):
        raise Error("rid must be a string of 1 to 256 characters, or a list of them: one for each prompt")
    numbered = is_batch and isinstance(given, str)
    if not numbered and len(set(names)) < len(names):
        raise Error("rid holds the same name twice")
    stems = [f"{name}_{index}" if numbered else name for index, name in enumerate(names)]
    return [
        [(f"{stem}_{sample}" if count > 1 else stem, name) for sample in range(count)]
        for name, stem, count in zip(names, stems, counts, strict=True)
    ]


def _options(shared: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """The C++ engine's options for each prompt."""
    if isinstance(shared.get("replay"), list | tuple):
        shared["replay"] = [_opened(trace) for trace in shared["replay"]]
    elif "replay" in shared:
        shared["replay"] = _opened(shared["replay"])
    lists = [name for name in _PER_PROMPT if name in shared]
    if _is_nested(shared.get("token_ids_logprob")):
        lists.append("token_ids_logprob")
    columns = {name: _per_prompt(name, shared[name], count) for name in lists}
    each = [shared | {name: column[index] for name, column in columns.items()} for index in range(count)]
    if any(options.get("return_logprob") for options in each):  # then these are meant for those prompts
        for options in (options for options in each if not options.get("return_logprob")):
            for name in ("logprob_start_len", "top_logprobs_num", "token_ids_logprob"):
                options.pop(name, None)
    return each


def _opened(trace: Any) -> Any:
    if isinstance(trace, str | os.PathLike):
        trace = Trace.open(trace)
    return trace.core if isinstance(trace, Trace) else trace
