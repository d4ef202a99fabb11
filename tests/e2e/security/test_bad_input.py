"""Checks that bad input gets a message that names the cause, and that a running mesh keeps serving."""

import io
import itertools
import json
import socket
import struct

import httpx
import pytest
from PIL import Image as PILImage
from safetensors.numpy import load_file, save_file

from daybreak import Client, Image, InvalidRequestError
from testkit.checkpoints import VOCAB_SIZE, write_checkpoint
from testkit.mesh.processes import FREE_PORTS, daybreak, eventually
from tests.gateway.conftest import image_part, png, user

KEY = "test-key"


def assert_refused(result, *words):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    [line] = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert all(word in line for word in words), line


def test_serve_refuses_a_bad_model(tmp_path, cache):
    def serve(model, *flags):
        return daybreak("serve", model, *FREE_PORTS, *cache, *flags)

    folder = write_checkpoint("llama", tmp_path / "model")
    weights = folder / "model.safetensors"
    assert_refused(serve(tmp_path / "modle"), "modle", "no folder")
    assert_refused(serve(tmp_path / "model.gguf"), "GGUF")
    assert_refused(serve(folder, "--hf-overrides", '{"model_type": "mamba"}'), "mamba", "llama")

    # Only a worker detects a missing tensor, and the launcher relays its message.
    save_file({name: value for name, value in load_file(weights).items() if "lm_head" not in name}, weights)
    assert_refused(serve(folder), "lm_head")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_refused(serve(folder), "model.safetensors", "cut short")


