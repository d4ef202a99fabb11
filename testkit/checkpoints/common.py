"""Provides the helpers that checkpoint writers share, and a tokenizer with one token per byte."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 384
SPECIALS = [
    "<|pad|>", "<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>",
    "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]  # fmt: skip
TOKEN_ID = {token: 256 + index for index, token in enumerate(SPECIALS)}
NAMED_TOKENS = {f"{name}_token": f"<|{name}|>" for name in ("pad", "bos", "eos")}
NAMED_IDS = {f"{key}_id": TOKEN_ID[token] for key, token in NAMED_TOKENS.items()}
CHAT_TEMPLATE = (
    "<|bos|>{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<image>{% endif %}{% endfor %}{% endif %}"
    "<|eos|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# The hybrid families put start and end tokens around an image, and use no tiles. The placeholder keeps its
# id.
MEDIA_TOKENS = {
    "image": "<|image|>", "image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>",
    "video": "<|video|>", "video_start": "<|begin_of_video|>", "video_end": "<|end_of_video|>",
}  # fmt: skip
MEDIA_IDS = {f"{name}_token_id": TOKEN_ID["<image>"] + index for index, name in enumerate(MEDIA_TOKENS)}
MILLION = 1 << 20


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def weights(**modules):
    return {f"{name}.weight": shape for name, shape in modules.items()}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tokenizer(folder, media_tokens=()):
    """Write the tokenizer, the chat template and the generation config.

    The first three `media_tokens` are an image's placeholder and the tokens before and after it.
    """
    specials, template = SPECIALS, CHAT_TEMPLATE
    if media_tokens:
        image, start, end, *_ = media_tokens
        specials = [*SPECIALS[: SPECIALS.index("<image>")], *media_tokens]
        template = template.replace("<image>", start + image + end)
    # Ids 0-255 are the bytes, as the printable characters that byte-level BPE uses for them.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(c for c in alphabet if ord(c) > 255))
    pieces = [chr(b) if chr(b) in alphabet else next(stand_ins) for b in range(256)] + specials
    pieces += [f"{pieces[32]}w{i}" for i in range(len(pieces), VOCAB_SIZE)]  # Decode-only words.
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    write_json(
        folder / "tokenizer_config.json", dict(tokenizer_class="PreTrainedTokenizerFast", **NAMED_TOKENS)
    )
    write_json(folder / "generation_config.json", NAMED_IDS)
