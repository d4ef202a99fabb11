"""Tests routes and zones, with real members and a real prefix cache index."""

import itertools

import grpc
import numpy as np
import pytest
import redis

from daybreak.v1.inference_pb2 import GenerateRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub
from kvstore.frame import FrameKind
from kvstore.index import set_name
from kvstore.keys import KeyChain
from tests.gateway.admission.test_tenants import KEYS
from tests.gateway.scripted import ScriptedMesh, until


def route_of(mesh, prompt="a", session=""):
    with grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = InferenceStub(channel).Generate(
            GenerateRequest(prompt=prompt), metadata=[("x-session-id", session)]
        )
        assert "".join(response.text for response in call) == "Hello there"
        return dict(call.initial_metadata())["x-daybreak-route"]


@pytest.mark.parametrize(
    ("route", "zone", "short", "long"),
    [
        (None, "", "local", "split"),
        ("split", "", "split", "split"),
        (None, "cloud", "local", "split"),
        ("auto", "", "local", "split"),
        ("split", "cloud", "split", "split"),
        ("local", "", "local", "local"),
    ],
)
def test_the_route_follows_the_setting(folder, shared_redis, route, zone, short, long):
    with ScriptedMesh(folder, shared_redis, route=route) as mesh:
        mesh.add("decode", block_bytes=1000), mesh.add("prefill", zone=zone, block_bytes=1000)
        assert route_of(mesh) == short
        until(lambda: route_of(mesh, "a" * 3000) == long)  # Once the link is measured.
        assert bool(mesh.script.requests("prefill")) == (long == "split")


@pytest.mark.parametrize(("round_robin", "routes"), [(False, ["local", "split"]), (True, ["split", "split"])])
def test_on_one_host_only_a_prompt_shorter_than_a_block_is_not_split(
    folder, shared_redis, round_robin, routes
):
    with ScriptedMesh(folder, shared_redis, route=None, round_robin=round_robin) as mesh:
        mesh.add("decode"), mesh.add("prefill")
        replies = [mesh.http.post("/v1/completions", json={"prompt": [7] * length}) for length in (31, 32)]
        assert [reply.headers["x-daybreak-route"] for reply in replies] == routes


def test_a_prompt_goes_where_the_index_has_it_and_a_session_stays(bare_mesh, shared_redis):
    workers = [bare_mesh.add("decode", block_bytes=10**7) for _ in range(3)]
    for _ in workers:
        route_of(bare_mesh)
    chain = KeyChain(b"\x01", "default")
    chain.extend(np.array([*b"x" * 320], np.int32))
    with redis.from_url(shared_redis) as store:
        store.sadd(
            set_name(workers[1].node.key_prefix, workers[1].node.id), *map(FrameKind.BLOCK.of, chain.keys)
        )
    for request in ({"prompt": "x" * 330}, {"session": "mine"}):
        bare_mesh.script.calls.clear()
        for _ in range(3):
            route_of(bare_mesh, **request)
        [chosen] = {worker for worker, _ in bare_mesh.script.calls}
        assert chosen is workers[1] or "session" in request


def test_a_gateway_keeps_to_its_own_zones_decode_and_never_calls_another_edge(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, zone="edge-1") as mesh:
        mesh.add("prefill", zone="edge-2"), mesh.add("decode", zone="edge-2")
        assert mesh.http.get("/ready").status_code == 503
        cloud, own = mesh.add("decode", zone="cloud"), mesh.add("decode", zone="edge-1")
        assert mesh.http.get("/ready").status_code == 200  # Though it has no vision service.
        mesh.client.generate("a", n=3)
        mesh.cancel(own.task)
        until(lambda: own.node.id not in mesh.states())
        mesh.client.generate("a")
        assert [worker for worker, _ in mesh.script.calls] == [own] * 3 + [cloud]


def test_a_prompts_choices_share_its_route(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, route="auto") as mesh:
        mesh.add("decode"), mesh.add("prefill")
        mesh.client.generate("a" * 3000, n=4)
        assert all(request.source for request in mesh.script.requests("decode"))


def test_other_weights_in_the_cloud_do_not_displace_the_edges_own(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, zone="edge") as mesh:
        own = mesh.add("decode", zone="edge")
        for role in ("prefill", "decode"):
            mesh.add(role, zone="cloud", fingerprint=b"\x02")
        assert route_of(mesh) == "local" and mesh.script.calls[0][0] is own


def test_only_an_admin_chooses_the_workers(folder, shared_redis, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)

    def ask(*names, key="admin"):
        mesh.script.calls.clear()
        headers = {"x-daybreak-workers": " ".join(names), "authorization": f"Bearer {key}"}
        return mesh.http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code

    with ScriptedMesh(folder, shared_redis, api_key="admin", api_keys_file=keys) as mesh:
        prefills, decodes = ([mesh.add(role).node.id for _ in range(2)] for role in ("prefill", "decode"))
        for names in [*itertools.product(prefills, decodes), decodes[:1], decodes[:1]]:
            assert ask(*names) == 200
            assert {worker.node.id for worker, _ in mesh.script.calls} == set(names)
        assert (ask(decodes[0], key="ann"), ask("decode-0000")) == (403, 404)
