"""Tests resumable streams, over two gateways."""

import asyncio
import itertools
import json

import pytest
import redis

import daybreak
from daybreak.replies import join_deltas
from daybreak_core.mesh.node import join
from daybreak_core.settings import Settings
from gateway.errors import UnavailableError
from gateway.streaming.journal import Journals
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import EOS, ScriptedMesh, resume, until

# Characters span tokens, and "ab" is held back as a possible stop string.
TOKENS = [*"éab日x".encode(), *b"abc", *b"never", EOS]
STREAM = {"stream": True, "resumable": True, "stream_options": {"include_usage": True}, "stop": "abc"}


@pytest.fixture(scope="module")
def other(full_mesh, folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, deployment=full_mesh.settings.deployment) as other:
        yield other


def read_events(response):
    """Return each event's id and data."""
    assert response.status_code == 200, response.text
    *blocks, last = response.text.strip().split("\n\n")
    assert last == "data: [DONE]"
    fields = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [(event.get("id"), json.loads(event["data"])) for event in fields]


def joined(events):
    """Return the events' content in a form that does not depend on how the choices were interleaved."""
    chunks = [chunk for _, chunk in events]
    choices = sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda c: c["index"])
    return (
        choices,
        {(chunk["id"], chunk["seed"], chunk["created"]) for chunk in chunks},
        chunks[-1]["usage"]["total_tokens"],
    )


@pytest.mark.parametrize("journal_lags", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": user([image_part(png())]), "logprobs": True}),
        ("completions", {"prompt": ["x", "yz"], "echo": True, "logprobs": 1, "max_tokens": 10}),
    ],
    ids=["chat", "completion"],
)
def test_rest_resumes_after_any_event(mesh, other, shared_redis, route, body, journal_lags):
    mesh.script.tokens = TOKENS
    whole = read_events(mesh.http.post(f"/v1/{route}", json=body | STREAM))
    name, calls = whole[0][1]["id"], len(mesh.script.calls)
    with redis.from_url(shared_redis) as store:
        [key] = store.keys(f"*:stream:default:{name.partition('-')[2]}")
        assert 290 < store.ttl(key) < 310
        for count in range(len(whole)):
            if journal_lags:  # As if Redis had been away since the first token.
                store.ltrim(key, 0, 2)
            headers = {"Last-Event-ID": whole[count - 1][0]} if count else {}
            rest = read_events(other.http.get(f"/v1/streams/{name}", headers=headers))
            assert joined(whole[:count] + rest) == joined(whole), count
    assert (len(mesh.script.calls) > calls) == journal_lags


def test_grpc_resumes_from_any_offset_and_ends_the_connection_before_it(mesh, other):
    mesh.script.hangs["decode"] = 4
    stream = mesh.client.generate_stream("a", resumable=True)
    first = [next(stream) for _ in range(4)][-1]
    mesh.script.hangs.clear()
    for offset in (4, 0, 7, 12):
        rest = resume(other, first.request_id, offsets=[offset])
        assert "".join(response.text for response in rest) == "Hello there"[offset:]
        assert (rest[0].offset, rest[0].seed) == (offset, first.seed)
        assert (rest[-1].finish_reason, rest[-1].usage.completion_tokens) == ("stop", 12)
    assert bytes(list(mesh.script.last_sequence.token_ids)) == b"aHell"
    assert resume(other, first.request_id, offsets=[12], finished=[0]) == []
    with pytest.raises(daybreak.UnavailableError, match="another connection"):
        next(stream)


