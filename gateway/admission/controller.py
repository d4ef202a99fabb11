"""Decides whether a request is served, and when. A request passes four gates, in this order.

1. `open_request` limits the requests that a tenant has open, before the body is read.
2. `reserve_queue_space` limits the choices in the tenant's queue, before the prompts are tokenized.
3. `charge_quota` applies the tenant's per-minute quotas, once the prompts' lengths are known.
4. `slot` makes each choice wait for one of the running slots that the decode workers have.

The first three reject a request with OverloadedError (HTTP 429). The last only delays it. Each limit
holds for the gateway as a whole, however many API server processes it has.
"""

import contextlib
import time
from collections.abc import AsyncIterator

from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from gateway.admission.metering import QuotaMeter
from gateway.admission.queue import QueueEntry
from gateway.admission.quotas import Quotas
from gateway.admission.tenant_limiter import TenantLimiter, TenantPermit, too_many_open
from gateway.admission.tenants import Tenant
from gateway.api_servers.client import CoordinatorClient
from gateway.api_servers.counts import local_count
from gateway.context import RequestContext
from gateway.errors import OverloadedError
from gateway.observability.spans import CHOICE
from gateway.revisions.catalog import Catalog
from gateway.revisions.revision import Revision
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Choice

# How many requests a tenant may have open beyond those that its running slots and full queues account for.
SPARE_OPEN_REQUESTS = 64


class Admission:
    """Applies the gateway's limits to requests: open requests, queue length, quotas and running slots."""

    def __init__(
        self, settings: Settings, node: Node, catalog: Catalog, coordinator: CoordinatorClient | None
    ) -> None:
        self._catalog = catalog
        self._max_queued = settings.max_queued_requests
        self._limiter = TenantLimiter(
            coordinator.count if coordinator else local_count, settings.api_server_count
        )
        self._quotas = Quotas(node, coordinator)

    def open_request(self, tenant: Tenant) -> TenantPermit:
        """Count one open request of the tenant, until the returned permit's `with` block ends.

        Raises OverloadedError if the tenant has too many open. The limit grows with the revisions' running
        slots and queue limits. It also covers the requests that no queue sees: those being uploaded or
        tokenized, and those whose replies are left unread. Through the permit, the request uses its tenant's
        threads and memory.
        """
        # Counting comes first, so that two API servers cannot both take the last place.
        permit = self._limiter.permit(tenant)
        # Urgent requests can make a queue twice as long as its limit.
        capacity = sum(each.router.num_slots + 2 * self._max_queued for each in self._catalog.revisions())
        if permit.num_open_requests > capacity + SPARE_OPEN_REQUESTS:
            permit.close()
            raise too_many_open("requests")
        return permit

    async def reserve_queue_space(self, context: RequestContext, revision: Revision) -> None:
        """Reserve a place in the tenant's queue for each of the request's outputs.

        The places are stored in `context.queue_entries`, which the caller must pass to the queue's `leave` at
        the end. Raises OverloadedError if the queue is full.
        """
        tenant, request = context.tenant, context.request
        entries = [QueueEntry(tenant, request.priority) for _ in range(len(request.prompts) * request.n)]
        if (seconds := await revision.queue.try_reserve(entries)) is not None:
            message = f"The server is busy, and this tenant's queue is full. Try again in {seconds:.0f} s."
            raise OverloadedError(message, "overloaded", seconds)
        context.queue_entries = entries

    async def charge_quota(self, context: RequestContext, generation: Generation) -> QuotaMeter:
        """Charge the request, its prompt tokens and its expected reply tokens to the tenant's quotas.

        A resumable stream's stored bytes are charged too. If a quota lacks room, this charges nothing and
        raises OverloadedError. A resumed stream paid when it began, so it is neither charged here nor
        rejected. The returned meter goes on charging as the reply grows, and must be closed when the request
        ends.
        """
        meter = QuotaMeter(self._quotas, context.tenant, generation, is_resumed=context.is_resumed)
        if not context.is_resumed:
            await self._quotas.take(context.tenant, meter.initial_cost)
        meter.start()
        return meter

    @contextlib.asynccontextmanager
    async def slot(self, context: RequestContext, revision: Revision, choice: Choice) -> AsyncIterator[None]:
        """Wait in the queue until the decode workers have room for the choice, then run the block.

        The choice occupies one running slot during the block. If the queue gives that slot to another choice,
        the block is interrupted with PreemptedError.
        """
        queue, entry, since = revision.queue, context.queue_entries[choice.index], time.monotonic()
        try:
            async with entry.preemption.scope():
                queue.join(entry)
                if not entry.has_slot.is_set():
                    with context.trace.during(context.trace.start("queue", {CHOICE: choice.index})):
                        await entry.has_slot.wait()
                revision.metrics.queue_time.observe(time.monotonic() - since)
                yield
        finally:
            queue.leave(entry)
