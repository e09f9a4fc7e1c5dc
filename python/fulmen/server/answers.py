"""Structured output in OpenAI's, Anthropic's and vLLM's spellings. SGLang's are the engine's own."""

from typing import Any, NamedTuple

from fulmen.grammar.forms import FORMS, grammar_of, is_unset
from fulmen.grammar.lark import Grammar
from fulmen.server.errors import HttpError
from fulmen.server.items import member, unsupported
from fulmen.server.schema import Sampling

_ANY_OBJECT = {"type": "object"}


class Answer(NamedTuple):
    """What a field asks of the reply's content."""

    field: str
    form: str
    value: Any
    told: dict[str, Any] | None = None  # the schema, where an API has the model told of it

    @property
    def grammar(self) -> Grammar:
        return grammar_of(self.form, self.value, self.field)


def of_format(given: Any, field: str) -> list[Answer]:
    if given is None or (kind := member(given, "type", str, field)) == "text":
        return []
    if kind == "json_object":
        return [Answer(field, "json_schema", _ANY_OBJECT, {})]
    if kind == "structural_tag":
        return [Answer(field, kind, given)]
    if kind != "json_schema":
        raise unsupported(field, kind, "text, json_object, json_schema or structural_tag")
    schema = member(given.get(kind, given), "schema", dict, f"{field}.{kind}" if kind in given else field)
    return [Answer(field, kind, schema, schema)]


def of_structured_outputs(given: dict[str, Any] | None) -> list[Answer]:
    answers = []
    for key, value in (given or {}).items():
        field = f"structured_outputs.{key}"
        if value is None or value is False:
            continue
        if key not in ("json", "json_object", "regex", "choice", "grammar", "structural_tag"):
            raise HttpError(
                f"the field {key!r:.80} of structured_outputs is not supported; leave it out", "structured_outputs"
            )
        form = {"json": "json_schema", "json_object": "json_schema", "grammar": "ebnf"}.get(key, key)
        answers.append(Answer(field, form, _ANY_OBJECT if key == "json_object" else value))
    return answers


def of_sampling(body: Sampling) -> list[Answer]:
    return [Answer(form, form, value) for form in FORMS if not is_unset(value := getattr(body, form))]


def sole(answers: list[Answer]) -> Answer | None:
    if len(answers) > 1:
        fields = " and ".join(answer.field for answer in answers)
        raise HttpError(f"{fields} each constrain the reply; give only one of them", answers[0].field.split(".")[0])
    return answers[0] if answers else None