def test_what_cannot_be_resumed_is_explained(mesh, folder, shared_redis, tmp_path):
    def refusal(name, event_id="", at=mesh):
        response = at.http.get(f"/v1/streams/{name}", headers={"Last-Event-ID": event_id})
        return f"{response.status_code} {response.json()['error']['message']}"

    body = STREAM | {"messages": user("Hi"), "max_tokens": 3}
    name = read_events(mesh.http.post("/v1/chat/completions", json=body))[0][1]["id"]
    assert refusal(mesh.client.generate("a").request_id).startswith("404 There is no stream")
    assert refusal("*").startswith("404 There is no stream")
    assert refusal(mesh.client.generate("a", resumable=True).request_id).startswith("404 That stream began")
    assert refusal(name, "one").startswith("400 Last-Event-ID is 'one'")
    assert refusal(name, "1.1").startswith("400 The stream has 1 choices")
    assert refusal(name, "4").startswith("400 The offset 4")
    unstreamed = mesh.http.post("/v1/completions", json={"prompt": "a", "resumable": True})
    assert "needs `stream`" in unstreamed.json()["error"]["message"]

    (tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    settings = {"deployment": mesh.settings.deployment, "chat_template": tmp_path / "other.jinja"}
    with ScriptedMesh(folder, shared_redis, **settings) as unlike:
        assert "another model or chat template" in refusal(name, at=unlike)


def test_the_client_finishes_on_another_gateway_though_redis_lost_everything(folder, redis_server):
    with ScriptedMesh(folder, redis_server.url) as first:
        settings = {"deployment": first.settings.deployment}
        with (
            ScriptedMesh(folder, redis_server.url, **settings) as second,
            daybreak.Client([first.address, second.address], timeout=20) as client,
        ):
            first.add("decode")
            expected = client.generate("a", n=2, logprobs=1, seed=5)
            redis_server.stop()
            first.script.hangs["decode"] = 5
            stream = client.generate_stream("a", n=2, logprobs=1, seed=5, resumable=True)
            deltas = list(itertools.islice(stream, 10))
            assert second.http.get(f"/v1/streams/{deltas[0].request_id}").status_code == 503
            redis_server.start()
            with redis.from_url(redis_server.url) as store:
                until(lambda: store.keys("*:stream:*"))
            first.script.hangs.clear()
            first.cancel(first.gateway)
            reply = join_deltas([*deltas, *stream])
            assert (reply.choices, reply.usage) == (expected.choices, expected.usage)
            assert {len(request.sequence.token_ids) for request in first.script.requests("decode")[-2:]} == {
                6
            }
        with (
            daybreak.Client([second.address, first.address]) as client,
            pytest.raises(daybreak.UnavailableError),
        ):
            client.generate("a")


def test_a_plain_request_costs_redis_nothing(folder, redis_url):
    def scripts_besides_heartbeats():
        statistics = store.info("commandstats")
        return statistics["cmdstat_evalsha"]["calls"] - statistics["cmdstat_hvals"]["calls"]

    with ScriptedMesh(folder, redis_url) as mesh, redis.from_url(redis_url) as store:
        mesh.add("decode")
        before = scripts_besides_heartbeats()
        mesh.client.generate("a")
        assert scripts_besides_heartbeats() == before
        mesh.client.generate("a", resumable=True)
        assert scripts_besides_heartbeats() > before


async def test_of_two_that_resume_at_once_only_one_goes_on(redis_url):
    async with join(Settings(redis=redis_url), "gateway") as node:
        journals = Journals(node, 60)
        await (first := journals.begin("ann", "grpc", b"")).save()
        outcomes = []
        for journal in [await journals.find("ann", first.request_id) for _ in range(2)] * 2:
            try:
                outcomes.append(await journal.save() is None)
            except UnavailableError:
                outcomes.append(False)
        assert sorted(outcomes[2:]) == [False, True]


async def test_a_slow_journal_is_sent_once_and_holds_nothing_up(redis_url):
    async def slow(keys, arguments):
        sizes.append(sum(map(len, arguments[3:])))
        await arrival.wait()
        return await append(keys, arguments)

    async with join(Settings(redis=redis_url), "gateway") as node:
        journals, sizes, arrival = Journals(node, 60), [], asyncio.Event()
        append, journals.append = journals.append, slow
        journal = journals.begin("ann", "grpc", bytes(100_000))
        for _ in range(3):
            await journal.save()
        arrival.set()
        await journal._writing
        await journal.save()
        assert [size > 100_000 for size in sizes] == [True, False] and not node.members.redis_away
