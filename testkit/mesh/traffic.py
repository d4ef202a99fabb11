"""Generates seeded requests of every kind, and collects the parts of a reply that must be reproducible."""

import io

from PIL import Image

import daybreak

WORDS = ("dawn", "river", "stone", "über", "日本", "cloud", "field", "lamp", "42", "north")
# No reply is long enough to complete this schema, so every fault hits a grammar that is part-way through.
SCHEMA = {"type": "array", "minItems": 50, "items": {"enum": [*WORDS, 7, {"a": [None]}]}}


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def random_image(rng, detail="auto"):
    file = io.BytesIO()
    Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize((56, 56)).save(file, "PNG")
    return daybreak.Image(file.getvalue(), detail)


def random_request(rng, number, schemas=True):
    """Return random arguments for `chat`. Consecutive numbers differ in kind, so a few cover all kinds."""
    request = {
        "messages": words(rng, rng.randint(20, 50)),
        "images": [random_image(rng)] if number % 3 == 0 else [],
        "max_tokens": rng.randint(60, 100),
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": 1,
        "seed": rng.getrandbits(40),
        "n": 2 if number % 5 == 4 else 1,
        "priority": rng.randrange(2),
        "resumable": rng.random() < 0.5,
    }
    if number % 2:
        request |= {"temperature": 0.9, "top_p": 0.95, "presence_penalty": 0.3}
    if number % 7 == 6:
        request["prompt_logprobs"] = 0
    if schemas and number % 4 == 1:
        request |= {"output_format": {"json_schema": SCHEMA}, "ignore_eos": False}
    return request


async def answer(client, request):
    """Stream a chat, and return its choices and token counts. Assert that no delta skips or repeats."""
    deltas, lengths = [], [0] * request["n"]
    async for delta in client.chat_stream(**request):
        assert delta.offset == lengths[delta.index]
        lengths[delta.index] += len(delta.token_ids)
        deltas.append(delta)
    reply = daybreak.replies.join_deltas(deltas)
    return reply.choices, reply.usage.prompt_tokens, reply.usage.completion_tokens