def test_commands_refuse_a_bad_address(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port, nowhere = taken.getsockname()[1], f"127.0.0.1:{closed.getsockname()[1]}"
        serve = ("serve", checkpoint("llama"), *FREE_PORTS)
        assert_refused(daybreak(*serve, "--port", port), f":{port}", "in use", "--port")
        assert_refused(daybreak(*serve, "--grpc-port", port), f":{port}", "in use", "--grpc-port")
        assert_refused(
            daybreak(*serve, "--redis", f"redis://:secret@{nowhere}"), f"Redis at redis://{nowhere}"
        )
        assert_refused(daybreak("status", "--url", nowhere), nowhere, "daybreak serve")


@pytest.fixture(scope="module")
def mesh(start_mesh, checkpoint):
    flags = "--served-model-name", "tiny", "--route", "split"  # Short prompts reach both workers too.
    with start_mesh(checkpoint("idefics3"), *flags, api_key=KEY) as mesh:
        yield mesh
        assert "Traceback" not in mesh.output


@pytest.mark.parametrize(
    ("body", "status", "word"),
    [
        ({"prompt": "Hi", "model": "other"}, 404, "tiny"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "x" * 5000}, 400, "context_length_exceeded"),
        ({"prompt": [VOCAB_SIZE]}, 400, str(VOCAB_SIZE)),
        ({"prompt": [-1]}, 400, "-1"),
        ({"messages": user([image_part(b"These bytes are no image.")])}, 400, "image"),
    ],
)
def test_a_bad_request_is_explained_and_the_mesh_keeps_serving(mesh, body, status, word):
    response = mesh.http.post("/v1/completions" if "prompt" in body else "/v1/chat/completions", json=body)
    assert (response.status_code, word in json.dumps(response.json()["error"])) == (status, True), (
        response.text
    )
    assert mesh.complete("Hi")["usage"]["completion_tokens"] == 8
    mesh.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_disconnect_frees_its_resources(mesh, stream):
    choices, tokens = 16, 3500
    body = {"prompt": "x" * 200, "n": choices, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    before, payload, url = mesh.total("decoded_tokens"), json.dumps(body), httpx.URL(mesh.url)
    with socket.create_connection((url.host, url.port)) as client:
        headers = f"Host: {url.host}\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(payload)}"
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{payload}".encode())
        eventually(lambda: mesh.total("decoded_tokens") > before and mesh.total("kv_blocks_held"))
    mesh.wait_until_idle()
    assert mesh.total("decoded_tokens") - before < choices * tokens / 2


def test_status_needs_the_key_and_shows_every_service(mesh):
    assert_refused(daybreak("status", "--url", mesh.url), "--api-key")
    assert_refused(daybreak("status", "--url", mesh.grpc_address), "--url")
    table = daybreak("status", "--url", mesh.url, "--api-key", KEY).stdout
    rows = [line.split()[:3] for line in table.splitlines()[2:6]]
    assert rows == [[service["id"], "ready", service["address"]] for service in mesh.services()]


def over_rest(mesh, *parts, **options):
    """Send a chat over REST, and return each choice's logprobs, or the error's type and message."""
    content = [part if isinstance(part, str) else image_part(part) for part in parts]
    body = {"messages": user(content), "logprobs": True, "max_tokens": 4, "seed": 1} | options
    reply = mesh.http.post("/v1/chat/completions", json=body).json()
    if "error" in reply:
        return reply["error"]["type"], reply["error"]["message"]
    return [[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in reply["choices"]]


def over_grpc(mesh, *parts, **options):
    content = [part if isinstance(part, str) else Image(part) for part in parts]
    with Client(mesh.grpc_address, api_key=KEY) as client:
        try:
            reply = client.chat(user(content), **{"logprobs": 0, "max_tokens": 4, "seed": 1} | options)
        except InvalidRequestError as error:
            return "invalid_request_error", str(error)
    return [[entry.logprob for entry in choice.logprobs] for choice in reply.choices]


def on_both_apis(mesh, *parts, **options):
    """Send a chat over both REST and gRPC, check that the results are equal, and return the result."""
    result = over_rest(mesh, *parts, **options)
    assert over_grpc(mesh, *parts, **options) == result
    return result


def encoded(image, kind="PNG", **options):
    """Return the bytes of `image` encoded in the file format `kind`."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_extreme_sampling_gives_finite_numbers_and_each_choice_its_own_stream(mesh):
    assert on_both_apis(mesh, "Hi", temperature=1e-6) == on_both_apis(mesh, "Hi", temperature=0)
    (logprobs,) = on_both_apis(mesh, "Hi", top_p=0.1)
    assert len(logprobs) == 4 and all(-100 < logprob <= 0 for logprob in logprobs)
    choices = on_both_apis(mesh, "Hi" * 40, n=3, temperature=1)
    assert len(set(map(tuple, choices))) == 3
    assert choices[:1] == on_both_apis(mesh, "Hi" * 40, temperature=1)
    mesh.wait_until_idle()


def test_the_reply_depends_on_an_images_pixels_and_not_its_file_format(mesh):
    white, red = (PILImage.new("RGB", (8, 8), colour) for colour in ("white", "red"))
    forms = [
        *(encoded(white, kind, lossless=True) for kind in ("WEBP", "GIF", "BMP", "TIFF", "JPEG")),
        encoded(PILImage.new("RGBA", (8, 8))),
        encoded(PILImage.new("I;16", (8, 8), 65535)),
        encoded(white.convert("CMYK"), "TIFF"),
    ]
    plain = on_both_apis(mesh, encoded(white), "What?")
    assert [on_both_apis(mesh, form, "What?") for form in forms] == [plain] * len(forms)
    assert on_both_apis(mesh, encoded(red), "What?") != plain
    (logprobs,) = on_both_apis(mesh, *(encoded(red.resize(size)) for size in ((1, 1), (300, 3), (5, 90))))
    assert len(logprobs) == 4


def test_bad_requests_on_both_apis_do_not_affect_a_concurrent_reply(mesh):
    huge = bytearray(encoded(PILImage.new("RGB", (8, 8)), "BMP"))
    huge[18:26] = struct.pack("<ii", 40_000, 40_000)
    bad = [
        (bytes(huge), {}, "pixels"),
        (png()[:70], {}, "cut short"),
        (b"text", {}, "not an image"),
        ("x" * 5000, {}, "4096"),
        ("Hi", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ("Hi", {"stop_token_ids": [-1]}, "stop_token_ids"),
    ]
    options = {"max_tokens": 300, "ignore_eos": True, "seed": 1, "logprobs": 0}
    with Client(mesh.grpc_address, api_key=KEY) as client:
        stream = client.generate_stream("Hi", **options)
        beside = [next(stream)]
        for (part, fields, cause), ask in itertools.product(bad, (over_rest, over_grpc)):
            kind, message = ask(mesh, part, **fields)
            assert (kind, cause in message) == ("invalid_request_error", True)
        logprobs = [entry for delta in (*beside, *stream) for entry in delta.logprobs]
        assert logprobs == client.generate("Hi", **options).choices[0].logprobs
    mesh.wait_until_idle()
