"""Foresees the refusals of a tenant that keeps asking while its queue is full."""

import asyncio

from gateway.admission.tenants import Tenant
from gateway.errors import NotFoundError, OverloadedError
from gateway.revisions.catalog import Catalog

# After this long, a refusal takes the ordinary path again, so that traces and logs have a sample.
CROWDED_SECONDS = 1.0


class Crowding:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # The names of those that have just been refused.
        self.tenants: set[str] = set()

    def note_refusal(self, tenant: Tenant) -> None:
        if tenant.name not in self.tenants:
            self.tenants.add(tenant.name)
            asyncio.get_running_loop().call_later(CROWDED_SECONDS, self.tenants.remove, tenant.name)

    def check_room(self, tenant: Tenant, model: str | None, priority: int) -> None:
        """Refuse as admission would. In a rollout, only the whole request tells which queue it gets."""
        try:
            split = self._catalog.split(self._catalog.model_named(model))
            if split.phase == "steady" and (revision := self._catalog.find(split.model, split.stable)):
                revision.admission.check_room(tenant, priority)
        except NotFoundError:
            return
        except OverloadedError as error:
            error.model_name = split.model
            raise
