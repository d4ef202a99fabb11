from tests.daybreak_engine.worker.conftest import mesh

__all__ = ["mesh"]
