"""Images that a request names by URL: inline ones, and those of the hosts that the operator allows."""

import asyncio
import base64
import binascii
import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial

import httpx

from daybreak_core.chat.messages import Chat, ImagePart
from daybreak_core.errors import RequestError
from gateway.admission.tenant_limiter import Visit
from gateway.errors import quoted
from gateway.requests.limits import MAX_IMAGES, MAX_REQUEST_BYTES

# Both are for all the images of a request together.
MAX_FETCHED_BYTES, FETCH_SECONDS = MAX_REQUEST_BYTES, 10.0
MAX_REDIRECTS = 5
MAX_DATA_HEADER_BYTES = 4096  # Of a data URL's media type and parameters, only so much is read.
CONNECT_SECONDS = 3.0  # For each of a host's addresses.
HEADERS = {"user-agent": "Daybreak", "accept": "image/*", "accept-encoding": "identity"}
FLAG = "--allowed-media-domains"

_GLOBAL_UNICAST, _NAT64 = map(ipaddress.ip_network, ("2000::/3", "64:ff9b::/96"))


def image_part(url: str, detail: str) -> ImagePart:
    """A data URL is decoded here, whatever media type it claims. Any other waits for an `ImageFetcher`."""
    if url[:64].lstrip()[:5].lower() != "data:":
        return ImagePart(b"", detail, url.strip())
    # Each step replaces `data`, so that at most two copies of a large image exist at once.
    header, _, data = url.encode(errors="replace").partition(b",")
    if b"%" in data:
        # Percent escapes are quoted-printable ones with another sign. urllib takes seconds for millions.
        data = data.replace(b"=", b"=3D").replace(b"%", b"=")
        data = binascii.a2b_qp(data)
    if b"base64" not in header[:MAX_DATA_HEADER_BYTES].lower().replace(b" ", b"").split(b";"):
        return ImagePart(data, detail)
    try:
        # Clients wrap lines, escape or drop the padding, and use either alphabet.
        data += b"=="
        return ImagePart(base64.urlsafe_b64decode(data), detail)
    except ValueError as error:
        raise RequestError("An image is not valid base64. Encode it again.", param="messages") from error


def is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """An IPv6 address that wraps an IPv4 one is as public as that."""
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not address.is_multicast
    if address in _NAT64:
        return is_public(ipaddress.IPv4Address(address.packed[-4:]))
    if inner := address.ipv4_mapped or address.sixtofour:
        return is_public(inner)
    return address.is_global and address in _GLOBAL_UNICAST


def resolve(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class _FetchError(Exception):
    """Its text completes "The image at URL ..."."""


@dataclass
class _Allowance:
    visit: Visit
    bytes_left: int

    def take(self, size: int) -> None:
        self.visit.grow(size)
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise _FetchError(
                f"takes the request's images over {MAX_FETCHED_BYTES >> 20} MiB. Scale them down"
            )


class ImageFetcher:
    """A host must be listed, and its address must be public or listed too. So for every redirect."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._hosts = [entry.lower().rstrip(".") for entry in allowed]
        self._networks = []
        for entry in allowed:
            with contextlib.suppress(ValueError):
                self._networks.append(ipaddress.ip_network(entry, strict=False))

    async def fill(self, chat: Chat, visit: Visit) -> Chat:
        """The same chat, with the bytes of every image that has a `url`."""
        images = chat.images()
        urls, allowance = {image.url for image in images if image.url}, _Allowance(visit, MAX_FETCHED_BYTES)
        if not urls or len(images) > MAX_IMAGES:  # Building the prompt refuses so many.
            return chat
        tasks = {url: asyncio.create_task(self._fetch(url, allowance)) for url in urls}
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()

        def filled(part: str | ImagePart) -> str | ImagePart:
            return (
                part
                if isinstance(part, str) or not part.url
                else replace(part, data=tasks[part.url].result())
            )

        return replace(chat, messages=[replace(m, parts=tuple(map(filled, m.parts))) for m in chat.messages])

    @cached_property
    def _transport(self) -> httpx.AsyncHTTPTransport:
        """It knows no proxies, cookies or redirects, and reuses no connection for another name."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncHTTPTransport(ssl.create_default_context(), limits=limits)

    async def _fetch(self, url: str, allowance: _Allowance) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                return await self._follow(httpx.URL(url), allowance)
        except TimeoutError:
            reason = f"took over {FETCH_SECONDS:g} s to come. Send it as a data URL"
        except (httpx.InvalidURL, UnicodeError):
            reason = "has no valid URL. Give an http(s) URL, or data:image/png;base64,..."
        except (httpx.HTTPError, OSError) as error:
            reason = f"could not be fetched ({str(error) or type(error).__name__:.120}). Check the URL"
        except _FetchError as error:
            reason = str(error)
        raise RequestError(
            f"The image at {quoted(url)} {reason.removesuffix('.')}.",
            param="messages",
            code="invalid_image_url",
        )

    async def _follow(self, url: httpx.URL, allowance: _Allowance) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with contextlib.aclosing(await self._get(url, allowance.visit)) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise _FetchError(f"could not be fetched (HTTP {response.status_code}). Check the URL")
                data = bytearray()
                async for piece in response.aiter_raw():  # Raw, so that nothing is inflated.
                    allowance.take(len(piece))
                    data += piece
                return bytes(data)
        raise _FetchError(f"redirects more than {MAX_REDIRECTS} times. Give the final URL")

    async def _get(self, url: httpx.URL, visit: Visit) -> httpx.Response:
        """Connects to the addresses that were checked, and never asks for the name again."""
        host = url.raw_host.decode()
        *others, last = (
            httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers={**HEADERS, "host": url.netloc.decode()},
                extensions={"sni_hostname": host.rstrip("."), "timeout": {"connect": CONNECT_SECONDS}},
            )
            for address in await self._addresses(url, host, visit)
        )
        for request in others:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._transport.handle_async_request(request)
        return await self._transport.handle_async_request(last)

    async def _addresses(self, url: httpx.URL, host: str, visit: Visit) -> list[str]:
        if url.scheme not in ("http", "https") or not host or not 0 <= (url.port or 0) < 2**16:
            raise httpx.InvalidURL("")
        if not self._hosts:
            raise _FetchError(f"is not fetched, since the server has no {FLAG}. Send it as a data URL")
        if not any(fnmatchcase(host.rstrip("."), pattern) for pattern in self._hosts):
            raise _FetchError(f"leads to {quoted(host)}, which {FLAG} does not list. Send it as a data URL")
        if url.userinfo:
            raise _FetchError("has a user name, which is not sent. Give a signed URL, or a data URL")
        found = await visit.look_up(partial(resolve, host))
        allowed = [
            str(address)
            for address in map(ipaddress.ip_address, found)
            if is_public(address) or any(address in network for network in self._networks)
        ]
        if not allowed:
            raise _FetchError(
                f"leads to a private address, which {FLAG} does not list. Send it as a data URL"
            )
        return allowed
