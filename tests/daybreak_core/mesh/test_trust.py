"""Tests who may become a member: the generated mesh token, replayed records, and links between zones."""

import asyncio
import hmac
import stat
from dataclasses import replace

import pytest

from daybreak_core.errors import SetupError
from daybreak_core.mesh import membership
from daybreak_core.mesh.zones import check_advertised_address, check_zone_links
from daybreak_core.settings import Settings
from tests.certificates import certify
from tests.daybreak_core.mesh.test_node import started, until

# This address is reserved for documentation. It only appears in a record, and nothing calls it.
REMOTE_ADDRESS = "192.0.2.1:7000"


@pytest.fixture
def settings(redis_url, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return Settings(redis=redis_url)


async def record_of(node):
    return await node.redis.hget(f"{node.key_prefix}members", node.id)


async def sees(gateway, record):
    """Write a record as anyone with access to Redis could, and return whether the gateway believes it."""
    await gateway.redis.hset(f"{gateway.key_prefix}members", "planted", record)
    await gateway.members.announce(gateway.members.me)
    return bool(gateway.members.ready("decode"))


async def test_services_on_one_host_share_a_private_token_that_redis_cannot_forge(settings, tmp_path):
    async with started(settings, "gateway") as gateway:
        async with started(settings, "decode") as decode:
            await until(gateway, lambda: gateway.members.ready("decode"))
            assert [entry["state"] for entry in await gateway.mesh_status()] == ["ready", "ready"]
            body = (await record_of(decode)).partition(b" ")[2]
        assert not await sees(gateway, hmac.new(b"", body, "sha256").hexdigest().encode() + b" " + body)
    token = tmp_path / "daybreak" / "mesh-token"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (token.parent, token)] == [0o700, 0o600]


@pytest.mark.parametrize(("text", "mode", "cause"), [("\n", 0o600, "is empty"), ("x", 0o644, "Other users")])
async def test_an_empty_or_exposed_token_file_is_refused(settings, tmp_path, text, mode, cause):
    (token := tmp_path / "daybreak" / "mesh-token").parent.mkdir()
    token.write_text(text)
    token.chmod(mode)
    with pytest.raises(SetupError, match=cause):
        async with started(settings, "decode"):
            pass


async def test_the_record_of_a_dead_worker_cannot_be_replayed(settings, monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(membership, "EXPIRY_SECONDS", 0.4)
    async with started(settings, "gateway") as gateway:
        async with started(settings, "decode") as decode:
            record = await record_of(decode)
        await asyncio.sleep(1.5)
        assert not await sees(gateway, record)


@pytest.mark.parametrize("protection", ["none", "tls", "insecure"])
async def test_a_link_to_another_zone_needs_tls(settings, tmp_path, protection):
    if protection == "tls":
        files = certify(tmp_path / "tls")
        settings = replace(
            settings, mesh_ca=files.authority, mesh_certfile=files.chain, mesh_keyfile=files.key
        )
    settings = replace(settings, mesh_token="token", insecure=protection == "insecure")
    async with (
        started(replace(settings, zone="east"), "gateway") as gateway,
        started(replace(settings, zone="west"), "decode") as decode,
    ):
        await decode.members.announce(replace(decode.members.me, address=REMOTE_ADDRESS))
        await gateway.members.announce(gateway.members.me)
        assert bool(gateway.members.ready("decode")) == (protection != "none")
        if protection == "none":
            with pytest.raises(SetupError, match="links between zones need TLS"):
                async with started(replace(settings, zone="east"), "prefill"):
                    pass


@pytest.mark.parametrize("zone", ["eu", "edge-shop"])
def test_a_named_zone_needs_tls_to_a_remote_redis(tmp_path, zone):
    zoned = Settings(zone=zone, mesh_ca=tmp_path)  # The check connects to nothing.
    for url in ("redis://:secret@192.0.2.1", "redis+sentinel://127.0.0.1,192.0.2.1/main"):
        with pytest.raises(SetupError, match="rediss://"):
            check_zone_links(replace(zoned, redis=url))
        check_zone_links(replace(zoned, redis=url, zone=""))
        check_zone_links(replace(zoned, redis=url, insecure=True))
    for url in ("rediss://redis.invalid", "redis://127.0.0.1:6379", "unix:///redis.sock", None):
        check_zone_links(replace(zoned, redis=url))


@pytest.mark.parametrize("host", ["11.1.2.3", "[2a00::1]"])
def test_a_public_address_needs_tls_even_with_no_zone(tmp_path, host):
    # Both checks only look at the address.
    with pytest.raises(SetupError, match="rediss://"):
        check_zone_links(Settings(redis=f"redis://{host}"))
    check_zone_links(Settings(redis=f"rediss://{host}"))
    check_zone_links(Settings(redis=f"redis://{host}", insecure=True))
    with pytest.raises(SetupError, match="--mesh-ca"):
        check_advertised_address(Settings(), f"{host}:7000")
    check_advertised_address(Settings(mesh_ca=tmp_path), f"{host}:7000")
    check_advertised_address(Settings(insecure=True), f"{host}:7000")
    check_advertised_address(Settings(), "10.0.0.1:7000")


async def test_a_service_does_not_join_at_a_public_address_without_tls(settings, monkeypatch):
    # Loopback stands in for a public address.
    monkeypatch.setattr("daybreak_core.mesh.zones.is_public", lambda host: True)
    with pytest.raises(SetupError, match="to the public address"):
        async with started(settings, "decode"):
            pass
