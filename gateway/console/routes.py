"""Defines the console's routes: its static files, which need no key, and its data, which is for admins."""

import hashlib
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from gateway.console.state import ConsoleState
from gateway.core import Gateway

# Not from `mimetypes`, whose answers depend on the host: browsers reject a script of the wrong type.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no Trusted Types policy allowed, the browser blocks every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # Revalidation keeps an upgrade from mixing old and new scripts.
}


def page_routes() -> APIRouter:
    """Return the routes that serve the page and its files, with ETags and a content security policy."""
    routes = APIRouter()
    folder = files(__package__) / "static"
    contents = {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in MEDIA_TYPES}
    tags = {name: f'"{hashlib.sha256(content).hexdigest()[:16]}"' for name, content in contents.items()}

    def file_response(name: str, request: Request) -> Response:
        headers = HEADERS | {"etag": tags[name]}
        if request.headers.get("if-none-match") == tags[name]:
            return Response(None, 304, headers)
        return Response(contents[name], 200, headers, MEDIA_TYPES[PurePath(name).suffix])

    @routes.get("/")
    async def console(request: Request) -> Response:
        return file_response("index.html", request)

    @routes.get("/console/{name}")
    async def console_file(name: str, request: Request) -> Response:
        if name not in contents or name == "index.html":  # The page's links only work from `/`.
            raise HTTPException(404)
        return file_response(name, request)

    return routes


def data_routes(gateway: Gateway) -> APIRouter:
    """Return the route for `/admin/console`. The caller must restrict it to admin keys."""
    routes, state = APIRouter(), ConsoleState(gateway)

    @routes.get("/admin/console")
    async def console_state() -> Response:
        return Response(await state.as_json(), 200, {"cache-control": "no-store"}, "application/json")

    return routes
