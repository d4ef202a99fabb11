"""Authenticates a REST request, and counts it against its tenant's limits until it has been answered."""

from collections.abc import Callable, Mapping
from typing import Self, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from gateway.admission.tenant_limiter import TenantPermit
from gateway.admission.tenants import BAD_KEY_MESSAGE, Caller, Keyring
from gateway.api.http.body import Body
from gateway.api.http.connection import SCOPE_KEY, Connection
from gateway.context import REVISION_HEADER, WORKERS_HEADER, RequestContext
from gateway.core import Gateway
from gateway.errors import NotFoundError, quoted

B = TypeVar("B", bound=Body)
T = TypeVar("T")


def authenticate(keyring: Keyring, headers: Mapping[str, str]) -> Caller:
    """Return the caller whose key is in `Authorization` or `x-api-key`. Raises HTTP 401 if neither is valid.

    A gateway that has no API keys accepts a request without either header.
    """
    caller = keyring.identify(headers.get("authorization", "").encode("latin-1"))
    if caller is None and "x-api-key" in headers:
        caller = keyring.identify(b"Bearer " + headers["x-api-key"].encode("latin-1"))
    if caller is None:
        raise HTTPException(401, BAD_KEY_MESSAGE, {"www-authenticate": "Bearer"})
    return caller


class OpenRequest:
    """Holds a REST request from its authentication until its response has been sent.

    The route and its response run inside `with OpenRequest(...)`. The constructor raises HTTP 401 for a bad
    key. Entering raises if the tenant has too many requests open, or if the caller may not choose the
    revision that the headers name.
    """

    permit: TenantPermit  # Set on entry.
    # Set by a route that generates. It is cancelled on exit, in case the response never ran to close it.
    context: RequestContext | None = None

    def __init__(self, gateway: Gateway, request: Request) -> None:
        self.gateway, self.request = gateway, request
        self.connection: Connection = request.scope[SCOPE_KEY]
        # Starlette's `headers` searches a list at each look-up. As there, the first of a name counts.
        self.headers: Mapping[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in request.scope["headers"][::-1]
        }
        self.caller = authenticate(gateway.keyring, self.headers)
        self.chosen_revision = self.headers.get(REVISION_HEADER, "")

    def __enter__(self) -> Self:
        self.caller.check_may_choose_revision(self.chosen_revision)
        self._counted = self.gateway.admission.open_request(self.caller.tenant)
        self.permit = self._counted.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.context:
                self.context.cancel()
        finally:
            self._counted.__exit__(None, None, None)

    def chosen_workers(self) -> tuple[frozenset[str], str]:
        """Return the worker ids that an admin's request asks to run on, and those workers' model revision.

        The ids come from an internal header, with which `daybreak verify` targets the workers that it tests.
        Without the header, the set and the revision are both empty. The revision is taken from any one of the
        workers, with no check that they agree. Raises HTTP 403 if the caller is no admin, and NotFoundError
        for an unknown id.
        """
        revision = ""
        workers = frozenset(self.headers.get(WORKERS_HEADER, "").split())
        if workers and not self.caller.is_admin:
            raise HTTPException(
                403, "Choosing workers needs an admin key. Make one with `daybreak key --admin`."
            )
        for name in workers:
            if (worker := self.gateway.node.members.find(name)) is None:
                raise NotFoundError(f"There is no service {quoted(name)}. `daybreak status` lists their ids.")
            revision = revision or worker.revision
        return workers, revision

    async def parse(self, data: bytes, kind: type[B], convert: Callable[[B], T]) -> tuple[B, T]:
        """Parse the JSON in `data` as the class `kind`, and return the body and `convert(body)`.

        A large request is parsed in a thread, so that it does not block the event loop.
        """

        def work() -> tuple[B, T]:
            body = kind.parse(data)
            return body, convert(body)

        return await self.in_thread(work) if self.permit.is_large else work()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread, within the tenant's limit on threads, and return its result.

        If the client disconnects, raises ClientLeft, and the work stops at its next `raise_if_cancelled`.
        """
        async with self.connection.while_connected():
            return await self.permit.run(work)
