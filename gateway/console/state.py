"""Gathers everything that the console shows into one JSON document, when a page asks for it."""

import asyncio
import math
import time
from weakref import WeakKeyDictionary

from daybreak_core.chat.messages import Json
from gateway.api.http.encoding import encode
from gateway.console.history import ChartHistory
from gateway.console.members import MemberPoller
from gateway.console.timelines import RequestTimelines
from gateway.core import Gateway
from gateway.observability.metrics import RevisionMetrics

# Requests for the state within this time of each other share one answer.
CACHE_SECONDS = 0.5
TOKEN_COUNT_INTERVAL_SECONDS = 1.0


class ConsoleState:
    """Builds the JSON that the web console shows: services, models, charts and recent requests.

    Request data comes from the gateway's tracing spans. The result is served at `/admin/console`.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._poller = MemberPoller(gateway.node)
        self._history = ChartHistory(time.monotonic())
        self._timelines = RequestTimelines(self._schedule_token_count, self._record_request)
        gateway.trace_listeners.append(self._timelines)
        self._count_timer: asyncio.TimerHandle | None = None
        self._counted = WeakKeyDictionary[RevisionMetrics, float]()
        self._lock = asyncio.Lock()
        self._answer, self._answered_at = "", -math.inf

    async def as_json(self) -> str:
        """Return the current state as JSON text, which is reused for `CACHE_SECONDS`."""
        async with self._lock:
            if time.monotonic() - self._answered_at >= CACHE_SECONDS:
                self._answer = encode(self._describe(await self._poller.services()))
                self._answered_at = time.monotonic()
        return self._answer

    def _describe(self, services: list[Json]) -> Json:
        node, catalog = self._gateway.node, self._gateway.catalog
        revisions = catalog.revisions()
        return {
            "gateway": {
                "id": node.id,
                "zone": node.members.me.zone,
                "draining": node.draining,
                "redis_away": node.members.redis_away,
                "missing_roles": catalog.missing_roles(),
                "running": self._timelines.running,
                "max_num_seqs": sum(revision.router.num_slots for revision in catalog.models()),
                "waiting": sum(revision.queue.num_waiting for revision in revisions),
                "calls": {
                    worker: gauge.calls
                    for revision in revisions
                    for worker, gauge in revision.router.loads.of.items()
                    if gauge.last_turn
                },
            },
            "services": services,
            "served": [revision.model.name for revision in catalog.models()],
            "models": catalog.describe(),
            "history": self._history.describe(time.monotonic()),
            "requests": self._timelines.describe(),
            "now": time.time(),
        }

    def _record_request(self, timeline: Json) -> None:
        """Add a finished request's latencies and prompt tokens to the charts.

        Skips a request that had no output, and a resumed stream. Inter-token latency is recorded only for a
        successful request with one choice and at least two tokens.
        """
        # A resumed stream is left out: its token counts cover the whole reply, but its times only the rest.
        if (first_token := timeline["first_token"]) is None or timeline["is_resumed"]:
            return
        gaps = (timeline["reply_tokens"] or 0) - 1
        is_timed = timeline["outcome"] == "done" and timeline["choices"] == 1 and gaps > 0
        per_token = max(timeline["seconds"] - first_token, 0) / gaps if is_timed else None
        prompt, cached = timeline["prompt_tokens"] or 0, timeline["cached_tokens"] or 0
        self._history.record_request(time.monotonic(), first_token, per_token, prompt, cached)

    def _schedule_token_count(self) -> None:
        self._count_timer = self._count_timer or asyncio.get_running_loop().call_later(
            TOKEN_COUNT_INTERVAL_SECONDS, self._count_tokens
        )

    def _count_tokens(self) -> None:
        """Add the tokens generated since the last call to the throughput chart.

        Schedules itself again as long as any request is running. The count comes from the Prometheus counter,
        since a tracing span reports its tokens only when the reply ends.
        """
        for metrics in (revision.metrics for revision in self._gateway.catalog.revisions()):
            total = metrics.generated_tokens.value
            self._history.record_tokens(time.monotonic(), total - self._counted.get(metrics, 0))
            self._counted[metrics] = total
        self._count_timer = None
        if self._timelines.running:
            self._schedule_token_count()
