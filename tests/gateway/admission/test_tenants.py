"""Tests key files, and quotas that hold across gateways."""

import hashlib

import pytest
import redis
import typer
from typer.testing import CliRunner

import daybreak
from daybreak_cli.commands.key import key
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from gateway.admission import tenants
from gateway.admission.tenants import Keyring
from tests.gateway.scripted import ScriptedMesh, resume, until

FILE = """version = 1

[tenants.ann]  # Ann's café
share = 2
requests_per_minute = 6

[tenants.bob]
tokens_per_minute = 60
"""


def entry(name, tenant=None):
    return (
        f'\n[[keys]]\nsha256 = "{hashlib.sha256(name.encode()).hexdigest()}"\ntenant = "{tenant or name}"\n'
    )


KEYS = FILE + entry("ann") + entry("bob")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    return tmp_path / "keys.toml"


def make_key(*arguments):
    app = typer.Typer()
    app.command()(key)
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).output.strip()


def who(keyring, secret):
    caller = keyring.identify(f"Bearer {secret}".encode())
    return caller and (caller.tenant.name, caller.tenant.terms.share, caller.is_admin)


def ask(mesh, secret, **body):
    headers = {"authorization": f"Bearer {secret}"}
    return mesh.http.post("/v1/completions", json={"prompt": "a"} | body, headers=headers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_key_file_is_read_and_extended_however_it_was_saved(path, encoding, newline):
    path.write_bytes(KEYS.rstrip().replace("\n", newline).encode(encoding))
    assert who(Keyring(Settings(api_keys_file=path)), "ann") == ("ann", 2, False)
    secret = make_key(path, "--tenant", "ann", "--admin")
    keyring = Keyring(Settings(api_keys_file=path))
    assert (who(keyring, secret), who(keyring, "bob")) == (("ann", 2, True), ("bob", 1, False))
    assert "café" in path.read_text() and secret not in path.read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "version = 1"),
        ("version = 2", "the release that wrote it"),
        ("version = 1\nkeys = [", "not valid TOML"),
        ('version = 1\n[[keys]]\nsha256 = "hunter2"', "`keys 1 sha256`.*not the key"),
        ('version = 1\n[[keys]]\nkey = "hunter2"', "`keys 1 sha256`"),
        (FILE + "request_per_minute = 1", "`tenants bob request_per_minute`.*unknown"),
        (FILE + "share = 0", "`tenants bob share`"),
        (FILE + entry("ann", "a:b"), "letters, digits"),
        (KEYS + entry("ann", "bob"), "keys 1 and 3"),
    ],
)
def test_a_bad_key_file_is_explained(path, text, message):
    path.write_text(text)
    with pytest.raises(SetupError, match=message) as failure:
        Keyring(Settings(api_keys_file=path))
    assert "hunter2" not in str(failure.value)


def test_keys_come_and_go_without_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(tenants, "RELOAD_SECONDS", 0)
    first = make_key(path := tmp_path / "new.toml")
    keyring = Keyring(Settings(api_keys_file=path, api_key="operator"))
    second = make_key(path, "--tenant", "cat")
    with pytest.raises(SetupError, match="letters, digits"):
        make_key(path, "--tenant", 'x"\nadmin = true')
    everyone = [("default", 1, False), ("cat", 1, False), ("default", 1, True), None]
    assert [who(keyring, secret) for secret in (first, second, "operator", "")] == everyone
    path.write_text("version = 1")
    assert [who(keyring, secret) for secret in (first, second, "operator")] == [None, None, everyone[2]]


def test_quotas_hold_across_gateways_and_through_the_loss_of_redis(folder, redis_server, path):
    settings = {"api_keys_file": path, "api_key": "operator", "deployment": "shared"}
    with (
        ScriptedMesh(folder, redis_server.url, **settings) as first,
        ScriptedMesh(folder, redis_server.url, **settings) as second,
    ):
        first.add("decode")
        assert [ask(mesh, "ann", priority=-5).status_code for mesh in (first, second) * 3] == [200] * 6
        sequence = first.script.last_sequence
        assert (sequence.tenant, sequence.tenant_weight, sequence.priority) == ("ann", 2, 0)
        refusal = ask(first, "ann")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limit_exceeded")
        assert 5 < int(refusal.headers["retry-after"]) <= 10

        # 40 tokens are taken for each reply, and the 28 that it does not use are given back.
        assert ask(first, "bob", max_tokens=40).status_code == 200
        until(lambda: ask(second, "bob", max_tokens=40).status_code == 200, seconds=2)
        with daybreak.Client(first.address, api_key="bob") as client, pytest.raises(daybreak.OverloadedError):
            client.generate("a", max_tokens=50)

        redis_server.stop()
        assert [ask(second, name, max_tokens=1).status_code for name in ("ann", "bob")] == [429, 200]
        redis_server.start()
        with redis.from_url(redis_server.url) as store:

            def is_restored():
                assert ask(second, "ann").status_code == 429
                return store.keys("*:quota:ann:requests")

            until(is_restored)


def test_a_stream_is_its_own_tenants(folder, shared_redis, path):
    with ScriptedMesh(folder, shared_redis, api_keys_file=path, api_key="operator") as mesh:
        mesh.add("decode")
        with daybreak.Client(mesh.address, api_key="operator") as client:
            assert client.generate("a").text == "Hello there"
        name = ask(mesh, "ann", stream=True, resumable=True).text.split('"')[3]
        statuses = [
            mesh.http.get(f"/v1/streams/{name}", headers={"authorization": f"Bearer {secret}"}).status_code
            for secret in ("ann", "bob", "operator")
        ]
        assert statuses == [200, 404, 404]


def test_a_resumed_stream_pays_no_quota_again(folder, shared_redis, path):
    with ScriptedMesh(folder, shared_redis, api_keys_file=path, api_key="operator") as mesh:
        mesh.add("decode")
        mesh.script.hangs["decode"] = 2
        with daybreak.Client(mesh.address, api_key="bob") as client:
            stream = client.generate_stream("a", max_tokens=59, ignore_eos=True, resumable=True)
            name = next(stream).request_id
            mesh.script.hangs.clear()
            assert ask(mesh, "bob", max_tokens=20).status_code == 429
            assert len(resume(mesh, name, [("authorization", "Bearer bob")])) > 1
            stream.close()
        # The first connection's advance comes back once the gateway has seen it close.
        until(lambda: int(ask(mesh, "bob", max_tokens=39).headers["retry-after"]) <= 40, seconds=5)


def test_a_tenants_journals_have_a_quota(folder, shared_redis, path):
    path.write_text(KEYS.replace("share = 2", "resumable_bytes_per_minute = 3000"))
    with ScriptedMesh(folder, shared_redis, api_keys_file=path, api_key="operator") as mesh:
        mesh.add("decode")
        body = {"stream": True, "user": "x" * 2000}
        assert ask(mesh, "ann", resumable=True, **body).status_code == 200
        assert "3,000 resumable bytes a minute" in ask(mesh, "ann", resumable=True, **body).text
        assert ask(mesh, "ann", **body).status_code == 200
