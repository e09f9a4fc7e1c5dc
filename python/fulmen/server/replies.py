"""What replies hold at least, for the OpenAPI document. They are written a piece at a time, not through these."""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from fulmen.server.schema import Count


class ErrorFields(BaseModel):
    message: str
    type: str
    param: str | None = None  # Anthropic's routes have neither
    code: int | str | None = None


class Refusal(BaseModel):
    error: ErrorFields


class FinishReason(BaseModel):
    type: Literal["stop", "length", "abort"]


class MetaInfo(BaseModel):
    id: str
    finish_reason: FinishReason
    prompt_tokens: Count
    completion_tokens: Count
    cached_tokens: Count
    num_retractions: Count


class Generated(BaseModel):
    text: str
    output_ids: list[Count]
    meta_info: MetaInfo


class Usage(BaseModel):
    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count


class Choice(BaseModel):
    index: Count
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: dict[str, Any] | None


class TextChoice(Choice):
    text: str


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None


class ChatChoice(Choice):
    message: AssistantMessage


Kind = TypeVar("Kind", bound=Choice)


class Completion(BaseModel, Generic[Kind]):
    id: str
    object: Literal["text_completion", "chat.completion"]
    created: Count
    model: str
    choices: list[Kind]
    usage: Usage


class Response(BaseModel):
    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]


class AnthropicMessage(BaseModel):
    id: str
    type: Literal["message"]
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: Count
    owned_by: str
    max_model_len: Count


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]
