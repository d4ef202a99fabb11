"""Tests which revision a request gets at each step of a rollout. A reply's text shows its revision."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import socket
import threading
import time

import grpc
import pytest
import redis

from daybreak.errors import ERROR_CODE_KEY
from daybreak_cli.commands.status import status
from daybreak_cli.http import HttpClient
from daybreak_cli.tools.rollout import admin_client
from daybreak_cli.tools.rollout.admin_client import RolloutClient
from daybreak_cli.tools.rollout.prompts import FixedPrompt
from daybreak_core.errors import STEP_FAILED
from daybreak_core.mesh.membership import Membership
from gateway.requests.input_processor import InputProcessor
from gateway.revisions import catalog, rollouts
from gateway.revisions.conversations import StickySessions
from gateway.routing import router
from testkit.checkpoints.common import CHAT_TEMPLATE
from tests.gateway.conftest import events, user
from tests.gateway.revisions.helpers import Steps, add, knows, states, variant
from tests.gateway.scripted import NAME, ScriptedMesh, resume, until

TEXTS = {"default": "the old one", "v2": "a newer one"}
ALMOST_ALL = 1 - 1e-12


@pytest.fixture(autouse=True)
def _quick_clocks(monkeypatch):
    monkeypatch.setattr(rollouts, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(router, "CANARY_WAIT_SECONDS", 0.05)


@pytest.fixture
def mesh(checkpoint, shared_redis):
    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        add(mesh, TEXTS["default"])
        yield mesh


@contextlib.contextmanager
def another_gateway(mesh):
    with ScriptedMesh(mesh.settings.model, mesh.settings.redis, deployment=mesh.settings.deployment) as other:
        until(lambda: knows(other, NAME, "v2"))
        yield other


def begin(mesh, share, **options):
    canary, steps = add(mesh, TEXTS["v2"], revision="v2", **options), Steps(mesh)
    steps("begin"), steps("hold", share)
    return canary, steps


def ask(mesh, messages=None, session="", **fields):
    """Send a request, and return the revision that answered, checking its name against the reply's text."""
    body = {"messages": messages or user("Hi"), **fields}
    response = mesh.http.post("/v1/chat/completions", json=body, headers={"x-session-id": session})
    assert response.status_code == 200, response.text
    revision, reply = response.headers["x-daybreak-revision"], response.json()
    assert (reply["system_fingerprint"], reply["choices"][0]["message"]["content"]) == (
        revision,
        TEXTS[revision],
    )
    return revision


def continued(opening, revision):
    return [*user(opening), {"role": "assistant", "content": TEXTS[revision]}, *user("Go on.")]


def wait_for_share(mesh, share):
    until(lambda: states(mesh)["v2"] == ("canary", share))


def test_a_new_revision_gets_no_traffic_even_when_it_alone_is_left(mesh, monkeypatch):
    monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0.1)
    canary = add(mesh, TEXTS["v2"], revision="v2")
    assert {ask(mesh, session=str(number)) for number in range(10)} == {"default"}
    assert states(mesh) == {"default": ("stable", 1), "v2": ("idle", 0)}
    assert mesh.http.get("/admin/status").json()["services"][-1]["revision"] in TEXTS
    mesh.cancel(mesh.workers[0].task)
    response = mesh.http.post("/v1/completions", json={"prompt": "a"})
    assert response.status_code == 503 and "daybreak rollout" in response.text
    assert not canary.mesh.script.calls
    assert "--force" in Steps(mesh).attempt("begin").text
    Steps(mesh)("force")
    assert ask(mesh) == mesh.client.generate("a").revision == "v2"


