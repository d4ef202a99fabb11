from collections import Counter

import pytest

from daybreak_engine.worker.kv_transfer.sender import KVSender
from testkit.mesh.in_process import open_mesh

every_layout = pytest.mark.parametrize(
    "layout",
    [{"page_tokens": page_tokens, "num_slots": slots} for slots in (0, 6) for page_tokens in (32, 128)],
    ids=lambda layout: "{page_tokens}-{num_slots}".format(**layout),
)


@pytest.fixture
async def mesh(redis_url):
    async with open_mesh(redis_url) as mesh:
        yield mesh


@pytest.fixture
def calls(monkeypatch):
    """Count the calls that workers' senders serve, by method."""
    calls = Counter()

    def counted(method):
        async def serve(*arguments):
            calls[method.__name__] += 1
            await method(*arguments)

        return serve

    for name in ("Watch", "Fetch"):
        monkeypatch.setattr(KVSender, name, counted(getattr(KVSender, name)))
    return calls
