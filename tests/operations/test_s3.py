"""Checks that services load a model from a real S3 server."""

import os
import shutil

import pytest
import redis

from testkit.mesh.processes import FREE_PORTS, Mesh, Server
from tests.manifests import flipped, write_manifest
from tests.operations.servers import s3_store

pytestmark = pytest.mark.operations


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    write_manifest(folder := shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("s3") / "tiny"))
    return folder


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with s3_store(tmp_path_factory.mktemp("weed")) as store:
        store.mkdir("models")
        yield store


@pytest.fixture(scope="module")
def uploaded(store, folder):
    """Upload an intact and a damaged copy of the model.

    A new store accepts no data for 15 s, so the tests that do not use this fixture come first.
    """
    for name in ("sound", "damaged"):
        store.pipe({f"models/{name}/{path.name}": path.read_bytes() for path in folder.iterdir()})
    store.pipe("models/damaged/model.safetensors", flipped((folder / "model.safetensors").read_bytes()))


@pytest.fixture
def home(tmp_path):
    return {"HF_HOME": str(tmp_path / "home"), "DAYBREAK_CACHE_DIR": str(tmp_path / "packed")}


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("s3://models/absent", {}, "nothing at s3://models/absent"),
        ("s3://models/sound", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "refused to serve"),
    ],
)
def test_the_stores_refusals_are_explained(store, home, url, variables, message):
    with Server(url, "--prepare-only", **home, **variables) as command:
        assert command.process.wait(120) == 1
        assert message in " ".join(command.output.split())
        for unwanted in ("Traceback", "hunter2", os.environ["AWS_SECRET_ACCESS_KEY"]):
            assert unwanted not in command.output


def test_a_worker_from_the_store_answers_as_one_from_a_folder(uploaded, folder, home):
    replies = []
    for model in ("s3://models/sound", folder):
        with Mesh(model, "--prefill", 0, **home) as mesh:
            replies.append(mesh.complete("Hello", temperature=0, logprobs=1)["choices"])
    assert replies[0] == replies[1]


def test_a_damaged_file_is_named_and_stops_a_worker_but_not_a_gateway(uploaded, home, redis_url):
    url = "s3://models/damaged"
    with Server(url, "--role", "gateway", "--redis", redis_url, *FREE_PORTS, **home) as gateway:
        gateway.wait_for("Serving REST")
        with redis.Redis.from_url(redis_url) as client:
            records = b"".join(value for key in client.scan_iter(_type="hash") for value in client.hvals(key))
        assert url.encode() in records
        assert os.environ["AWS_SECRET_ACCESS_KEY"] not in f"{records}{gateway.output}"
    with Server(url, "--role", "decode", "--redis", redis_url, **home) as worker:
        assert worker.process.wait(120) == 1
        assert f"{url}/model.safetensors is damaged" in worker.output
        assert "Traceback" not in worker.output
