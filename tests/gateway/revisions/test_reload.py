"""Tests that what is known of prompts that crash workers outlasts a reload of a revision's files."""

import contextlib

import pytest
from grpc import StatusCode

from daybreak.errors import ERROR_CODE_KEY
from daybreak_core.errors import STEP_FAILED
from daybreak_core.mesh.node import join
from daybreak_core.settings import Settings
from gateway.routing.quarantine import _IsolationLock
from testkit.checkpoints.common import CHAT_TEMPLATE
from tests.gateway.conftest import user
from tests.gateway.revisions.helpers import variant
from tests.gateway.scripted import NAME, ScriptedMesh, until

OTHER = "other/model"
FAILED_STEP = (0, StatusCode.INTERNAL)


@pytest.fixture
def mesh(checkpoint, shared_redis):
    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        mesh.script.trailers = ((ERROR_CODE_KEY, STEP_FAILED),)
        mesh.add("decode", NAME)
        yield mesh


def add_workers(mesh, tmp_path, mark):
    """Add two workers whose chat template starts with the character `mark`."""
    folder = variant(mesh.settings.model, tmp_path / mark, template=mark + CHAT_TEMPLATE)
    return [mesh.add("decode", OTHER, settings={"model": str(folder)}) for _ in range(2)]


def wait_for_template(mesh, mark):
    body = {"model": OTHER, "messages": user("a")}
    until(lambda: mesh.http.post("/tokenize", json=body).json().get("tokens", [])[:1] == [ord(mark)])


def test_a_ban_outlasts_a_reload(mesh, tmp_path):
    old, body = add_workers(mesh, tmp_path, "x"), {"model": OTHER, "prompt": "b"}
    wait_for_template(mesh, "x")
    mesh.script.faults["decode"] = [FAILED_STEP] * 3
    assert mesh.http.post("/v1/completions", json=body).status_code == 500
    add_workers(mesh, tmp_path, "y")
    for worker in old:
        mesh.cancel(worker.task)
    wait_for_template(mesh, "y")
    assert mesh.http.post("/v1/completions", json=body).json()["error"]["code"] == "request_set_aside"


def test_a_worker_that_is_reserved_for_an_earlier_request_gets_no_new_one(mesh, tmp_path):
    script, old = mesh.script, add_workers(mesh, tmp_path, "x")
    wait_for_template(mesh, "x")
    script.hangs["decode"] = 1
    with contextlib.ExitStack() as streams:

        def start(prompt):
            body = {"model": OTHER, "prompt": prompt, "stream": True}
            streams.enter_context(mesh.http.stream("POST", "/v1/completions", json=body))
            return script.calls[-1][0]

        first = start("suspect")
        mesh.cancel(next(worker for worker in old if worker is not first).task)
        new = add_workers(mesh, tmp_path, "y")
        # The request loses its worker and then fails on a new one, so the other is reserved for it.
        script.faults["decode"] = [FAILED_STEP]
        mesh.cancel(first.task)
        until(lambda: len(script.calls) == 3)
        wait_for_template(mesh, "y")
        new.remove(script.calls[2][0])
        assert [start(f"prompt {number}") for number in range(4)] == new * 4


async def test_a_revision_and_its_reloaded_copy_take_turns_to_isolate_requests(redis_url):
    async with join(Settings(redis=redis_url), "gateway") as node:
        old, new = (_IsolationLock(node, "model:default", lambda: None) for _ in range(2))
        assert [await lock._hold(60_000) for lock in (old, new, old)] == [True, False, True]
