"""A field that would change a reply elsewhere is honoured or refused, and so is text under a wrong name."""

import pytest

import daybreak
from tests.gateway.conftest import user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def prompt_of(mesh, **body):
    mesh.http.post(CHAT, json=body).raise_for_status()
    return list(mesh.script.last_sequence.token_ids)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, {"messages": [{"role": "user", "text": "Why?"}]}, "messages[0].content"),
        (CHAT, {"messages": [*user("a"), {"role": "system", "tool_calls": []}]}, "messages[1].content"),
        (CHAT, {"messages": [*user("a"), {"role": "assistant", "value": "b"}]}, "messages[1].content"),
        (CHAT, {"messages": [{"role": "tool", "output": "b"}]}, "messages[0].content"),
        (CHAT, {"messages": user([{"type": "text", "content": "Why?"}])}, "messages[0].content[0].text"),
        (CHAT, {"messages": [{"role": "user", "content": None, "text": "Why?"}]}, "messages[0].content"),
        ("/tokenize", {"messages": [{"role": "user"}]}, "messages[0].content"),
        (MESSAGES, {"messages": [{"role": "user", "text": "Why?"}]}, "messages[0].content"),
        (MESSAGES, {"messages": user("a"), "system": [{"type": "text", "content": "b"}]}, "system[0].text"),
        (RESPONSES, {"input": [{"role": "user", "text": "Why?"}]}, "input[0].message.content"),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "content": "a"}]},
            "input[0].function_call_output.output",
        ),
    ],
)
def test_text_under_a_wrong_name_is_refused(mesh, route, body, param):
    response = mesh.http.post(route, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


def test_the_python_client_refuses_a_message_with_no_content(mesh):
    with pytest.raises(daybreak.InvalidRequestError, match=r"messages\[0\]\.content"):
        mesh.client.chat([{"role": "user"}])


def test_an_assistants_refusal_is_its_text(mesh):
    refusal, plain = (
        [*user("a"), {"role": "assistant", key: "No."}, *user("b")] for key in ("refusal", "content")
    )
    assert prompt_of(mesh, messages=refusal) == prompt_of(mesh, messages=plain)


def test_enable_thinking_is_the_templates_switch(agent):
    switched = prompt_of(agent, messages=user("a"), chat_template_kwargs={"enable_thinking": False})
    assert prompt_of(agent, messages=user("a"), enable_thinking=False) == switched
    assert prompt_of(agent, messages=user("a"), think=False) == switched
    assert prompt_of(agent, messages=user("a")) != switched


def test_do_sample_false_is_greedy_and_a_repeated_field_is_no_fault(mesh):
    prompt_of(mesh, messages=user("a"), do_sample=False, max_tokens=3, max_new_tokens=3)
    sampling = mesh.script.last_sequence.sampling
    assert (sampling.temperature, sampling.max_tokens) == (0, 3)


@pytest.mark.parametrize("mark", ["partial", "prefix"])
def test_a_marked_last_message_is_continued(mesh, mark):
    begun = {"role": "assistant", "content": "Because"}
    continued = prompt_of(mesh, messages=[*user("Why?"), begun], continue_final_message=True)
    assert bytes(continued[-7:]) == b"Because"
    assert prompt_of(mesh, messages=[*user("Why?"), begun | {mark: True}]) == continued
    earlier = prompt_of(mesh, messages=[begun | {mark: True}, *user("So?")])
    assert earlier == prompt_of(mesh, messages=[begun, *user("So?")])


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("lora", [{"id": 0, "scale": 1}], []),
        ("lora_path", "adapter", ""),
        ("max_new_tokens", 5, None),
        ("regex", "a+", None),
        ("thinking_budget", 10, -1),
        ("options", {"temperature": 0}, {}),
        ("extra_body", {"top_k": 1}, {}),
    ],
)
def test_another_servers_option_is_refused_unless_it_asks_for_nothing(mesh, name, value, neutral):
    for route, body in ((CHAT, {"messages": user("a")}), ("/v1/completions", {"prompt": "a"})):
        assert mesh.http.post(route, json=body | {name: neutral}).status_code == 200
        error = mesh.http.post(route, json=body | {name: value}).json()["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("route", "body", "remedy"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["abc"]}]}, "`image_url`"),
        (CHAT, {"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]}, "`parameters`"),
        (MESSAGES, {"tools": [{"name": "f", "parameters": {"type": "object"}}]}, "`input_schema`"),
        (MESSAGES, {"enable_thinking": False}, "`thinking`"),
    ],
)
def test_another_apis_spelling_is_refused_with_this_ones(agent, route, body, remedy):
    response = agent.http.post(route, json={"messages": user("a")} | body)
    assert response.status_code == 400
    assert remedy in response.json()["error"]["message"]
