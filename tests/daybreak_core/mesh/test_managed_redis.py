"""Tests the mesh with Redis as production runs it: with TLS, Sentinel or ACLs, and as a replica."""

import asyncio
import contextlib
import signal
import subprocess

import pytest
import redis

from daybreak_cli.launcher.private_redis import find_server
from daybreak_core.errors import SetupError
from daybreak_core.mesh import node
from daybreak_core.mesh.addresses import check_port, spare_port
from daybreak_core.mesh.redis_client import connect
from daybreak_core.settings import Settings
from tests.certificates import certify
from tests.daybreak_core.mesh.test_node import started, until


@pytest.fixture
def start_redis(tmp_path):
    """Return a function that starts Redis with given configuration lines, and gives its port and process."""

    def start(*lines, tls=None, sentinel=False):
        port = spare_port("127.0.0.1", "--redis")
        ports = [f"port {port}"]
        if tls:
            files = {"ca-cert": tls.authority, "cert": tls.chain, "key": tls.key}
            ports = ["port 0", f"tls-port {port}", "tls-replication yes", "tls-auth-clients no"]
            ports += [f'tls-{name}-file "{path}"' for name, path in files.items()]
        (folder := tmp_path / str(port)).mkdir()
        (folder / "conf").write_text("\n".join(["bind 127.0.0.1", *ports, *lines]))
        command = [find_server(), folder / "conf", *["--sentinel"] * sentinel]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        stack.enter_context(process)
        stack.callback(process.kill)
        if not any(b"Ready to accept" in line or b"+monitor" in line for line in process.stdout):
            assert tls, "Redis did not start."
            pytest.skip("This redis-server was built without TLS.")
        return port, process

    with contextlib.ExitStack() as stack:
        yield start


async def test_tls(start_redis, tmp_path):
    tls = certify(tmp_path / "tls")
    url = f"rediss://:hunter2@127.0.0.1:{start_redis('requirepass hunter2', tls=tls)[0]}"
    with pytest.raises(SetupError, match="ssl_ca_certs"):
        await connect(url)
    settings = Settings(redis=f"{url}?ssl_ca_certs={tls.authority}")
    async with started(settings, "decode"), started(settings, "gateway") as gateway:
        assert gateway.members.ready("decode")


@pytest.mark.parametrize("scheme", ["redis", pytest.param("rediss", marks=pytest.mark.long)])
async def test_the_mesh_follows_sentinel_to_a_new_master(start_redis, tmp_path, scheme, caplog):
    tls = certify(tmp_path / "tls") if scheme == "rediss" else None
    secrets = ("requirepass hunter2", "masterauth hunter2", "repl-diskless-sync-delay 0")
    port, master = start_redis(*secrets, tls=tls)
    _, replica = start_redis(*secrets, f"replicaof 127.0.0.1 {port}", tls=tls)
    assert any(b"Finished with success" in line for line in replica.stdout)
    watch = (
        f"monitor main 127.0.0.1 {port} 1",
        "auth-pass main hunter2",
        "down-after-milliseconds main 1000",
    )
    lines = ("requirepass hunter3", *(f"sentinel {line}" for line in watch))
    watcher, sentinel = start_redis(*lines, tls=tls, sentinel=True)
    assert any(b"+slave" in line for line in sentinel.stdout)

    absent, trust = check_port("127.0.0.1", 0, "--redis"), f"&ssl_ca_certs={tls.authority}" if tls else ""
    url = f"{scheme}+sentinel://:hunter2@127.0.0.1:{absent},127.0.0.1:{watcher}/main/1?sentinel_password=hunter3"
    for wrong, message in [("/other/1", "names a master"), ("", "not a valid URL")]:
        with pytest.raises(SetupError, match=message) as failure:
            await connect(url.replace("/main/1", wrong) + trust)
        assert "hunter" not in str(failure.value)
    settings = Settings(redis=url + trust)
    async with started(settings, "decode"), started(settings, "gateway") as gateway:
        assert all(await asyncio.gather(*(gateway.redis.ping() for _ in range(70))))  # More than the pool.
        master.kill()
        assert await asyncio.to_thread(any, (b"+switch-master" in line for line in sentinel.stdout))
        async with started(settings, "prefill"):
            await until(gateway, lambda: len(gateway.members.all()) == 3)
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cluster-enabled yes", "Redis Cluster"),
        ("replicaof 127.0.0.1 {primary}", "read-only replica"),
        ("user default on nopass ~* &* +@all -@scripting", "denies this user.*ACL"),
        ("user default on nopass ~other:* &* +@all", "denies this user.*ACL"),
        ("user default on nopass ~* resetchannels +@all", "denies this user.*ACL"),
        ("user default on nopass ~* &* +@all -rpush", "denies this user.*rpush"),
        ("maxmemory 1", "refuses a command.*maxmemory"),
    ],
)
async def test_a_redis_that_only_answers_ping_is_refused_with_the_cause(start_redis, line, cause):
    port, _ = start_redis(line.format(primary=start_redis()[0]))
    with pytest.raises(SetupError, match=f"(?i){cause}"):
        async with started(Settings(redis=f"redis://127.0.0.1:{port}"), "decode"):
            pass


async def test_the_documented_acl_rules_are_enough(start_redis):
    port, _ = start_redis("user mesh on >secret ~daybreak:* &* +@all -@dangerous")
    settings = Settings(redis=f"redis://mesh:secret@127.0.0.1:{port}")
    async with started(settings, "decode"), started(settings, "gateway") as gateway:
        assert gateway.members.ready("decode")
        assert not redis.Redis("127.0.0.1", port).keys("*probe*")


async def test_services_reconnect_when_their_primary_becomes_a_replica(start_redis, tmp_path):
    """A managed Redis moves its host name to the new primary. Here a link to a Unix socket moves."""
    old, new = (start_redis(f"unixsocket {name}.sock")[0] for name in ("old", "new"))
    (endpoint := tmp_path / "r").symlink_to(tmp_path / str(old) / "old.sock")
    settings = Settings(redis=f"unix://{endpoint}")
    async with started(settings, "gateway") as gateway:
        endpoint.unlink()
        endpoint.symlink_to(tmp_path / str(new) / "new.sock")
        redis.Redis("127.0.0.1", old).execute_command("REPLICAOF", "127.0.0.1", new)
        await until(gateway, lambda: gateway.members.redis_away)
        async with started(settings, "decode"):
            await until(gateway, lambda: gateway.members.ready("decode"))
            assert not gateway.members.redis_away


async def test_a_redis_that_freezes_while_a_service_loads_ends_its_start(start_redis, monkeypatch, caplog):
    monkeypatch.setattr(node, "REGISTER_TIMEOUT_SECONDS", 0.1, raising=False)
    caplog.set_level("INFO")
    port, server = start_redis()
    with pytest.raises(SetupError, match="cannot join the mesh: Redis has failed"):
        async with node.join(
            Settings(redis=f"redis://127.0.0.1:{port}?socket_timeout=0.5"), "decode"
        ) as decode:
            server.send_signal(signal.SIGSTOP)
            await decode.start(model="m")
    assert "is ready" not in caplog.text


async def test_a_user_who_may_not_subscribe_is_refused_at_the_start(start_redis):
    port, _ = start_redis("user default on nopass ~* &* +@all -subscribe")
    with pytest.raises(SetupError, match=r"denies this user a command .*subscribe"):
        await connect(f"redis://127.0.0.1:{port}")
