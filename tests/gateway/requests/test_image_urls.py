"""Tests fetching images by URL, from servers on loopback. A table stands in for DNS."""

import base64
import contextlib
import gzip
import ipaddress
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote_from_bytes

import pytest

from daybreak_cli.launcher.configuration import resolve
from daybreak_core.errors import SetupError
from daybreak_core.settings.serialization import decode_settings, encode_settings
from gateway.requests import image_urls
from tests.certificates import certify, serve_over_tls
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import ScriptedMesh

ALLOWED = ("pictures.test", "*.cdn.test", "inner.test", "gone.test", "127.0.0.0/31")
# Only the first is among the allowed addresses. No server is ever reached at the second.
LISTED, PRIVATE = "127.0.0.1", "127.0.0.2"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["host"], self.path, self.headers["cookie"]))
        status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            for piece in [body] if isinstance(body, bytes) else body:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(address, port=0, certificate=None):
    with ThreadingHTTPServer((address, port), Handler) as server:
        server.seen, server.pages, server.port = [], {"/red": (200, {}, png())}, server.server_port
        if certificate:
            serve_over_tls(server, certificate)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def names(monkeypatch):
    table = {"inner.test": [PRIVATE], "gone.test": []}

    def look_up(host):
        if found := table.get(host, [LISTED]):
            return found
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(image_urls, "resolve", look_up)
    return table


@pytest.fixture
def site():
    with web_server(LISTED) as server:
        server.url = f"http://pictures.test:{server.port}"
        yield server


@pytest.fixture
def private_site(site):
    with web_server(PRIVATE, site.port) as server:
        yield server
    assert server.seen == []


@pytest.fixture(scope="module")
def fetching(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, allowed_media_domains=ALLOWED) as mesh:
        mesh.add("vision"), mesh.add("decode")
        yield mesh


def ask(mesh, *urls, **fields):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return mesh.http.post("/v1/chat/completions", json={"messages": user(content), **fields})


def digests(mesh, *urls):
    response = ask(mesh, *urls)
    assert response.status_code == 200, response.text
    return [span.digest for span in mesh.script.last_sequence.images]


def refusal(mesh, *urls):
    response = ask(mesh, *urls)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def inline(data):
    return image_part(data)["image_url"]["url"]


def test_every_form_of_a_data_url(mesh):
    data = png() + b"\xfb\xff\xfe" * 2 + b"\0" * (1 + -len(png()) % 3)  # So that it has "+", "/" and "=".
    plain = base64.b64encode(data).decode()
    forms = [
        f"data:;base64,{plain}",
        f" DATA:text/plain;name=a.jpg; Base64,{plain.rstrip('=')}",
        f"data:image/png;base64;charset=utf-8,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{base64.encodebytes(data).decode()}",
        f"data:image/png;base64,{quote_from_bytes(plain.encode(), safe='')}",
        f"data:image/png,{quote_from_bytes(data)}",
    ]
    assert set(digests(mesh, *forms)) == set(digests(mesh, inline(png())))


def test_nothing_is_fetched_unless_hosts_are_listed(mesh, site):
    assert "has no --allowed-media-domains" in refusal(mesh, f"http://{LISTED}:{site.port}/red")
    assert site.seen == []


def test_urls_give_the_images_that_data_urls_give(fetching, site):
    other = f"a.cdn.test:{site.port}"
    site.pages |= {
        "/blue": (200, {"content-type": "text/html"}, png("blue")),
        "/near": (301, {"location": "far", "set-cookie": "a=b"}, b""),
        "/far": (307, {"location": f"http://{other}/blue"}, b""),
    }
    red, blue = digests(fetching, inline(png()), inline(png("blue")))
    urls = (f"{site.url}/red", f"{site.url}/near", inline(png()), f"{site.url}/red")
    assert digests(fetching, *urls) == [red, blue, red, red]
    assert sorted(path for _, path, _ in site.seen) == ["/blue", "/far", "/near", "/red"]
    assert (other, "/blue", None) in site.seen and not any(cookie for *_, cookie in site.seen)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://other.test:{port}/red", "'other.test', which"),
        ("http://pictures.test.other.test:{port}/red", "does not list"),
        ("http://notcdn.test:{port}/red", "does not list"),
        ("http://pictures.test@other.test:{port}/red", "'other.test', which"),
        ("http://name:word@pictures.test:{port}/red", "user name"),
        (f"http://{PRIVATE}:{{port}}/red", "does not list"),
        ("http://inner.test:{port}/red", "private address"),
        ("http://gone.test:{port}/red", "not known"),
        ("ftp://pictures.test:{port}/red", "no valid URL"),
        ("file:///absent/red.png", "no valid URL"),
        ("http://pictures.test:port/red", "no valid URL"),
    ],
)
def test_a_url_is_checked_and_so_is_every_redirect(fetching, site, private_site, url, cause):
    url = url.format(port=site.port)
    site.pages["/moved"] = (302, {"location": url}, b"")
    assert cause in refusal(fetching, url)
    assert cause in refusal(fetching, f"{site.url}/moved")
    assert [path for _, path, _ in site.seen] == ["/moved"]


