"""Tests `daybreak chat` as a process, against a real gateway with scripted workers."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.gateway.conftest import png
from tests.gateway.scripted import EOS, until


def chat(*arguments, **options):
    command = [sys.executable, "-m", "daybreak_cli", "chat", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def texts_sent(mesh):
    sequences = (request.sequence for request in mesh.script.requests("decode"))
    return [bytes(token for token in sequence.token_ids if token < 256).decode() for sequence in sequences]


def test_one_answer_about_an_image(mesh, tmp_path):
    (tmp_path / "red.png").write_bytes(png())
    mesh.script.tokens = [*" [b]é[/b]".encode(), EOS]
    result = chat("What?", "--image", tmp_path / "red.png", "--url", f"{mesh.url}/v1/")
    assert (result.returncode, result.stdout, result.stderr) == (0, "[b]é[/b]\n", "")
    assert len(mesh.script.last_sequence.images) == 1


def test_a_piped_prompt(mesh):
    assert chat("--url", mesh.url, input="one\ntwo\n").stdout == "Hello there\n"
    assert texts_sent(mesh) == ["one\ntwo"]


def test_a_conversation_keeps_its_history(mesh):
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        keys.write(b"one\n\ntwo\n\x04")
        assert chat("--url", mesh.url, stdin=stdin).returncode == 0
    assert texts_sent(mesh) == ["one", "oneHello theretwo"]


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(mesh):
    mesh.script.hangs["decode"] = 2
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "daybreak_cli", "chat", "--url", mesh.url]
    with (
        os.fdopen(keyboard, "wb", buffering=0) as keys,
        os.fdopen(terminal) as stdin,
        subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process,
    ):
        try:
            keys.write(b"one\n")
            until(lambda: mesh.script.requests("decode"))
            process.send_signal(signal.SIGINT)
            until(lambda: not mesh.open_calls())
            mesh.script.hangs.clear()
            keys.write(b"two\n\x04")
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, b"Hello there" in output, b"Traceback" in errors) == (0, True, False)
    assert texts_sent(mesh) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "message"), [("absent.png", "Cannot read --image"), ("text.png", "not an image")]
)
def test_a_bad_image(mesh, tmp_path, name, message):
    (tmp_path / "text.png").write_text("words")
    result = chat("What?", "--image", tmp_path / name, "--url", mesh.url)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
