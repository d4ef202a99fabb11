"""Tests that a chat template that shows the date gets the time at which the request first arrived."""

from datetime import UTC, datetime

import redis

from testkit.checkpoints.common import CHAT_TEMPLATE
from tests.gateway.conftest import user
from tests.gateway.scripted import ScriptedMesh, until
from tests.gateway.streaming.test_resume import STREAM, joined, read_events


def test_a_stream_is_resumed_after_the_date_in_its_prompt_has_passed(folder, shared_redis, tmp_path):
    def now(seconds=None):
        return (datetime.fromtimestamp(seconds, UTC) if seconds else datetime.now(UTC)).strftime(pattern)

    pattern = "%Y-%m-%d %H:%M:%S"  # With seconds, so that the test need not wait for midnight.
    (template := tmp_path / "dated.jinja").write_text(f"{{{{ strftime_now('{pattern}') }}}}{CHAT_TEMPLATE}")
    with ScriptedMesh(folder, shared_redis, chat_template=template) as mesh:
        mesh.add("decode")
        whole = read_events(mesh.http.post("/v1/chat/completions", json={"messages": user("Hi")} | STREAM))
        name, shown = whole[0][1]["id"], now(whole[0][1]["created"])
        until(lambda: now() != shown)
        with redis.from_url(shared_redis) as store:
            [key] = store.keys(f"*:stream:default:{name.partition('-')[2]}")
            store.ltrim(key, 0, 2)  # Drop the reply's end, so that a worker has to continue it.
        assert joined(read_events(mesh.http.get(f"/v1/streams/{name}"))) == joined(whole)
        prompts = [request.sequence.token_ids[: len(shown)] for request in mesh.script.requests("decode")]
        assert list(map(bytes, prompts)) == [shown.encode()] * 2
