"""Who may use the server: the holders of an API key or, if it has none, anyone but a stranger's web page."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fulmen._core import Error
from fulmen.server.config import ServerConfig
from fulmen.server.errors import HttpError
from fulmen.server.wire import error_response

HEALTH_PATHS = ("/health", "/health_generate", "/ready", "/ping")
_OWNER = "fulmen.owner"


def guarded(app: ASGIApp, config: ServerConfig, keys: Sequence[str]) -> ASGIApp:
    app = _RequireKey(app, keys) if keys else _RefuseWebPages(app, config)
    if not config.allowed_origins:
        return app
    # Outermost, since a browser sends its preflight without the key.
    return CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )


def owner_of(scope: Scope) -> str:
    """Stands for the request's key. Owners share no cached prefix, and cannot name each other's requests."""
    return str(scope.get(_OWNER, ""))


class _RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        if any(not key or key != key.strip() for key in keys):
            raise Error("an API key is empty, or begins or ends with white space")
        self._app = app
        # Digests have one length, so the time of a comparison does not give away the key's.
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = (
            bearer if scheme.lower() == b"bearer" else b"",
            headers.get(b"x-api-key", b""),
        )  # the second is Anthropic's
        digests = (hashlib.sha256(key.strip()).digest() for key in keys)
        if valid := [each for each in digests if sum(hmac.compare_digest(each, known) for known in self._digests)]:
            scope[_OWNER] = valid[0].hex()
        elif scope["path"] not in HEALTH_PATHS:
            message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            app = error_response(HttpError(message, status=HTTPStatus.UNAUTHORIZED), scope)
        await app(scope, receive, send)


class _RefuseWebPages:
    """A page can make the browser send to any address. It shows in Origin, or in Host if it has rebound its name."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._origins = config.allowed_origins
        self._hosts = {name.lower() for name in ("localhost", socket.gethostname(), config.host, *config.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (problem := self._objection(Headers(scope=scope), _is_loopback(scope["server"][0]))) is not None:
            app = error_response(HttpError(f"{problem}, or with --api-key", status=HTTPStatus.FORBIDDEN), scope)
        await app(scope, receive, send)

    def _objection(self, headers: Headers, on_loopback: bool) -> str | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        is_own_host = self._is_own(host)
        if on_loopback and not is_own_host:
            return f"the Host {host!r:.200} is not this server's; to allow it, start the server with --allowed-hosts"
        if "*" in self._origins:
            return None
        if origin is None:  # as for an image or a link
            is_allowed = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        else:
            is_allowed = origin in self._origins or (is_own_host and origin.partition("://")[2] == host)
        page = "another site's page" if origin is None else f"the Origin {origin!r:.200}"
        return (
            None
            if is_allowed
            else f"{page} may not use this server; to allow it, start the server with --allowed-origins"
        )

    def _is_own(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if "*" not in self._hosts and name not in self._hosts and not name.endswith(".localhost"):
                ipaddress.ip_address(name)  # only a name can be rebound
        except ValueError:
            return False
        return True


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
