"""What every chat API asks for, in one form, and how the reply to it is constrained and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fulmen._core import Error
from fulmen.chat.calls.format import CallFormat
from fulmen.chat.calls.schema import Schema
from fulmen.chat.parser import ReasoningFormat, Start, Syntax
from fulmen.chat.style import ChatStyle
from fulmen.chat.tools import ToolChoice, functions_of
from fulmen.grammar.lark import ANY_TEXT, Grammar, Rules, either, literal
from fulmen.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatRequest:
    """Messages and tools have the form of OpenAI's chat."""

    messages: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Mapping[str, Any]] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    answer: Grammar | None = None  # what the content must match
    answer_schema: Mapping[str, Any] | None = None  # for a prompt that tells the model; empty for any object
    separates_reasoning: bool = True


class Turn:
    """A checked request. Its `conversation` makes the prompt, and the end of that decides the rest."""

    def __init__(self, request: ChatRequest, style: ChatStyle) -> None:
        self._request, self._style = request, style
        choice, functions = request.choice, functions_of(request.tools)
        for name in choice.names or ():
            if name not in functions:
                raise Error(f"tool_choice names {name!r:.80}, which is not among the tools; add it, or name another")
        self._callable = {} if choice.mode == "none" else functions
        if choice.names is not None and self._callable:
            self._callable = {name: functions[name] for name in choice.names}
        if choice.mode == "required" and not self._callable:
            raise Error("tool_choice asks for a call, but there are no tools; give some, or leave it out")
        self._calls = style.required_call_format() if self._callable else None
        self._schemas = {
            name: Schema(function.get("parameters") or {"properties": {}}) for name, function in self._callable.items()
        }
        variables = dict(request.variables) | ({"tools": list(request.tools)} if self._callable else {})
        if request.answer_schema is not None and style.template.is_built_in:
            variables["response_schema"] = request.answer_schema
        self.conversation = style.read(request.messages, variables)

    def plan(self, prompt: str) -> tuple[Syntax, Grammar | None]:
        request, reasoning = self._request, self._style.reasoning_format
        start = Start.in_content if reasoning is None else self._start(reasoning, prompt)
        grammar = None
        if request.answer is not None or self._constrains_calls:
            thinks = self.conversation.thinking
            if start is Start.undecided and not (self._style.template_thinks if thinks is None else thinks):
                start = Start.in_content
            try:
                grammar = self._grammar(reasoning, start)
            except RecursionError:
                raise Error("tools has a schema that is nested too deeply; simplify it") from None
        has_answer = request.answer is not None and request.choice.mode != "required"
        return Syntax(reasoning, start, self._calls, self._schemas, has_answer, request.separates_reasoning), grammar

    def _start(self, reasoning: ReasoningFormat, prompt: str) -> Start:
        conversation = self.conversation
        begun = len(conversation.messages[-1]["content"]) if conversation.continues else 0
        tail = prompt.rstrip()[-begun - len(reasoning.closing) - 1 :]
        opened, closed = tail.rfind(reasoning.opening), tail.rfind(reasoning.closing)
        if opened > closed:
            return Start.in_reasoning
        return Start.in_content if closed >= 0 or begun else Start.undecided

    @property
    def _constrains_calls(self) -> bool:
        choice = self._request.choice
        is_limited = choice.mode == "required" or choice.is_single or choice.names is not None
        return any(is_limited or function.get("strict") for function in self._callable.values())

    def _grammar(self, reasoning: ReasoningFormat | None, start: Start) -> Grammar:
        answer = self._request.answer
        if answer is not None and self._calls is None and start is Start.in_content:
            return answer
        rules = Rules("tools" if answer is None else answer.field + " or tools" * (self._calls is not None))
        thought, not_first = "", []
        if reasoning is not None and start is not Start.in_content:
            thought, padding = rules.up_to(reasoning.closing), r"/\n{0,2}/" * reasoning.is_padded
            if start is Start.undecided:
                thought = f"(({literal(reasoning.opening)} {thought} | {literal(reasoning.closing)}) {padding})?"
                not_first.append(literal(reasoning.opening))
            else:
                thought += f" {padding}"
        options = [] if answer is None or self._request.choice.mode == "required" else [rules.rule(answer.nested)]
        if self._calls is not None:
            options += self._call_options(rules, self._calls, not_first)
        return rules.grammar(f"{thought} {either(options)}")

    def _call_options(self, rules: Rules, form: CallFormat, not_first: list[str]) -> list[str]:
        """`not_first` is what free text must not begin with, as the parser would take it for something else."""
        choice, answer = self._request.choice, self._request.answer
        calls = []
        for name, function in self._callable.items():
            is_strict = bool(function.get("strict"))
            schema = self._schemas[name] if is_strict or choice.mode == "required" else None
            calls.append(form.call_rule(rules, name, schema, is_strict=is_strict))
        block = form.block_rule(rules, calls, is_single=choice.is_single)
        opening = literal(form.lead * form.always_leads + form.trigger)
        if choice.mode == "required":
            return [block if form.may_omit_trigger else f"{opening} {block}"]
        if answer is not None:
            return [f"{opening} {block}"]
        bare = [block] * form.may_omit_trigger
        not_first = not_first + [r"/(\[\s*)?\{/"] * form.may_omit_trigger
        text = rules.lexeme(rf"{ANY_TEXT} & ~(/\s*/ {either(not_first)} {ANY_TEXT})") if not_first else ANY_TEXT
        return [text, f"{rules.up_to(form.trigger, text)} {block}", *bare]


def markup_tokens(syntax: Syntax, tokenizer: Tokenizer) -> frozenset[int]:
    """The control tokens that the parser must see, though a tokenizer may mark them as special."""
    texts = [] if syntax.reasoning is None else [syntax.reasoning.opening, syntax.reasoning.closing]
    if syntax.calls is not None:
        texts.append(syntax.calls.write([("f", {"a": 1})], "text"))
    markup = " ".join(texts)
    return frozenset(token for text, token in tokenizer.control_tokens.items() if text in markup)
