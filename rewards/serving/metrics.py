"""What `GET /metrics` reports, in Prometheus' text format."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from ..interface import Score

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)  # OpenRLHF waits for 180.
CLIENT_LEFT = 499  # nginx's status for it. No client sees it.
DROP_REASONS = {CLIENT_LEFT: "left", 408: "stalled", 429: "full"}


class Metrics:
    """The counts of one server. No label is taken from a request's text."""

    def __init__(self, batches: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_Batches(batches))
        self.waiting = Gauge("prefloop_requests_waiting", "Requests that upload or await a turn.", registry=registry)
        self.at_work = Gauge("prefloop_requests_at_work", "Requests whose turn has come.", registry=registry)
        self._requests = Counter("prefloop_requests", "Requests that ended.", ["route", "status"], registry=registry)
        self._dropped = Counter("prefloop_requests_dropped", "Requests given up on.", ["reason"], registry=registry)
        self._scored = Counter("prefloop_responses_scored", "Responses that got a number.", registry=registry)
        self._failed = Counter("prefloop_responses_failed", "Responses that got a failure.", registry=registry)
        self._seconds = Histogram(
            "prefloop_request_duration_seconds", "From headers to reply.", ["route"], registry=registry, buckets=SECONDS
        )
        for reason in DROP_REASONS.values():  # A series that starts at 1 would show no increase.
            self._dropped.labels(reason)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        if status in DROP_REASONS:
            self._dropped.labels(DROP_REASONS[status]).inc()

    def count_scores(self, results: Sequence[list[Score]]) -> None:
        failures = [score.value is None for scores in results for score in scores]
        self._scored.inc(failures.count(False))
        self._failed.inc(failures.count(True))

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Batches(Collector):
    """Reports the count that the batchers keep."""

    def __init__(self, batches: Callable[[], int]) -> None:
        self._batches = batches

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily("prefloop_batches", "Batches given to the reward.", self._batches())
