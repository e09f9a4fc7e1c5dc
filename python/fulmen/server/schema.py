"""What the pydantic models of all routes share, and how a body becomes one of them."""

import base64
import difflib
import json
import reprlib
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import core_schema

from fulmen._core import JsonExtent
from fulmen.grammar.forms import FORMS
from fulmen.server.errors import HttpError
from fulmen.trace import Trace

# Every stop string is searched for after every token, on the thread that all requests share.
_MOST_STOPS = 128
_LONGEST_STOP = 1024
_MOST_DEPTH = 64
_MOST_VALUES = 500_000  # besides the numbers in lists; Python builds them in one go, and no other thread runs meanwhile
LEAST_LONGEST_LIST = 1 << 16  # a shorter list is parsed, so that the error can name its field
_QUICK_BYTES = 256 << 10

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
OneOrMany = Annotated[Item | Many[Item], Field(union_mode="left_to_right")]

Count = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Ids = Many[Annotated[int, Field(ge=0, lt=2**31)]]
PromptIds = Annotated[Ids, AfterValidator(lambda ids: np.array(ids, np.int32))]
_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
Stops = Annotated[Many[_Stop], Field(max_length=_MOST_STOPS)]


def only(*neutral: Any, remedy: str = "leave it out") -> GetPydanticSchema:
    """Marks the field of a feature that fulmen lacks. It may hold the values that ask for nothing."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if value is not None and not any(value == known and type(value) is type(known) for known in neutral):
            raise HttpError(f"the field {info.field_name!r} is not supported; {remedy}", info.field_name)
        return value

    return GetPydanticSchema(
        lambda source, handler: core_schema.with_info_after_validator_function(check, handler(source)),
        lambda *_: {"enum": [*neutral, None], "description": "Not supported."},
    )


class Model(BaseModel):
    """Null counts as absent, even for an unknown field. Any other unknown field is refused."""

    model_config = ConfigDict(strict=True, json_schema_extra={"additionalProperties": {"type": "null"}})
    param: ClassVar[str | None] = None  # the field that holds it

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: Any) -> Any:
        known = cls.model_fields
        for name, value in values.items() if isinstance(values, dict) else ():
            if value is not None and name not in known:
                nearest = difflib.get_close_matches(name[:80], known, n=1, cutoff=0.85)
                raise HttpError(
                    f"the field {name!r:.80}{f' of {cls.param}' if cls.param else ''} is not supported; "
                    + (f"did you mean {nearest[0]!r}?" if nearest else "leave it out"),
                    name if name.isidentifier() else cls.param or name,
                )
        return values

    def given(self, model: type[BaseModel]) -> dict[str, Any]:
        """Those of its fields that `model` declares, and that are not null."""
        return {name: value for name in model.model_fields if (value := getattr(self, name)) is not None}


class ModelSampling(Model):
    """The sampling parameters for which a model's generation_config.json may give defaults."""

    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=2)] | None = None


class Sampling(ModelSampling):
    """The sampling parameters that every route spells alike."""

    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]+$")], Annotated[float, Field(ge=-100, le=100)]] | None = (
        Field(None, fail_fast=True, json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}})
    )
    n: Annotated[int, Field(ge=1)] | None = None
    seed: Seed | None = None
    stop: _Stop | Stops | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    stream_interval: Annotated[int, Field(ge=1)] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Many[str] | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    stop_regex: Annotated[Any, only("", [])] = None
    custom_params: Annotated[Any, only({})] = None

    @property
    def sampling(self) -> dict[str, Any]:
        """Without the grammar, which a route with further spellings of it reads apart."""
        return {name: value for name, value in self.given(Sampling).items() if name not in FORMS}


class Delivery(Model):
    """The arguments of `Engine.generate` that every route spells alike."""

    stream: bool | None = None
    rid: OneOrMany[str] | None = None
    cache_salt: OneOrMany[str] | None = None
    extra_key: OneOrMany[str] | None = None


class Arguments(Delivery):
    """With those for capture and replay."""

    return_indexer_topk: bool | None = None
    indexer_topk_format: Literal["raw", "trace"] | None = None
    indexer_topk_start_len: Count | None = None
    indexer_topk_end_len: Count | None = None
    indexer_topk_layers: Ids | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: Count | None = None
    replay: OneOrMany[Annotated[str, Field(description="Base64 of a trace.")]] | None = None


class CallBody(Delivery):
    user: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    priority: Annotated[int, Field(description="Has no effect: requests start in order.")] | None = None


class GeneratingBody(Arguments, CallBody):
    return_hidden_states: Annotated[Any, only(False)] = None
    return_sampling_mask: Annotated[Any, only(False)] = None
    return_flat_raw_output_top_logprobs: Annotated[Any, only(False)] = None
    return_flat_raw_top_logprobs_b64: bool | None = None  # says only how the one before would be written


def read_trace(text: str) -> Trace:
    """Always decoded here, since the engine would take a string for a path."""
    try:
        return Trace.from_bytes(base64.b64decode(text, validate=True))
    except ValueError as error:
        raise HttpError(f"replay must be base64 of a trace: {error}", "replay") from None


Body = TypeVar("Body", bound=Model)


def parse(body: bytes, model: type[Body], longest_list: int, most_numbers: int) -> Body:
    try:
        if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
            body = body.decode(encoding).encode()
        _check_extent(body, longest_list, most_numbers)
        # A call for each number lets other threads run during many numbers, or long ones.
        hooks: dict[str, Any] = {}
        if len(body) > _QUICK_BYTES:
            hooks = {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text)}
        values = json.loads(body, parse_constant=_refuse_constant, **hooks)
    except ValueError as error:
        raise HttpError(f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise HttpError("the body must be a JSON object")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise explained(error) from None


def _check_extent(body: bytes, longest_list: int, most_numbers: int) -> None:
    extent = JsonExtent(body)
    if extent.depth > _MOST_DEPTH:
        raise HttpError(f"the JSON body is nested {extent.depth} levels deep, and the limit is {_MOST_DEPTH}")
    if extent.longest > longest_list:
        raise HttpError(
            f"the JSON body has a list or an object of {extent.longest} entries, but this model has no use for more "
            f"than {longest_list}; shorten the prompt"
        )
    if extent.numbers > max(most_numbers, longest_list):
        raise HttpError(
            f"the JSON body has {extent.numbers} numbers, more than a batch of max_batch_size prompts can hold; "
            "split the request"
        )
    if (values := extent.values - extent.numbers) > _MOST_VALUES:
        raise HttpError(
            f"the JSON body has {values} values besides token ids, and the limit is {_MOST_VALUES}; split the request"
        )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def explained(failure: ValidationError) -> HttpError:
    """The first field's fault. Each branch of a union reports one, and the branch that got furthest was meant."""
    errors = failure.errors(include_url=False)
    field = str(errors[0]["loc"][0])
    errors = [error for error in errors if error["loc"][0] == field]
    ranks = [(not error["type"].endswith("_type"), len(error["loc"])) for error in errors]
    best = [error for error, rank in zip(errors, ranks, strict=True) if rank == max(ranks)]
    inner = [part for part in best[0]["loc"][1:] if isinstance(part, str) and part.isidentifier() and part.islower()]
    name = inner[0] if inner and field in ("sampling_params", "stream_options") else field
    if best[0]["type"] == "missing":
        return HttpError(f"{name} is missing, and it is required", name)
    rules = dict.fromkeys(error["msg"].partition(" ")[2] for error in best if error["input"] is best[0]["input"])
    return HttpError(f"{name} holds {reprlib.repr(best[0]['input']):.80}, which {', or '.join(rules)}", name)
