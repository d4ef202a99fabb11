"""Checks access control in a whole mesh that has API keys, TLS and mutual TLS.

Routes and methods are found by reflection, so new ones are covered automatically.
"""

import importlib
import pkgutil
import re
import ssl
from dataclasses import replace
from importlib import resources
from unittest.mock import MagicMock

import grpc
import httpx
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import daybreak
import daybreak.v1
from daybreak_core.errors import SetupError
from daybreak_core.mesh.rpc import credentials
from daybreak_core.mesh.tls import check_certificates
from daybreak_core.settings import Settings
from gateway.api.http.app import create_routes
from testkit.mesh import processes
from testkit.mesh.processes import eventually
from tests.certificates import certify
from tests.gateway.conftest import png

PROMPT = "My secret plan, which is long enough to fill several blocks. " * 3
NO_PROXY = ("grpc.enable_http_proxy", 0)
HEALTH = "/grpc.health.v1.Health/"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """Return the certificate that the mesh uses and trusts."""
    return certify(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Return a certificate from another authority, which the mesh must not trust."""
    return certify(tmp_path_factory.mktemp("tls") / "theirs", "DNS:elsewhere")


@pytest.fixture(scope="module")
def mesh(start_mesh, checkpoint, ours, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.toml"
    key_flags = {"admin": ("--admin",), "ann": ("--tenant", "ann"), "bob": ("--tenant", "bob")}
    keys = {name: processes.daybreak("key", file, *flags).stdout.strip() for name, flags in key_flags.items()}
    flags = (
        *("--api-keys-file", file, "--ssl-certfile", ours.chain, "--ssl-keyfile", ours.key),
        *("--mesh-ca", ours.authority, "--mesh-certfile", ours.chain, "--mesh-keyfile", ours.key),
        *("--kv-dir", tmp_path_factory.mktemp("kv")),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(ours.authority))
        with start_mesh(checkpoint("idefics3"), *flags, DAYBREAK_MESH_TOKEN="sesame") as mesh:
            mesh.http.close()
            mesh.keys, mesh.http = keys, connect(mesh, ours, keys["admin"])
            yield mesh
            assert not any(secret in mesh.output for secret in (*keys.values(), "secret plan", "sesame"))


def connect(mesh, ours, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    trust = ssl.create_default_context(cafile=ours.authority)
    return httpx.Client(base_url=mesh.url, headers=headers, verify=trust, trust_env=False)


def methods_of(services):
    return [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]


def outcome(channel, method, metadata=()):
    """Call a gRPC method with an empty request, and return the status code."""
    call = channel.unary_stream(method)(b"", metadata=metadata, timeout=10)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return grpc.StatusCode.OK


def test_every_route_requires_its_key(mesh, ours):
    paths = create_routes(MagicMock(), Settings()).openapi()["paths"]
    routes = [(method, re.sub("{.*}", "x", path)) for path in paths for method in paths[path]]
    assert len(routes) >= 12 and ("get", "/admin/console") in routes

    def answering(key, *statuses):
        with connect(mesh, ours, key) as http:
            return {path for method, path in routes if http.request(method, path).status_code in statuses}

    guarded = {path for _, path in routes} - {"/health", "/ready", "/", "/console/x"}
    assert answering(None, 401) == answering("wrong", 401) == guarded
    for_admins = {path for path in guarded if path.startswith(("/admin/", "/metrics"))}
    assert answering(mesh.keys["ann"], 401, 403) == for_admins
    assert answering(mesh.keys["admin"], 401, 403) == set()
    with connect(mesh, ours) as http:  # The console's public routes serve only its static files.
        for file in (resources.files("gateway.console") / "static").iterdir():
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            assert http.get(path).content == file.read_bytes()
    with pytest.raises(httpx.TransportError):
        httpx.get(mesh.url.replace("https", "http") + "/health", trust_env=False)


def test_every_public_method_requires_a_key(mesh, ours):
    trust = grpc.ssl_channel_credentials(ours.authority.read_bytes())
    signed = grpc.composite_channel_credentials(trust, grpc.access_token_call_credentials(mesh.keys["ann"]))
    with grpc.secure_channel(mesh.grpc_address, signed, [NO_PROXY]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        methods = methods_of(map(DescriptorPool(database).FindServiceByName, database.get_services()))
    assert {"/daybreak.v1.Inference/Resume", f"{HEALTH}Check"} <= set(methods)
    with grpc.secure_channel(mesh.grpc_address, trust, [NO_PROXY]) as channel:
        for method in methods:
            for metadata in ((), [("authorization", "Bearer wrong")]):
                is_refused = outcome(channel, method, metadata) == grpc.StatusCode.UNAUTHENTICATED
                assert is_refused != method.startswith(HEALTH), method
    with grpc.insecure_channel(mesh.grpc_address, [NO_PROXY]) as channel:
        assert outcome(channel, f"{HEALTH}Check") == grpc.StatusCode.UNAVAILABLE


def test_every_internal_method_requires_the_certificate_and_the_token(mesh, ours, theirs):
    names = [
        module.name for module in pkgutil.iter_modules(daybreak.v1.__path__) if module.name.endswith("_pb2")
    ]
    files = [importlib.import_module(f"daybreak.v1.{name}").DESCRIPTOR for name in names]
    methods = methods_of(service for file in files for service in file.services_by_name.values())
    right, wrong = (credentials(Settings(mesh_token=token)) for token in ("sesame", "barley"))

    def outcomes(address, shown, metadata):
        pair = (shown.key.read_bytes(), shown.chain.read_bytes()) if shown else ()
        tls = grpc.ssl_channel_credentials(ours.authority.read_bytes(), *pair)
        with grpc.secure_channel(address, tls, [NO_PROXY]) as channel:
            return {outcome(channel, method, metadata) for method in methods}

    services = mesh.services()
    assert [service["role"] for service in services] == ["gateway", "vision", "prefill", "decode", "kvstore"]
    for address in (service["address"] for service in services):
        assert (
            outcomes(address, None, right)
            == outcomes(address, theirs, right)
            == {grpc.StatusCode.UNAVAILABLE}
        )
        assert (
            outcomes(address, ours, wrong) == outcomes(address, ours, ()) == {grpc.StatusCode.UNAUTHENTICATED}
        )
    assert grpc.StatusCode.OK in outcomes(services[0]["address"], ours, right)


def test_every_port_is_on_loopback(mesh):
    sockets = [link for process in mesh.descendants() for link in process.net_connections("inet")]
    hosts = {link.laddr.ip.removeprefix("::ffff:") for link in sockets if link.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


def test_tenants_share_no_cache_and_a_drained_service_comes_back(mesh, ours):
    def ask(name):
        with daybreak.Client(mesh.grpc_address, api_key=mesh.keys[name], tls=ours.authority) as client:
            return client.chat(PROMPT, images=[daybreak.Image(png())], max_tokens=4, temperature=0)

    def drain(service, name="admin"):
        return processes.daybreak("drain", service, "--url", mesh.url, "--api-key", mesh.keys[name])

    replies = [ask(name) for name in ("ann", "bob", "ann")]
    assert [reply.usage.cached_tokens > 0 for reply in replies] == [False, False, True]
    assert mesh.total("prefilled_tokens", "decode") == 0

    [old] = [service["id"] for service in mesh.services("prefill")]
    assert "needs an admin key" in drain(old, "ann").stderr
    assert "There is no service 'nobody'" in drain("nobody").stderr
    assert drain(old).stdout == f"{old} has left the mesh.\n"
    assert ask("bob").token_ids == replies[0].token_ids
    eventually(lambda: [s for s in mesh.services("prefill") if s["id"] != old])


def test_unusable_certificates_are_explained(ours, theirs):
    good = Settings(mesh_ca=ours.authority, mesh_certfile=ours.chain, mesh_keyfile=ours.key)
    foreign = {"mesh_certfile": theirs.chain, "mesh_keyfile": theirs.key}
    for change, message in [
        ({"mesh_keyfile": None}, "Add --mesh-keyfile"),
        ({"ssl_keyfile": ours.key}, "Add --ssl-certfile"),
        ({"ssl_certfile": ours.chain, "ssl_keyfile": theirs.key}, "Cannot use --ssl-certfile"),
        ({"mesh_ca": ours.key}, "Give PEM files"),
        (foreign, "Peers would refuse"),
        (foreign | {"mesh_ca": theirs.authority}, "not valid for 'daybreak'"),
    ]:
        with pytest.raises(SetupError, match=message):
            check_certificates(replace(good, **change))
