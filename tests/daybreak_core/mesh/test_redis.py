"""Tests the errors of connecting to Redis, and the private Redis server."""

import socket
from unittest.mock import AsyncMock

import pytest
from redis.asyncio import Redis

from daybreak_cli.launcher.private_redis import PrivateRedis, find_server
from daybreak_core.errors import SetupError
from daybreak_core.mesh.redis_client import connect, server_version


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:hunter2@{closed}", "Cannot reach Redis at redis://127.0.0.1:"),
        ("redis://{closed}?password=hunter2", "Cannot reach"),
        ("redis://{closed}?password=a@hunter2", "Cannot reach"),
        ("redis://:hunter2@{open}", "needs another password"),
        ("redis://{open}", "needs another password"),
        ("redis://:hunter2@{open}?colour=red", "an option"),
        ("redis://:hunter2/x@{open}", "percent-encode"),
        ("redis://:hunter2#x@{open}", "percent-encode"),
        ("redis://:hunter2?x@{open}", "percent-encode"),
        ("hunter2@{open}", "not a valid URL"),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(redis_url, url, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(open=redis_url.rpartition("@")[2], closed=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(SetupError, match=message) as failure:
            await connect(url)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("version", ["5.0.7", "6.0.16"])
async def test_an_old_server_is_refused(redis_url, monkeypatch, version):
    monkeypatch.setattr(Redis, "info", AsyncMock(return_value={"redis_version": version}))
    with pytest.raises(SetupError, match=f"Redis {version} at redis://127.* Use 6.2 or later"):
        await connect(redis_url)


async def test_a_server_may_keep_its_version_to_itself():
    with PrivateRedis() as server:
        async with await connect(server.url) as redis:
            assert await server_version(redis)
            await redis.execute_command("ACL", "SETUSER", "default", "-info")
        async with await connect(server.url) as redis:
            assert await server_version(redis) is None


def test_an_old_server_on_the_path_is_passed_over(tmp_path, monkeypatch):
    for name, version in (("redis-server", "6.0.16"), ("valkey-server", "10.0.1")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho Server v={version} sha=00000000:0\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_server() == str(tmp_path / "valkey-server")


async def test_the_private_server_stays_on_loopback_and_saves_nothing(redis_url):
    async with await connect(redis_url) as redis:
        configuration = await redis.config_get("*")
    assert [configuration[key] for key in ("bind", "save", "appendonly")] == ["127.0.0.1", "", "no"]


def test_a_broken_server_is_reported_in_its_own_words(tmp_path, monkeypatch):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho unsupported page size\nexit 1\n")
    (tmp_path / "redis-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="unsupported page size"):
        PrivateRedis().start()
