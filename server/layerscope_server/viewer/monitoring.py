"""`/healthz` and `/metrics`, from the figures that the collector last published."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from layerscope_server.viewer.access import has_token

_STALE_SECONDS = 5.0

# The metric's name, the figure's name, and the help.
_GAUGES = [
    ("connections", "connections", "Open connections"),
    ("live_recordings", "recordings", "Recordings being written"),
    ("index_lag_bytes", "index_lag_bytes", "Bytes in sealed segments that are not yet indexed"),
    ("index_lag_seconds", "index_lag_seconds", "How long the oldest of those segments has waited"),
    ("archive_failing", "archive_failing", "1 while the archive cannot be written"),
]
_COUNTERS = [
    ("accepted_connections", "connection", "Connections accepted"),
    ("resumed_connections", "resume", "Connections that resumed a recording"),
    ("received_bytes", "bytes", "Bytes received"),
    ("indexed_spans", "spans", "Spans in the segments indexed"),
    ("gap_bytes", "gap_bytes", "Bytes that relays discarded because their spool was full"),
    ("archived_bytes", "archived_bytes", "Bytes sent to the archive"),
]
_LABELLED = [
    ("lost_spans", "Spans left out by their sender, or evicted unfinished", ("dropped", "sampled_out", "evicted")),
    (
        "errors",
        "Refused peers, bad streams, and failures to write or accept",
        ("refusal", "fault", "store_error", "accept_error"),
    ),
]


class Monitoring:
    """Serves the collector's latest figures."""

    def __init__(self, token: str | None) -> None:
        self._token = token
        self._figures: dict[str, Any] = {}
        self._heard_at = time.monotonic()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.routes = [Route("/healthz", self._health), Route("/metrics", self._metrics)]

    def update(self, figures: dict[str, Any]) -> None:
        self._figures, self._heard_at = figures, time.monotonic()

    def is_silent(self) -> bool:
        """Whether the collector has stopped publishing, and so perhaps recording."""
        return time.monotonic() - self._heard_at > _STALE_SECONDS

    def collect(self) -> Iterator[Metric]:
        figures = self._figures
        for name, figure, text in _GAUGES:
            yield GaugeMetricFamily(f"layerscope_{name}", text, figures.get(figure, 0))
        for name, figure, text in _COUNTERS:
            yield CounterMetricFamily(f"layerscope_{name}", text, figures.get(figure, 0))
        for name, text, causes in _LABELLED:
            family = CounterMetricFamily(f"layerscope_{name}", text, labels=["cause"])
            for cause in causes:
                family.add_metric([cause], figures.get(cause, 0))
            yield family

    async def _health(self, _: Request) -> Response:
        if not self._figures or self.is_silent():
            return PlainTextResponse("the collector does not answer\n", 503)
        if self._figures["store_failing"]:
            return PlainTextResponse("the store cannot be written\n", 503)
        if not self._figures["indexer_running"]:
            return PlainTextResponse("the indexer is not running\n", 503)
        return PlainTextResponse("ok\n")

    async def _metrics(self, request: Request) -> Response:
        if self._token and not has_token(request, self._token):
            return PlainTextResponse(
                "send the token, as Authorization: Bearer TOKEN\n", 401, {"WWW-Authenticate": "Bearer"}
            )
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