def test_conversations_stay_across_gateways_and_as_the_share_grows(mesh):
    ask(mesh, user("early"))
    _, steps = begin(mesh, 0.4)
    with another_gateway(mesh) as other:
        sessions = {name: ask(mesh, session=name) for name in map(str, range(20))}
        chats = {name: ask(mesh, user(name)) for name in sessions}
        assert set(sessions.values()) == set(chats.values()) == set(TEXTS)
        assert steps.totals(0.4, "v2") == ([*sessions.values(), *chats.values()].count("v2"), 0)

        def assert_all_stay():
            assert {name: ask(other, session=name) for name in sessions} == sessions
            assert {name: ask(other, continued(name, chats[name])) for name in chats} == chats
            assert ask(other, continued("early", "default")) == "default"

        steps("hold", ALMOST_ALL)
        wait_for_share(other, ALMOST_ALL)
        # New chats with the same first turns must not move the earlier chats to their revision.
        assert {ask(other, user(name)) for name in chats} == {"v2"}
        assert_all_stay()
        assert ask(other, session="new") == "v2" and steps.totals(ALMOST_ALL, "v2") == (1, 0)

        steps("promote", through=other)
        until(lambda: states(mesh) == {"default": ("retiring", 0), "v2": ("stable", 1)})
        assert_all_stay()
        assert ask(mesh, session="newer") == ask(mesh, user("newer")) == "v2"
        mesh.cancel(mesh.workers[0].task)
        assert {ask(other, session=name) for name in sessions} == {"v2"}


def test_a_gateway_that_is_still_reading_the_canarys_files_moves_no_conversation(mesh, monkeypatch, capsys):
    _, steps = begin(mesh, ALMOST_ALL)
    assert ask(mesh, session="a") == "v2"
    claim, fetch_bundle, is_assigned = StickySessions.claim, catalog.fetch_bundle, asyncio.Event()

    async def claim_and_tell(*arguments):
        result = await claim(*arguments)
        is_assigned.set()
        return result

    async def fetch_later(*arguments):
        await is_assigned.wait()
        return await fetch_bundle(*arguments)

    monkeypatch.setattr(StickySessions, "claim", claim_and_tell)
    monkeypatch.setattr(catalog, "fetch_bundle", fetch_later)
    with ScriptedMesh(mesh.settings.model, mesh.settings.redis, deployment=mesh.settings.deployment) as other:
        assert ask(other, session="a") == "v2"
        assert steps.totals(ALMOST_ALL, "v2") == (1, 0)
    steps("hold", 0.25)
    status(mesh.url)
    assert f"{NAME}: default is stable with 75%, v2 is canary with 25%" in capsys.readouterr().out


def test_the_traffic_split_and_the_sticky_sessions_outlast_redis_and_every_gateway(checkpoint, redis_url):
    with ScriptedMesh(checkpoint("llama"), redis_url) as mesh, redis.from_url(redis_url) as store:
        add(mesh, TEXTS["default"])
        _, steps = begin(mesh, ALMOST_ALL)
        assert ask(mesh, session="a") == "v2"
        steps("hold", 1e-12)
        store.flushall()
        until(lambda: any(store.hlen(key) > 1 for key in store.keys("*:sessions")))
        with another_gateway(mesh) as other:
            wait_for_share(other, 1e-12)
            assert (ask(other, session="a"), ask(other, session="b")) == ("v2", "default")
        steps("promote")
        until(lambda: all(w.node.members.splits.by_model[NAME].stable == "v2" for w in mesh.workers))
        mesh.cancel(mesh.gateway)
        store.flushall()
        with another_gateway(mesh) as other:
            assert ask(other) == "v2"


@contextlib.contextmanager
def restarting_gateway(mesh, monkeypatch):
    """Replace the gateway with one that finds no workers' records, as in a Redis that has just restarted.

    Yields the new gateway, and an event that makes the records visible.
    """
    read_records, is_discovered = Membership._read_records, threading.Event()

    def read_visible_records(self, records, now):
        if self.me.role == "gateway" and not is_discovered.is_set():
            records = [record for record in records if self.me.id.encode() in record]
        return read_records(self, records, now)

    mesh.cancel(mesh.gateway)
    monkeypatch.setattr(Membership, "_read_records", read_visible_records)
    with ScriptedMesh(mesh.settings.model, mesh.settings.redis, deployment=mesh.settings.deployment) as other:
        yield other, is_discovered


