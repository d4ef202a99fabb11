"""Gathers everything that the console shows into one JSON document, when a page asks for it."""

import asyncio
import math
import time
from weakref import WeakKeyDictionary

from msgspec.structs import asdict, replace

from daybreak_core.chat.messages import Json
from gateway.api.http.encoding import encode
from gateway.api_servers.messages import Activity, GetActivity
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

    Request data comes from the gateway's tracing spans. The result is served at `/admin/console`. An API
    server reports its own requests to the coordinator, and gets those of the whole gateway from it.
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
        if gateway.coordinator:
            gateway.coordinator.activity = lambda: replace(self._activity(), history=self._history.take())

    async def as_json(self) -> str:
        """Return the current state as JSON text, which is reused for `CACHE_SECONDS`."""
        async with self._lock:
            if time.monotonic() - self._answered_at >= CACHE_SECONDS:
                self._answer = encode(await self._describe())
                self._answered_at = time.monotonic()
        return self._answer

    async def _describe(self) -> Json:
        gateway, services = self._gateway, await self._poller.services()
        node, catalog = gateway.node, gateway.catalog
        if gateway.coordinator:
            activity = await gateway.coordinator.link.call(GetActivity())
        else:
            activity = asdict(self._activity()) | {"history": self._history.describe(time.monotonic())}
        return {
            "gateway": {
                "id": node.members.me.service_id,
                "zone": node.members.me.zone,
                "draining": node.draining,
                "redis_away": node.members.redis_away,
                "missing_roles": catalog.missing_roles(),
                "running": activity["running"],
                "max_num_seqs": sum(revision.router.num_slots for revision in catalog.models()),
                "waiting": activity["waiting"],
                "calls": activity["calls"],
            },
            "services": services,
            "served": [revision.model.name for revision in catalog.models()],
            "models": catalog.describe(),
            "history": activity["history"],
            "requests": activity["requests"],
            "now": time.time(),
        }

    def _activity(self) -> Activity:
        """Return this process's counts of requests and its timelines, without the history."""
        revisions = self._gateway.catalog.revisions()
        loads = (item for revision in revisions for item in revision.router.loads.of.items())
        return Activity(
            running=self._timelines.running,
            waiting=sum(revision.queue.num_waiting for revision in revisions),
            calls={worker: load.calls for worker, load in loads if load.last_turn},
            requests=self._timelines.describe(),
        )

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
