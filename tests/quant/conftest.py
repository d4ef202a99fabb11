import os

import pytest


@pytest.fixture
def open_umask():
    """The usual umask, under which new files are readable by everyone."""
    previous = os.umask(0o022)
    yield
    os.umask(previous)
