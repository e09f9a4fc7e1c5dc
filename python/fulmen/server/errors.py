"""Refusals and faults, as HTTP sees them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fulmen._core import Error
from fulmen.generation import Generation

_LONGEST_MESSAGE = 1000  # a message may quote a value of any size
_ANTHROPIC_TYPES = {401: "authentication", 403: "permission", 404: "not_found", 503: "overloaded"}


class HttpError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
    ) -> None:
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.param = param and param[:_LONGEST_MESSAGE]
        self.status = status
        self.code = code or status.value

    def body(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        """SGLang's clients read the fields at the top or under "error", by route; OpenAI's read the latter."""
        if scope["path"].startswith("/v1/messages"):
            return {"type": "error", "error": {"type": self._anthropic_type, "message": str(self)}}
        kind = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        inner = fields | {"code": str(self.code)} if scope["path"].startswith("/v1/") else fields  # as OpenAI types it
        return {"object": "error", **fields, "error": inner}

    @property
    def _anthropic_type(self) -> str:
        if self.status is HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return "request_too_large"
        return _ANTHROPIC_TYPES.get(self.status, "api" if self.status >= 500 else "invalid_request") + "_error"


def unavailable(message: str) -> HttpError:
    return HttpError(message, status=HTTPStatus.SERVICE_UNAVAILABLE)


def refusal(error: Error, field_names: Mapping[str, str]) -> HttpError:
    """The engine's refusal in a route's terms. `field_names` maps the engine's names to the request's."""
    message = str(error)
    if re.match(r"(the|a) (prompt|text)\b", message):
        return HttpError(f"{field_names['prompt']}: {message}", field_names["prompt"])
    for word in re.finditer(r"\w+", message[:_LONGEST_MESSAGE]):
        if name := field_names.get(word[0]):
            return HttpError(message[: word.start()] + name + message[word.end() :], name)
    return HttpError(message)


def fault_in(generation: Generation) -> HttpError | None:
    """The error of a reply that was cut short, unless its client asked for that."""
    reason = generation.finish_reason or {}
    if not (status := reason.get("status_code")):
        return None
    return HttpError(
        reason["message"], "replay" if reason["message"].startswith("replay:") else None, HTTPStatus(status)
    )
