"""The routes. None of them calls the engine, so all answer during a step."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fulmen._core import __version__
from fulmen.server import replies, tokens_api
from fulmen.server.access import HEALTH_PATHS, owner_of
from fulmen.server.anthropic_api import MessagesCall, count_tokens
from fulmen.server.anthropic_bodies import CountBody
from fulmen.server.call import Call
from fulmen.server.errors import HttpError
from fulmen.server.exchange import GeneratingResponse
from fulmen.server.metrics import CONTENT_TYPE
from fulmen.server.openai_api import CompletionCall
from fulmen.server.openai_chat import ChatCall
from fulmen.server.responses_api import ResponsesCall
from fulmen.server.schema import Model, parse
from fulmen.server.service import Service
from fulmen.server.sglang_api import AbortBody, GenerateCall
from fulmen.server.weights_api import ContinueBody, PauseBody, UpdateBody, WeightRoutes
from fulmen.server.wire import error_response, json_response, read_body
from fulmen.settings import log

Endpoint = Callable[..., Awaitable[Response]]
_ABORT_BODY_BYTES = 2**16  # it takes no place in the queue, so its memory needs a bound of its own
_REFUSALS: dict[int | str, dict[str, Any]] = {status: {"model": replies.Refusal} for status in ("4XX", "5XX")}


class _App(FastAPI):
    """Routes read their own bodies, within limits and off the event loop, so FastAPI has to be told their models."""

    def __init__(self) -> None:
        # Without redirects, no header of a reply repeats anything that a client sent.
        super().__init__(title="fulmen", version=__version__, openapi_url=None, redirect_slashes=False)
        self._body_parts: dict[str, Any] = {}

    def serve(
        self, methods: str, paths: str, endpoint: Endpoint, body: type[Model] | None = None, **options: Any
    ) -> None:
        if body is not None:
            schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
            self._body_parts |= schema.pop("$defs", {})
            content = {"application/json": {"schema": schema}}
            options["openapi_extra"] = {"requestBody": {"required": True, "content": content}}
        options["responses"] = _REFUSALS | options.get("responses", {})
        for path in paths.split():
            for method in methods.split():
                self.add_api_route(path, endpoint, methods=[method], **options)
            if "GET" in methods:
                self.add_api_route(path, endpoint, methods=["HEAD"], include_in_schema=False)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"] |= self._body_parts
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{}, {"key": []}]}


def create_app(service: Service) -> FastAPI:
    app, routes = _App(), _Routes(service)

    def generating(methods: str, path: str, call: type[Call], summary: str, reply: Any) -> None:
        async def generate() -> Response:
            return GeneratingResponse(service, call)

        stream: dict[int, Any] = {200: {"content": {"text/event-stream": {}}}}
        app.serve(methods, path, generate, call.model, summary=summary, response_model=reply, responses=stream)

    def tokenizing(paths: str, body: type[Model], action: Callable[..., Any]) -> None:
        async def tokens(request: Request) -> Response:
            return await tokens_api.answer(request, service, body, action)

        app.serve("POST", paths, tokens, body)

    async def openapi() -> Response:
        return JSONResponse(app.openapi())

    chat, completion = replies.Completion[replies.ChatChoice], replies.Completion[replies.TextChoice]
    generating(
        "POST PUT", "/generate", GenerateCall, "SGLang's generation", replies.Generated | list[replies.Generated]
    )
    generating("POST", "/v1/completions", CompletionCall, "OpenAI's completions", completion)
    generating("POST", "/v1/chat/completions", ChatCall, "OpenAI's chat completions", chat)
    generating("POST", "/v1/responses", ResponsesCall, "OpenAI's responses", replies.Response)
    generating("POST", "/v1/messages", MessagesCall, "Anthropic's messages", replies.AnthropicMessage)
    tokenizing("/v1/messages/count_tokens", CountBody, count_tokens)
    tokenizing("/tokenize /v1/tokenize", tokens_api.TokenizeBody, tokens_api.tokenize)
    tokenizing("/detokenize /v1/detokenize", tokens_api.DetokenizeBody, tokens_api.detokenize)
    app.serve("GET", " ".join(HEALTH_PATHS), routes.health, response_class=Response)
    app.serve("GET", "/model_info /get_model_info", routes.model_info)
    app.serve("GET", "/server_info /get_server_info", routes.server_info)
    busy: dict[int, Any] = {400: {"content": {"text/plain": {}}}}
    app.serve("GET POST", "/flush_cache", routes.flush_cache, response_class=PlainTextResponse, responses=busy)
    app.serve("POST", "/abort_request", routes.abort_request, AbortBody, response_class=Response)
    weights = WeightRoutes(service)
    app.serve("POST", "/pause_generation", weights.pause, PauseBody)
    app.serve("POST", "/continue_generation", weights.resume, ContinueBody)
    app.serve("POST", "/update_weights_from_disk", weights.update_from_disk, UpdateBody)
    app.serve("GET", "/v1/models", routes.models, response_model=replies.ModelList)
    app.serve("GET", "/v1/models/{name:path}", routes.model, response_model=replies.ModelCard)
    app.serve("GET", "/metrics", routes.metrics, response_class=PlainTextResponse)
    app.serve("GET", "/openapi.json", openapi)
    for kind in (HttpError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"there is no route {request.method} {request.scope['path']}"
        response = error_response(HttpError(message, status=HTTPStatus(error.status_code)), request.scope)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        error = HttpError("the client disconnected before the end of the body")
    if not isinstance(error, HttpError):
        error = HttpError(f"the server failed: {error!r}", status=HTTPStatus.INTERNAL_SERVER_ERROR)
    log.info("%d for %a: %a", error.status, request.scope["path"][:200], str(error))
    return error_response(error, request.scope)


def _properties(value: object) -> dict[str, Any]:
    return {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, request: Request) -> Response:
        try:
            self._service.check_health()
        except HttpError as error:  # not logged, as probes repeat it
            return error_response(error, request.scope)
        return Response()

    async def metrics(self, request: Request) -> Response:
        return Response(self._service.worker.metrics.render(), media_type=CONTENT_TYPE)

    async def model_info(self, request: Request) -> Response:
        service = self._service
        info = {
            "model_path": service.model_path,
            "tokenizer_path": service.model_path,
            "served_model_name": service.config.served_model_name,
            "is_generation": True,
            "weight_version": service.worker.settings["weight_version"],
            "preferred_sampling_params": None,
            "chat_sampling_defaults": service.sampling_defaults,
            "has_image_understanding": False,
            "has_audio_understanding": False,
        }
        return json_response(info | _properties(service.worker.engine.info))

    async def server_info(self, request: Request) -> Response:
        service, worker = self._service, self._service.worker
        state = _properties(worker.metrics.stats) | {
            "waiting_requests": worker.metrics.waiting_requests,
            "last_gen_throughput": worker.metrics.throughput(),
        }
        info = {
            "model_path": service.model_path,
            "tokenizer_path": service.model_path,
            "enable_metrics": True,
            "max_total_num_tokens": worker.engine.info.max_total_tokens,
            "internal_states": [state | {"held_requests": service.held, "reply_bytes": worker.replies.used}],
            "version": __version__,
        }
        return json_response(worker.settings | dataclasses.asdict(service.config) | info)

    async def flush_cache(self, request: Request) -> Response:
        worker = self._service.worker
        if (worker.is_paused or not worker.busy) and await asyncio.wrap_future(worker.flush_cache()):
            return Response("Cache flushed.\n", media_type="text/plain")
        return Response("The cache was not flushed: requests are running or queued.\n", 400, media_type="text/plain")

    async def abort_request(self, request: Request) -> Response:
        config = dataclasses.replace(self._service.config, max_body_bytes=_ABORT_BODY_BYTES)
        body = parse(await read_body(request, config, lambda size: None), AbortBody, _ABORT_BODY_BYTES, 0)
        if not body.rid and not body.abort_all:
            raise HttpError("give a rid, or set abort_all", "rid")
        rid = None if body.abort_all else body.rid
        self._service.worker.abort(owner_of(request.scope), rid, body.abort_message or "Aborted")
        return Response()

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        if name != self._service.config.served_model_name:
            raise HttpError(f"the model {name!r} does not exist", "model", HTTPStatus.NOT_FOUND, "model_not_found")
        return json_response(self._model_card())

    def _model_card(self) -> dict[str, Any]:
        name = self._service.config.served_model_name
        return {
            "id": name,
            "object": "model",
            "created": self._service.created,
            "owned_by": "fulmen",
            "root": name,
            "parent": None,
            "max_model_len": self._service.worker.engine.token_limit,
        }
