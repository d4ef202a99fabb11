import pytest

from tests.daybreak_engine.backends.ascend.check import checked_npu


@pytest.fixture
def npu():
    with checked_npu() as runtime:
        yield runtime


@pytest.fixture
def no_probe(monkeypatch):
    """Skip the start-up probe, which has its own tests, is slow, and would add to the counted NPU calls."""
    monkeypatch.setattr("daybreak_engine.weights.loader.check_operators", lambda *_: None)


@pytest.fixture
def real_heads(checkpoint):
    """Return a function that makes a family's checkpoint with real head sizes.

    Kimi K3 gets the four-layer `long` variant, because Kimi K3.1's checkpoint already covers all its kinds of
    layer.
    """
    return lambda family: checkpoint(family, real_heads=True, **{"long": True} if family == "kimi_k3" else {})
