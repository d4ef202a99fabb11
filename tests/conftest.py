"""Defines the fixtures that all test suites share."""

import os
import signal
from functools import cache

import pytest
import uvloop

from daybreak_cli.launcher.private_redis import PrivateRedis
from testkit.checkpoints import write_checkpoint

# A shell's background job ignores SIGINT, and child processes inherit that. Restore the handler, so that
# tests can interrupt the processes that they start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_asyncio_loop_factories():
    """Run async tests on the event loop that the services use."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Keep generated secrets and saved promotions out of the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
        yield folder


@pytest.fixture
def redis_server():
    """Run a real, empty Redis server, which a test may stop and start again."""
    with PrivateRedis() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a function that gives a family's tiny checkpoint. It is shared, so tests must not change it."""
    root = tmp_path_factory.mktemp("checkpoints")
    return cache(
        lambda family, **options: write_checkpoint(family, root / "-".join([family, *options]), **options)
    )


@pytest.fixture
def open_umask():
    """Set the common umask 022, under which new files are readable by everyone."""
    previous = os.umask(0o022)
    yield
    os.umask(previous)
