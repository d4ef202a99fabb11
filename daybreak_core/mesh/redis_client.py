"""Connects to Redis, checks that it accepts every command that Daybreak uses, and explains failures."""

import contextlib
import re
import secrets
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, ConnectionError, RedisError, ResponseError

from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import is_loopback

TIMEOUT_SECONDS = 2.0
SENTINEL_PORT = 26379
MIN_REDIS_VERSION = (6, 2)  # For SMISMEMBER.
_TIMEOUTS = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}

# Every command that services send, apart from SUBSCRIBE, with arguments for a probe on a scratch key.
_PROBE_COMMANDS = (
    ("SET {} 0", "GET {}", "EXISTS {}", "EXPIRE {} 1", "PEXPIRE {} 1000", "PUBLISH {} 0"),
    ("HSET {} a 0", "HSETNX {} a 0", "HGET {} a", "HVALS {}", "HDEL {} a"),
    ("SADD {} a", "SISMEMBER {} a", "SMISMEMBER {} a", "SREM {} a"),
    ("ZADD {} 0 a", "ZRANGEBYSCORE {} 0 0", "ZREM {} a"),
    ("RPUSH {} a", "LINDEX {} 0", "LLEN {}", "LRANGE {} 0 0"),
)
# This script's two keys are in different hash slots, as the heartbeat's are, so Redis Cluster refuses it.
_PROBE_SCRIPT = "redis.call('TIME') return redis.call('UNLINK', KEYS[1], KEYS[2])"


class _MasterPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Pools connections to the Redis master that Sentinel currently names, and blocks when none is free."""

    async def get_master_address(self) -> Any:
        try:
            return await super().get_master_address()  # type: ignore[no-untyped-call]
        except MasterNotFoundError:  # Its text describes the clients, and so may hold their password.
            raise MasterNotFoundError("no sentinel names a master") from None

    async def aclose(self) -> None:
        await super().aclose()
        for sentinel in self.sentinel_manager.sentinels:
            await sentinel.aclose()


def key_prefix(deployment: str) -> str:
    """Return the prefix of all of a deployment's Redis keys. The 1 in it is the data format's version."""
    return f"daybreak:1:{deployment}:"


def without_password(url: str) -> str:
    """Return a Redis URL that is safe to show: without its login or query, which can hold a password."""
    scheme, _, rest = url.partition("://")
    if "@" in rest.partition("?")[2]:  # An unescaped ? or @ makes the split ambiguous, so show nothing.
        return f"{scheme}://..."
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def first_host(url: str) -> str | None:
    """Return the host of a Redis URL, or the first one if it lists several sentinels."""
    return urlsplit("//" + urlsplit(url).netloc.rpartition("@")[2].partition(",")[0]).hostname


def is_remote_plaintext(url: str) -> bool:
    """Return whether connections by this URL may leave the host without TLS."""
    with contextlib.suppress(ValueError):  # `connect` explains a malformed URL.
        scheme = urlsplit(url).scheme
        if scheme == "redis":
            return not is_loopback(first_host(url) or "localhost")
        return scheme == "redis+sentinel"  # Even a local sentinel may name a master elsewhere.
    return False


async def connect(url: str, deployment: str = "default") -> Redis:
    """Connect to Redis, check that it accepts every command that Daybreak uses, and return the client.

    Raises SetupError if the check fails. If Redis goes down later, commands raise RedisError within seconds.
    `deployment` only selects the key prefix under which the check writes and deletes a scratch key.
    """
    options: dict[str, Any] = {
        "max_connections": 64,
        "timeout": TIMEOUT_SECONDS,
        # One more try replaces a pooled connection that a restart of Redis has closed.
        "retry": Retry(NoBackoff(), 1, supported_errors=(ConnectionError,)),
        **_TIMEOUTS,
    }
    try:
        parts = urlsplit(url)
        if "@" in parts.path + parts.fragment and parts.scheme != "unix":
            raise ValueError("an unescaped character cut the password short")
        if parts.password == "" and not parts.username:
            raise SetupError("The password in --redis is empty. Give it, or leave out the `:@`.")
        if parts.scheme in ("redis+sentinel", "rediss+sentinel"):
            pool: BlockingConnectionPool = _master_pool(url, options)
        else:
            pool = BlockingConnectionPool.from_url(url, **options)
    except (ValueError, TypeError):
        # The library's own message may quote the password.
        raise SetupError(
            "--redis is not a valid URL. Write redis://[:PASSWORD@]HOST:PORT[/DB], rediss://..., "
            "unix:///PATH or redis+sentinel://[:PASSWORD@]HOST:PORT,HOST:PORT/NAME[/DB], and "
            "percent-encode special characters in the password."
        ) from None
    client = Redis.from_pool(pool)
    try:
        await client.ping()
        if (version := await server_version(client)) and is_too_old(version):
            raise SetupError(f"Redis {version} at {without_password(url)} is too old. Use 6.2 or later.")
        await _try_commands(client, f"{key_prefix(deployment)}probe:{secrets.token_hex(8)}")
    except (RedisError, TypeError, SetupError) as error:
        await client.aclose()
        if isinstance(error, SetupError):
            raise
        raise SetupError(_explain(without_password(url), error)) from None
    return client


async def _try_commands(client: Redis, key: str) -> None:
    """Run each Redis command that Daybreak uses on the scratch key `key`, to raise if one is refused.

    PING is not enough, since a replica, a Cluster node and a restricted user all answer it.
    """
    await client.register_script(_PROBE_SCRIPT)([f"{key}:{{a}}", f"{key}:{{b}}"])
    async with client.pipeline() as transaction:
        for commands in _PROBE_COMMANDS:
            for command in commands:
                transaction.execute_command(*command.format(key).split())
            transaction.unlink(key)
        await transaction.execute()
    async with client.pubsub() as subscription:
        await subscription.subscribe(key)
        await subscription.get_message(timeout=TIMEOUT_SECONDS)  # An ACL error arrives as the first message.


async def server_version(client: Redis) -> str | None:
    """Return the server's version, or None if it does not disclose it."""
    try:
        return str((await client.info("server"))["redis_version"])
    except (RedisError, KeyError):  # A managed server may forbid INFO.
        return None


