"""Runs the example programs, and the requests in the docs, against scripted workers.

tests/e2e runs the example programs with real models.
"""

import json
import shutil

import pytest

from tests.docs.commands import commands_of
from tests.docs.pages import blocks
from tests.e2e.third_party import ROOT, run, run_example
from tests.gateway.agents import PARIS, say
from tests.gateway.conftest import png


def test_chat(mesh):
    say(mesh, PARIS)
    assert run_example("chat.py", mesh.address) == f"{PARIS}\n{{'city': 'Paris'}}\n"


def test_image(mesh, tmp_path):
    (tmp_path / "red.png").write_bytes(png())
    assert run_example("image.py", tmp_path / "red.png", mesh.address) == "Hello there\n"
    assert len(mesh.script.last_sequence.images) == 1


def test_tool_loop(agent):
    say(agent, f'<tool_call>\n{{"name": "get_weather", "arguments": {PARIS}}}\n</tool_call>')
    assert run_example("tool_loop.py", agent.address).count(f"get_weather({PARIS}) -> ") == 5
    assert agent.client.detokenize(agent.script.last_sequence.token_ids).count("cloudy") == 4


def run_python_of(page, mesh):
    [code] = [code for language, code in blocks(page) if language == "python"]
    assert code.count("127.0.0.1:50051") == 1
    exec(code.replace("127.0.0.1:50051", mesh.address), {})


def test_the_python_of_the_api_page(mesh, tmp_path, monkeypatch, capsys):
    (tmp_path / "cat.jpg").write_bytes(png())
    monkeypatch.chdir(tmp_path)
    run_python_of("docs/api.md", mesh)
    assert capsys.readouterr().out.endswith("\nHello there")
    assert len(mesh.script.last_sequence.images) == 1


def test_the_python_of_the_tools_page(agent):
    say(agent, f'<tool_call>\n{{"name": "get_weather", "arguments": {PARIS}}}\n</tool_call>')
    run_python_of("docs/tools.md", agent)
    assert "21 degrees" in agent.client.detokenize(agent.script.last_sequence.token_ids)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH.")
@pytest.mark.parametrize("page", ["docs/api.md", "docs/tools.md"])
def test_the_curl_of_a_page(mesh, page):
    say(mesh, '["red"]')
    [line] = [line for line in commands_of(page) if line.startswith("curl http://127.0.0.1:8000/")]
    reply = json.loads(run("sh", "-c", line.replace("http://127.0.0.1:8000", mesh.url)))
    assert reply["choices"][0]["message"]["content"] == '["red"]'


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not on PATH.")
def test_node(mesh, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "examples" / "node", tmp_path / "examples" / "node")
    run("npm", "install", "--no-audit", "--no-fund", cwd=folder)
    run("npm", "run", "generate", cwd=folder)
    assert run("node", "client.js", mesh.address, cwd=folder).startswith("Hello there\n(12 tokens, seed ")