def test_the_address_that_was_checked_is_the_one_connected_to(fetching, site, private_site, monkeypatch):
    answers = iter([[PRIVATE, LISTED], [PRIVATE]])
    monkeypatch.setattr(image_urls, "resolve", lambda _: next(answers))
    assert ask(fetching, f"{site.url}/red").status_code == 200
    assert "private address" in refusal(fetching, f"{site.url}/red")


def test_which_addresses_are_public():
    private = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.0.1 192.168.0.1 224.0.0.1 :: ::1 fe80::1 fd00::1"
    wrapped = "::ffff:10.1.2.3 ::10.1.2.3 64:ff9b::10.1.2.3 2002:a01:203:: ff0e::1"
    public = ["11.1.2.3", "::ffff:11.1.2.3", "64:ff9b::11.1.2.3", "2a00::1"]
    addresses = [*private.split(), *wrapped.split(), *public]
    assert [each for each in addresses if image_urls.is_public(ipaddress.ip_address(each))] == public


def test_bytes_time_and_redirects_are_capped(fetching, site, monkeypatch):
    def trickle():
        while True:
            time.sleep(0.02)
            yield b"."

    site.pages |= {
        "/loop": (302, {"location": "/loop"}, b""),
        "/packed": (200, {"content-encoding": "gzip"}, gzip.compress(png())),
        "/endless": (200, {}, iter(lambda: bytes(4096), None)),
        "/twin": site.pages["/red"],
        "/slow": (200, {}, trickle()),
    }
    assert "HTTP 404" in refusal(fetching, f"{site.url}/absent")
    assert "more than 5 times" in refusal(fetching, f"{site.url}/loop")
    assert "not an image" in refusal(fetching, f"{site.url}/packed")
    assert "at most 64" in refusal(fetching, *(f"{site.url}/{number}" for number in range(65)))
    monkeypatch.setattr(image_urls, "MAX_FETCHED_BYTES", 2 * len(png()) - 1)
    assert "Scale them down" in refusal(fetching, f"{site.url}/endless")
    assert "Scale them down" in refusal(fetching, f"{site.url}/red", f"{site.url}/twin")
    monkeypatch.setattr(image_urls, "FETCH_SECONDS", 0.2)
    assert "took over 0.2 s" in refusal(fetching, f"{site.url}/slow")


def test_a_certificate_is_checked_against_the_name(folder, shared_redis, tmp_path, monkeypatch):
    certificate = certify(tmp_path / "ours", "DNS:pictures.test")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.authority))
    with (
        web_server(LISTED, certificate=certificate) as site,
        ScriptedMesh(folder, shared_redis, allowed_media_domains=ALLOWED) as mesh,
    ):
        mesh.add("vision"), mesh.add("decode")
        assert ask(mesh, f"https://pictures.test:{site.port}/red").status_code == 200
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(mesh, f"https://a.cdn.test:{site.port}/red")


def test_a_resumed_stream_never_gets_another_image(fetching, site):
    stream = ask(fetching, f"{site.url}/red", stream=True, resumable=True).text
    path = "/v1/streams/" + stream.split('"')[3]
    assert fetching.http.get(path).text == stream
    site.pages["/red"] = (200, {}, png("blue"))
    assert "an image at a URL has changed" in fetching.http.get(path).json()["error"]["message"]


def test_lists_of_hosts_and_origins():
    for given in ('["a.test", "::1"]', "a.test,[::1]", "a.test ::1", ["a.test", "::1"]):
        settings = resolve({"allowed_media_domains": given}, None, {})
        assert decode_settings(encode_settings(settings)).allowed_media_domains == ("a.test", "::1")
    assert resolve({"allowed_origins": "HTTP://a.test:3000/"}, None, {}).allowed_origins == (
        "http://a.test:3000",
    )
    for name, value in [("allowed_media_domains", "https://a.test"), ("allowed_origins", "a.test")]:
        with pytest.raises(SetupError, match="each must be"):
            resolve({name: value}, None, {})
