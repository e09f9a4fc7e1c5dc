"""The one thread that calls the C++ engine. Other threads leave it orders, which it takes between steps."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Literal, TypeVar

from fulmen._core import Error
from fulmen.engine import Engine
from fulmen.generation import Generation
from fulmen.server.budget import Budget
from fulmen.server.errors import HttpError
from fulmen.server.job import Job, wake
from fulmen.server.metrics import Metrics
from fulmen.settings import log

_IDLE_SECONDS = 0.1
_UPDATED = "the weights were updated before the reply had ended"
_SPARE_SHARES = 16  # one such part of the reply memory, and of the running places, is kept for small jobs

Result = TypeVar("Result")
PauseMode = Literal["abort", "retract", "in_place"]


@dataclass(frozen=True)
class WeightUpdate:
    folder: Path
    version: str | None
    aborts: bool
    keeps_pause: bool
    done: Future[int] = field(default_factory=Future)  # with the number of replies that waited for it


def _has_begun(job: Job) -> bool:
    return any(generation.id is not None for generation in job.generations)


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine = engine
        self.settings = engine.settings  # read on this thread, for the others
        self.metrics = metrics
        reply_bytes, places = self.settings["reply_memory_bytes"], self.settings["max_running_requests"]
        self.replies = metrics.replies = Budget(reply_bytes, reply_bytes - reply_bytes // _SPARE_SHARES)
        self._batch_places = places - places // _SPARE_SHARES
        self._own_places = max(places // _SPARE_SHARES, 1)  # that a job has however busy the engine is
        self._stepper = engine.stepper
        _ = engine.optional_tokenizer  # a faulty one stops the start, and not each request
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._jobs: dict[Generation, Job] = {}  # of every reply that has not ended
        self._running: set[Generation] = set()  # those of them that the engine has
        self._parked: list[Job] = []  # that wait for reply memory
        self._batches: list[Job] = []  # that have their memory, and replies which have not started
        self._pause: PauseMode | None = None
        self._updates: list[WeightUpdate] = []  # that wait for the jobs which have begun
        self._step_began: float | None = None
        self._weights_problem: str | None = None
        self._record()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def seconds_in_step(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def weights_problem(self) -> str | None:
        """Says which file has changed under the model, if one has. Any thread may ask."""
        try:
            self.engine.check_weights()
        except Error as error:
            if self._weights_problem is None:
                self._weights_problem = str(error)
                log.error("no request can be served any more: %s", error)
        return self._weights_problem

    def submit(self, job: Job) -> None:
        self._orders.put(partial(self._admit, job))

    def forget(self, job: Job) -> None:
        """For a job whose client has gone, or that has given back reply memory."""

        def forget() -> None:
            self._abort(job.generations, "the client disconnected")
            self._start_parked()

        self._orders.put(forget)

    def abort(self, owner: str, rid: str | None, message: str) -> None:
        """Ends an owner's requests of that name, or with None all of them."""

        def is_meant(generation: Generation) -> bool:
            names = (None, generation.request.rid, generation.request.given_rid)
            return self._jobs[generation].owner == owner and rid in names

        self._orders.put(lambda: self._abort(filter(is_meant, self._jobs), message))

    @property
    def is_paused(self) -> bool:
        return self._pause is not None

    def flush_cache(self) -> Future[bool]:
        def flush() -> bool:
            if self._pause != "retract":
                return self.engine.flush_cache()
            self._stepper.retract()
            return True

        return self._order(flush)

    def pause(self, mode: PauseMode | None) -> Future[None]:
        """With None, it goes on. New jobs wait meanwhile."""

        def pause() -> None:
            self._pause = mode
            if mode == "abort":
                self._abort(self._jobs, "generation was paused")
            if mode == "retract":
                self._stepper.retract()

        return self._order(pause)

    def update_weights(self, update: WeightUpdate) -> None:
        self._orders.put(partial(self._updates.append, update))

    def _order(self, action: Callable[[], Result]) -> Future[Result]:
        done: Future[Result] = Future()

        def carry_out() -> None:
            result = action()
            self._record()
            if done.set_running_or_notify_cancel():
                done.set_result(result)

        self._orders.put(carry_out)
        return done

    def work(self) -> None:
        """Takes the orders so far and runs a step. With nothing to run, it waits a moment for an order."""
        self.engine.check_ranks()
        if not self._updates and (self.is_paused or not (self._running or self._batches)):
            with suppress(queue.Empty):
                self._orders.get(timeout=_IDLE_SECONDS)()
            if (problem := self.weights_problem()) is not None:
                self.fail_all(problem, HTTPStatus.SERVICE_UNAVAILABLE)
        self._take_orders()
        while self._updates and (
            self.is_paused or self._updates[0].aborts or not any(map(_has_begun, self._jobs.values()))
        ):
            self._update_weights(self._updates.pop(0))
        self._feed_batches()
        if self._running and not self.is_paused:
            self._step()

    def _update_weights(self, update: WeightUpdate) -> None:
        if not update.done.set_running_or_notify_cancel():
            return
        running = set(self._running)
        try:
            self.engine.update_weights(update.folder, update.version)
        except (Error, MemoryError) as error:
            self.engine.check_ranks()
            return update.done.set_exception(
                error if isinstance(error, Error) else Error("there is no memory for them")
            )
        self.settings = self.engine.settings
        # The replies to one request all come from one version.
        mixed = {
            job for job in self._jobs.values() if any(each.output_ids or each.finished for each in job.generations)
        }
        ended = {generation for generation in running if generation.finished}
        self._publish(ended)
        self._abort(
            [each for each, job in self._jobs.items() if job in mixed or (update.aborts and each in running)], _UPDATED
        )
        if update.keeps_pause:
            self._pause = self._pause or "in_place"
        log.info("the weights are now those of %a, as version %a", str(update.folder), self.settings["weight_version"])
        update.done.set_result(len(self._jobs))

    def fail_all(self, message: str, status: HTTPStatus) -> None:
        self._take_orders()
        self._abort(self._jobs, message, status)
        while self._updates:
            if (done := self._updates.pop().done).set_running_or_notify_cancel():
                done.set_exception(Error(message))

    def _take_orders(self) -> None:
        for _ in range(self._orders.qsize()):  # not until it is empty, which a flood could prevent
            self._orders.get()()

    def _admit(self, job: Job) -> None:
        try:
            self._check_names(job)
        except HttpError as error:
            job.error = error
        else:
            self._jobs |= dict.fromkeys(job.generations, job)
            job.accepted = True
            if not self._start(job, is_first=not self._parked):
                self._parked.append(job)
            self._record()
        wake([job])

    def _start_parked(self) -> None:
        parked, self._parked = self._parked, []
        for job in parked:
            if not job.finished and not self._start(job, is_first=not self._parked):
                self._parked.append(job)

    def _start(self, job: Job, *, is_first: bool) -> bool:
        """Returns False if it has to wait for reply memory."""
        if job.reply_bytes and not ((is_first or job.is_small) and job.reply_share.resize(job.reply_bytes)):
            return False
        self._feed(job)
        return True

    def _feed_batches(self) -> None:
        batches, self._batches = self._batches, []
        for job in batches:
            self._feed(job)

    def _feed(self, job: Job) -> None:
        """The engine starts replies in order, so it gets those that leave others a place. The rest stay a batch."""
        unfinished = [generation for generation in job.generations if not generation.finished]
        waiting = [generation for generation in unfinished if generation not in self._running]
        free = 0 if self._batches else self._batch_places - len(self._running)  # earlier batches come first
        generations = waiting[: max(self._own_places - (len(unfinished) - len(waiting)), free, 0)]
        if self.is_paused or (self._updates and not _has_begun(job)):
            generations = []
        if generations:
            try:
                for generation in generations:
                    generation.may_keep = job.reply_share.use
                self._stepper.start(generations)
            except Exception as error:
                log.exception("a request could not be queued")
                job.error = HttpError(f"the engine failed: {error!r}", status=HTTPStatus.INTERNAL_SERVER_ERROR)
                self._abort(unfinished, str(job.error), job.error.status)
                return
            self._running.update(generations)
            self._record()
        if len(generations) < len(waiting):
            self._batches.append(job)

    def _check_names(self, job: Job) -> None:
        named = {each.request.rid for each in job.generations if each.request.given_rid is not None}
        others = (generation.request.rid for generation, other in self._jobs.items() if other.owner == job.owner)
        if named and (taken := named.intersection(others)):
            raise HttpError(f"rid {min(taken)!r} belongs to a request that has not finished", "rid")

    def _step(self) -> None:
        self._step_began = time.monotonic()
        try:
            changed = self._stepper.advance(self._running)
        except Exception as error:
            self.engine.check_ranks()  # without a rank there is no next step
            if (problem := self.weights_problem()) is not None:
                self.fail_all(problem, HTTPStatus.SERVICE_UNAVAILABLE)
                return
            # Any of them may be the cause, and so would fail the next step too.
            log.exception("a step failed")
            self._abort(self._running, f"the engine failed: {error!r}", HTTPStatus.INTERNAL_SERVER_ERROR)
        else:
            for generation in changed:
                if len(generation.output_ids) == 1:
                    self.metrics.first_token.observe(time.monotonic() - self._jobs[generation].arrived)
            self._publish(changed)
        finally:
            self._step_began = None

    def _abort(self, generations: Iterable[Generation], message: str, status: HTTPStatus | None = None) -> None:
        running = [generation for generation in generations if generation in self._jobs]
        with self._stepper.lock:
            for generation in running:
                generation.abort(message, status)
        self._publish(running)

    def _publish(self, changed: Iterable[Generation]) -> None:
        woken, ended = set(), []
        for generation in changed:
            job = self._jobs[generation]
            if generation.finished or generation.request.stream:
                woken.add(job)
            if generation.finish_reason is not None:
                ended.append(generation)
                self._report(generation, generation.finish_reason["type"], time.monotonic() - job.arrived)
                del self._jobs[generation]
                self._running.discard(generation)
        if ended:
            self._stepper.discard(ended)
        for job in woken:
            if job.reply_share.size > job.reply_share.in_use and job.finished:  # however slowly it is read
                job.reply_share.resize(job.reply_share.in_use)
                self._orders.put(self._start_parked)
        self._record()
        wake(woken)

    def _record(self) -> None:
        self.metrics.record(self.engine.stats, len(self._jobs) - len(self._running))

    def _report(self, generation: Generation, reason: str, seconds: float) -> None:
        self.metrics.record_finish(reason, seconds)
        log.info(
            "request %a: %d prompt tokens (%d cached), %d new, %s after %.2f s",
            generation.request.rid,
            generation.prompt_tokens,
            generation.cached_tokens,
            len(generation.output_ids),
            reason,
            seconds,
        )