@pytest.mark.parametrize("call", ["hold", "promote", "answer", "lost"])
async def test_the_command_waits_for_a_restarted_gateway_to_discover_the_rollout(mesh, monkeypatch, call):
    add(mesh, TEXTS["v2"], revision="v2")
    async with HttpClient(mesh.url, None) as http:
        client = RolloutClient(http, "v2")
        serial = (await client.begin(force=False))["serial"]
    until(lambda: all(w.node.members.splits.by_model[NAME].serial == serial for w in mesh.workers))
    with restarting_gateway(mesh, monkeypatch) as (other, is_discovered):
        async with HttpClient(other.url, None) as client._http:
            client.last_outage_at = time.monotonic()
            if call == "lost":
                monkeypatch.setattr(admin_client, "DISCOVERY_SECONDS", 0.1)
                assert (await client.step("hold"))["outcome"] == "abandoned"
                return
            asyncio.get_running_loop().call_later(0.3, is_discovered.set)
            if call == "answer":
                answer = await client.answer(FixedPrompt("a prompt", {"prompt": "a"}), "v2")
                assert "".join(token for token, _ in answer).startswith(TEXTS["v2"])
            else:
                assert (await client.step(call))["outcome"] == {"hold": "", "promote": "promoted"}[call]


def test_a_rollout_whose_lease_expires_is_withdrawn_and_a_second_is_refused(mesh, monkeypatch):
    _, steps = begin(mesh, ALMOST_ALL)
    with another_gateway(mesh) as other:
        for step in ("begin", "force"):
            assert Steps(other).attempt(step).json()["error"]["code"] == "rollout_under_way"
        assert Steps(other)("promote")["outcome"] == "abandoned"  # Another rollout's id cannot end this one.
        assert ask(other, session="a") == "v2"
        monkeypatch.setattr(rollouts, "LEASE_SECONDS", 1)
        monkeypatch.setattr(rollouts, "GRACE_SECONDS", 0)
        steps("hold", ALMOST_ALL)
        mesh.cancel(mesh.gateway)
        until(lambda: states(other)["v2"] == ("idle", 0))
        assert ask(other, session="a") == "default"
        assert steps("promote", through=other)["outcome"] == "abandoned"


def test_a_gateway_stops_although_the_redis_client_swallows_the_cancellation(mesh, monkeypatch):
    begin(mesh, 0.5)
    calls = []

    async def renew(_):
        calls.append(None)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60 if len(calls) == 1 else 0)

    monkeypatch.setattr(StickySessions, "renew", renew)
    until(lambda: calls)
    mesh.cancel(mesh.gateway)
    assert len(calls) == 1


def test_a_reply_fails_over_within_its_revision_and_then_to_the_stable_one(mesh):
    first, steps = begin(mesh, ALMOST_ALL)
    first.mesh.script.hangs["decode"] = 3
    stream = mesh.client.generate_stream("a")
    deltas = [next(stream) for _ in range(3)]
    second = add(mesh, TEXTS["v2"], revision="v2")
    second.mesh.script.hangs["decode"] = 3
    mesh.cancel(first.task)
    deltas += [next(stream) for _ in range(3)]
    mesh.cancel(second.task)
    deltas += stream
    assert "".join(delta.text for delta in deltas) == TEXTS["v2"][:6] + TEXTS["default"][6:]
    assert [delta.revision for delta in deltas] == ["v2"] * 6 + ["default"] * 6
    assert ask(mesh) == "default"
    until(lambda: steps.totals(ALMOST_ALL, "v2") == (2, 2))


def test_no_request_fails_for_a_canary_that_cannot_answer_it(mesh):
    canary, steps = begin(mesh, ALMOST_ALL, max_model_len=50)
    assert ask(mesh, user("x" * 60)) == "default"
    canary.mesh.script.faults["decode"] = [(0, grpc.StatusCode.INTERNAL)] * 3
    canary.mesh.script.trailers = ((ERROR_CODE_KEY, STEP_FAILED),)
    body = {"messages": user("Hi"), "stream": True}
    chunks = events(mesh.http.post("/v1/chat/completions", json=body))
    assert {chunk["system_fingerprint"] for chunk in chunks} == {"default"}
    assert ask(mesh) == "default"  # The canary has set that prompt aside.
    assert mesh.http.post("/v1/completions", json={"prompt": "a", "top_p": 9}).status_code == 400
    until(lambda: steps.totals(ALMOST_ALL, "v2") == (2, 2))


