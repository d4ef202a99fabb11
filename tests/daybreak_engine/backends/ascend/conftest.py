import pytest

from tests.daybreak_engine.backends.ascend.check import checked_npu


@pytest.fixture
def npu():
    with checked_npu() as runtime:
        yield runtime


@pytest.fixture
def no_probe(monkeypatch):
    """The probe has its own test. Here it would take time, and add its calls to the model's."""
    monkeypatch.setattr("daybreak_engine.weights.loader.check_operators", lambda *_: None)


@pytest.fixture
def real_heads(checkpoint):
    """Kimi K3.1 has all the layers that K3 has, so four will do for that."""
    return lambda family: checkpoint(family, real_heads=True, **{"long": True} if family == "kimi_k3" else {})
