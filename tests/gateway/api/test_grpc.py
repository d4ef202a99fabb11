"""Tests the gRPC API, through the Python clients and the bare stubs."""

import asyncio

import grpc
import httpx
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import daybreak
from daybreak.v1.inference_pb2 import GenerateRequest
from gateway.api.grpc.messages import CHAT_FIELDS
from gateway.requests.request import GenerationRequest
from testkit.checkpoints import VOCAB_SIZE
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import CACHED_TOKENS, EOS, ScriptedMesh, until

SERVICE = "daybreak.v1.Inference"


def connect(mesh):
    return grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)])


def test_every_field_of_the_proto_is_known_to_the_core_and_the_client():
    options = set(GenerateRequest.DESCRIPTOR.fields_by_name) - {"prompt", "prompt_token_ids", "messages"}
    assert options == set(daybreak.Options.__annotations__)
    in_core = set(GenerationRequest.__annotations__) - {"prompts", "echo"}  # Only REST completions echo.
    assert options - {"add_special_tokens", *CHAT_FIELDS} == in_core


def test_deltas(mesh):
    deltas = list(mesh.client.generate_stream("Hi", max_tokens=3, n=2, seed=4))
    for index, text in enumerate(["Hel", "ell"]):
        own = [(d.offset, d.text, d.token_ids, d.finish_reason) for d in deltas if d.index == index]
        assert own == [(i, c, [ord(c)], "length" if i == 2 else None) for i, c in enumerate(text)]
    assert [delta.usage for delta in deltas] == [None] * 5 + [daybreak.Usage(2, 6, CACHED_TOKENS)]
    assert {(delta.request_id, delta.seed) for delta in deltas} == {(deltas[0].request_id, 4)}


def test_unset_differs_from_zero(mesh):
    assert mesh.client.generate([1], max_tokens=0, temperature=0).token_ids == []
    assert mesh.script.last_sequence.sampling.temperature == 0
    assert mesh.client.generate([1]).token_ids == [*b"Hello there", EOS]
    assert mesh.script.last_sequence.sampling.temperature == 0.5


def test_stops_and_bias(mesh):
    assert mesh.client.generate("a", stop="o t", logit_bias={3: 1}).text == "Hell"
    assert mesh.script.last_sequence.sampling.logit_bias == {3: 1}
    reply = mesh.client.generate("a", stop_token_ids=[ord("o")])
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("Hell", list(b"Hello"), "stop")
    assert mesh.client.generate("a", ignore_eos=True, max_tokens=13).text == "Hello thereH"


def test_logprobs(mesh):
    (choice,) = mesh.client.generate("abc", max_tokens=2, logprobs=1, prompt_logprobs=0).choices
    assert choice.prompt_logprobs == [daybreak.TokenLogprobs(byte, -byte / 8, {}) for byte in b"bc"]
    assert choice.logprobs == [daybreak.TokenLogprobs(byte, -byte / 8, {65: -65 / 8}) for byte in b"He"]


def test_a_chat_gives_the_same_prompt_as_over_rest(mesh, tmp_path):
    (tmp_path / "red.png").write_bytes(png())
    text = "<image> half \ud83d"
    mesh.client.chat(
        [{"role": "developer", "content": None}, *user(text)], images=[daybreak.Image(tmp_path / "red.png")]
    )
    over_grpc = mesh.script.last_sequence
    messages = [{"role": "system", "content": ""}, *user([image_part(png()), "<image> half \ufffd"])]
    mesh.http.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
    over_rest = mesh.script.last_sequence
    assert (over_grpc.token_ids, over_grpc.images) == (over_rest.token_ids, over_rest.images)


def test_a_message_over_four_megabytes(mesh):
    assert mesh.client.chat("Hi", images=[daybreak.Image(png() + bytes(5 * 2**20))]).text == "Hello there"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "`prompt` is empty"),
        ([], {}, "exactly one of"),
        ([-1], {}, "`prompt_token_ids`.*0 to 383"),
        ([2**40], {}, "`prompt_token_ids`"),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}, "`logit_bias`.*0 to 383"),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, "`stop_token_ids`.*0 to 383"),
        ("a", {"temperature": float("nan")}, "`temperature`.*0 to 100"),
        ("a", {"n": 0}, "`n`.*1 to 256"),
        ("a", {"model": "x" * 65_536}, "The models are: tiny"),
        ([1] * 4096, {}, "4096 tokens.*context_length_exceeded"),
    ],
)
def test_bad_requests(mesh, prompt, options, message):
    with pytest.raises(daybreak.InvalidRequestError, match=message):
        mesh.client.generate(prompt, **options)
    assert not mesh.script.calls


