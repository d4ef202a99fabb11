"""Implements the one HTTP client that commands use to call a gateway or another OpenAI-compatible server.

The client is asynchronous. `post_json` and `fetch_status` are blocking wrappers for single calls.
"""

import asyncio
import contextlib
import json
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import httpx

from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import local_api_key

CONNECT_TIMEOUT_SECONDS = 10
# The longest that a server may stay silent, unless the caller sets another timeout.
READ_TIMEOUT_SECONDS = 600
RETRY_INTERVAL_SECONDS = 0.5
MAX_OUTAGE_SECONDS = 60.0
WRONG_FORMAT = "its answer is not in OpenAI's format"

Json = dict[str, Any]
T = TypeVar("T")
R = TypeVar("R")


class ServerError(SetupError):
    """Reports that a call failed: the server was unreachable, rejected the call, or answered wrongly.

    `reason` is the cause in a few words, for use inside another message. `message` is a whole sentence with a
    remedy, for a command that calls a Daybreak gateway, and defaults to `reason`. `status` is the HTTP status
    of a rejected or malformed answer, and None if the connection or a stream failed.
    """

    def __init__(self, reason: str, message: str | None = None, status: int | None = None) -> None:
        super().__init__(message or reason)
        self.reason, self.status = reason, status


class ApiError(ServerError):
    """Reports that the server answered with an error object in OpenAI's or Anthropic's format."""

    def __init__(self, reason: str, response: httpx.Response) -> None:
        self.body: Json = response.json()
        super().__init__(reason, self.body["error"]["message"], response.status_code)
        self.code: str | None = self.body["error"].get("code")
        self.retry_after_seconds = RETRY_INTERVAL_SECONDS
        with contextlib.suppress(KeyError, ValueError):
            self.retry_after_seconds = float(response.headers["retry-after-ms"]) / 1000


# What reading a reply of an unexpected shape raises.
FORMAT_ERRORS = (ValueError, LookupError, TypeError, AttributeError)
CALL_ERRORS = (ServerError, *FORMAT_ERRORS)


@dataclass(frozen=True)
class ServerAddress:
    """Holds the parts of a server's URL. `base_url` has a scheme, and neither `/v1` nor a final slash."""

    host: str
    port: int
    base_url: str


