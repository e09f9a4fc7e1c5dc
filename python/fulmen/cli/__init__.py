"""The `fulmen` command."""

from __future__ import annotations

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from fulmen._core import Error, __version__
from fulmen.cli.parser import Parser
from fulmen.cli.terminal import printable
from fulmen.settings import log

_COMMANDS = ("demo", "generate", "serve", "plan", "train-indexer", "compare", "trace", "bench", "check")


class _LogPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        lead = f"fulmen: {record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(lead + printable(self.format(record)), file=sys.stderr)


def _parser(words: Sequence[str]) -> Parser:
    parser = Parser(prog="fulmen", description="A fast, exact runtime for DeepSeek Sparse Attention.")
    parser.add_argument("--version", action="version", version=f"fulmen {__version__}")
    parser.set_defaults(error_status=1)  # `trace diff` needs 1 for "different"
    parser.set_defaults(log_level=logging.INFO)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    # Importing one command is quicker. A settings file may hold the flags of any, so it needs them all.
    one_is_enough = words and words[0] in _COMMANDS and not any(word.lower().startswith("--config") for word in words)
    for name in words[:1] if one_is_enough else _COMMANDS:
        module = import_module("fulmen.cli." + name.replace("-", "_"))
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can say what the locale cannot print
    printer, level = _LogPrinter(), log.level
    log.addHandler(printer)
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    finally:
        log.removeHandler(printer)
        log.setLevel(level)


def _run(words: Sequence[str]) -> int:
    error_status = 1
    try:
        arguments = _parser(words).parse_command(words)
        error_status = arguments.error_status
        log.setLevel(arguments.log_level)
        status = arguments.run(arguments)
        sys.stdout.flush()
    except (Error, MemoryError) as error:
        reason = printable(str(error)) if isinstance(error, Error) else "out of memory"
        print(f"fulmen: error: {reason}", file=sys.stderr)
        return error_status
    except KeyboardInterrupt:
        print("\nfulmen: interrupted", file=sys.stderr)
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"fulmen: error: {printable(str(error))}", file=sys.stderr)
        return error_status
    return status or 0
