"""Prometheus metrics: SGLang's under its names, so that its dashboards work, and fulmen's own."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fulmen._core import EngineStats
from fulmen.server.budget import Budget

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LABELS = ["model_name"]
_BUCKETS = [factor * 10.0**power for power in range(-2, 4) for factor in (1, 2, 5)]
_RATE_SECONDS = 5

# Each of these is a field of the engine's statistics.
_COUNTERS = {
    "sglang:prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "sglang:cached_tokens": ("cached_tokens", "Prompt tokens served from the prefix cache."),
    "sglang:generation_tokens": ("generated_tokens", "New tokens."),
    "fulmen:preemptions": ("preemptions", "Times that a request gave up its pages."),
    "fulmen:restored_tokens": ("restored_tokens", "Tokens read from prefix_cache_dir."),
    "fulmen:draft_tokens": ("draft_tokens", "Drafted tokens that were verified."),
    "fulmen:accepted_tokens": ("accepted_tokens", "Those of them that were right."),
    "fulmen:nan_scores": ("nan_scores", "Indexer scores that were NaN."),
}
_GAUGES = {
    "sglang:num_running_reqs": ("running_requests", "Requests that hold pages."),
    "fulmen:free_pages": ("free_pages", "Pages that are free or can be evicted."),
    "fulmen:cached_pages": ("cached_pages", "Pages in the prefix cache."),
    "fulmen:total_pages": ("total_pages", "Pages in the pool."),
    "fulmen:capture_bytes": ("capture_bytes", "Memory that holds captured selections."),
    "fulmen:indexer_chunk_size": ("indexer_chunk_size", "The indexer's chunk size in the latest prefill step."),
    "fulmen:indexer_pass_rows": ("indexer_pass_rows", "Most rows that the indexer took at once in that step."),
}


class Metrics(Collector):
    """The engine's thread records; a scrape reads the last record, and so never waits for a step."""

    stats: EngineStats
    waiting_requests: int
    replies: Budget

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._history: deque[tuple[float, int]] = deque(maxlen=2 * _RATE_SECONDS)  # time, and tokens before then
        self._generated = 0
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        self.first_token = self._histogram("sglang:time_to_first_token_seconds", "From arrival to the first token.")
        self._latency = self._histogram("sglang:e2e_request_latency_seconds", "From arrival to the last token.")
        self._finished = self._counter("sglang:num_requests", "Requests that ended, aborted ones included.")
        self._aborted = self._counter("sglang:num_aborted_requests", "Requests that were aborted.")

    def record(self, stats: EngineStats, held_back: int) -> None:
        """`held_back` requests wait outside the engine."""
        now = time.monotonic()
        if not self._history or now - self._history[-1][0] >= 0.5:
            self._history.append((now, self._generated))
        self._generated = stats.generated_tokens
        self.stats, self.waiting_requests = stats, stats.waiting_requests + held_back

    def record_finish(self, reason: str, seconds: float) -> None:
        self._finished.inc()
        if reason == "abort":
            self._aborted.inc()
        else:
            self._latency.observe(seconds)

    def throughput(self) -> float:
        now = time.monotonic()
        for then, before in list(self._history):
            if now - then <= _RATE_SECONDS:
                return (self._generated - before) / max(now - then, 1)
        return 0.0

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        for family, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (field, text) in table.items():
                yield self._sample(family, name, text, getattr(stats, field))
        for name, text, value in (
            ("num_queue_reqs", "Requests that wait to start.", self.waiting_requests),
            ("token_usage", "Share of the pages that requests hold.", 1 - stats.free_pages / stats.total_pages),
            ("cache_hit_rate", "Cached share of all prompt tokens.", stats.cached_tokens / (stats.prompt_tokens or 1)),
            (
                "spec_accept_rate",
                "Accepted share of all drafted tokens.",
                stats.accepted_tokens / (stats.draft_tokens or 1),
            ),
            (
                "spec_accept_length",
                "Tokens for each verifying step.",
                (stats.accepted_tokens + stats.verify_steps) / (stats.verify_steps or 1),
            ),
            ("gen_throughput", f"New tokens a second over the last {_RATE_SECONDS} seconds.", self.throughput()),
        ):
            yield self._sample(GaugeMetricFamily, f"sglang:{name}", text, value)
        yield self._sample(GaugeMetricFamily, "fulmen:reply_bytes", "Memory set aside for replies.", self.replies.used)

    def _sample(
        self, family: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, value: float
    ) -> Metric:
        metric = family(name, text, labels=_LABELS)
        metric.add_metric([self._model_name], value)
        return metric

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(name, text, _LABELS, registry=self._registry, buckets=_BUCKETS).labels(self._model_name)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, _LABELS, registry=self._registry).labels(self._model_name)
