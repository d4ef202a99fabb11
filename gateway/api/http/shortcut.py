"""Refuses a flood before routing, parsing and tracing, which would take the cores from the workers."""

from collections.abc import Collection

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.admission.tenant_limiter import LARGE_BYTES
from gateway.admission.tenants import Tenant
from gateway.api.http.auth import identify
from gateway.api.http.errors import Failure
from gateway.core import Gateway
from gateway.errors import OverloadedError
from gateway.streaming.generation import REVISION_HEADER, WORKERS_HEADER


class _Claim(BaseModel):
    """All of a body that admission looks at."""

    model_config = ConfigDict(strict=True)
    model: str | None = None
    priority: int | None = None


class RefusalShortcut:
    """ASGI middleware for the `paths` that generate. What it is unsure of goes on to `app` untouched."""

    def __init__(self, app: ASGIApp, gateway: Gateway, paths: Collection[str]) -> None:
        self._app, self._gateway, self._paths = app, gateway, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (tenant := self._crowded_tenant(scope)):
            await self._app(scope, receive, send)
            return
        unread: list[Message] = []

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        try:
            with self._gateway.lobby.visit(tenant):  # The body may never come.
                unread.append(await receive())
            self._check_room(tenant, unread[0])
        except OverloadedError as refusal:
            self._gateway.note_failure(refusal)
            await Failure.of(refusal).response(HTTPConnection(scope))(scope, receive, send)
        else:
            await self._app(scope, replay, send)

    def _crowded_tenant(self, scope: Scope) -> Tenant | None:
        crowded = self._gateway.crowding.tenants
        if not crowded or scope.get("method") != "POST" or scope["path"] not in self._paths:
            return None
        headers = HTTPConnection(scope).headers
        if REVISION_HEADER in headers or WORKERS_HEADER in headers:
            return None
        caller = identify(self._gateway.keyring, headers)
        if caller is None or caller.tenant.name not in crowded:
            return None
        return caller.tenant if 0 < int(headers.get("content-length", 0)) <= LARGE_BYTES else None

    def _check_room(self, tenant: Tenant, message: Message) -> None:
        if message.get("more_body") or self._gateway.node.draining:
            return
        try:
            claim = _Claim.model_validate_json(message.get("body", b""))
        except ValidationError:
            return
        self._gateway.crowding.check_room(tenant, claim.model, claim.priority or 0)
