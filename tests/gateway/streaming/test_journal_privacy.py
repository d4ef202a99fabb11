"""Tests that access to Redis is not enough to read a resumable stream, or to change one."""

import pytest
import redis

from tests.gateway.streaming.test_resume import STREAM, read_events


@pytest.fixture
def store(shared_redis):
    with redis.from_url(shared_redis) as store:
        yield store


def kept_stream(mesh, store, **body):
    """Return the id of a finished resumable stream, and its journal's key."""
    name = read_events(mesh.http.post("/v1/completions", json=body | STREAM))[0][1]["id"]
    [key] = store.keys(f"*:stream:default:{name.partition('-')[2]}")
    return name, key


def test_a_journal_shows_neither_the_prompt_nor_the_cache_salt(mesh, store):
    name, key = kept_stream(mesh, store, prompt="my diagnosis", cache_salt="my salt")
    stored = b"".join(store.lrange(key, 0, -1))
    assert b"my diagnosis" not in stored and b"my salt" not in stored
    assert mesh.http.get(f"/v1/streams/{name}").status_code == 200


@pytest.mark.parametrize("change", ["another stream's item", "a moved item", "a cut item", "no head"])
def test_a_changed_journal_is_not_replayed(mesh, store, change):
    (name, key), (_, other_key) = (kept_stream(mesh, store, prompt=prompt) for prompt in "ab")
    if change == "no head":
        store.ltrim(key, 0, 0)
    else:
        items = {
            "another stream's item": store.lindex(other_key, 2),
            "a moved item": store.lindex(key, 1),
            "a cut item": store.lindex(key, 2)[:5],
        }
        store.lset(key, 2, items[change])
    response = mesh.http.get(f"/v1/streams/{name}")
    assert response.status_code == 400 and "Send the request again" in response.text
