"""Checks that `verify` names each way in which a mesh's replies can differ, using a fake mesh."""

import asyncio
from collections import Counter

import pytest

from daybreak_cli.tools.sample_images import draw_colours
from daybreak_cli.tools.verify.mesh.admin_client import WORKERS_HEADER, MeshClient, ScoredReply
from daybreak_cli.tools.verify.mesh.checks import ReplyComparer, check_mesh
from daybreak_cli.tools.verify.mesh.fault_injection import _without_decode
from daybreak_cli.tools.verify.report import VerifyStage
from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.settings import Settings

WORKERS = ("prefill-a", "prefill-b", "decode-a", "decode-b", "vision-a", "vision-b")
COUNTERS = ("prefilled_tokens", "decoded_tokens", "busy_seconds")


class FaultyMeshClient(MeshClient):
    """Fakes a mesh whose tokens count up from the prompt's last, and are off by one where `fault` applies."""

    def __init__(self, fault):
        super().__init__("http://127.0.0.1", None, "model")
        self.fault, self.work, self.seen, self.open = fault, Counter(), set(), 0

    async def find_model(self):
        return {"max_model_len": 200}

    async def call(self, path, body=None, headers=None):
        if path == "/tokenize":
            return {"tokens": list(body["prompt"].encode())}
        if path == "/admin/status":
            common = {"state": "ready", "model": "model", "backend": "cpu", "address": "host:1"}
            counters = {name: dict.fromkeys(COUNTERS, self.work[name]) for name in WORKERS}
            if self.fault == "remote":
                counters["decode-b"] = {}
            if self.fault == "draining":
                counters["vision-b"]["state"] = "draining"
            return {
                "services": [{"id": name, "role": name[:-2], **common, **counters[name]} for name in WORKERS]
            }
        route, tokens = headers.get(WORKERS_HEADER, "").split(), list(body.get("prompt", [1]))
        self.work.update(name for name in route if self.fault != f"{name} unused")
        self.open += 1
        await asyncio.sleep(0)
        is_warm = tuple(tokens) in self.seen and len(tokens) > 32 and not body.get("echo")
        faults = {
            "warm": is_warm and self.open == 1,
            "batched": self.open > 1,
            "encoder": "vision-b" in route,
            "pair": route == [*WORKERS[1:3]],
        }
        self.seen.add(tuple(tokens))
        await asyncio.sleep(0)
        self.open -= 1
        reply = [(tokens[-1] + n + faults.get(self.fault, 0)) % 256 for n in range(body["max_tokens"])]
        scores = [-token / 100 for token in (tokens if body.get("echo") else []) + reply]
        logprobs = {"token_logprobs": scores, "top_logprobs": [{"a": score, "b": -9} for score in scores]}
        logprobs["content"] = [{"logprob": score, "top_logprobs": [{"logprob": score}]} for score in scores]
        usage = {"prompt_tokens_details": {"cached_tokens": 32 * is_warm}}
        return {"choices": [{"token_ids": reply, "logprobs": logprobs}], "usage": usage}


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        (None, []),
        ("warm", ["warm"]),
        ("batched", ["batched"]),
        ("pair", ["prefill-b > decode-a"]),
        ("encoder", ["vision-b against vision-a"]),
        ("vision-b unused", ["vision-b against vision-a"]),
        ("remote", ["some workers"]),
        ("draining", ["some workers"]),
        ("decode-b unused", ["prefill-a > decode-b", "prefill-b > decode-b", "decode-b"]),
    ],
)
async def test_a_fault_is_named(fault, failures):
    async with FaultyMeshClient(fault) as mesh:
        await check_mesh(stage := VerifyStage("mesh"), mesh, seed=0)
    assert [check.name for check in stage.checks if check.verdict != "ok"] == failures


@pytest.mark.parametrize("family", FAMILIES)
def test_an_rgba_copy_of_an_image_has_the_same_pixels_and_another_digest(checkpoint, family):
    if not (processor := load_image_processor(open_model(Settings(str(checkpoint(family)))))):
        pytest.skip("It reads only text.")
    image, rgba = draw_colours(3), draw_colours(3).convert("RGBA")
    assert (processor.pixels(image, "low") == processor.pixels(rgba, "low")).all()
    assert processor.digest(image, "low") != processor.digest(rgba, "low")


@pytest.mark.parametrize(("length", "is_judged"), [(2, False), (3, True)])
async def test_a_reply_that_a_fault_cuts_short_is_not_taken_for_one_that_ended_first(length, is_judged):
    async def events(*_):
        yield {"choices": [{"token_ids": [1, 2], "logprobs": {"token_logprobs": [-1, -1]}}]}

    async with FaultyMeshClient(None) as mesh:
        mesh.events = events
        reply = await _without_decode(mesh, {}, lambda *_: asyncio.sleep(0), length)
    assert (reply is not None) == is_judged


@pytest.mark.parametrize(
    ("tokens", "logprobs", "on_cpu", "on_gpu"),
    [
        ([1, 2, 3], [-1, -1, -1], True, True),
        ([1, 2, 3], [-1, -1, -1.001], False, True),
        ([1, 2, 3], [-2, -2, -2], False, False),
        ([1, 7, 7], [-1, -1, -5], False, True),  # The second token nearly ties.
        ([1, 2, 7], [-1, -1, -1], False, False),
        ([1], [-1], False, False),
    ],
)
def test_only_accelerators_may_round_differently(tokens, logprobs, on_cpu, on_gpu):
    expected, reply = (
        ScoredReply([1, 2, 3], [-1, -1, -1], [3, 0.01, 3], 0),
        ScoredReply(tokens, logprobs, [], 0),
    )
    for backend, is_sound in (("cpu", on_cpu), ("triton", on_gpu)):
        assert (
            ReplyComparer([{"backend": backend, "address": "host:1"}]).difference(reply, expected) is None
        ) == is_sound
