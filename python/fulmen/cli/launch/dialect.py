"""Teaches a command's parser the flags of other engines, each as it is met. The command's own flags win."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from fulmen._core import Error
from fulmen.cli.arguments import flag_of
from fulmen.cli.launch import ENGINES
from fulmen.cli.launch.flags import Flag, complete, find, has_checked_keys, spellings
from fulmen.settings import log


@dataclass(frozen=True)
class Pasted:
    """A flag that the command itself lacks. A switch's value is true or false."""

    flag: Flag
    spelling: str
    value: str

    @property
    def asks_for_nothing(self) -> bool:
        return self.value.lower() in self.flag.neutral


class PastedAction(argparse.Action):
    def __init__(self, option_strings: Sequence[str], dest: str, flag: Flag) -> None:
        super().__init__(option_strings, dest, flag.nargs, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self.flag = flag

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        if self.nargs == 0 or values is None:
            values = "false" if self.flag.negated else "true"
        value = values if isinstance(values, str) else " ".join(values)
        namespace.pasted = [*namespace.pasted, Pasted(self.flag, self.option_strings[0], value)]


class Dialect:
    def __init__(self, parser: argparse.ArgumentParser, engines: Sequence[str]) -> None:
        self._parser = parser
        self.engines = engines
        if len(engines) == 1:  # a plan for that engine, whose methods of speculation are not ours
            for name in [name for name in parser._option_string_actions if name.startswith("--spec")]:
                del parser._option_string_actions[name]
        self._own = set(parser._option_string_actions)

    def names(self) -> list[str]:
        return [name for engine in self.engines for name in spellings(engine) if name.startswith("--")]

    def owners(self, spelling: str) -> list[str]:
        """The engines, other than this line's, that have the flag."""
        return [engine for engine in ENGINES if engine not in self.engines and find(engine, spelling)]

    def adopt(self, spelling: str) -> str:
        """The flag as the parser now knows it, or as it was typed if it is no engine's."""
        short, dot, keys = spelling.partition(".")
        if dot and not short.startswith("--") and (whole := self._find(short)):
            spelling = flag_of(f"{whole.name[2:]}.{keys}")
        flag = None if spelling in self._own else self._find(spelling)
        if flag is None:
            return spelling
        names = [f"--no-{name[2:]}" if flag.negated else name for name in flag.names if name.startswith("--")]
        if own := [name for name in names if name in self._own]:
            return own[0]
        name = spelling if spelling in self.names() else names[0]
        if name not in self._parser._option_string_actions:
            self._parser.add_argument(name, action=PastedAction, flag=flag)
        return name

    def _find(self, spelling: str) -> Flag | None:
        found = next(filter(None, (find(engine, spelling) for engine in self.engines)), None)
        if found is None and len(self.engines) == 1 and spelling.startswith("--"):
            return complete(self.engines[0], spelling)
        return found

    def spread(self, words: Sequence[str]) -> Iterator[str]:
        """vLLM takes several keys or names after one flag. Only after the model can none of them be the model."""
        flag, count = "", 0
        for word in words:
            flag, count = (word, 0) if word.startswith("-") else (flag, count + 1)
            if count < 2 or flag not in self._own or words[0].startswith("-"):
                yield word
            elif flag == "--served-model-name":
                log.warning("replies name the model by its first name, not %r; a request may give any", word)
            else:
                yield from [flag, word] if flag == "--api-key" else [word]

    def finish(self, arguments: argparse.Namespace, refuse: Callable[[str, str], NoReturn]) -> None:
        """Leaves one item in `arguments.pasted` for each flag or key of a JSON object: the last that was given."""
        items: list[Pasted] = []
        for source in (arguments.file_settings, arguments.settings):
            source[:] = [(name, self._own_part(name, value, items)) for name, value in source]
        for item in arguments.pasted:
            items += self._keys_of(item, refuse) if has_checked_keys(item.flag.name) else [item]
        latest = {item.flag.name: item for item in items}
        if overrides := [latest.pop(name) for name in list(latest) if name.startswith("--hf-overrides.")]:
            arguments.settings = [*arguments.settings, ("hf_overrides", _nested(overrides))]
        arguments.pasted = list(latest.values())

    def _own_part(self, name: str, value: Any, others: list[Pasted]) -> Any:
        """A setting, less any keys of a JSON object that only vLLM has. C++ reports what is malformed."""
        if flag_of(name) == "--quantization" and (flag := self._find("--quantization")) and self._is_theirs(value):
            others.append(Pasted(flag, "--quantization", _text(value)))
            return "auto"
        if flag_of(name) not in ("--attention-config", "--speculative-config") or not (members := _members(value)):
            return value
        count = len(others)
        for key in list(members):
            spelling = flag_of(f"{name}.{key}")
            if spelling not in self._own and (flag := self._find(spelling)):
                others.append(Pasted(flag, spelling, _text(members.pop(key))))
        return value if len(others) == count else json.dumps(members)

    def _is_theirs(self, quantization: Any) -> bool:
        """The engines name a checkpoint's method with the flag by which we ask for one."""
        return len(self.engines) == 1 or str(quantization).lower() not in ("auto", "int4", "int8")

    def _keys_of(self, item: Pasted, refuse: Callable[[str, str], NoReturn]) -> Iterator[Pasted]:
        if (members := _members(item.value)) is None:
            raise Error(f"{item.flag.name} is {item.value!r}; it must be a JSON object, in quotes for the shell")
        for key, value in members.items():
            spelling = flag_of(f"{item.flag.name[2:]}.{key}")
            flag = self._find(spelling) or refuse(f"key {key!r} in {item.flag.name}", spelling)
            if value is not None:
                yield Pasted(flag, spelling, _text(value))


def _json(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return text


def _members(text: Any) -> dict[str, Any] | None:
    return value if isinstance(value := _json(text), dict) else None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _nested(items: Sequence[Pasted]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for item in items:
        _, *path, last = item.flag.name.split(".")
        inner = root
        for key in path:
            if not isinstance(inner.get(key), dict):
                inner[key] = {}
            inner = inner[key]
        inner[last] = _json(item.value)
    return root
