"""The examples run as their first lines say. tests/e2e runs them with real models."""

import shutil

import pytest

from tests.e2e.outside import ROOT, run, run_example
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


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not on PATH.")
def test_node(mesh, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "examples" / "node", tmp_path / "examples" / "node")
    run("npm", "install", "--no-audit", "--no-fund", cwd=folder)
    run("npm", "run", "generate", cwd=folder)
    assert run("node", "client.js", mesh.address, cwd=folder).startswith("Hello there\n(12 tokens, seed ")
