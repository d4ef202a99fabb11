"""Writes model folders that have tokenizer and image settings, but no weights."""

import base64
import json
import random

from daybreak_core.architectures.description import Architecture, Model
from daybreak_core.architectures.state import StateLayout
from daybreak_core.chat.messages import Chat
from gateway.api.openai.completions.messages import ChatMessage
from testkit.checkpoints.kimi import MEDIA

KIMI_CONTROLS = [
    "[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>",
    "<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>",
]  # fmt: skip
NOT_SPECIAL = {"<|open|>", "<|close|>", "<|sep|>"}
WORDS = [
    "the", "The", "HTTP", "don't", "I'LL", "camelCase", " ", "  ", "\n", "\r\n", "\t", "2024",
    "3.5", "é", "e\u0301", "日本語", "かな", "한글", "мир", "🙂", "<|", "|>", "message",
    "role", '="', '"', '">', "user", "think", "{}", "...",
]  # fmt: skip
RANKS = 700


def described(folder, family, image_token_id=None, **config):
    architecture = Architecture(
        vocab_size=RANKS + 256,
        hidden_size=8,
        max_positions=2**20,
        state=StateLayout(()),
        image_token_id=image_token_id,
    )
    return Model("tiny", folder, family, config, architecture, architecture.max_positions)


def write_tiktoken(folder):
    """Write a tiktoken vocabulary of all bytes, and merges from random text that also span words."""
    draw, tokens = random.Random(0), [bytes([byte]) for byte in range(256)]
    while len(tokens) < RANKS:
        text = "".join(draw.choices(WORDS, k=2)).encode()
        start = draw.randrange(len(text) - 1)
        size = next(size for size in range(1, 99) if text[start : start + size] not in tokens or size == 98)
        if size < 98:
            tokens.append(text[start : start + size])
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        token_id: {"content": spelling, "special": spelling not in NOT_SPECIAL}
        for token_id, spelling in enumerate(KIMI_CONTROLS, RANKS)
    }
    settings = {"added_tokens_decoder": added, "tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def kimi_model(folder, **image_settings):
    write_tiktoken(folder)
    settings = {"media_proc_cfg": MEDIA | image_settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    vision = {"patch_size": 14, "merge_kernel_size": [2, 2]}
    placeholder = RANKS + KIMI_CONTROLS.index("<|media_pad|>")
    return described(folder, "kimi_k31", placeholder, vision_config=vision)


def to_chat(messages, **options):
    """Build a `Chat` from messages in OpenAI's format, as the gateway does."""
    return Chat([ChatMessage.model_validate(message).to_message() for message in messages], **options)
