"""Flags that several commands share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Collection, Sequence
from typing import Any

from fulmen import _core
from fulmen.settings import Settings, apply_source, log, spelling


def integer(text: str) -> int:
    value = int(text)
    if abs(value) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} does not fit in a signed 64-bit integer")
    return value


def flag_of(name: str) -> str:
    """As in vLLM, the part after a dot keeps its underscores."""
    head, dot, tail = name.lower().partition(".")
    return f"--{head.replace('_', '-')}{dot}{tail.replace('-', '_')}"


class SettingAction(argparse.Action):
    """Collects settings in order, as text. C++ parses them. A name stays as typed, as it can decide the units."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        name = spelling(option[2:]) if option else self.dest
        namespace.settings = [*namespace.settings, (name, values if isinstance(values, str) else self.const)]


def add_settings(
    parser: argparse.ArgumentParser, title: str, settings: Sequence[_core.SettingInfo], only: Collection[str] = ()
) -> None:
    """One flag for each setting, or for those whose name or group is in `only`."""
    group = parser.add_argument_group(title)
    parser.set_defaults(settings=[], file_settings=[])
    if any(setting.name.startswith("attention_config.") for setting in settings):
        group.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line overrides it")
        group.add_argument(
            "--attention-config", "-ac", action=SettingAction, metavar="JSON", help="the next two, as a JSON object"
        )
    if not only and any(setting.name.startswith("speculative_config.") for setting in settings):
        group.add_argument(
            "--speculative-config", action=SettingAction, metavar="JSON", help="its keys, as a JSON object"
        )
    for setting in settings:
        if not only or setting.name.partition(".")[0] in only:
            group.add_argument(
                *map(flag_of, (setting.name, *setting.aliases)),
                action=SettingAction,
                dest=setting.name,
                default=argparse.SUPPRESS,
                nargs=0 if setting.is_switch else None,
                const="true",
                metavar="VALUE",
                help=setting.help,
            )
            for name in setting.opposites:
                group.add_argument(
                    flag_of(name),
                    action=SettingAction,
                    dest=name,
                    default=argparse.SUPPRESS,
                    nargs=0,
                    const="true",
                    help=argparse.SUPPRESS if name.startswith("no_") else f"the opposite of {flag_of(setting.name)}",
                )


def add_engine_settings(parser: argparse.ArgumentParser, only: Collection[str] = (), *, pipeline: bool = False) -> None:
    """`pipeline` is for a command that can run on several ranks, or plan for them."""
    settings = [
        setting for setting in _core.describe_settings() if pipeline or setting.name != "pipeline_parallel_size"
    ]
    add_settings(parser, "engine settings", settings, only)


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", metavar="NAME", help="a branch, tag or commit of a Hub model (default: main)")


def add_model(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("model_word", nargs="?", metavar="MODEL", help=description)
    parser.add_argument("--model", "--model-path", help="the same, as a flag")
    add_revision(parser)


def chosen_model(arguments: argparse.Namespace) -> str:
    """As any flag does, the word overrides a settings file."""
    model: str | None = arguments.model if arguments.model_word is None else arguments.model_word
    if model is None:
        raise _core.Error("name one model, as the first argument or as --model")
    if arguments.model_word is not None and "model" in arguments.flags_given:
        raise _core.Error(f"there are two models, {model!r} and --model {arguments.model!r}; name one model")
    return model


def apply_arguments(settings: Settings, arguments: argparse.Namespace) -> Settings:
    apply_source(settings, arguments.file_settings)
    apply_source(settings, arguments.settings)
    return settings


def indexer_dtype(settings: _core.EngineSettings) -> str:
    """The dtype that was asked for, or auto, for a command that makes no engine from these settings."""
    if deprecation := settings.deprecation():
        log.warning("%s", deprecation)
    return settings.attention_config.resolve_indexer_kv_dtype("auto")


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The revision, and the settings that differ from their defaults, as keywords of Engine."""
    defaults = json.loads(_core.EngineSettings().to_json())
    given = json.loads(apply_arguments(_core.EngineSettings(), arguments).to_json())
    chosen = {name: value for name, value in given.items() if value != defaults[name]}
    return chosen if arguments.revision is None else chosen | {"revision": arguments.revision}
