"""Tests `daybreak bench` against a server whose streams end with status 200 but hold no reply."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from daybreak_cli.main import app
from daybreak_core.errors import SetupError


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"text": "", "finish_reason": "stop"}, "has no tokens"),
        ({"text": "Hel", "finish_reason": "abort"}, "the reason abort"),
    ],
)
def test_a_stream_without_a_reply_is_a_failed_request(tmp_path, choice, message):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            is_warm_up = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"] == "Hello"
            event = {"choices": [{"text": "Hi", "finish_reason": "length"} if is_warm_up else choice]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        line = ["bench", f"--url=http://127.0.0.1:{server.server_port}", "--model=m", "--num-prompts=2"]
        result = CliRunner().invoke(app, [*line, f"--json={tmp_path}/figures"])
        server.shutdown()
    assert isinstance(result.exception, SetupError) and message in str(result.exception)
    [figures] = json.loads((tmp_path / "figures").read_text())["servers"]
    assert (figures["completed"], figures["output_tokens"]) == (0, 0)
