"""Flags that several commands share."""

from __future__ import annotations

import argparse
from typing import Any

from fulmen._core import describe_settings


def integer(text: str) -> int:
    value = int(text)
    if abs(value) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} does not fit in a signed 64-bit integer")
    return value


def add_engine_settings(parser: argparse.ArgumentParser) -> None:
    """One flag for each setting that the engine declares. As in vLLM, the part after a dot keeps its underscores."""
    group = parser.add_argument_group("engine settings")
    for setting in describe_settings():
        head, dot, tail = setting.name.partition(".")
        flag = f"--{head.replace('_', '-')}{dot}{tail}"
        if setting.is_switch:
            group.add_argument(flag, dest=setting.name, action="store_const", const=True, help=setting.help)
        else:
            group.add_argument(flag, dest=setting.name, metavar="VALUE", help=setting.help)


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {setting.name: getattr(arguments, setting.name) for setting in describe_settings()}
    return {name: value for name, value in given.items() if value is not None}
