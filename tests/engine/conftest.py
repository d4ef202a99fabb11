from functools import cache

import pytest

from tests.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a family's tiny checkpoint, which tests must not change."""
    root = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda family: write_checkpoint(family, root / family))
