"""Fixtures for every suite."""

import pytest

from mesh.private_redis import PrivateRedis


@pytest.fixture
def redis_server():
    """A real, empty Redis, which a test may stop and start again."""
    with PrivateRedis() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
