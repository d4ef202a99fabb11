"""Loads the images that a request gives by URL: data URLs, and http(s) URLs on hosts that are allowed."""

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
from gateway.admission.tenant_limiter import TenantPermit
from gateway.errors import quoted
from gateway.requests.limits import MAX_IMAGES, MAX_REQUEST_BYTES

# Both limits are for all the images of a request together.
MAX_FETCHED_BYTES, FETCH_SECONDS = MAX_REQUEST_BYTES, 10.0
MAX_REDIRECTS = 5
MAX_DATA_HEADER_BYTES = 4096  # Only this much of a data URL's media type and parameters is read.
CONNECT_SECONDS = 3.0  # For each of a host's addresses.
HEADERS = {"user-agent": "Daybreak", "accept": "image/*", "accept-encoding": "identity"}
FLAG = "--allowed-media-domains"

_GLOBAL_UNICAST, _NAT64 = map(ipaddress.ip_network, ("2000::/3", "64:ff9b::/96"))


def image_part(url: str, detail: str) -> ImagePart:
    """Return the `ImagePart` for an image URL in a chat message.

    A data URL is decoded at once, and its declared media type is ignored. Invalid base64 raises RequestError.
    Any other URL is only stored, for `ImageFetcher` to download later.
    """
    if url[:64].lstrip()[:5].lower() != "data:":
        return ImagePart(b"", detail, url.strip())
    # Each step replaces `data`, so that at most two copies of a large image exist at once.
    header, _, data = url.encode(errors="replace").partition(b",")
    if b"%" in data:
        # Percent escapes are quoted-printable ones with % for =. urllib takes seconds for millions.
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
    """Return whether an IP address is on the public internet.

    An IPv6 address that embeds an IPv4 address (mapped, 6to4 or NAT64) is judged by the IPv4 address.
    """
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not address.is_multicast
    if address in _NAT64:
        return is_public(ipaddress.IPv4Address(address.packed[-4:]))
    if inner := address.ipv4_mapped or address.sixtofour:
        return is_public(inner)
    return address.is_global and address in _GLOBAL_UNICAST


def resolve(host: str) -> list[str]:
    """Look up a host name's IP addresses in DNS. This call blocks, so run it in a thread."""
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class _FetchError(Exception):
    """Reports why an image was not fetched. Its text completes the sentence "The image at URL ..."."""


@dataclass
class _ByteBudget:
    """Counts the image bytes downloaded for one request, and enforces the request's and tenant's limits."""

    permit: TenantPermit
    bytes_left: int

    def take(self, size: int) -> None:
        self.permit.grow(size)
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise _FetchError(
                f"takes the request's images over {MAX_FETCHED_BYTES >> 20} MiB. Scale them down"
            )


class ImageFetcher:
    """Downloads a chat's images, guarding against server-side request forgery.

    The host name must match a pattern in `allowed`, the value of `--allowed-media-domains`, so an empty list
    allows no download. The IP address that is connected to must be public, or be within an address or network
    in that list. Every redirect is checked in the same way.
    """

    def __init__(self, allowed: Sequence[str]) -> None:
        self._hosts = [entry.lower().rstrip(".") for entry in allowed]
        self._networks = []
        for entry in allowed:
            with contextlib.suppress(ValueError):
                self._networks.append(ipaddress.ip_network(entry, strict=False))

    async def fill(self, chat: Chat, permit: TenantPermit) -> Chat:
        """Download the images that a chat gives by URL, and return the chat with their bytes filled in.

        `permit` counts the downloaded bytes and the DNS look-ups against the tenant's limits. Raises
        RequestError if a download is refused or fails. A chat with more than MAX_IMAGES images is returned
        unchanged, to be rejected later.
        """
        images = chat.images()
        urls, budget = {image.url for image in images if image.url}, _ByteBudget(permit, MAX_FETCHED_BYTES)
        if not urls or len(images) > MAX_IMAGES:  # Too many images are rejected when the prompt is built.
            return chat
        tasks = {url: asyncio.create_task(self._fetch(url, budget)) for url in urls}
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
        """The HTTP transport, which has no proxies, cookies or redirects, and reuses no connection."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncHTTPTransport(ssl.create_default_context(), limits=limits)

    async def _fetch(self, url: str, budget: _ByteBudget) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                return await self._follow(httpx.URL(url), budget)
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

    async def _follow(self, url: httpx.URL, budget: _ByteBudget) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with contextlib.aclosing(await self._get(url, budget.permit)) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise _FetchError(f"could not be fetched (HTTP {response.status_code}). Check the URL")
                data = bytearray()
                async for piece in response.aiter_raw():  # Raw, so that nothing is decompressed.
                    budget.take(len(piece))
                    data += piece
                return bytes(data)
        raise _FetchError(f"redirects more than {MAX_REDIRECTS} times. Give the final URL")

    async def _get(self, url: httpx.URL, permit: TenantPermit) -> httpx.Response:
        """Send a GET for `url` to one of the host's allowed IP addresses, and return the unread response.

        Connecting by address means that a second DNS look-up cannot swap in an address that was not checked.
        """
        host = url.raw_host.decode()
        *others, last = (
            httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers={**HEADERS, "host": url.netloc.decode()},
                extensions={"sni_hostname": host.rstrip("."), "timeout": {"connect": CONNECT_SECONDS}},
            )
            for address in await self._addresses(url, host, permit)
        )
        for request in others:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._transport.handle_async_request(request)
        return await self._transport.handle_async_request(last)

    async def _addresses(self, url: httpx.URL, host: str, permit: TenantPermit) -> list[str]:
        """Resolve the host of an image URL, and return those of its IP addresses that may be connected to.

        Raises an error if the URL is invalid, the host is not allowed, or none of its addresses is allowed.
        """
        if url.scheme not in ("http", "https") or not host or not 0 <= (url.port or 0) < 2**16:
            raise httpx.InvalidURL("")
        if not self._hosts:
            raise _FetchError(f"is not fetched, since the server has no {FLAG}. Send it as a data URL")
        if not any(fnmatchcase(host.rstrip("."), pattern) for pattern in self._hosts):
            raise _FetchError(f"leads to {quoted(host)}, which {FLAG} does not list. Send it as a data URL")
        if url.userinfo:
            raise _FetchError("has a user name, which is not sent. Give a signed URL, or a data URL")
        found = await permit.look_up(partial(resolve, host))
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
