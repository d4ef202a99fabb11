import sys

import pytest

from tests.daybreak_engine.backends.triton.helpers import HAS_GPU


@pytest.fixture(scope="package", autouse=True)
def interpreter():
    """Turn on Triton's interpreter if there is no GPU.

    Triton reads `TRITON_INTERPRET` on import. Another test's library may already have imported it, so it is
    unloaded first.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            patch.setenv("TRITON_INTERPRET", "1")
            if "daybreak_engine.backends.triton.backend" not in sys.modules:
                for name in list(sys.modules):
                    if name.partition(".")[0] == "triton" and not name.startswith("triton._C"):
                        del sys.modules[name]
        yield
