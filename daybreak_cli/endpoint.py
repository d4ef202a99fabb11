"""Calling an OpenAI-compatible server, with its faults put in a few words."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self

import httpx

from daybreak_cli.http import key_for, key_header, read_address
from daybreak_core.errors import SetupError

SILENCE_SECONDS = 600

Json = dict[str, Any]


class ServerError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


# The last four are what an answer of another shape raises.
FAILURES = (httpx.HTTPError, ServerError, ValueError, LookupError, TypeError, AttributeError)


class Endpoint:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        model: str | None,
        flags: tuple[str, str] = ("--url", "--api-key"),
    ) -> None:
        """`flags` spell the options that gave the address and the key."""
        self.url, self.model, self.flags = url, model, flags
        self.root, key = read_address(url, flags[0]).root, key_for(url, api_key, flags[0])
        headers = key_header(key, flags[1])
        trust = httpx.create_ssl_context(trust_env=False)
        trust.load_default_certs()  # SSL_CERT_FILE, which httpx ignores along with proxies.
        try:
            self._http = httpx.AsyncClient(
                base_url=self.root,
                headers=headers,
                timeout=httpx.Timeout(SILENCE_SECONDS, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                verify=trust,
                trust_env=False,
            )
        except (httpx.InvalidURL, UnicodeError):
            raise SetupError(f"{flags[0]} is {url!r}, which is no valid address. Correct it.") from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    @contextlib.contextmanager
    def explained(self, task: str, remedy: str = "") -> Iterator[None]:
        """`task` follows "failed to"."""
        try:
            yield
        except FAILURES as error:
            remedy = remedy or f"Check {' and '.join(self.flags)}"
            raise SetupError(f"{self.url} failed to {task}: {reason_of(error)}. {remedy}.") from error

    async def find_model(self) -> Json:
        """Its entry in the server's list, if it has one. With no model named, it is the first."""
        response = await self._http.get("/v1/models", timeout=30)
        await _check(response)
        cards = response.json()["data"]
        self.model = self.model or str(cards[0]["id"])
        return next((card for card in cards if card["id"] == self.model), {})

    async def call(
        self, path: str, body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> Json:
        """GET, or POST a JSON body."""
        response = await self._http.request(
            "GET" if body is None else "POST", path, json=body, headers=headers
        )
        await _check(response)
        return dict(response.json())

    async def events(
        self, path: str, body: Json, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[Json]:
        """Those of a streamed reply."""
        async with self._http.stream("POST", path, json=body, headers=headers) as response:
            await _check(response)
            async for line in _lines(response):
                if line.startswith("data:") and not line.endswith("[DONE]"):
                    if "error" in (event := json.loads(line[5:])):
                        raise ServerError(_message(event))
                    yield event


def reason_of(error: Exception) -> str:
    if isinstance(error, httpx.HTTPError | ServerError):
        return str(error).rstrip(".") or type(error).__name__
    return "its answer is not in OpenAI's format"


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    """httpx's own reader also breaks at U+2028 and the like, which JSON may hold."""
    rest = b""
    async for piece in response.aiter_bytes():
        *lines, rest = re.split(b"[\r\n]", rest + piece)
        for line in lines:
            yield line.decode(errors="replace")


async def _check(response: httpx.Response) -> None:
    if response.status_code != httpx.codes.OK:
        await response.aread()
        try:
            detail = _message(response.json())
        except FAILURES:
            detail = response.reason_phrase
        raise ServerError(f"HTTP {response.status_code}, {detail}", response.status_code)


def _message(body: Json) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error).rstrip(".")
