"""Bodies in and out: JSON and server-sent events."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterator
from http import HTTPStatus
from itertools import zip_longest
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope, Send

from fulmen.lazy import PIECE_BYTES, LazyList, LazyText
from fulmen.server.config import ServerConfig
from fulmen.server.errors import HttpError

_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
_LEAST_RATE = 16 << 10  # bytes a second; a slower client could hold the memory that all share for days
_LAZY_MARK = uuid.uuid4().hex  # no client ever sees it, so no text holds it


def to_json(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """ASCII only: a lone surrogate cannot fail it, and no client takes U+2028 for the end of a line."""
    return json.dumps(value, separators=(",", ":"), check_circular=False, default=default).encode()


def json_pieces(value: Any) -> Iterator[bytes]:
    """The JSON of a value that may have lazy parts, which are made only as they are reached."""
    lazy_parts: list[LazyList | LazyText] = []

    def mark(part: LazyList | LazyText) -> str:
        lazy_parts.append(part)
        return _LAZY_MARK

    for text, part in zip_longest(to_json(value, mark).split(to_json(_LAZY_MARK)), lazy_parts):
        yield text
        if part is not None:
            opening, joint, closing = (b"[", b",", b"]") if isinstance(part, LazyList) else (b'"', b"", b'"')
            yield opening
            for index, piece in enumerate(part.pieces()):
                yield (joint if index else b"") + to_json(piece)[1:-1]
            yield closing


class Frame(NamedTuple):
    """A server-sent event."""

    data: Any
    name: str | None = None

    def pieces(self) -> Iterator[bytes]:
        yield b"data: " if self.name is None else f"event: {self.name}\ndata: ".encode()
        yield from json_pieces(self.data)
        yield b"\n\n"


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


def error_response(error: HttpError, scope: Scope) -> Response:
    body = to_json(error.body(scope))
    return Response(body, error.status.value, _ERROR_HEADERS.get(error.status), "application/json")


class _Lag:
    """How far a transfer has fallen behind the least rate. Only waiting counts, and speed earns no credit."""

    def __init__(self) -> None:
        self._before = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        return self._before + (0.0 if self._since is None else time.monotonic() - self._since)

    def start(self) -> None:
        self._since = time.monotonic()

    def stop(self, size: int) -> None:
        self._before, self._since = max(self.seconds - size / _LEAST_RATE, 0.0), None


async def read_body(request: Request, config: ServerConfig, count: Callable[[int], None]) -> bytes:
    """`count` hears the size so far, and may refuse it."""

    def check(size: int) -> None:
        if size > config.max_body_bytes:
            message = f"the body is larger than max_body_bytes, which is {config.max_body_bytes}"
            raise HttpError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    check(int(request.headers.get("content-length", 0)))
    body, lag = bytearray(), _Lag()
    while True:
        try:
            lag.start()
            message = await asyncio.wait_for(request.receive(), config.client_timeout - lag.seconds)
        except asyncio.TimeoutError:
            text = f"the body stalled or trickled for longer than client_timeout, which is {config.client_timeout} s"
            raise HttpError(text, status=HTTPStatus.REQUEST_TIMEOUT) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += (data := message.get("body", b""))
        lag.stop(len(data))
        check(len(body))
        count(len(body))
        if not message.get("more_body"):
            return bytes(body)


class Writer:
    """Sends a 200 reply in pieces, each of which waits until the client has taken the one before."""

    def __init__(self, send: Send, turn: asyncio.Lock) -> None:
        """Writers that share a `turn` make one large piece between them for each turn of the event loop."""
        self._send = send
        self._turn = turn
        self._lag = _Lag()
        self.last_write = time.monotonic()

    @property
    def seconds_behind(self) -> float:
        return self._lag.seconds

    async def begin(self, headers: dict[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})

    async def send_whole(self, headers: dict[str, str], pieces: Iterator[bytes]) -> None:
        """A body that is not too long to hold gets a Content-Length."""
        data, is_all = _gathered(pieces)
        await self.begin(headers | ({"content-length": str(len(data))} if is_all else {}))
        await self.write(data, last=is_all)
        if not is_all:
            await self.write_pieces(pieces)
            await self.write(b"", last=True)

    async def write_pieces(self, pieces: Iterator[bytes]) -> None:
        data, is_all = _gathered(pieces)
        await self.write(data)
        while not is_all:
            async with self._turn:
                data, is_all = _gathered(pieces)
                await asyncio.sleep(0)
            await self.write(data)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self.last_write = time.monotonic()
        self._lag.start()
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._lag.stop(len(data))
        if not last:  # `send` need not yield, and only the loop can tell that the client has gone
            await asyncio.sleep(0)


def _gathered(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """The next pieces, until they fill a write, and whether they were the last."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= PIECE_BYTES:
            return bytes(data), False
    return bytes(data), True
