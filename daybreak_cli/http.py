"""How client commands reach a server, and their blocking calls. Concurrent ones are in
`daybreak_cli.endpoint`.
"""

import contextlib
import http.client
import json
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import local_api_key

DEFAULT_URL = "http://127.0.0.1:8000"
UrlOption = Annotated[str, typer.Option(envvar="DAYBREAK_URL", help="The gateway's HTTP address.")]
ApiKeyOption = Annotated[
    str | None,
    typer.Option(
        envvar="DAYBREAK_API_KEY", help="The server's key. Default: the one a local server generated."
    ),
]


class RefusedError(SetupError):
    """The gateway answered with an error."""

    def __init__(self, message: str, code: str | None) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Address:
    is_secure: bool
    host: str
    port: int
    prefix: str  # Of every path.
    root: str  # The URL that they follow.


def read_address(url: str, flag: str = "--url") -> Address:
    """The scheme may be left out, and `/v1` added, as OpenAI's clients want it."""
    with contextlib.suppress(KeyError, ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usual_port = {"http": 80, "https": 443}[parts.scheme]
        # An empty variable of a shell makes the next option the address.
        if re.fullmatch(r"[\w:][\w:.%-]*", host := parts.hostname or ""):
            prefix = parts.path.rstrip("/").removesuffix("/v1")
            root = f"{parts.scheme}://{parts.netloc}{prefix}"
            return Address(parts.scheme == "https", host, parts.port or usual_port, prefix, root)
    raise SetupError(f"{flag} is {url!r}, but it must look like {DEFAULT_URL}.")


def key_for(url: str, api_key: str | None, flag: str = "--url") -> str | None:
    """Return the given key, or else the generated one if `url` is this user's own local server."""
    address = read_address(url, flag)
    return (api_key or "").strip() or local_api_key(address.host, address.port)


def key_header(api_key: str | None, flag: str = "--api-key") -> dict[str, str]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{flag} must be ASCII on one line. Correct it.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def post_json(
    url: str,
    api_key: str | None,
    path: str,
    body: Mapping[str, Any],
    timeout: float,
    headers: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    with call_gateway(url, api_key, path, json.dumps(body).encode(), timeout, headers=headers) as response:
        text = response.read()
    try:
        reply = dict(json.loads(text))
        if response.status != 200:
            raise RefusedError(reply["error"]["message"], reply["error"]["code"])
    except (ValueError, KeyError, TypeError):
        message = f"{url} did not answer as a Daybreak gateway (HTTP {response.status}). Correct --url."
        raise SetupError(message) from None
    return reply


@contextlib.contextmanager
def call_gateway(
    url: str,
    api_key: str | None,
    path: str,
    body: bytes | None = None,
    timeout: float | None = None,
    verify: bool = True,
    headers: Mapping[str, str] | None = None,
) -> Iterator[http.client.HTTPResponse]:
    """GET, or POST a JSON body. The key goes to no proxy, and follows no redirect."""
    address = read_address(url)
    headers = {"Content-Type": "application/json", **(headers or {}), **key_header(key_for(url, api_key))}
    connection: http.client.HTTPConnection
    if address.is_secure:
        context = ssl.create_default_context() if verify else ssl._create_unverified_context()
        connection = http.client.HTTPSConnection(address.host, address.port, timeout=timeout, context=context)
    else:
        connection = http.client.HTTPConnection(address.host, address.port, timeout=timeout)
    with contextlib.closing(connection):
        try:
            connection.request("GET" if body is None else "POST", address.prefix + path, body, headers)
            response = connection.getresponse()
        except ssl.SSLCertVerificationError as error:
            raise SetupError(
                f"The certificate of {url} is not trusted ({error.verify_message}). Use the name that it is "
                "for, and set SSL_CERT_FILE if its authority is private."
            ) from error
        except OSError as error:
            raise SetupError(
                f"Cannot reach Daybreak at {url} ({error.strerror or error}). "
                "Start `daybreak serve`, or correct --url."
            ) from error
        except (ValueError, http.client.InvalidURL):
            raise SetupError("--url must be ASCII with no spaces. Correct it.") from None
        except http.client.HTTPException as error:
            raise SetupError(
                f"{url} does not speak HTTP. Give --url the REST port, not the gRPC one."
            ) from error
        if response.status == http.client.UNAUTHORIZED:
            raise SetupError(f"{url} wants {'another' if api_key else 'an'} API key. Give it with --api-key.")
        try:
            yield response
        except (ConnectionResetError, TimeoutError, http.client.HTTPException) as error:
            raise SetupError(f"The connection to {url} broke. See whether Daybreak is running.") from error
