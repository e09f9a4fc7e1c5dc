"""/tokenize and /detokenize, with the fields of both vLLM and SGLang."""

from collections.abc import Callable
from typing import Any

from fastapi import Request, Response

from fulmen._core import Error
from fulmen.engine import Engine
from fulmen.server.access import owner_of
from fulmen.server.budget import Share
from fulmen.server.conversing import blaming, prompt_ids
from fulmen.server.errors import HttpError
from fulmen.server.openai_bodies import ChatFields, Messages
from fulmen.server.openai_chat import chat_request
from fulmen.server.schema import LEAST_LONGEST_LIST, Body, Ids, Model, OneOrMany, parse
from fulmen.server.service import Service
from fulmen.server.wire import json_response, read_body


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: OneOrMany[str] | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Model):
    model: str | None = None
    tokens: OneOrMany[Ids]
    skip_special_tokens: bool | None = None


async def answer(
    request: Request, service: Service, model: type[Body], action: Callable[[Engine, Body], Any]
) -> Response:
    """A route that needs only the tokenizer is held to the same limits as one that generates."""

    def work(data: bytes) -> Response:
        engine = service.worker.engine
        most = max(engine.token_limit, LEAST_LONGEST_LIST)
        try:
            return json_response(action(engine, parse(data, model, most, most)))
        except Error as error:
            raise HttpError(str(error)) from None

    service.check_serving()
    with Share(service.inputs, owner_of(request.scope)) as share:
        data = await read_body(request, service.config, lambda size: service.hold_input(share, size))
        with service.job(request.scope, share):
            return await service.parse(len(data), lambda: work(data))


def tokenize(engine: Engine, body: TokenizeBody) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise HttpError("give either prompt or messages, and not both", "prompt")
    if body.prompt is None:
        if body.add_special_tokens:
            raise HttpError("add_special_tokens is for a prompt; a chat template adds its own", "add_special_tokens")
        each = [prompt_ids(engine, chat_request(body, body.messages))]
    else:
        for name in body.given(ChatFields):
            raise HttpError(f"{name} has no effect on a prompt; leave it out, or give messages", name)
        texts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        with blaming("prompt"):
            if len(texts) > 1:
                engine.check_length("".join(texts))
            each = [engine.encode(text, add_special_tokens=body.add_special_tokens is not False) for text in texts]
    columns: dict[str, list[Any]] = {"tokens": each, "count": list(map(len, each))}
    if body.return_token_strs:
        columns["token_strs"] = [list(map(engine.tokenizer.spelling, ids)) for ids in each]
    fields = columns if isinstance(body.prompt, list) else {name: column[0] for name, column in columns.items()}
    return fields | {"max_model_len": engine.token_limit}


def detokenize(engine: Engine, body: DetokenizeBody) -> dict[str, Any]:
    """Unless the request says which, vLLM's `prompt` keeps special tokens and SGLang's `text` skips them."""
    tokens: list[Any] = body.tokens
    is_batch = bool(tokens) and isinstance(tokens[0], list)
    each = tokens if is_batch else [tokens]
    if (highest := max((max(ids) for ids in each if ids), default=0)) >= engine.info.vocab_size:
        raise HttpError(f"tokens holds {highest}, but this model's ids end at {engine.info.vocab_size - 1}", "tokens")
    fields = {}
    for name, usual in (("prompt", False), ("text", True)):
        skips = usual if body.skip_special_tokens is None else body.skip_special_tokens
        texts = [engine.tokenizer.decode(ids, skip_special_tokens=skips) for ids in each]
        fields[name] = texts if is_batch else texts[0]
    return fields
