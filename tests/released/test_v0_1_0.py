"""Checks that the files and the Python client of release 0.1.0 work with today's server.

That release's own commands wrote the files in `v0_1_0`, for a random one-layer Llama. Its `daybreak batch`
was killed after five of twelve records. `client.zip` is its `daybreak` package. Never regenerate these files.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from testkit.mesh.processes import Mesh, daybreak, environment

RELEASED = Path(__file__).with_name("v0_1_0")
# The keys whose hashes are in keys.toml.
TENANT_KEY = "dbk-wQAfeG7xkfbUSLtNHdpL8P34-shXX5k6f3g2frbVxjY"
ADMIN_KEY = "dbk-MN_ozHiDFfmzA7IL3kD346lUWog6M093nMg2KKSNFlQ"

CLIENT_PROGRAM = """
import asyncio, json, sys
import daybreak

address, key = sys.argv[1:]
options = {"max_tokens": 6, "temperature": 0.8, "seed": 5, "ignore_eos": True}
results = {"package": daybreak.__file__}

with daybreak.Client(address, api_key=key) as client:
    reply = client.generate("Rivers", **options)
    results["text"], results["completion_tokens"] = reply.text, reply.usage.completion_tokens
    results["streamed"] = "".join(delta.text for delta in client.generate_stream("Rivers", **options))
    results["chat"] = client.chat("Hi", **options).text
    results["models"] = [model.name for model in client.models()]
    results["round_trip"] = client.detokenize(client.tokenize("Rivers"))
    try:
        client.generate("Rivers", max_tokens=1000)
    except daybreak.InvalidRequestError as error:
        results["too_long"] = str(error)

with daybreak.Client(address, api_key="wrong") as client:
    try:
        client.models()
    except daybreak.AuthenticationError:
        results["wrong_key_is_rejected"] = True

async def chat():
    async with daybreak.AsyncClient(address, api_key=key) as client:
        return "".join([delta.text async for delta in client.chat_stream("Hi", **options)])

results["async_chat"] = asyncio.run(chat())
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "files")


@pytest.fixture(scope="module")
def server(files):
    """Serve the released checkpoint, with the released config file and the key file that it names."""
    with Mesh("--config", files / "config.toml", "--cache-dir", files / "cache") as mesh:
        mesh.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        yield mesh


def test_the_config_file_and_the_checkpoint_are_served(server):
    [model] = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("released", 400)
    assert len(server.services("decode")) == 2
    assert "as stored by compressed-tensors" in server.output
    assert server.complete("Rivers")["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize(
    ("key", "statuses"), [(ADMIN_KEY, (200, 200)), (TENANT_KEY, (200, 403)), ("wrong", (401, 401))]
)
def test_each_key_keeps_its_rights(server, key, statuses):
    with httpx.Client(
        base_url=server.url, headers={"authorization": f"Bearer {key}"}, trust_env=False
    ) as http:
        assert (http.get("/v1/models").status_code, http.get("/admin/status").status_code) == statuses


def test_a_half_finished_batch_keeps_its_results_and_is_completed(server, files):
    results = files / "batch-results.jsonl"
    finished = [json.loads(line) for line in results.read_bytes().splitlines()]
    assert len(finished) == 5

    done = daybreak(
        "batch", files / "batch.jsonl", "--out", results, "--url", server.url, "--api-key", TENANT_KEY
    )
    assert done.returncode == 0, done.stderr
    records = [json.loads(line) for line in results.read_bytes().splitlines()]
    assert records[:5] == finished
    assert [(each["custom_id"], each["response"]["status_code"]) for each in records] == [
        (f"r{number}", 200) for number in range(12)
    ]


def test_the_released_client_gets_the_replies_that_rest_gives(server, files):
    done = subprocess.run(
        [sys.executable, "-S", "-P", "-c", CLIENT_PROGRAM, server.grpc_address, TENANT_KEY],
        # Without `site`, an editable install cannot put today's package ahead of the released one.
        env=environment(PYTHONPATH=":".join([str(files / "client.zip"), *filter(None, sys.path)])),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert "client.zip" in results.pop("package")
    assert "400" in results.pop("too_long")

    options = {"max_tokens": 6, "temperature": 0.8, "seed": 5, "ignore_eos": True}
    text = server.complete("Rivers", **options)["choices"][0]["text"]
    body = {"messages": [{"role": "user", "content": "Hi"}], **options}
    chat = server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    assert results == {
        "text": text,
        "streamed": text,
        "completion_tokens": 6,
        "chat": chat,
        "async_chat": chat,
        "models": ["released"],
        "round_trip": "Rivers",
        "wrong_key_is_rejected": True,
    }


def test_a_model_verifies_against_the_released_golden_file(files):
    done = daybreak(
        "verify", files / "float", "--golden", files / "float.golden", "--cache-dir", files / "cache"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Passed" in done.stdout


def test_a_released_hardware_profile_gives_a_plan(files):
    done = daybreak(
        "plan", files / "float", "--hardware", files / "hardware.toml", "--input-len", 64, "--output-len", 64
    )
    assert done.returncode == 0, done.stderr
    assert "8 x NVIDIA H100 SXM" in done.stdout
