"""The copy of a promotion in a ConfigMap, when writes fail or the object is replaced.

tests/operations checks the ordinary path against a real API server.
"""

import json
import shutil
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gateway import promotions
from tests.certificates import certify
from tests.gateway.revisions import Steps, add
from tests.gateway.scripted import ScriptedMesh, until


class Patches(BaseHTTPRequestHandler):
    """Answers with the server's `status`, and shows an accepted patch in its `volume` as a kubelet would."""

    def do_PATCH(self):
        patch = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if (status := self.server.status) == 200:
            for key, text in patch["data"].items():
                (self.server.volume / "staged").write_text(text)
                (self.server.volume / "staged").replace(self.server.volume / key)
        self.server.tokens.append(self.headers["authorization"])
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    certificate, volume = certify(tmp_path / "authority"), tmp_path / "volume"
    volume.mkdir()
    shutil.copy(certificate.authority, volume / "ca.crt")
    for name in ("token", "namespace", "name"):
        (volume / name).write_text("first")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.chain, certificate.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Patches) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.volume, server.status, server.tokens = volume, 200, []
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        monkeypatch.setattr(promotions, "REWRITE_SECONDS", 0.05)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(checkpoint, redis_url, api):
    """Each mesh has another token, so it finds no promotion in Redis or in a file."""
    return lambda token, **settings: ScriptedMesh(
        checkpoint("llama"),
        redis_url,
        role="gateway",
        mesh_token=token,
        promotions_config_map=api.volume,
        **settings,
    )


def saved(api):
    path = api.volume / "promotions.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line)["split"]["stable"] for line in lines]


def promote_v2(mesh):
    add(mesh, "old"), add(mesh, "new", revision="v2")
    Steps(mesh)("force")


def test_a_refused_write_is_logged_once_and_tried_again_with_the_new_token(start, api, caplog):
    api.status = 403
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: len(api.tokens) >= 3)
        assert mesh.client.generate("a").text == "new"
        assert caplog.text.count("gave 403 Forbidden") == 1
        (api.volume / "token").write_text("second")
        until(lambda: api.tokens[-1] == "Bearer second")
        api.status = 200
        until(lambda: saved(api) == ["v2"])
    with start("b") as mesh:
        add(mesh, "old"), add(mesh, "new", revision="v2")
        assert mesh.client.generate("a").text == "new"


def test_a_config_map_that_was_replaced_is_written_again(start, api):
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2"])
        (api.volume / "promotions.jsonl").unlink()
        until(lambda: saved(api) == ["v2"])


def test_a_gateway_for_another_revision_deletes_the_promotion(start, api):
    with start("a", revision_name="default") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2"])
    with start("b", revision_name="v3") as mesh:
        add(mesh, "chosen", revision="v3")
        assert mesh.client.generate("a").text == "chosen"
        until(lambda: saved(api) == [])
