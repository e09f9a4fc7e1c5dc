"""Conformance checks: of fulmen's kernels on this CPU, and of your own top-k or select function."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from fulmen import _core

__all__ = ["Case", "Failure", "KernelResult", "Report", "Row", "devices", "kernels", "load", "select", "top_k"]

_Path = str | os.PathLike[str]
_VERDICTS = ("skipped", "exact", "valid", "wrong")


class KernelResult(NamedTuple):
    kernel: str
    dtype: str
    path: str
    status: str
    """pass, fail, or "not run" where this CPU lacks the path."""
    trials: int
    mismatch: str


class Row(NamedTuple):
    verdict: str
    """exact, valid or wrong."""
    finding: str
    reason: str


@dataclass(frozen=True)
class Case:
    name: str
    k: int
    columns: int
    rows: list[Row]

    @property
    def verdict(self) -> str:
        """That of its worst row."""
        return max((row.verdict for row in self.rows), key=_VERDICTS.index, default="skipped")


@dataclass(frozen=True)
class Failure:
    """The smallest failing input that shrinking found, and its first wrong row."""

    case: str
    row: int
    finding: str
    reason: str
    expected: list[int]
    returned: list[int]
    arguments: dict[str, Any]
    file: bytes = field(repr=False)

    def save(self, path: _Path) -> None:
        _core.write_atomically(os.fsencode(path), [self.file])


@dataclass(frozen=True, repr=False)
class Report:
    cases: list[Case]
    failure: Failure | None

    @property
    def verdict(self) -> str:
        """That of its worst row."""
        return max((case.verdict for case in self.cases), key=_VERDICTS.index)

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        rows = Counter(row.verdict for case in self.cases for row in case.rows)
        text = f"{rows['exact']} rows exact, {rows['valid']} valid, {rows['wrong']} wrong"
        return text if self.failure is None else f"{text}; {self.failure.case}: {self.failure.reason}"


def kernels(*, seed: int = 0) -> list[KernelResult]:
    """Tests every kernel and dtype on every path of this CPU against the reference path."""
    return [KernelResult(*result) for result in _core.check_kernels(seed)]


def devices() -> list[KernelResult]:
    """Runs the self-test of each kind of GPU. Where it is "not run", `mismatch` says what is missing."""
    return [KernelResult(*result) for result in _core.check_devices()]


def top_k(
    function: Callable[..., Any],
    *,
    device: Any = None,
    takes_lengths: bool = True,
    precision: str | float = "exact",
    nan: str = "never",
    exact: bool = False,
    k: int | None = None,
    runs: int = 3,
    seed: int = 0,
    skip: Sequence[str] = (),
    rerun: _Path | None = None,
) -> Report:
    """Checks `function(scores, k, lengths)`, which returns positions [rows, k]. See `fulmen check --help`."""
    call = _adapt(function, device, leave_out=() if takes_lengths else ("lengths",))
    return _check(call, None, precision, nan, exact, takes_lengths, (k, None, None), runs, seed, skip, rerun)


def select(
    function: Callable[..., Any],
    *,
    dtype: str = "fp8",
    device: Any = None,
    precision: str | float = "fp32",
    nan: str = "never",
    exact: bool = False,
    k: int | None = None,
    heads: int | None = None,
    page_size: int | None = None,
    runs: int = 3,
    seed: int = 0,
    skip: Sequence[str] = (),
    rerun: _Path | None = None,
) -> Report:
    """Checks `function(q, weights, cache, lengths, k, page_table)`, which returns positions [rows, k]."""
    call = _adapt(function, device)
    return _check(call, dtype, precision, nan, exact, True, (k, heads, page_size), runs, seed, skip, rerun)


def load(path: _Path, *, device: Any = None) -> dict[str, Any]:
    """A saved input as the function's arguments, in order."""
    convert = _converter(device)
    return {name: convert(value) for name, value in _core.load_check_case(os.fsencode(path)).items()}


def _check(
    call: Callable[[dict[str, Any]], Any],
    dtype: str | None,
    precision: str | float,
    nan: str,
    exact: bool,
    takes_lengths: bool,
    sizes: tuple[int | None, int | None, int | None],
    runs: int,
    seed: int,
    skip: Sequence[str],
    rerun: _Path | None,
) -> Report:
    names = [skip] if isinstance(skip, str) else list(skip)
    path = None if rerun is None else os.fsencode(rerun)
    cases, failure = _core.check_function(
        call, dtype, str(precision), nan, exact, takes_lengths, *sizes, runs, seed, names, path
    )
    for case in cases:
        case["rows"] = [Row(*row) for row in case["rows"]]
    return Report(
        [Case(**case) for case in cases],
        None if failure is None else Failure(**failure),
    )


def _converter(device: Any) -> Callable[[Any], Any]:
    if device is None:
        return lambda value: value
    try:
        torch = import_module("torch")
        on_host = torch.zeros(1, device=device).device.type == "cpu"
    except Exception as error:  # its type depends on the device
        raise _core.Error(f"PyTorch cannot make a tensor on device {device!r}: {error}") from error

    def convert(value: Any) -> Any:
        if isinstance(value, int):
            return value
        tensor = torch.from_numpy(value)
        if on_host:
            return tensor
        # `to` would close the gaps between pages, which are what one case is about.
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)

    return convert


def _adapt(function: Callable[..., Any], device: Any, leave_out: Sequence[str] = ()) -> Callable[[dict[str, Any]], Any]:
    if not callable(function):
        raise _core.Error(f"the function to check is of type {type(function).__name__}, which cannot be called")
    convert = _converter(device)

    def call(arguments: dict[str, Any]) -> Any:
        try:
            result = function(*(convert(value) for name, value in arguments.items() if name not in leave_out))
            if isinstance(result, tuple):
                result = getattr(result, "indices", result)  # as torch.topk returns them
            result = result.cpu() if hasattr(result, "cpu") else result
        except (Exception, SystemExit) as error:
            reason = f"raises {type(error).__name__}: {error}"
            raise _core.Error(reason.encode(errors="backslashreplace").decode()) from error
        if result is None:
            raise _core.Error("returns None; it must return the positions, even if it writes them in place")
        return result

    return call
