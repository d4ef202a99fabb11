"""Tests the files and the state that the gateway serves for its console. Operations tests drive the page."""

import gc
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import grpc
import numpy as np
import pytest

import daybreak
from daybreak.v1.admin_pb2 import StatusResponse
from gateway.console import history, state, timelines
from gateway.console.history import ChartHistory
from gateway.observability.spans import MAX_STEPS, RequestSpans
from tests.gateway.admission.test_tenants import entry
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import ScriptedMesh, until

FILES = {file.name: file.read_text() for file in (resources.files("gateway.console") / "static").iterdir()}


@pytest.fixture
def always_fresh(monkeypatch):
    monkeypatch.setattr(state, "CACHE_SECONDS", 0)


def look(mesh):
    return mesh.http.get("/admin/console").raise_for_status().json()


def test_the_page_has_every_file_that_it_names_and_no_other(mesh):
    named = {name for text in FILES.values() for name in re.findall(r"[\"/](\w+\.(?:js|css|svg))\"", text)}
    assert named == FILES.keys() - {"index.html"}
    assert set(re.findall(r"\w+://[^/]+", "".join(FILES.values()))) == {
        "http://www.w3.org"
    }  # SVG's namespace.
    for path in ("/", *(f"/console/{name}" for name in named)):
        response = mesh.http.get(path)
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and not re.search(r"unsafe|\*|http", policy)
        assert mesh.http.get(path, headers={"if-none-match": response.headers["etag"]}).status_code == 304
    for name in ("index.html", "routes.py", "..%2Froutes.py"):
        assert mesh.http.get(f"/console/{name}").status_code == 404
    assert "console" not in mesh.http.get("/openapi.json").text


def test_a_timeline_has_its_steps_and_none_of_its_text(mesh, always_fresh):
    mesh.script.faults = {"decode": [(4, grpc.StatusCode.UNAVAILABLE)]}
    messages = user([image_part(png("navy")), {"type": "text", "text": "My secret"}])
    reply = mesh.http.post("/v1/chat/completions", json={"messages": messages}).json()
    until(lambda: look(mesh)["requests"][0]["outcome"] == "done")
    newest = look(mesh)["requests"][0]
    assert reply["id"] == f"chatcmpl-{newest['request_id']}"
    assert (newest["prompt_tokens"], newest["reply_tokens"], newest["failovers"]) == (
        reply["usage"]["prompt_tokens"],
        reply["usage"]["completion_tokens"],
        1,
    )
    calls = [step for step in newest["steps"] if step["worker"]]
    vision, prefill, decode = (worker.node.id for worker in mesh.workers)
    assert [step["worker"] for step in calls] == [vision, prefill, decode, prefill, decode]
    assert [step["kind"] for step in calls if step["error"]] == ["decode"]
    assert all(0 <= step["start"] <= newest["seconds"] for step in newest["steps"])

    mesh.http.post("/v1/completions", json={"prompt": "a", "model": "secret"})
    mesh.http.post("/v1/completions", json={"prompt": "secret", "stop": "secret", "max_tokens": 10**8})
    assert not re.search("secret|Hello|as scripted", json.dumps(look(mesh)))


def test_what_is_kept_is_bounded_and_trouble_outlasts_the_rest(bare_mesh, always_fresh):
    bare_mesh.add("decode")
    bare_mesh.script.faults = {"decode": [(0, grpc.StatusCode.INTERNAL)] * 20}
    with pytest.raises(daybreak.DaybreakError):
        bare_mesh.client.generate("Doomed")
    bare_mesh.script.faults = {}
    for _ in range(timelines.MAX_RECENT + 1):
        bare_mesh.client.generate("a", max_tokens=1)
    bare_mesh.client.generate("a", n=2 * MAX_STEPS, max_tokens=1)
    until(lambda: look(bare_mesh)["requests"][0]["outcome"] == "done")
    requests = look(bare_mesh)["requests"]
    assert [request["outcome"] for request in requests] == ["done"] * timelines.MAX_RECENT + ["failed"]
    assert len(requests[0]["steps"]) == MAX_STEPS <= requests[0]["steps_left_out"]


