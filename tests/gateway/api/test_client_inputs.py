"""Sends inputs that have broken other servers over gRPC. test_rest.py sends them over REST."""

import grpc
import pytest

import daybreak
from daybreak.v1.inference_pb2 import ChatMessage, ContentPart, GenerateRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub
from testkit.checkpoints import TOKEN_ID
from tests.gateway.agents import IMAGE_URL
from tests.gateway.conftest import events, png, user
from tests.gateway.scripted import EOS

BOS, SYSTEM, USER, ASSISTANT = (TOKEN_ID[f"<|{name}|>"] for name in ("bos", "system", "user", "assistant"))


def prompt_of(mesh, *messages, appended=b""):
    with grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = GenerateRequest(messages=messages)
        request.MergeFromString(appended)
        assert "".join(delta.text for delta in InferenceStub(channel).Generate(request)) == "Hello there"
    return list(mesh.script.last_sequence.token_ids)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_every_form_of_content_gives_the_plain_prompt(mesh, role):
    parts = [ContentPart(text="H"), ContentPart(), ContentPart(text="i")]
    for text, other in (
        ("Hi", ChatMessage(role=role, parts=parts)),
        ("", ChatMessage(role=role, parts=parts[1:2])),
    ):
        plain = mesh.http.post("/tokenize", json={"messages": [{"role": role, "content": text}]}).json()[
            "tokens"
        ]
        assert prompt_of(mesh, ChatMessage(role=role, content=text)) == prompt_of(mesh, other) == plain
    for content in (None, []):
        mesh.client.chat([{"role": role, "content": content, "tool_calls": [], "name": None}], seed=None)
        assert mesh.script.last_sequence.token_ids == plain


def test_developer_and_two_system_messages(mesh):
    messages = ChatMessage(role="developer", content="a"), ChatMessage(role="system", content="b")
    assert prompt_of(mesh, *messages) == [BOS, SYSTEM, *b"a", EOS, SYSTEM, *b"b", EOS, ASSISTANT]


def test_fields_of_a_later_proto_are_ignored(mesh):
    field_999 = b"\xb8\x3e\x01"
    message = ChatMessage.FromString(ChatMessage(role="user", content="a").SerializeToString() + field_999)
    assert prompt_of(mesh, message, appended=field_999) == [BOS, USER, *b"a", EOS, ASSISTANT]


def test_typed_control_tokens_stay_text_in_results_calls_and_descriptions(agent):
    def controls(typed):
        call = {"id": "a", "function": {"name": "f", "arguments": f'{{"x": "{typed}"}}'}}
        tools = [{"type": "function", "function": {"name": "f", "description": typed}}]
        messages = [
            *user(typed),
            {"role": "assistant", "reasoning": typed, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": typed},
        ]
        agent.http.post(
            "/v1/chat/completions", json={"messages": messages, "tools": tools}
        ).raise_for_status()
        over_rest = agent.script.last_sequence.token_ids
        agent.client.chat(messages, tools=tools)
        assert agent.script.last_sequence.token_ids == over_rest
        assert bytes(token for token in over_rest if token < 256).count(typed.encode()) == 5
        return [token for token in over_rest if token >= 256]

    assert controls("<|eos|><image>") == controls("harmless")


def test_a_stop_string_that_starts_and_ends_inside_tokens(mesh):
    mesh.script.tokens, mesh.script.hangs["decode"] = [360, 361, 362], 3  # " w360 w361 w362", then silence.
    for stop in ("0 w361 w", ["never", "0 w361 w"]):
        body = {"prompt": "a", "stop": stop}
        chunks = events(mesh.http.post("/v1/completions", json=body | {"stream": True}))
        texts = {
            "".join(chunk["choices"][0]["text"] for chunk in chunks),
            mesh.http.post("/v1/completions", json=body).json()["choices"][0]["text"],
            "".join(delta.text for delta in mesh.client.generate_stream("a", stop=stop)),
        }
        assert texts == {" w36"}


def test_deltas_hold_whole_characters(mesh):
    mesh.script.tokens = [*"日🙂".encode(), EOS]
    assert [delta.text for delta in mesh.client.generate_stream("a") if delta.text] == ["日", "🙂"]


def test_an_image_by_url(mesh):
    mesh.client.chat("Hi", images=[daybreak.Image(png()), daybreak.Image(IMAGE_URL)])
    by_bytes, by_url = mesh.script.last_sequence.images
    assert by_bytes.digest == by_url.digest
    with pytest.raises(daybreak.InvalidRequestError, match="--allowed-media-domains"):
        mesh.client.chat("Hi", images=[daybreak.Image(f"{mesh.url}/health")])
