"""Keeps web pages of other sites from using the REST port through a visitor's browser."""

from functools import lru_cache

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from daybreak_core.mesh.allowed_hosts import HOST_NOT_ALLOWED_MESSAGE, AllowedHosts
from daybreak_core.settings import Settings
from gateway.api.http.errors import Failure
from gateway.errors import quoted

DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class BrowserGuard:
    """Blocks requests that other sites' web pages send through a browser. This is ASGI middleware.

    Answers 403 if a request has an `Origin` header that is neither this server's own nor in
    --allowed-origins. A gateway with no API keys also answers 403 to an unknown `Host` header, to prevent DNS
    rebinding.

    CORS headers are not enough. They only hide the response, and a form or a `text/plain` POST is sent with
    no preflight request.
    """

    def __init__(self, app: ASGIApp, settings: Settings, *, has_keys: bool) -> None:
        self._app = app
        self._origins = settings.allowed_origins
        # A page that uses DNS rebinding has no API key, so a gateway with keys can accept any `Host`.
        self._admits_host = None if has_keys else lru_cache(16)(AllowedHosts(settings).admits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if failure := self._check(scope):
            await failure.response(HTTPConnection(scope))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> Failure | None:
        origins = []
        for name, value in scope["headers"]:
            if name == b"host" and self._admits_host and not self._admits_host(value.decode("latin-1")):
                return Failure(403, HOST_NOT_ALLOWED_MESSAGE, code="host_not_allowed")
            if name == b"origin":
                origins.append(value.decode("latin-1").lower())
        for origin in origins:
            is_listed = "*" in self._origins or origin in self._origins
            if not (is_listed or _is_own_origin(origin, HTTPConnection(scope))):
                message = f"Pages of {quoted(origin)} may not call this server. Add it to --allowed-origins."
                return Failure(403, message, code="origin_not_allowed")
        return None


def _is_own_origin(origin: str, request: HTTPConnection) -> bool:
    # Only the browser can set this header, and it stays true behind a proxy that rewrites `Host`.
    if request.headers.get("sec-fetch-site") == "same-origin":
        return True
    scheme, _, authority = origin.partition("://")
    # A proxy may end TLS, so an https page can be the own page of an http port, but not the reverse.
    if scheme not in ("https", request.scope["scheme"]):
        return False
    host, port = request.headers.get("host", "").lower(), DEFAULT_PORTS[scheme]
    return bool(host) and authority.removesuffix(port) == host.removesuffix(port)
