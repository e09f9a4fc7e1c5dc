"""Processes that run a stranger's Jinja template or compile their grammar, as neither library bounds all its work."""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from fulmen._core import Error

MAX_SECONDS = 5.0
MAX_GRAMMAR_SECONDS = 1.0

_LARGE_BYTES = 256 << 10
_PROGRAM = Path(__file__).with_name("sandbox_process.py")
_GRAMMAR_PROGRAM = Path(__file__).with_name("grammar") / "trial_process.py"
_LAUNCH = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not a string, a number, a list or a dict")


class _Sandbox:
    """A process that serves all requests. It starts when it is first needed, and again after it has died."""

    def __init__(self, program: Path = _PROGRAM) -> None:
        self._program = program
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: list[subprocess.Popen[bytes] | None] = []
        os.register_at_fork(after_in_child=self._disown)
        atexit.register(self._stop)

    def answer(self, request: bytes) -> dict[str, str] | int | None:
        """The exit status instead, if the process dies of it."""
        with self._lock:
            try:
                line = self._ask(request)
            except BaseException:
                self._stop()  # or its answer would be taken for the next one's
                raise
            if not line.endswith(b"\n"):
                return self._stop()
        return dict(json.loads(line))

    def _ask(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = self._start()
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(request + b"\n")
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def _start(self) -> "subprocess.Popen[bytes]":
        # The working folder stays off its path, as that may be the checkpoint.
        command = [sys.executable, "-I", "-S", "-c", _LAUNCH, str(self._program), *filter(None, map(str, sys.path))]
        try:  # in a session of its own, so that Ctrl-C reaches only the caller
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            raise Error(f"cannot start {sys.executable!r} to run {self._program.name}: {error}") from None

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(OSError), process:
            process.kill()
        return process.wait()

    def _disown(self) -> None:
        self._inherited.append(self._process)  # closing it could flush half a request into the parent's pipe
        self._lock, self._process = threading.Lock(), None


_for_usual, _for_large = _Sandbox(), _Sandbox()  # so that a large conversation holds up no other
_for_grammars = _Sandbox(_GRAMMAR_PROGRAM)


def render(source: str, context: Mapping[str, Any], subject: str) -> str:
    """`subject` names the template in errors."""
    try:
        request = json.dumps([source, context, MAX_SECONDS], default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise Error(f"{subject} takes only what JSON can hold: {error}") from None
    answer = (_for_large if len(request) > _LARGE_BYTES else _for_usual).answer(request)
    if answer == -signal.SIGPROF:
        raise Error(f"{subject} runs for more than {MAX_SECONDS:g} s on these messages")
    if not isinstance(answer, dict):
        raise Error(f"the process that renders {subject} ended with status {answer}")
    if "problem" in answer:
        raise Error(f"{subject} {answer['problem']}")
    return answer["text"]


def run_grammar_task(task: Literal["convert", "compile"], text: str, field: str) -> str:
    """Converts GBNF to Lark, or finds out whether Lark can be compiled safely. `field` names it in errors."""
    answer = _for_grammars.answer(json.dumps([task, text, MAX_GRAMMAR_SECONDS]).encode())
    if answer == -signal.SIGPROF:
        raise Error(f"{field} takes more than {MAX_GRAMMAR_SECONDS:g} s to compile; simplify it")
    if not isinstance(answer, dict):
        raise Error(f"{field} is too deep or too large to compile (the status was {answer}); simplify it")
    if "problem" in answer:
        raise grammar_error(field, answer["problem"])
    return answer["text"]


def grammar_error(field: str, problem: str) -> Error:
    """Without llguidance's quotation of the Lark, which the user did not write."""
    problem = re.sub(r"^(at )?\d+\(\d+\): |\n( +\d+ \||<non-verbose).*", "", problem, flags=re.DOTALL)
    problem = " ".join(problem.replace("NoExtensionBias", "no text can match it").split())
    return Error(f"{field} cannot be used ({problem:.400}); correct or simplify it")
