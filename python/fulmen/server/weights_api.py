"""SGLang's routes by which a trainer pauses the server and replaces its weights."""

import asyncio
import dataclasses
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from fulmen._core import Error
from fulmen.hub import resolve_model
from fulmen.server.errors import HttpError
from fulmen.server.schema import Body, Model, only, parse
from fulmen.server.service import Service
from fulmen.server.wire import json_response, read_body
from fulmen.server.worker import PauseMode, WeightUpdate

_BODY_BYTES = 2**16


class PauseBody(Model):
    mode: PauseMode | None = None


class ContinueBody(Model):
    torch_empty_cache: Annotated[bool, Field(description="Has no effect.")] | None = None


class UpdateBody(ContinueBody):
    model_path: str
    weight_version: Annotated[str, Field(max_length=256)] | None = None
    abort_all_requests: bool | None = None
    keep_pause: bool | None = None
    flush_cache: (
        Annotated[bool, Field(description="Has no effect: the old weights' caches are always dropped.")] | None
    ) = None
    recapture_cuda_graph: (
        Annotated[bool, Field(description="Has no effect: graphs are always recorded again.")] | None
    ) = None
    load_format: Annotated[Any, only("auto", "safetensors", "gguf")] = None
    is_async: Annotated[Any, only(False)] = None
    token_step: Annotated[Any, only(0)] = None


class WeightRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def pause(self, request: Request) -> Response:
        body = await self._read(request, PauseBody)
        await asyncio.wrap_future(self._service.worker.pause(body.mode or "abort"))
        return json_response({"message": "Generation is paused.", "status": "ok"})

    async def resume(self, request: Request) -> Response:
        await self._read(request, ContinueBody)
        await asyncio.wrap_future(self._service.worker.pause(None))
        return json_response({"message": "Generation goes on.", "status": "ok"})

    async def update_from_disk(self, request: Request) -> Response:
        body = await self._read(request, UpdateBody)
        try:
            folder = await asyncio.to_thread(resolve_model, body.model_path)
            update = WeightUpdate(folder, body.weight_version, bool(body.abort_all_requests), bool(body.keep_pause))
            self._service.worker.update_weights(update)
            waiting = await asyncio.wrap_future(update.done)
        except Error as error:
            response = json_response(
                {"success": False, "message": f"{error}. The old weights still serve.", "num_paused_requests": 0}
            )
            response.status_code = HTTPStatus.BAD_REQUEST
            return response
        self._service.model_path = body.model_path
        return json_response({"success": True, "message": "The weights are updated.", "num_paused_requests": waiting})

    async def _read(self, request: Request, model: type[Body]) -> Body:
        self._service.check_serving()
        if not self._service.worker.settings["enable_weight_updates"]:
            message = f"the route {request.scope['path']} is off; start the server with --enable-weight-updates"
            raise HttpError(message, status=HTTPStatus.NOT_FOUND)
        config = dataclasses.replace(self._service.config, max_body_bytes=_BODY_BYTES)
        return parse(await read_body(request, config, lambda size: None) or b"{}", model, _BODY_BYTES, 0)
