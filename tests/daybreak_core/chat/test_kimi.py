"""Checks Kimi's chat format against renderings by mlx-vlm."""

import copy
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from daybreak_core.errors import RequestError
from gateway.requests.prompts import PromptBuilder
from tests.daybreak_core.helpers import kimi_model, to_chat
from tests.gateway.conftest import image_part, png, user

GOLDEN = json.loads((Path(__file__).parents[1] / "kimi_golden.json").read_text(encoding="utf-8"))["chats"]


@pytest.fixture
def model(tmp_path):
    return kimi_model(tmp_path)


def with_images(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if "image_url" in part:
                part |= image_part(png(size=tuple(map(int, part["image_url"]["url"].split("x")))))
    return messages


async def build(model, messages, **options):
    builder = PromptBuilder(model)
    (prompt,) = await builder.build([to_chat(with_images(messages), **options)])
    return prompt, builder.tokenizer.decode(prompt.token_ids)


@pytest.mark.parametrize("case", GOLDEN.values(), ids=GOLDEN)
async def test_text_and_ids_equal_those_of_the_reference(model, case):
    prompt, text = await build(model, case["messages"], **case["options"])
    assert text == case["text"]
    assert hashlib.sha256(json.dumps(prompt.token_ids).encode()).hexdigest() == case["ids_sha256"]


async def test_images_move_with_their_tool_results(model):
    prompt, _ = await build(model, GOLDEN["tools"]["messages"])
    assert [image.grid for image in prompt.images] == [(4, 6), (2, 4)]
    spans = [prompt.token_ids[image.offset :][: image.length] for image in prompt.images]
    assert [span.count(model.architecture.image_token_id) for span in spans] == [6, 2]


async def test_odd_histories_do_not_strand_a_chat(model):
    call = {"function": {"name": "f\ud83d", "arguments": "[1]"}}
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    _, text = await build(model, messages)
    assert 'role="system"<|sep|>a' in text
    assert 'tool="f\ufffd" index="1"<|sep|><|open|>json type="object"<|sep|>[1]' in text


async def test_refusals(model):
    with pytest.raises(RequestError, match="tool_call_id"):
        await build(model, [{"role": "tool", "content": "a"}])
    with pytest.raises(RequestError, match="low, medium, high"):
        await build(model, user("a"), reasoning_effort="some")
    assert await build(model, user("a"), reasoning_effort="medium") == await build(
        model, user("a"), reasoning_effort="high"
    )
    with pytest.raises(RequestError, match="--chat-template"):
        await build(
            replace(
                model, family="deepseek_v32", architecture=replace(model.architecture, image_token_id=None)
            ),
            user("a"),
        )


async def test_a_template_wins_and_frames_images_itself(model):
    template = "{{ messages[0].content if messages[0].content is string else '[BOS]<|media_pad|>[EOS]' }}"
    (model.folder / "chat_template.jinja").write_text(template)
    _, text = await build(model, user([{"image_url": {"url": "130x75"}}]))
    assert text == "[BOS]" + "<|media_pad|>" * 15 + "[EOS]"
