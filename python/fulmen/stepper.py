"""Lets several callers and threads share one C++ engine: whoever needs a token runs a step for all."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager

from fulmen import _core
from fulmen._core import Error
from fulmen.generation import Generation
from fulmen.locks import FairLock
from fulmen.request import Request
from fulmen.tokenizer import Tokenizer

PrefillCallback = Callable[[int, int], None]


class Stepper:
    def __init__(self, core: _core.Engine) -> None:
        self.lock = FairLock()
        self._core = core
        self._info = core.info
        self._active: dict[int | None, Generation] = {}  # by the engine's ids
        self._changed: set[Generation] = set()
        self._unwanted: list[Generation] = []
        self._stepping = False
        self._step_is_unread = False

    def check(self, request: Request, tokenizer: Tokenizer | None) -> Generation:
        """Refuses a request that could never run. It needs no lock, and so waits for no step."""
        return Generation(self._core, self._info, tokenizer, request)

    def start(self, generations: list[Generation]) -> None:
        """Queues all of them, or none. The caller must `discard` them in the end."""
        try:
            with self.lock:
                for generation in generations:
                    self._active[generation.start()] = generation
        except BaseException:
            self.discard(generations)
            raise

    def _check_size(self, generations: list[Generation]) -> None:
        """The engine has checked each reply, but a caller holds them all at once, and as Python's objects."""
        size, most = sum(generation.whole_bytes() for generation in generations), self._info.max_reply_bytes
        if size > most:
            one = len(generations) == 1
            replies = "this reply" if one else f"these {len(generations)} replies"
            raise Error(
                f"the log-probabilities and raw selections of {replies} "
                f"may take {_core.bytes_text(size)}, but this machine's memory allows {_core.bytes_text(most)}; "
                f"{'' if one else 'split the batch, '}set indexer_topk_format to trace, or ask for fewer rows"
            )

    def discard(self, generations: list[Generation]) -> None:
        """Frees their pages, and stops those that still run."""
        with self.lock:
            self._unwanted += generations
            self._close_unwanted()

    @contextmanager
    def submitted(self, requests: list[Request], tokenizer: Tokenizer | None) -> Iterator[list[Generation]]:
        """Whatever ends the block, the requests' pages are freed."""
        generations = [self.check(request, tokenizer) for request in requests]
        self._check_size(generations)
        self.start(generations)
        try:
            yield generations
        finally:
            self.discard(generations)

    def advance(self, generations: Set[Generation]) -> set[Generation]:
        """Returns those that changed since the last call, after a step if none had."""
        with self.lock:
            if generations.isdisjoint(self._changed):
                self._step()
            changed = {generation for generation in self._changed if generation in generations}
            self._changed -= changed
        return changed

    def between_steps(self, change: Callable[[], object]) -> None:
        """For a change to the engine that, like a step, may end requests."""
        with self.lock:
            self._run(change)

    def retract(self) -> None:
        with self.lock:
            self._core.retract()

    def _close_unwanted(self) -> None:
        """The garbage collector or a signal handler may end a stream inside a step, which still needs its request."""
        if self._stepping or not self._unwanted:
            return
        unwanted, self._unwanted = self._unwanted, []
        for generation in unwanted:
            generation.close()
            self._active.pop(generation.id, None)
        self._changed.difference_update(unwanted)

    def run(self, generations: list[Generation], on_prefill: PrefillCallback | None) -> Iterator[int]:
        """Steps until all have finished, and yields the index of each one that changes."""
        total = sum(generation.prompt_tokens for generation in generations)
        indices = {generation: index for index, generation in enumerate(generations)}
        reported = first_unfinished = 0
        while first_unfinished < len(generations):
            with self.lock:
                changed = self.advance(indices.keys())
                while first_unfinished < len(generations) and generations[first_unfinished].finished:
                    first_unfinished += 1
            if on_prefill is not None:
                done = sum(min(generation.computed_tokens, generation.prompt_tokens) for generation in generations)
                if done > reported:
                    on_prefill(reported := done, total)
            yield from sorted(indices[generation] for generation in changed)

    def _step(self) -> None:
        nan_scores = self._core.stats.nan_scores
        self._run(self._core.step)
        if fresh := self._core.stats.nan_scores - nan_scores:
            warnings.warn(f"{fresh} indexer scores were NaN and were not selected", RuntimeWarning, stacklevel=5)

    def _run(self, step: Callable[[], object]) -> None:
        """A step serves every caller's requests, and a stop string must end one before the next step."""
        if self._stepping:
            raise Error("the engine is in the middle of a step, so a signal handler cannot use it")
        try:
            self._stepping = True
            self._read_step()  # in case Ctrl-C broke off the reading of the last one
            try:
                self._step_is_unread = True
                step()
            finally:
                self._read_step()
        finally:
            self._stepping = False
            self._close_unwanted()

    def _read_step(self) -> None:
        for request_id in self._core.advanced() if self._step_is_unread else ():
            if (generation := self._active.get(request_id)) is not None and generation.update():
                self._changed.add(generation)
        self._step_is_unread = False