def test_mistakes_in_using_the_client(mesh):
    with pytest.raises(TypeError, match="max_token"):
        mesh.client.generate("a", max_token=1)
    with pytest.raises(daybreak.InvalidRequestError, match="function_call"):
        mesh.client.chat([{"role": "assistant", "content": "", "function_call": {"name": "f"}}])
    with pytest.raises(ValueError, match="REST address"):
        daybreak.Client(mesh.url)
    with pytest.raises(daybreak.InvalidRequestError, match="cut short"):
        mesh.client.chat("Hi", images=[daybreak.Image(png()[:70])])


def test_a_deadline_ends_the_work(mesh):
    mesh.script.hangs["decode"] = 2
    with daybreak.Client(mesh.address, timeout=0.2) as client, pytest.raises(daybreak.DeadlineError):
        client.generate("a")


async def test_async_client(mesh):
    async with daybreak.AsyncClient(mesh.address) as client:
        assert (await client.chat("Hi", images=[daybreak.Image(png(), "low")])).text == "Hello there"
        with pytest.raises(daybreak.InvalidRequestError):
            await client.generate("")
        mesh.script.hangs["decode"] = 2
        stream = client.generate_stream("a")
        assert (await anext(stream)).text == "H"
        await stream.aclose()
        until(lambda: not mesh.open_calls())


def test_a_closed_client_says_so(mesh):
    mesh.script.hangs["decode"] = 1
    client = daybreak.Client(mesh.address)
    stream = client.generate_stream("a")
    next(stream)
    client.close()
    for use in (lambda: next(stream), client.models, lambda: client.generate("a")):
        with pytest.raises(daybreak.DaybreakError, match="was closed"):
            use()


async def test_a_closed_async_client_says_so_and_a_cancelled_task_stays_cancelled(mesh):
    mesh.script.hangs["decode"] = 1
    client = daybreak.AsyncClient(mesh.address)
    streams = [client.generate_stream("a") for _ in range(3)]
    for stream in streams:
        await anext(stream)
    waiting, cancelled = (asyncio.ensure_future(anext(stream)) for stream in streams[:2])
    await asyncio.sleep(0)
    cancelled.cancel()
    await client.close()
    for use in (waiting, anext(streams[2]), client.models(), client.generate("a")):
        with pytest.raises(daybreak.DaybreakError, match="was closed"):
            await use
    with pytest.raises(asyncio.CancelledError):
        await cancelled


def test_deltas_that_pile_up_are_merged_without_loss(mesh):
    deltas = list(mesh.client.generate_stream("a", n=2, max_tokens=300, ignore_eos=True, logprobs=0))
    assert len(deltas) < 600 and [bool(delta.usage) for delta in deltas].index(True) == len(deltas) - 1
    for index in range(2):
        token_ids = []
        for delta in (delta for delta in deltas if delta.index == index):
            assert delta.offset == len(token_ids)
            assert [entry.token_id for entry in delta.logprobs] == delta.token_ids
            token_ids += delta.token_ids
        assert token_ids == (mesh.script.tokens * 26)[index : index + 300]


def test_reflection(mesh):
    with connect(mesh) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        assert list(DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name) == [
            "Generate",
            "Resume",
            "ListModels",
            "Tokenize",
            "Detokenize",
        ]


def test_readiness_follows_the_workers(bare_mesh):
    def readiness():
        status = HealthStub(channel).Check(HealthCheckRequest(service=SERVICE)).status
        return bare_mesh.http.get("/ready").status_code, status == HealthCheckResponse.SERVING

    with connect(bare_mesh) as channel:
        with pytest.raises(daybreak.UnavailableError, match="No decode worker"):
            bare_mesh.client.generate("a")
        decode = bare_mesh.add("decode")
        assert readiness() == (503, False)
        bare_mesh.add("vision")
        assert readiness() == (200, True)
        bare_mesh.cancel(decode.task)
        until(lambda: readiness() == (503, False))


def test_the_api_key_guards_all_but_the_probes(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, api_key="secret") as mesh, connect(mesh) as channel:
        mesh.add("decode")
        assert mesh.client.generate("a").text == "Hello there"
        for key in (None, "wrong"):
            with (
                daybreak.Client(mesh.address, api_key=key) as client,
                pytest.raises(daybreak.AuthenticationError),
            ):
                client.generate("a")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=mesh.url, headers=headers, trust_env=False) as http:
                posts = ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize")
                refusals = [
                    *map(http.post, posts),
                    *map(http.get, ("/v1/models", "/metrics", "/admin/status")),
                ]
                assert {(r.status_code, r.json()["error"]["code"]) for r in refusals} == {
                    (401, "invalid_api_key")
                }
                assert (http.get("/health").status_code, http.get("/ready").status_code) == (200, 503)
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
