"""Tests that the work of preparing a request is bounded, and ends when the request does."""

import asyncio
import contextlib
import functools
import io
import json
import socket
import threading
import time

import pytest
from PIL import Image, ImageFile

import daybreak
import gateway.requests.grammars
import gateway.requests.prompts
from gateway.admission.tenant_limiter import THREADS
from tests.gateway.admission.test_tenants import entry
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import ScriptedMesh, until

CHAT = "/v1/chat/completions"


@functools.cache
def flat_png(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return file.getvalue()


def image_chat(count):
    return user([image_part(png((shade, 0, 0))) for shade in range(count)])


class Decoder:
    """Replaces `decode_image` with a decoder that blocks, and cannot be interrupted, until it is released."""

    def __init__(self, monkeypatch):
        self.started, self.finished, self.release = 0, 0, threading.Event()
        self._decode = gateway.requests.prompts.decode_image
        monkeypatch.setattr(gateway.requests.prompts, "decode_image", self)

    def __call__(self, data):
        self.started += 1
        try:
            assert self.release.wait(20)
            return self._decode(data)
        finally:
            self.finished += 1

    def finish(self):
        """Unblock the decoder, and return how many images it is given in all."""
        self.release.set()
        until(lambda: self.finished == self.started)
        time.sleep(0.2)
        return self.started


@pytest.fixture
def decoder(monkeypatch):
    decoder = Decoder(monkeypatch)
    yield decoder
    decoder.release.set()


@contextlib.contextmanager
def abandoned(mesh, path, body, key=""):
    """Send a request, and close its connection when the block ends."""
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
    head += f"\r\nAuthorization: Bearer {key}" if key else ""
    with socket.create_connection(("127.0.0.1", mesh.settings.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        yield
    time.sleep(0.1)
    mesh.http.get("/health")  # Once this is answered, the gateway has seen the connection close.


@pytest.mark.parametrize("path", [CHAT, "/tokenize", "/v1/messages/count_tokens"])
def test_decoding_stops_when_the_client_leaves(mesh, decoder, path):
    messages = image_chat(5)
    if "count_tokens" in path:
        sources = (part["image_url"]["url"].partition(",")[2] for part in messages[0]["content"])
        blocks = [{"type": "base64", "media_type": "image/png", "data": data} for data in sources]
        messages = user([{"type": "image", "source": source} for source in blocks])
    with abandoned(mesh, path, {"messages": messages}):
        until(lambda: decoder.started)
    assert decoder.finish() == 1


def test_decoding_stops_at_a_grpc_deadline(mesh, decoder):
    with daybreak.Client(mesh.address, timeout=0.5) as client, pytest.raises(daybreak.DeadlineError):
        client.chat("Hi", images=[daybreak.Image(png((shade, 0, 0))) for shade in range(5)])
    time.sleep(0.2)
    assert decoder.finish() == 1


def test_the_deadline_covers_decoding(mesh, decoder):
    response = mesh.http.post(CHAT, json={"messages": image_chat(5), "timeout": 0.3}, timeout=5)
    assert (response.status_code, response.json()["error"]["code"]) == (408, "deadline_exceeded")
    mesh.http.get("/health")  # The thread is told to stop on the event loop's next turn.
    assert decoder.finish() == 1


def test_the_deadline_covers_compiling_a_grammar(mesh, monkeypatch):
    async def never(*_):
        await asyncio.sleep(10)

    monkeypatch.setattr(gateway.requests.grammars.GrammarCompiler, "compile", never)
    body = {"messages": user("Hi"), "guided_regex": "a", "timeout": 0.2}
    assert mesh.http.post(CHAT, json=body, timeout=5).status_code == 408


def test_the_deadline_covers_fetching_an_image(folder, shared_redis):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        ScriptedMesh(folder, shared_redis, allowed_media_domains=("127.0.0.1",)) as mesh,
    ):
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{silent.getsockname()[1]}/"}}
        assert mesh.http.post(CHAT, json={"messages": user([part]), "timeout": 0.2}).status_code == 408


def test_abandoned_work_keeps_its_tenants_threads_and_no_others(folder, shared_redis, tmp_path, decoder):
    (keys := tmp_path / "keys.toml").write_text("version = 1\n" + entry("ann") + entry("bob"))
    with ScriptedMesh(folder, shared_redis, api_keys_file=keys, api_key="operator") as mesh:
        mesh.add("decode")
        for _ in range(2 * THREADS + 2):
            with abandoned(mesh, CHAT, {"messages": image_chat(2)}, "ann"):
                time.sleep(0.05)
        assert 1 <= (busy := decoder.started) <= THREADS
        for key in ("ann", "bob"):  # Their texts are long enough to need a thread.
            headers = {"authorization": f"Bearer {key}"}
            assert mesh.http.post("/tokenize", json={"prompt": "a" * 5000}, headers=headers).is_success
        assert decoder.finish() == busy


def test_images_that_cannot_fit_are_refused_from_their_headers(mesh, monkeypatch):
    def count(messages):
        return mesh.http.post("/tokenize", json={"messages": messages}).json()["count"]

    def chat(side):
        return user([{"type": "text", "text": "a" * 4000}, *[image_part(flat_png(side))] * 8])

    expected, large, loads = count(chat(64)), chat(8192), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loads.append(image.size))
    error = mesh.http.post(CHAT, json={"messages": large}).json()["error"]
    assert (loads, error["code"]) == ([], "context_length_exceeded")
    assert f"the prompt has {expected} " in error["message"]


def test_a_rotated_image_that_just_fits_is_served(mesh):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 100)).save(file := io.BytesIO(), "PNG", exif=exif)
    messages = user([image_part(file.getvalue())])
    counted = mesh.http.post("/tokenize", json={"messages": messages}).json()
    room = counted["max_model_len"] - counted["count"]
    replies = (mesh.http.post(CHAT, json={"messages": messages, "max_tokens": room + n}) for n in (0, 1))
    assert [reply.status_code for reply in replies] == [200, 400]
