"""The bodies of OpenAI's routes, with the fields that vLLM and SGLang add."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SkipValidation, ValidationError

from fulmen._core import Error, gguf_metadata, is_gguf
from fulmen.server import answers
from fulmen.server.schema import (
    Count,
    GeneratingBody,
    Many,
    Model,
    ModelSampling,
    OneOrMany,
    PromptIds,
    Sampling,
    explained,
    only,
)
from fulmen.textfile import read_json_object

_Off = Annotated[Any, only(False)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Model):
    param = "stream_options"

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding for TLS, which a client never reads


class OpenAiBody(Sampling, GeneratingBody):
    model: Annotated[str, Field(description="Any name means the one model that is served.")] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    best_of: Count | None = None
    stream_options: StreamOptions | None = None
    return_meta_info: bool | None = None
    return_token_ids: bool | None = None
    return_prompt_token_ids: bool | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    # None of these can change the reply.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    return_cached_tokens_details: _Off = None
    return_spec_tokens_details: _Off = None
    functions: Annotated[Any, only([], remedy="use tools")] = None
    function_call: Annotated[Any, only("none", "auto", remedy="use tool_choice")] = None
    modalities: Annotated[Any, only(["text"])] = None
    suffix: Annotated[Any, only("")] = None
    stream_reasoning: bool | None = None  # it is always streamed

    @property
    def answer(self) -> answers.Answer | None:
        given = answers.of_format(self.response_format, "response_format")
        return answers.sole(given + answers.of_structured_outputs(self.structured_outputs) + answers.of_sampling(self))


class CompletionBody(OpenAiBody):
    # Taken only while they ask for nothing.
    tools: Many[dict[str, Any]] | None = None
    tool_choice: Annotated[Any, only("none", "auto")] = None
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool | None = None
    prompt: OneOrMany[str] | OneOrMany[PromptIds]
    echo: bool | None = None
    logprobs: Count | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class Message(BaseModel):
    role: Annotated[str, Field(min_length=1, examples=["system", "user", "assistant"])]
    content: str | list[TextPart | RefusalPart] | None = None


class Thinking(Model):
    param = "thinking"

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Annotated[Count, Field(description="Has no effect.")] | None = None
    display: Annotated[str, Field(description="Has no effect.")] | None = None

    @property
    def variables(self) -> dict[str, Any]:
        return {"thinking": self.type != "disabled"} | ({"thinking_mode": self.type} if self.type == "adaptive" else {})


class TemplateSwitches(Model):
    """The fields that go to the chat template under their own names."""

    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


Messages = SkipValidation[Annotated[list[Message], Field(min_length=1)]]  # `Conversation.read` checks them


class ChatFields(TemplateSwitches):
    """All but the messages that shapes a chat's prompt."""

    tools: Many[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking: bool | Thinking | None = None
    separate_reasoning: bool | None = None


class ChatBody(ChatFields, OpenAiBody):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    include_reasoning: bool | None = None
    prediction: Annotated[dict[str, Any], Field(description="Has no effect.")] | None = None
    verbosity: Annotated[Literal["low", "medium", "high"], Field(description="Has no effect.")] | None = None


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Those in a model's generation_config.json, or in its GGUF file."""
    if is_gguf(path := folder):
        config = gguf_metadata(path, "general.sampling.")
        config |= {"temperature": config.get("temp"), "repetition_penalty": config.get("penalty_repeat")}
    else:
        config = read_json_object(path) if (path := folder / "generation_config.json").exists() else {}
    try:
        defaults = ModelSampling.model_validate({name: config.get(name) for name in ModelSampling.model_fields})
    except ValidationError as error:
        raise Error(f"{str(path)!r}: {explained(error)}; repair it, or pass --sampling-defaults openai") from None
    if defaults.top_k == 0:  # transformers' way to say all
        defaults.top_k = None
    return defaults.given(ModelSampling)
