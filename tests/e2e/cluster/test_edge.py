"""Checks that an edge zone uses a cloud zone for prefill, and keeps serving when the link is cut."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from testkit.mesh.edge import DECODE_PORT, Edge
from testkit.mesh.hosts import needs_namespaces
from testkit.mesh.processes import eventually
from tests.gateway.conftest import image_part, png, user

pytestmark = [pytest.mark.long, needs_namespaces]


def ask(http, seed, image=False):
    """Send a seeded chat, and return the route that it took and the reply's tokens."""
    text = "".join(random.Random(seed).choices("abcdefgh ", k=1500))
    content = [image_part(png((seed % 256, 0, 0))), {"type": "text", "text": text}] if image else text
    body = {"messages": user(content), "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    response = http.post("/v1/chat/completions", json=body | {"seed": seed})
    assert response.status_code == 200, response.text
    return response.headers["x-daybreak-route"], response.json()["choices"][0]["token_ids"]


def test_the_edge_survives_a_cut_link_and_the_cloud_never_calls_it(checkpoint, cache):
    with Edge(
        checkpoint("kimi_k31"), *cache, cloud_roles=("prefill", "prefill", "prefill", "vision")
    ) as edge:
        edge.start()
        split, auto = edge.gateways["split"], edge.gateways["auto"]
        assert [ask(split, 0, image=True)[0], ask(edge.gateways["local"], 1, image=True)[0]] == [
            "split",
            "local",
        ]

        # The cloud's own gateway and decode worker do not use what the edge has cached.
        others = edge.add("cloud", "decode", *cache), edge.add("cloud", "gateway", "--grpc-port", 0)
        for server in others:
            server.wait_for("is ready")
        with edge.on_host("cloud"), httpx.Client(base_url="http://127.0.0.1:8000", trust_env=False) as cloud:
            assert ask(cloud, 1, image=True)[1] == ask(auto, 1, image=True)[1]
            assert len(cloud.get("/admin/status", timeout=30).json()["services"]) == len(edge.servers)
        assert edge.run("cloud", f"ss -Htan dst {edge.address['edge']}:{DECODE_PORT}") == ""

        edge.add("edge", "vision", *cache).wait_for("is ready")
        edge.limit("edge", 2)  # Slow the link, so that KV transfers are in progress when it is cut.
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda seed: ask(split, seed, image=seed % 3 == 0), range(10, 22))
            answered = [next(replies)]
            edge.cut("edge")
            answered += replies
        assert (answered[-1][0], ask(auto, 2, image=True)[0], auto.get("/ready").status_code) == (
            "local",
            "local",
            200,
        )

        edge.limit("edge", 1000)
        edge.mend("edge")
        seeds = iter(range(100, 10_000))
        eventually(lambda: ask(split, next(seeds))[0] == "split", seconds=60)
        with edge.on_host("cloud"), httpx.Client(base_url="http://127.0.0.1:8000", trust_env=False) as cloud:
            undisturbed = [ask(cloud, seed, image=seed % 3 == 0)[1] for seed in range(10, 22)]
            eventually(lambda: len(cloud.get("/admin/status").json()["services"]) == len(edge.servers))
        assert [tokens for _, tokens in answered] == undisturbed
        assert not any("Traceback" in server.output for server in edge.servers)
