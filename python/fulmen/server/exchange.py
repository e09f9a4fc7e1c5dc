"""The life of one generating request: read, queue, answer or stream, and abort if the client goes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fulmen._core import Error
from fulmen.server.access import owner_of
from fulmen.server.budget import Share
from fulmen.server.call import Call, HasReplayError
from fulmen.server.errors import HttpError, fault_in, refusal
from fulmen.server.job import Job
from fulmen.server.service import Service
from fulmen.server.wire import Writer, json_pieces, read_body
from fulmen.settings import log

_MOST_BEHIND = 64  # tokens; a reader that lags more gets them in one event
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}


class GeneratingResponse(Response):
    """It reads the request itself, so that one `with` block spans that and the whole reply."""

    def __init__(self, service: Service, dialect: type[Call]) -> None:
        super().__init__()
        self._service = service
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, service = Request(scope, receive), self._service
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if self._dialect.needs_json_type and media_type != "application/json":
            raise HttpError("the header Content-Type must be application/json")
        service.check_serving()
        service.check_room(1, owner_of(scope))
        with Share(service.inputs, owner_of(scope)) as share:
            # In a list, so that nothing holds it once it is parsed.
            body = [await read_body(request, service.config, lambda size: service.hold_input(share, size))]
            with service.job(scope, share) as job:
                exchange = _Exchange(service, job, Writer(send, service.writing_turn), scope)
                await exchange.run(self._dialect, body, receive)


class _Exchange:
    _call: Call

    def __init__(self, service: Service, job: Job, writer: Writer, scope: Scope) -> None:
        self._service = service
        self._config = service.config
        self._job = job
        self._writer = writer
        self._scope = scope

    async def run(self, dialect: type[Call], body: list[bytes], receive: Receive) -> None:
        """Returns when the reply is sent, or the client has gone or stopped reading."""
        replying = asyncio.ensure_future(self._reply(dialect, body))
        listening = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
        try:
            while not (replying.done() or listening.done()):
                if (patience := self._config.client_timeout - self._writer.seconds_behind) <= 0:
                    log.warning("dropping a client that has fallen client_timeout behind in reading")
                    return
                await asyncio.wait((replying, listening), timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                replying.result()
        finally:
            replying.cancel()
            listening.cancel()
            body.clear()  # a lane keeps a cancelled call, and with it this list, until its turn

    async def _reply(self, dialect: type[Call], body: list[bytes]) -> None:
        service, job = self._service, self._job
        try:
            self._call = await self._parse(dialect, body)
        except HttpError:
            service.check_serving()  # the engine also refuses a good request, if its weights have changed
            raise
        body.clear()
        service.submit(job, self._call.generations)
        await (self._stream() if self._call.stream else self._answer())

    async def _parse(self, dialect: type[Call], body: list[bytes]) -> Call:
        service, job = self._service, self._job
        try:
            return await service.parse(len(body[0]), lambda: dialect(body[0], service, job, may_replay=False))
        except HasReplayError:
            pass  # the traceback would keep the parsed body meanwhile
        return await service.parse_replay(lambda: dialect(body[0], service, job, may_replay=True))

    async def _answer(self) -> None:
        while not self._job.finished:
            await self._wait(None)
        for fault in filter(None, map(fault_in, self._job.generations)):
            raise fault
        await self._writer.send_whole({"content-type": "application/json"}, json_pieces(self._call.whole()))

    async def _stream(self) -> None:
        # A name that is taken gets its status, unless the step before is so long that the stream has to begin.
        await self._wait(self._config.keep_alive_interval)
        await self._writer.begin(_STREAM_HEADERS)
        try:
            await self._send_events()
            ending = self._call.closing_events()
        except HttpError as error:
            ending = self._call.failure_events(error, self._scope)
        except Exception as error:
            log.exception("a stream failed")
            fault = HttpError(repr(error), status=HTTPStatus.INTERNAL_SERVER_ERROR)
            ending = self._call.failure_events(fault, self._scope)
        await self._writer.write(b"".join(self._framed(ending)) + self._call.last_line, last=True)

    def _framed(self, events: Iterable[Any]) -> Iterator[bytes]:
        for event in events:
            yield from self._call.frame(event).pieces()

    async def _wait(self, seconds: float | None) -> None:
        try:
            await self._job.wait(seconds)
        except Error as error:
            raise refusal(error, self._call.field_names) from None

    async def _send_events(self) -> None:
        generations = self._job.generations
        sent = dict.fromkeys(range(len(generations)), 0)  # tokens, of the replies that have not ended
        while True:
            for index in list(sent):
                generation, step = generations[index], generations[index].request.stream_interval
                finished, tokens = generation.finished, generation.streamed_tokens // step * step  # read in this order
                lags = tokens - sent[index] > _MOST_BEHIND
                for count in range(tokens if lags else sent[index] + step, tokens + 1, step):
                    await self._writer.write_pieces(self._framed(self._call.events(index, count)))
                sent[index] = tokens
                if finished:
                    await self._writer.write_pieces(self._framed(self._call.events(index, None)))
                    del sent[index]
            if not sent:
                return
            if time.monotonic() - self._writer.last_write >= self._config.keep_alive_interval:
                await self._writer.write(b": keep-alive\n\n")
            await self._wait(self._writer.last_write + self._config.keep_alive_interval - time.monotonic())
