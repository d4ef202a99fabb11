import pytest

from testkit.mesh.processes import Mesh


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Return the flags that keep packed weights out of the user's own cache."""
    return ("--cache-dir", tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def start_mesh(cache):
    """Return a function such that `with start_mesh(model, *flags) as mesh` gives a running, ready mesh."""
    return lambda model, *flags, **options: Mesh(model, *cache, *flags, **options)