def test_a_request_is_let_go_however_it_ends(bare_mesh):
    def held():
        return sum(type(each) is RequestSpans and each.root.is_recording() for each in gc.get_objects())

    gc.collect()
    before = held()
    bare_mesh.add("decode")
    bare_mesh.script.faults = {"decode": [(2, grpc.StatusCode.UNAVAILABLE), (0, grpc.StatusCode.INTERNAL)]}
    statuses = [bare_mesh.http.post("/v1/completions", json={"prompt": "a"}).status_code for _ in range(2)]
    assert statuses == [500, 200]
    bare_mesh.script.hangs = {"decode": 2}
    with bare_mesh.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}):
        assert held() == before + 1
    until(lambda: held() == before)
    assert look(bare_mesh)["gateway"]["running"] == 0


def test_a_resumed_stream_is_listed_and_not_charted_again(bare_mesh, always_fresh):
    def latest_when(outcome):
        until(lambda: look(bare_mesh)["requests"][0]["outcome"] == outcome)
        minute = look(bare_mesh)["history"]["minute"]
        return {name: value for name, value in minute.items() if name != "tokens_per_second"}

    bare_mesh.add("decode")
    bare_mesh.script.hangs = {"decode": 5}
    body = {"prompt": "a", "stream": True, "resumable": True}
    with bare_mesh.http.stream("POST", "/v1/completions", json=body) as stream:
        name = json.loads(next(stream.iter_lines()).removeprefix("data: "))["id"]
    before = latest_when("cancelled")
    bare_mesh.script.hangs = {}
    bare_mesh.http.get(f"/v1/streams/{name}").raise_for_status()
    assert latest_when("done") == before != {}


def test_only_an_admin_gets_the_state(checkpoint, redis_url, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text("version = 1\n" + entry("ann") + entry("ops") + "admin = true\n")
    with ScriptedMesh(checkpoint("idefics3"), redis_url, api_key="root", api_keys_file=keys) as mesh:
        address = mesh.add("decode").node.address
        for key, status in {"root": 200, "ops": 200, "ann": 403, "wrong": 401, "": 401}.items():
            headers = {"authorization": f"Bearer {key}".strip()}
            response = mesh.http.get("/admin/console", headers=headers)
            assert (response.status_code, address in response.text) == (status, status == 200)
            assert mesh.http.get("/", headers=headers).text == FILES["index.html"]


def test_workers_are_asked_only_for_watchers_and_once_for_many(bare_mesh):
    asked = []
    bare_mesh.add("decode", counters=lambda: asked.append(time.monotonic()) or StatusResponse(running=7))
    asked.clear()
    bare_mesh.client.generate("a")
    assert not asked
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(look, [bare_mesh] * 24))
    assert 1 <= len(asked) <= 1 + (time.monotonic() - began) / state.CACHE_SECONDS
    until(lambda: look(bare_mesh)["services"][0].get("counters", {}).get("running") == 7)
    until(lambda: look(bare_mesh)["history"]["minute"]["tokens_per_second"] > 0)


@pytest.mark.parametrize("count", [1, 7, 90, 20_000])
def test_the_last_minute_agrees_with_numpy(count):
    random.seed(count)
    past, values = ChartHistory(0), np.random.default_rng(count).uniform(1, 2, count)
    past.record_request(1, 99, 99, 1000, 0)  # Too old.
    for index, value in enumerate(values):  # The two intervals get unequal numbers of requests.
        past.record_request(150 if index else 140, value, None, 10, 4)
    past.record_tokens(150, 620)
    minute = past.describe(152)["minute"]
    expected = np.percentile(values, (50, 95), method="inverted_cdf")
    tolerance = 1e-5 if count <= history.SAMPLE_SIZE else 0.15
    assert [minute["first_token_p50"], minute["first_token_p95"]] == pytest.approx(expected, abs=tolerance)
    assert (minute["hit_rate"], minute["tokens_per_second"], "per_token_p50" in minute) == (0.4, 10, False)


def test_the_charts_span_from_a_minute_to_a_quarter_of_an_hour():
    past = ChartHistory(0)
    assert len(past.describe(1)["points"]) == len(past.describe(500)["points"]) == 13
    for now in range(500, 5000):
        past.record_tokens(now, 3)
    assert past.describe(5000)["points"] == [{"tokens_per_second": 3}] * (history.MAX_INTERVALS - 1)
    assert past.describe(1e9)["points"] == [{"tokens_per_second": 0}] * 13
