"""Starting and stopping: the socket, the HTTP thread and the engine's loop."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

import uvicorn

from fulmen._core import Error, Ranks
from fulmen.engine import Engine
from fulmen.server.access import guarded
from fulmen.server.app import create_app
from fulmen.server.config import ServerConfig
from fulmen.server.connections import IDLE_SECONDS, Listener
from fulmen.server.metrics import Metrics
from fulmen.server.service import Service
from fulmen.server.worker import Worker
from fulmen.settings import log

_LAST_WORDS_SECONDS = 3  # for clients to read that they were cut off


class Server:
    """Takes its port at once. HTTP gets a thread, and the engine keeps the caller's, where Ctrl-C can stop a step."""

    def __init__(self, config: ServerConfig, model_path: str, api_keys: str | Sequence[str] | None = None) -> None:
        listener = Listener(config)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        name = (config.served_model_name or model_path).encode(errors="backslashreplace").decode()
        keys = [api_keys] if isinstance(api_keys, str) else api_keys or []
        named = dataclasses.replace(config, port=port, served_model_name=name)
        self._service = Service(named, model_path, listener, len(set(keys)))
        self._http = uvicorn.Server(
            uvicorn.Config(
                listener.watching(guarded(create_app(self._service), config, keys)),
                # The listener needs asyncio's own loop, which calls its `accept`, and each client's real address.
                loop="asyncio",
                proxy_headers=False,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",  # its warnings come once for each bad connection
                access_log=False,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
            )
        )
        self._thread = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)
        self._deadline = float("inf")
        self._ranks: Ranks | None = None

    def drain(self) -> None:
        """Refuses new requests, and ends `run` after the others; called again, at once. Safe in a signal handler."""
        self._deadline = time.monotonic() + (0 if self._service.stopping else self._service.config.drain_timeout)
        self._service.stopping = True
        if self._ranks is not None:
            self._ranks.hurry()  # the launcher may be stopping the job because a rank has died

    def run(self, load: Callable[[], Engine], on_ready: Callable[[], None]) -> None:
        """Until `load` returns, the routes answer 503."""
        service = self._service
        self._thread.start()
        try:
            worker = Worker(load(), Metrics(service.config.served_model_name))
            self._ranks = worker.engine.ranks
            service.open(worker)
            if service.sampling_defaults:
                log.info("chat samples by generation_config.json unless asked otherwise: %s", service.sampling_defaults)
            on_ready()
            self._serve(worker)
        finally:
            self._http.should_exit = True
            self._thread.join(2 * _LAST_WORDS_SECONDS)
            service.close()

    def _serve(self, worker: Worker) -> None:
        service = self._service
        reason = "the server is stopping"
        try:
            while not service.stopping:
                if not self._thread.is_alive():
                    raise Error("the HTTP thread has stopped; see the log")
                worker.work()
            worker.pause(None)  # no trainer can go on with it now
            log.info("stopping, with %d requests to finish", service.held)
            while service.held and time.monotonic() < self._deadline:
                worker.work()
            worker.engine.check_ranks()
        except Error as error:
            reason += f": {error}"
            raise
        finally:
            service.stopping = True
            # Repeated for requests that were still being read or tokenised.
            deadline = time.monotonic() + _LAST_WORDS_SECONDS
            while (service.held or worker.busy) and time.monotonic() < deadline:
                worker.fail_all(reason, HTTPStatus.SERVICE_UNAVAILABLE)
                time.sleep(0.01)
