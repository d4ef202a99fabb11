"""The connection to Redis, and the names of a deployment's keys."""

from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, ConnectionError, RedisError

from mesh.errors import SetupError

TIMEOUT_SECONDS = 2.0


def key_prefix(deployment: str) -> str:
    """Begins every key. The number is the version of what is stored under it."""
    return f"daybreak:1:{deployment}:"


def without_password(url: str) -> str:
    """The URL as it may be shown. A password can be before the host or in the query."""
    scheme, _, rest = url.partition("://")
    if "@" in rest.partition("?")[2]:  # Either of the two holds a stray character, so show neither.
        return f"{scheme}://..."
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


async def connect(url: str) -> Redis:
    """A client that has answered once. Later commands fail fast with RedisError while Redis is away."""
    try:
        parts = urlsplit(url)
        if "@" in parts.path + parts.fragment and parts.scheme != "unix":
            raise ValueError("an unescaped character cut the password short")
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=64,
            timeout=TIMEOUT_SECONDS,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            # One more try replaces a pooled connection that a restart of Redis has closed.
            retry=Retry(NoBackoff(), 1, supported_errors=(ConnectionError,)),
        )
    except ValueError:
        # The library's own message may quote the password.
        raise SetupError(
            "--redis is not a valid URL. Write redis://[:PASSWORD@]HOST:PORT[/DB], rediss://... or "
            "unix:///PATH, and percent-encode special characters in the password."
        ) from None
    client = Redis.from_pool(pool)
    try:
        await client.ping()
    except (RedisError, TypeError) as error:
        await client.aclose()
        raise SetupError(_explain(without_password(url), error)) from None
    return client


def _explain(shown: str, error: Exception) -> str:
    if isinstance(error, TypeError):
        return f"The query of --redis ({shown}) has an option that the Redis client lacks. Remove it."
    if isinstance(error, AuthenticationError) or "NOAUTH" in str(error):
        return f"Redis at {shown} needs another password. Give it as redis://:PASSWORD@HOST:PORT."
    return f"Cannot reach Redis at {shown} ({str(error).rstrip('.')}). Start it, or correct --redis."