def is_too_old(version: str) -> bool:
    """Return whether a Redis version is below `MIN_REDIS_VERSION`. Return False if it cannot be parsed."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return numbers is not None and (int(numbers[1]), int(numbers[2])) < MIN_REDIS_VERSION


def _master_pool(url: str, options: dict[str, Any]) -> _MasterPool:
    """Return a connection pool for the master that a `redis+sentinel://` URL names.

    The URL's password is the master's. The sentinels' password is `sentinel_password` in the query.
    """
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    if not (path := re.fullmatch("/([^/]+)(?:/([0-9]*))?", parts.path)):
        raise ValueError("the master has no name")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not all(address.hostname for address in addresses):
        raise ValueError("a sentinel has no host")
    given: dict[str, Any] = dict(parse_url(f"redis://{login}{at}/{path[2] or 0}?{parts.query}"))
    tls = parts.scheme.startswith("rediss")
    for_sentinels = {
        **{name: given.pop(f"sentinel_{name}", None) for name in ("username", "password")},
        **{name: value for name, value in given.items() if name.startswith("ssl_")},
        **_TIMEOUTS,
        "ssl": tls,
        "retry": Retry(NoBackoff(), 0),  # Asking the next sentinel is better than retrying.
    }
    sentinels = [(str(address.hostname), address.port or SENTINEL_PORT) for address in addresses]
    manager = Sentinel(sentinels, sentinel_kwargs=for_sentinels)
    return _MasterPool(unquote(path[1]), manager, ssl=tls, **options | given)  # type: ignore[no-untyped-call]


def _explain(shown: str, error: Exception) -> str:
    """Return the cause and the remedy of a failure to connect. `shown` is the URL without its password."""
    if isinstance(error, TypeError):
        return f"The query of --redis ({shown}) has an option that the Redis client lacks. Remove it."
    if isinstance(error, MasterNotFoundError):
        return (
            f"No sentinel of {shown} names a master. Check their addresses, the master's name, and "
            "sentinel_password in the query."
        )
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"Redis at {shown} has a certificate that is not trusted for it. Add ?ssl_ca_certs=FILE."
    if isinstance(error, AuthenticationError) or "NOAUTH" in str(error):
        return f"Redis at {shown} needs another password. Give it as redis://:PASSWORD@HOST:PORT."
    if isinstance(error, ResponseError):
        return f"Redis at {shown} {_explain_response_error(error)}."
    return f"Cannot reach Redis at {shown} ({str(error).rstrip('.')}). Start it, or correct --redis."


def _explain_response_error(error: ResponseError) -> str:
    """Explain an error reply from Redis and its remedy, in words that follow "Redis at URL ...".

    The error's text is searched as well as its type, since Redis 6 wraps a script's errors in a generic one.
    """
    text = f"{type(error).__name__} {error}".lower()
    if re.search("cluster|movederror", text):
        return "is a node of Redis Cluster, which is not supported. Use a single primary, or Sentinel"
    if re.search("readonly|masterdown", text):
        return "is a read-only replica. Give --redis the primary's address, or a redis+sentinel:// URL"
    if re.search("permission|noperm|acl|the user", text):
        return (
            f"denies this user a command ({error}). Grant it the ACL rules `~daybreak:* &* +@all -@dangerous`"
        )
    return f"refuses a command that Daybreak needs ({error}). Use a writable primary that runs Lua scripts"
