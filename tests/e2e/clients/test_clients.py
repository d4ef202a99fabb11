"""Checks that quantized Granite MoE gives a sensible answer through each kind of client."""

import json
import shutil
import subprocess

import openai
import pytest

from daybreak import Client
from testkit.mesh.processes import GRANITE, daybreak

pytestmark = pytest.mark.long

KEY = "test-key"
QUESTION = "What is the capital of France? Answer in one sentence."
REQUEST = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 32, "temperature": 0}


@pytest.fixture(scope="module", params=["w8a8", "w4a16", "w4a8"])
def mesh(request, start_mesh):
    with start_mesh(GRANITE, "--quantization", request.param, api_key=KEY) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def answer(mesh):
    with Client(mesh.grpc_address, api_key=KEY) as client:
        return client.chat(QUESTION, max_tokens=32, temperature=0)


def test_the_python_client(answer):
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"


def test_the_openai_package(mesh, answer):
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key=KEY) as client:
        assert [model.id for model in client.models.list()] == [GRANITE]
        assert (
            client.chat.completions.create(model=GRANITE, **REQUEST).choices[0].message.content == answer.text
        )
        chunks = client.chat.completions.create(model=GRANITE, stream=True, **REQUEST)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.text


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH.")
def test_grpcurl(mesh, answer):
    options = ["-plaintext", "-H", f"authorization: Bearer {KEY}", "-d", json.dumps(REQUEST)]
    command = ["grpcurl", *options, mesh.grpc_address, "daybreak.v1.Inference/Generate"]
    output = subprocess.check_output(command, text=True)
    responses = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(response.get("text", "") for response in responses) == answer.text


def test_the_chat_command(mesh):
    result = daybreak("chat", QUESTION, "--url", mesh.url, "--api-key", KEY)
    assert "Paris" in result.stdout, result.stderr
