import pytest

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
