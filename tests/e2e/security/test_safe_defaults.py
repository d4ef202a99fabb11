"""Tests how `daybreak serve` protects secrets and open ports when it is given no options for them."""

import contextlib
import http.server
import signal
import socket
import stat
import threading

import httpx
import psutil
import pytest

from daybreak_cli.launcher.configuration import resolve
from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import spare_port
from testkit.mesh.processes import Server, daybreak, eventually
from tests.e2e.test_launcher import redis_of
from tests.e2e.test_metrics_port import get


def models_status(port, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.get(f"http://127.0.0.1:{port}/v1/models", headers=headers, trust_env=False).status_code


def authorization_sent_to(port):
    """Return the header that `daybreak status` sends to another program that has taken the port."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["authorization"])
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        daybreak("status", "--url", f"127.0.0.1:{port}")
    [header] = seen
    return header


def test_a_server_beyond_loopback_generates_a_key_and_keeps_it(checkpoint, cache, redis_url, state_home):
    port, path = spare_port("127.0.0.1", "--port"), state_home / "daybreak" / "api-key"
    command = (checkpoint("llama"), "--host", "0.0.0.0", "--port", port, "--grpc-port", 0)
    with Server(*command, *cache, "--prefill", 0) as server:
        server.wait_for("Ctrl-C stops it")
        assert models_status(port) == 401
        key = path.read_text().strip()
        assert models_status(port, key) == 200
        assert f"The API key is in {path}" in server.output and key not in server.output
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert daybreak("status", "--url", f"localhost:{port}").returncode == 0
    with Server(*command, "--role", "gateway", "--redis", redis_url) as server:
        server.wait_for("Serving REST")
        assert (models_status(port), models_status(port, key)) == (401, 200)
        server.process.kill()
        server.process.wait()
    assert authorization_sent_to(port) is None
    with Server(*command, "--role", "gateway", "--redis", redis_url, "--insecure") as server:
        server.wait_for("Serving REST")
        assert models_status(port) == 200


@pytest.mark.parametrize(
    "name", ["api_key", "mesh_token", "redis", "api_keys_file", "ssl_certfile", "mesh_ca"]
)
@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_secret_is_an_error_wherever_it_is_given(tmp_path, name, value):
    (config := tmp_path / "config.toml").write_text(f'{name} = "{value}"')
    for sources in (
        ({}, None, {f"DAYBREAK_{name.upper()}": value}),
        ({name: value}, None, {}),
        ({}, config, {}),
    ):
        with pytest.raises(SetupError, match="is empty"):
            resolve(*sources)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [(("--zone", "edge-shop"), "--mesh-ca"), (("--kv-transport", "mooncake"), "Add --insecure")],
)
def test_an_unprotected_link_is_refused_before_the_model_is_read(tmp_path, redis_url, flags, remedy):
    done = daybreak("serve", tmp_path, "--role", "decode", "--redis", redis_url, *flags)
    assert done.returncode == 1 and remedy in done.stderr


def test_ranks_do_not_meet_on_every_interface(checkpoint, redis_url):
    ranks = ("--tensor-parallel-size", 2, "--nnodes", 2, "--master-addr", "0.0.0.0", "--mesh-token", "secret")
    done = daybreak("serve", checkpoint("llama"), "--role", "decode", "--redis", redis_url, *ranks)
    assert done.returncode == 1 and "is not a private address" in done.stderr


def test_the_metrics_port_outlasts_idle_connections_and_refuses_rebinding(redis_url):
    port = spare_port("127.0.0.1", "--metrics-port")
    flags = ("--role", "kvstore", "--redis", redis_url, "--metrics-port", port)
    with Server(*flags) as server, contextlib.ExitStack() as stack:
        server.wait_for("is ready")
        for number in range(300):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            idle.sendall(b"GET /hea" * (number % 2))
        assert [getattr(get(port, path), "status_code", None) for path in ("/health", "/ready")] == [200, 200]
        rebound = httpx.get(
            f"http://127.0.0.1:{port}/metrics", headers={"host": "a.example"}, trust_env=False
        )
        assert rebound.status_code == 403


@pytest.mark.long
def test_a_frozen_private_redis_is_replaced(start_mesh, checkpoint):
    with start_mesh(checkpoint("llama"), "--prefill", 0, OTEL_PROPAGATORS="tracecontext,b3") as mesh:
        [frozen] = redis_of(mesh)
        frozen.send_signal(signal.SIGSTOP)
        mesh.wait_for("Redis is back", seconds=60)
        eventually(lambda: not psutil.pid_exists(frozen.pid))
        assert mesh.complete("Hi")["usage"]["completion_tokens"] == 8


@pytest.mark.long
def test_a_promotion_on_one_host_outlasts_a_restart(start_mesh, checkpoint, cache, tmp_path):
    model = (checkpoint("llama"), "--prefill", 0)
    for is_first_run in (True, False):
        with (
            start_mesh(*model, XDG_STATE_HOME=str(tmp_path)) as mesh,
            Server(*model, *cache, "--revision-name", "v2", "--join", mesh.url) as joined,
        ):
            joined.wait_for("has joined")
            if is_first_run:
                assert daybreak("rollout", "v2", "--force", "--url", mesh.url).returncode == 0
            response = mesh.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
            assert response.headers["x-daybreak-revision"] == "v2"