def test_a_canary_whose_clients_give_up_is_not_judged_by_the_rest(mesh):
    canary, steps = begin(mesh, ALMOST_ALL)
    script = canary.mesh.script
    script.hangs["decode"] = 3
    stream = mesh.client.generate_stream("a")
    next(stream), stream.close()
    until(lambda: steps.totals(ALMOST_ALL, "v2") == (1, 0))
    script.hangs["decode"] = 0
    with socket.create_connection(("127.0.0.1", mesh.settings.port)) as client:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 15\r\n\r\n"
        client.sendall(head + b'{"prompt": "a"}')
        until(lambda: len(script.calls) == 2)
    until(lambda: steps.totals(ALMOST_ALL, "v2") == (2, 1))


def test_an_unforeseen_error_counts_as_a_failure(mesh, monkeypatch):
    _, steps = begin(mesh, ALMOST_ALL)
    monkeypatch.setattr(InputProcessor, "make_choices", lambda *_, **__: 1 / 0)
    response = mesh.http.post("/v1/completions", json={"prompt": "a"}, headers={"connection": "close"})
    assert response.status_code == 500
    until(lambda: steps.totals(ALMOST_ALL, "v2") == (1, 1))


def test_a_stream_that_no_worker_can_go_on_with_says_why(mesh, monkeypatch):
    monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0.1)
    mesh.workers[0].mesh.script.hangs["decode"] = 3
    stream = mesh.client.generate_stream("a", resumable=True)
    name = next(stream).request_id
    stream.close()
    mesh.cancel(mesh.workers[0].task)
    mesh.add("decode", fingerprint=b"of another release")
    with pytest.raises(grpc.RpcError, match="workers that began this reply are gone"):
        resume(mesh, name)
    assert not mesh.script.calls


def test_a_resumed_stream_keeps_its_revision_while_that_has_workers(mesh):
    canary, steps = begin(mesh, ALMOST_ALL)
    canary.mesh.script.hangs["decode"] = 3
    streams = [mesh.client.generate_stream("a", resumable=True) for _ in range(2)]
    names = [list(itertools.islice(stream, 3))[-1].request_id for stream in streams]
    for stream in streams:
        stream.close()
    canary.mesh.script.hangs.clear()
    steps("roll_back")
    with another_gateway(mesh) as other:
        assert "".join(response.text for response in resume(other, names[0])) == TEXTS["v2"]
        mesh.cancel(canary.task)
        text = "".join(response.text for response in resume(other, names[1]))
        assert text == TEXTS["v2"][:3] + TEXTS["default"][3:]


def test_another_template_is_used_and_another_tokenizer_needs_force(mesh, tmp_path):
    folder = mesh.settings.model
    canary, steps = begin(
        mesh, ALMOST_ALL, folder=variant(folder, tmp_path / "v2", template="!" + CHAT_TEMPLATE)
    )
    assert ask(mesh) == "v2" and canary.mesh.script.last_sequence.token_ids[0] == ord("!")
    steps("roll_back")
    add(mesh, "aha", revision="v3", folder=variant(folder, tmp_path / "v3", swapped="ab"))
    assert "other tokens" in Steps(mesh, "v3").attempt("begin").json()["error"]["message"]
    Steps(mesh, "v3")("force")
    assert mesh.client.generate("a").text == "bhb"


def test_only_an_admin_may_roll_out_or_choose_a_revision(checkpoint, shared_redis, tmp_path):
    digest = hashlib.sha256(b"ann").hexdigest()
    (keys := tmp_path / "keys.toml").write_text(
        f'version = 1\n[[keys]]\nsha256 = "{digest}"\ntenant = "ann"\n'
    )
    with ScriptedMesh(checkpoint("llama"), shared_redis, api_keys_file=keys, api_key="root") as mesh:
        add(mesh, TEXTS["default"]), add(mesh, TEXTS["v2"], revision="v2")

        def post(path, key, revision="v2"):
            headers = {"authorization": f"Bearer {key}", "x-daybreak-revision": revision}
            return mesh.http.post(path, content=json.dumps({"prompt": "a"}), headers=headers)

        for path in ("/v1/completions", "/admin/rollout", "/admin/join-file"):
            assert post(path, "ann").status_code == 403
        assert post("/v1/completions", "root").json()["choices"][0]["text"] == TEXTS["v2"]
        assert "It has: default, v2" in post("/v1/completions", "root", "v9").text
        assert "only: default, v2" in Steps(mesh, "v9").attempt("begin").text
        assert "already the stable" in Steps(mesh, "default").attempt("begin").text
