"""A process exits after a slow, stalled or broken download of weights, over HTTP or Xet."""

import hashlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import hf_xet
import pytest

COMMIT, XORB = "b" * 40, "e" * 64
CHUNKS = [random.Random(seed).randbytes(60_000) for seed in range(4)]
WEIGHTS = b"".join(CHUNKS)
# Xet stores each chunk behind a header: a version, its stored size, no compression, and its size.
XORB_BYTES = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in CHUNKS)
STALL_SECONDS = 3
DOWNLOAD = f"""
import sys
from daybreak_core.hub import download, huggingface
from daybreak_core.errors import SetupError
download.WEIGHTS_STALL_SECONDS = float(sys.argv[1])
try:
    huggingface.download_large("owner/tiny", ["model.safetensors"], "{COMMIT}")
except SetupError as error:
    sys.exit(str(error))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, f"http://127.0.0.1:{self.server.server_port}"
        if hub.stall and hub.stall in self.path:
            hub.released.wait()
        elif "/resolve/" in self.path:
            xet = {"X-Xet-Hash": hub.xet_hash, "X-Xet-Refresh-Route": f"{url}/token"} if hub.uses_xet else {}
            self.transfer(
                200, WEIGHTS, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(WEIGHTS).hexdigest(), **xet}
            )
        elif self.path == "/token":
            expiry = int(time.time()) + 3600
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": expiry}
            self.reply({"casUrl": url, "accessToken": "t", "exp": expiry}, headers)
        elif self.path.startswith("/v1/reconstructions/"):
            chunks, span = {"start": 0, "end": len(CHUNKS)}, {"start": 0, "end": len(XORB_BYTES) - 1}
            terms = [{"hash": XORB, "unpacked_length": len(WEIGHTS), "range": chunks}]
            sources = {XORB: [{"range": chunks, "url": f"{url}/xorb", "url_range": span}]}
            self.reply({"offset_into_first_range": 0, "terms": terms, "fetch_info": sources})
        elif self.path == "/xorb":
            self.transfer(206, XORB_BYTES)
        elif self.path.startswith("/api/"):
            self.reply({"id": "owner/tiny", "sha": COMMIT, "private": False})
        else:
            self.begin(404, 0)

    do_HEAD = do_GET

    def begin(self, status, length, headers=None):
        self.send_response(status)
        for header in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()

    def reply(self, value, headers=None):
        self.begin(200, len(body := json.dumps(value).encode()), headers)
        self.wfile.write(body)

    def transfer(self, status, body, headers=None):
        """Send a body over `hub.seconds`, ignoring Range. The first `hub.breaks` transfers end halfway."""
        hub = self.server
        self.begin(status, len(body), headers)
        if self.command == "GET":
            hub.transfers += 1
            body = body[: len(body) // 2] if hub.transfers <= hub.breaks else body
            for start in range(0, len(body), 4000):
                self.wfile.write(body[start : start + 4000])
                time.sleep(hub.seconds * 4000 / len(body))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "weights").write_bytes(WEIGHTS)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.uses_xet, server.xet_hash = True, hf_xet.hash_files([str(tmp_path / "weights")])[0].hash
        server.stall, server.released = None, threading.Event()
        server.seconds = server.breaks = server.transfers = 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


def download(hub, home, processes=1, stall_seconds=STALL_SECONDS):
    """Download in subprocesses, and return each one's exit status and the last line of its errors."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {
        "HF_HOME": str(home),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "NO_PROXY": "127.0.0.1",
    }
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_ETAG_TIMEOUT": "86400"}
    command = [sys.executable, "-c", DOWNLOAD, str(stall_seconds)]
    started = [
        subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for _ in range(processes)
    ]
    try:
        errors = [process.communicate(timeout=60)[1].strip().rpartition("\n")[2] for process in started]
    finally:
        for process in started:
            process.kill()
    return [(process.wait(), error) for process, error in zip(started, errors, strict=True)]


def stored(home):
    return [path.read_bytes() for path in home.glob("hub/models--*/snapshots/*/model.safetensors")]


@pytest.mark.parametrize(
    "stall", ["/token", "/xorb", pytest.param("/reconstructions/", marks=pytest.mark.long)]
)
def test_a_stalled_download_ends_the_process_with_an_error(hub, tmp_path, stall):
    hub.stall = stall
    [(status, error)] = download(hub, tmp_path, stall_seconds=1)
    assert status == 1 and "model.safetensors timed out after 1 s with no progress" in error
    if stall in ("/reconstructions/", "/xorb"):
        assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize("uses_xet", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_slow_download_is_not_cut_nor_is_a_process_that_waits_for_it(hub, tmp_path, uses_xet):
    hub.uses_xet, hub.seconds = uses_xet, 2 * STALL_SECONDS
    results = download(hub, tmp_path, processes=2)
    assert [status for status, _ in results] == [0, 0], results
    assert (stored(tmp_path), hub.transfers) == ([WEIGHTS], 1)


@pytest.mark.long  # The library sleeps a second before each retry.
def test_a_mirror_that_ignores_range_may_start_again_but_not_for_ever(hub, tmp_path):
    hub.uses_xet, hub.breaks = False, 1000
    [(status, error)] = download(hub, tmp_path, stall_seconds=30)
    assert status == 1 and "cannot resume" in error
    hub.transfers, hub.breaks = 0, 1
    assert (download(hub, tmp_path, stall_seconds=30)[0][0], stored(tmp_path)) == (0, [WEIGHTS])
