"""The Prometheus metrics of `/metrics`."""

from collections.abc import Iterator

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from nextok.runtime import Runtime

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600


class Metrics(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._engine, self._scheduler = runtime.engine, runtime.scheduler
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "nextok_requests",
            "Requests, by route and status. 499 means that the client left.",
            ["route", "status"],
            registry=registry,
        )
        self.in_progress = Gauge(
            "nextok_requests_in_progress",
            "Requests that are running or waiting.",
            registry=registry,
        )
        self.request_seconds = Histogram(
            "nextok_request_seconds",
            "From a request's arrival to the end of its response.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token_seconds = Histogram(
            "nextok_first_token_seconds",
            "From a streamed request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    async def scrape(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), media_type=media_type)

    def collect(self) -> Iterator[Metric]:
        """No lock is taken, so a scrape never waits for a step."""
        scheduler, stats = self._scheduler, self._scheduler.stats
        for name, summary, value in (
            ("prompt_tokens", "Prompt tokens that were prefilled.", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens from the prefix cache.", stats.cached_tokens),
            ("generated_tokens", "Tokens generated, in every beam.", stats.generated_tokens),
        ):
            yield CounterMetricFamily(f"nextok_{name}", summary, value)
        in_use = getattr(self._engine, "cache_bytes_in_use", 0)
        for name, summary, value in (
            ("prompts_running", "Prompts that take part in each step.", len(scheduler.running)),
            ("prompts_waiting", "Prompts that wait for room.", len(scheduler.waiting)),
            ("cache_bytes", "KV cache in use, with the prefix cache.", in_use),
        ):
            yield GaugeMetricFamily(f"nextok_{name}", summary, value)
