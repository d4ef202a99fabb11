import base64
import io
import json

import pytest
from PIL import Image

from daybreak_cli.launcher.private_redis import PrivateRedis
from testkit.checkpoints import write_checkpoint
from testkit.checkpoints.common import CHAT_TEMPLATE
from tests.gateway.scripted import Script, ScriptedMesh, until


def png(colour="red", size=(100, 60)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def image_part(data, header="data:image/png;base64", **options):
    return {
        "type": "image_url",
        "image_url": {"url": f"{header},{base64.b64encode(data).decode()}", **options},
    }


def user(content):
    return [{"role": "user", "content": content}]


def events(response):
    *lines, last = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = write_checkpoint("idefics3", tmp_path_factory.mktemp("model"))
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"temperature": 0.5, "top_k": 7}))
    return folder


@pytest.fixture(scope="package")
def shared_redis():
    with PrivateRedis() as server:
        yield server.url


@pytest.fixture(scope="package")
def full_mesh(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis) as mesh:
        for role in ("vision", "prefill", "decode"):
            mesh.add(role)
        yield mesh


@pytest.fixture
def mesh(full_mesh):
    """Yield a gateway with a scripted worker of each role, and check that the test leaves no call open."""
    full_mesh.script = Script()
    yield full_mesh
    until(lambda: not full_mesh.open_calls())
    until(lambda: "unreachable" not in full_mesh.states().values())


@pytest.fixture
def bare_mesh(folder, shared_redis):
    """Yield a gateway with no workers yet."""
    with ScriptedMesh(folder, shared_redis) as mesh:
        yield mesh


@pytest.fixture(scope="package")
def agent_mesh(folder, shared_redis, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "own.jinja"
    switches = "{{ mood }}{% if enable_thinking is false %}/no_think{% endif %}"
    template.write_text(switches + CHAT_TEMPLATE.replace("role }}|>", "role }}|>{{ m.reasoning_content }}"))
    formats = {"chat_template": template, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    with ScriptedMesh(folder, shared_redis, **formats) as mesh:
        mesh.add("vision"), mesh.add("decode")
        yield mesh


@pytest.fixture
def agent(agent_mesh):
    """Yield a mesh whose model reasons and calls tools, in Qwen3's formats."""
    agent_mesh.script = Script()
    yield agent_mesh
    until(lambda: not agent_mesh.open_calls())
