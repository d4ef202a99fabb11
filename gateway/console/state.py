"""All that the console draws, gathered when a page asks for it."""

import asyncio
import math
import time
from weakref import WeakKeyDictionary

from daybreak_core.chat.messages import Json
from gateway.api.http.encoding import encode
from gateway.console.history import History
from gateway.console.members import Survey
from gateway.console.timelines import Timelines
from gateway.core import Gateway
from gateway.observability.metrics import RevisionMetrics

# Pages that ask within this time share one answer.
FRESH_SECONDS = 0.5
COUNT_SECONDS = 1.0


class ConsoleState:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._survey = Survey(gateway.node)
        self._history = History(time.monotonic())
        self._timelines = Timelines(self._wind_clock, self._note_request)
        gateway.node.tracing.add_processor(self._timelines)
        self._clock: asyncio.TimerHandle | None = None
        self._counted = WeakKeyDictionary[RevisionMetrics, float]()
        self._asking = asyncio.Lock()
        self._answer, self._answered_at = "", -math.inf

    async def as_json(self) -> str:
        async with self._asking:
            if time.monotonic() - self._answered_at >= FRESH_SECONDS:
                self._answer = encode(self._describe(await self._survey.services()))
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
                "seats": sum(revision.router.seats for revision in catalog.models()),
                "waiting": sum(revision.admission.waiting for revision in revisions),
                "calls": {
                    worker: gauge.calls
                    for revision in revisions
                    for worker, gauge in revision.router.gauges.of.items()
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

    def _note_request(self, timeline: Json) -> None:
        # A resumed stream's counts are of its whole reply, and its times only of the rest.
        if (first_token := timeline["first_token"]) is None or timeline["is_resumed"]:
            return
        gaps = (timeline["reply_tokens"] or 0) - 1
        is_timed = timeline["outcome"] == "done" and timeline["choices"] == 1 and gaps > 0
        per_token = max(timeline["seconds"] - first_token, 0) / gaps if is_timed else None
        prompt, cached = timeline["prompt_tokens"] or 0, timeline["cached_tokens"] or 0
        self._history.note_request(time.monotonic(), first_token, per_token, prompt, cached)

    def _wind_clock(self) -> None:
        self._clock = self._clock or asyncio.get_running_loop().call_later(COUNT_SECONDS, self._count_tokens)

    def _count_tokens(self) -> None:
        """From the counters, since a span tells of a long reply's tokens only at its end."""
        for metrics in (revision.shared.metrics for revision in self._gateway.catalog.revisions()):
            [family] = metrics.generated_tokens.collect()
            total = next(sample.value for sample in family.samples if sample.name.endswith("_total"))
            self._history.note_tokens(time.monotonic(), total - self._counted.get(metrics, 0))
            self._counted[metrics] = total
        self._clock = None
        if self._timelines.running:
            self._wind_clock()
