"""Bad input gets a message that names the cause, and a running mesh goes on."""

import base64
import json
import socket

import httpx
import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.e2e.processes import FREE_PORTS, daybreak, eventually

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

    # Only a worker finds this fault, and the launcher passes its words on.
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
    with start_mesh(checkpoint("idefics3"), "--served-model-name", "tiny", api_key=KEY) as mesh:
        yield mesh
        assert "Traceback" not in mesh.output


def image_chat(data):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("body", "status", "word"),
    [
        ({"prompt": "Hi", "model": "other"}, 404, "tiny"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "x" * 5000}, 400, "context_length_exceeded"),
        ({"prompt": [VOCAB_SIZE]}, 400, str(VOCAB_SIZE)),
        ({"prompt": [-1]}, 400, "-1"),
        (image_chat(b"These bytes are no image."), 400, "image"),
    ],
)
def test_a_bad_request_is_explained_and_the_mesh_goes_on(mesh, body, status, word):
    response = mesh.http.post("/v1/completions" if "prompt" in body else "/v1/chat/completions", json=body)
    assert (response.status_code, word in json.dumps(response.json()["error"])) == (status, True), (
        response.text
    )
    assert mesh.complete("Hi")["usage"]["completion_tokens"] == 8
    mesh.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_what_it_held(mesh, stream):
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