def parse_url(url: str, flag: str = "--url") -> ServerAddress:
    """Parse a server's URL, which may end in `/v1` as OpenAI's clients expect. The default scheme is http.

    A malformed URL raises a SetupError that names the option `flag`.
    """
    with contextlib.suppress(KeyError, ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        default_port = {"http": 80, "https": 443}[parts.scheme]
        # This also rejects a flag, which becomes the URL when a shell variable before it is empty.
        if re.fullmatch(r"[\w:][\w:.%-]*", host := parts.hostname or ""):
            prefix = parts.path.rstrip("/").removesuffix("/v1")
            return ServerAddress(host, parts.port or default_port, f"{parts.scheme}://{parts.netloc}{prefix}")
    raise SetupError(f"{flag} is {url!r}, but it must look like http://127.0.0.1:8000.")


def resolve_api_key(url: str, api_key: str | None, flag: str = "--url") -> str | None:
    """Return the API key to send to the server at `url`, or None if there is no key.

    `api_key` is used if it is given and not blank. Otherwise, if `url` is a server that this user runs on
    this host, the result is the key that `daybreak serve` generated. `flag` names the URL's option in error
    messages.
    """
    address = parse_url(url, flag)
    return (api_key or "").strip() or local_api_key(address.host, address.port)


def auth_header(api_key: str | None, flag: str = "--api-key") -> dict[str, str]:
    """Return the `Authorization` header for an API key, or an empty dict if the key is None or blank.

    A malformed key raises a SetupError that names the option `flag` and does not quote the key.
    """
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{flag} must be ASCII on one line. Correct it.")
    return {"Authorization": f"Bearer {key}"} if key else {}


class HttpClient:
    """Calls one server's JSON routes, and raises a `ServerError` for any answer but a 200.

    It uses no proxy and follows no redirect, so the API key reaches only the server that was named. With no
    `api_key`, it sends the key that `daybreak serve` generated if `url` is this user's own local gateway, and
    otherwise none. `model` is only kept for callers to put in their requests. `flags` are the options that
    gave the URL and the key, for error messages. `verify=False` skips the check of the TLS certificate.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None,
        model: str | None = None,
        flags: tuple[str, str] = ("--url", "--api-key"),
        *,
        verify: bool = True,
    ) -> None:
        self.url, self.model, self.flags = url, model, flags
        self.base_url = parse_url(url, flags[0]).base_url
        self._auth = auth_header(api_key, flags[1])
        try:
            self._http = httpx.AsyncClient(
                base_url=self.base_url,
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                verify=verify and self.base_url.startswith("https:") and _tls_context(),
                trust_env=False,
            )
        except (httpx.InvalidURL, UnicodeError):
            raise SetupError(f"{flags[0]} is {url!r}, which is no valid address. Correct it.") from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(
        self,
        path: str,
        body: Mapping[str, Any] | bytes | None = None,
        headers: Mapping[str, str] | None = None,
        read_timeout: float | None = READ_TIMEOUT_SECONDS,
    ) -> Json:
        """POST `body` as JSON, or GET if `body` is None, and return the reply's JSON object.

        Bytes are sent as they are. `read_timeout` limits how many seconds the server may stay silent, not the
        whole call, and None means no limit.
        """
        async with self._open(path, body, headers, read_timeout) as response:
            await response.aread()
        try:
            return dict(response.json())
        except FORMAT_ERRORS:
            raise self.wrong_format_error() from None

    async def events(
        self,
        path: str,
        body: Json,
        headers: Mapping[str, str] | None = None,
        read_timeout: float | None = READ_TIMEOUT_SECONDS,
        on_comment: Callable[[str], None] | None = None,
    ) -> AsyncIterator[Json]:
        """POST `body` and yield the JSON of each server-sent event. An error event raises `ServerError`.

        The `[DONE]` marker is skipped, and `on_comment` is called with the text of each comment line.
        `read_timeout` limits how many seconds the server may stay silent, and None means no limit.
        """
        async with self._open(path, body, headers, read_timeout) as response:
            async for line in _lines(response):
                if line.startswith(":") and on_comment:
                    on_comment(line[1:].strip())
                elif line.startswith("data:") and not line.endswith("[DONE]"):
                    if "error" in (event := json.loads(line[5:])):
                        raise ServerError(_error_message(event).rstrip("."), _error_message(event))
                    yield event

    async def find_model(self) -> Json:
        """Return the model's entry in `/v1/models`, or an empty dict if the server does not list it.

        If no model was named, the first listed one becomes `self.model`.
        """
        cards = (await self.call("/v1/models", read_timeout=30))["data"]
        self.model = self.model or str(cards[0]["id"])
        return next((card for card in cards if card["id"] == self.model), {})

    @contextlib.contextmanager
    def explain_errors(self, task: str, remedy: str = "") -> Iterator[None]:
        """Re-raise a failed call or a malformed reply in the `with` block as a SetupError for the user.

        The message reads "<url> failed to <task>: <reason>. <remedy>." The default remedy is to check the
        options that gave the URL and the API key.
        """
        try:
            yield
        except CALL_ERRORS as error:
            remedy = remedy or f"Check {' and '.join(self.flags)}"
            raise SetupError(f"{self.url} failed to {task}: {reason_of(error)}. {remedy}.") from error

    def wrong_format_error(self, status: int = 200, reason: str = WRONG_FORMAT) -> ServerError:
        """Return a `ServerError` which says that the URL is not a Daybreak gateway, judging by its answer."""
        message = f"{self.url} did not answer as a Daybreak gateway (HTTP {status}). Correct --url."
        return ServerError(reason, message, status)

    @contextlib.asynccontextmanager
    async def _open(
        self,
        path: str,
        body: Mapping[str, Any] | bytes | None,
        headers: Mapping[str, str] | None,
        read_timeout: float | None,
    ) -> AsyncIterator[httpx.Response]:
        """Send a request and yield its 200 response, whose body has not been read yet."""
        response = None
        connect_timeout = min(read_timeout or CONNECT_TIMEOUT_SECONDS, CONNECT_TIMEOUT_SECONDS)
        # A generated key is looked up for each request, because another process may have taken the port.
        auth = self._auth or auth_header(await asyncio.to_thread(resolve_api_key, self.url, None))
        try:
            async with self._http.stream(
                "GET" if body is None else "POST",
                path,
                # Encoded here as ASCII, because httpx's own encoder fails on a lone surrogate.
                content=json.dumps(body) if isinstance(body, Mapping) else body,
                headers={"Content-Type": "application/json", **(headers or {}), **auth},
                timeout=httpx.Timeout(read_timeout, connect=connect_timeout),
            ) as response:
                if response.status_code != HTTPStatus.OK:
                    await response.aread()
                    raise self._status_error(response)
                yield response
        except (httpx.HTTPError, OSError, UnicodeError) as error:
            raise self._transport_error(error, has_response=response is not None) from error

    def _status_error(self, response: httpx.Response) -> ServerError:
        status = response.status_code
        try:
            body = response.json()
            reason = f"HTTP {status}, {_error_message(body).rstrip('.')}"
        except FORMAT_ERRORS:
            body, reason = {"error": None}, f"HTTP {status}, {response.reason_phrase}"
        if status == HTTPStatus.UNAUTHORIZED:
            wanted = "another" if self._auth else "an"
            return ServerError(reason, f"{self.url} wants {wanted} API key. Give it with --api-key.", status)
        if isinstance(body["error"], dict) and "type" in body["error"]:
            return ApiError(reason, response)
        return self.wrong_format_error(status, reason)

    def _transport_error(self, error: Exception, *, has_response: bool) -> ServerError:
        cause = _root_cause(error)
        reason = "timed out" if isinstance(error, httpx.TimeoutException) else _describe(cause)
        if has_response:
            message = f"The connection to {self.url} broke. See whether Daybreak is running."
        elif isinstance(cause, ssl.SSLCertVerificationError):
            message = (
                f"The certificate of {self.url} is not trusted ({cause.verify_message}). Use the name that "
                "it is for, and set SSL_CERT_FILE if its authority is private."
            )
        elif isinstance(error, httpx.RemoteProtocolError) and "disconnected" not in str(error):
            message = f"{self.url} does not speak HTTP. Give --url the REST port, not the gRPC one."
        else:
            message = (
                f"Cannot reach Daybreak at {self.url} ({reason}). Start `daybreak serve`, or correct --url."
            )
        return ServerError(reason, message)


def reason_of(error: Exception) -> str:
    """Return a few words that say why an HTTP call failed, for use inside a longer error message."""
    return error.reason if isinstance(error, ServerError) else WRONG_FORMAT


async def with_retries(call: Callable[[], Awaitable[T]], *, wait_for_capacity: bool = False) -> T:
    """Await `call()` and return its result, retrying after server errors that may be temporary.

    `is_transient` decides which errors are retried, such as a missing answer or a 429. The last error is
    raised once failures have lasted for `MAX_OUTAGE_SECONDS`.

    With `wait_for_capacity`, a 503 for a lack of workers is retried too, within the same time limit. A 429 is
    then retried with no time limit, after the delay that the server asks for.
    """
    deadline = None
    while True:
        try:
            return await call()
        except ServerError as error:
            if not is_transient(error, wait_for_capacity=wait_for_capacity):
                raise
            deadline = deadline or time.monotonic() + MAX_OUTAGE_SECONDS
            if wait_for_capacity and isinstance(error, ApiError) and error.status == 429:
                deadline = None
            elif time.monotonic() > deadline:
                raise
            pause = error.retry_after_seconds if isinstance(error, ApiError) else RETRY_INTERVAL_SECONDS
        await asyncio.sleep(pause if deadline is None else RETRY_INTERVAL_SECONDS)


def is_transient(error: ServerError, *, wait_for_capacity: bool) -> bool:
    """Return whether a failed call may succeed if it is retried.

    That is so for a missing or malformed answer, any error without an API error object, a 401, a 429, and a
    gateway that is shutting down or has lost Redis. With `wait_for_capacity`, it is also so for any other
    503, such as for a lack of workers, unless its code is `too_many_failures`.
    """
    if (
        not isinstance(error, ApiError)
        or error.status == 429
        or error.code in ("shutting_down", "redis_away")
    ):
        return True
    return wait_for_capacity and error.status == 503 and error.code != "too_many_failures"


async def map_concurrently(work: Callable[[T], Awaitable[R]], items: Iterable[T], limit: int) -> list[R]:
    """Return `await work(item)` for each item, in order, with at most `limit` calls in flight.

    The first exception cancels the other calls and is raised.
    """
    pending, results = enumerate(items), dict[int, R]()

    async def run_pending() -> None:
        for index, item in pending:
            results[index] = await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(limit):
                group.create_task(run_pending())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[index] for index in range(len(results))]


def post_json(url: str, api_key: str | None, path: str, body: Mapping[str, Any], timeout: float) -> Json:
    """POST one JSON body to a gateway and return the reply. It blocks, so call it outside an event loop."""
    return asyncio.run(_call_once(HttpClient(url, api_key), path, body, timeout))


def fetch_status(url: str, api_key: str | None, timeout: float = 10, verify: bool = True) -> Json:
    """Return a gateway's `/admin/status`. It blocks, so call it outside an event loop.

    `verify=False` skips the check of the TLS certificate.
    """
    client = HttpClient(url, api_key, verify=verify)
    try:
        status = asyncio.run(_call_once(client, "/admin/status", None, timeout))
    except ApiError as error:
        if error.code == "host_not_allowed":
            message = f"{url} does not answer to that host name. Add it to the server's --allowed-hosts."
            raise SetupError(message) from error
        if error.status == HTTPStatus.FORBIDDEN:
            raise SetupError(f"{url} wants an admin key. Give it with --api-key.") from error
        raise client.wrong_format_error(error.status or 200) from error
    if not status.keys() >= {"services", "models"}:
        raise client.wrong_format_error()
    return status


async def _call_once(client: HttpClient, path: str, body: Mapping[str, Any] | None, seconds: float) -> Json:
    async with client:
        return await client.call(path, body, read_timeout=seconds)


def _tls_context() -> ssl.SSLContext:
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()  # Reads SSL_CERT_FILE, which httpx ignores along with the proxy variables.
    return context


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    """Yield a response's lines, split at each CR or LF. An unterminated last line is dropped.

    `aiter_lines` would also split at U+2028, which JSON strings may hold.
    """
    rest = b""
    async for piece in response.aiter_bytes():
        *lines, rest = re.split(b"[\r\n]", rest + piece)
        for line in lines:
            yield line.decode(errors="replace")


def _error_message(body: Json) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error)


def _root_cause(error: BaseException) -> BaseException:
    """Return the socket or TLS error that httpx has wrapped, or `error` itself if there is none."""
    root, cause = error, error.__cause__
    while cause:
        if isinstance(cause, OSError):
            root = cause
        cause = (
            cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
        )
        if isinstance(root, ssl.SSLError):
            break
    return root


def _describe(error: BaseException) -> str:
    if isinstance(error, ConnectionError) and error.errno:  # asyncio's own text only repeats the address.
        return os.strerror(error.errno)
    return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
