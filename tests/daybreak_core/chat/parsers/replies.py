"""Provides a vocabulary of bytes and markers, and what each format's template writes for two calls."""

import json
import re
from itertools import pairwise

from daybreak.v1.sequence_pb2 import Sampling, SequenceUpdate
from daybreak_core.chat.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from daybreak_core.chat.parsers.parser import ParserConfig
from daybreak_core.chat.parsers.scanner import MarkerMap
from daybreak_core.tokenizer.detokenizer import Detokenizer
from gateway.requests.prompts import Prompt
from gateway.streaming.output_processor import Choice, merge_deltas


def wide(text):
    """Replace `|` and `~` with the look-alike characters in DeepSeek's markers."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


MARKERS = [
    "<end>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>",
    "</arg_value>", "<|tool_call|>", "<|open|>", "<|close|>", "<|sep|>", "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>",
    *map(wide, ["<|tool~calls~begin|>", "<|tool~calls~end|>", "<|tool~call~begin|>", "<|tool~call~end|>"]),
    *map(wide, ["<|tool~sep|>", "|DSML|"]),
]  # fmt: skip
END = 256
TOOLS = {
    "find": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "now": {},
}
CALLS = [("find", {"city": "12", "days": 3}), ("now", {})]
_FIND = '{"city": "12", "days": 3}'
WRITTEN = {
    "granite": '<|tool_call|>[{"name": "find", "arguments": FIND}, {"name": "now", "arguments": {}}]',
    "hermes": '<tool_call>\n{"name": "find", "arguments": FIND}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=find>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm45": "<tool_call>find\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "glm47": "<tool_call>find<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    "deepseek_v3": wide(
        "<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>find\n```json\nFIND\n```<|tool~call~end|>\n"
        "<|tool~call~begin|>function<|tool~sep|>now\n```json\n{}\n```<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v31": wide(
        "<|tool~calls~begin|><|tool~call~begin|>find<|tool~sep|>FIND<|tool~call~end|>"
        "<|tool~call~begin|>now<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v32": wide(
        '<|DSML|function_calls>\n<|DSML|invoke name="find">\n'
        '<|DSML|parameter name="city" string="true">12</|DSML|parameter>\n'
        '<|DSML|parameter name="days" string="false">3</|DSML|parameter>\n</|DSML|invoke>\n'
        '<|DSML|invoke name="now">\n</|DSML|invoke>\n</|DSML|function_calls>'
    ),
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
    "FIND<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "kimi_k3": '<|open|>tools<|sep|><|open|>call tool="find" index="1"<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>12<|close|>argument<|sep|>'
    '<|open|>argument key="days" type="number"<|sep|>3<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
}
WRITTEN = {name: text.replace("FIND", _FIND) for name, text in WRITTEN.items()}


class Vocabulary:
    """Fakes a tokenizer. Ids up to 255 are bytes, markers follow, and other pieces get ids on first use."""

    skipped_token_ids = (END,)

    def __init__(self, has_markers=True):
        spellings = MARKERS if has_markers else MARKERS[:1]
        self.markers = {spelling: END + number for number, spelling in enumerate(spellings)}
        self.pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, spellings)]
        self.token_bytes = self.pieces.__getitem__

    def encode(self, text, cut=range):
        """Tokenize text, starting tokens at the byte offsets `cut(length)`. A NUL keeps a marker as text."""
        token_ids = []
        for number, piece in enumerate(re.split(f"({'|'.join(map(re.escape, self.markers))})", text)):
            if number % 2:
                token_ids.append(self.markers[piece])
                continue
            data = piece.replace("\0", "").encode()
            for start, end in pairwise(sorted({0, *cut(len(data)), len(data)})):
                token_ids.append(data[start] if end == start + 1 else len(self.pieces))
                self.pieces += [data[start:end]] * (end > start + 1)
        return token_ids


def expecting(vocabulary, name, reasoning_state="after", **options):
    calls, thinking = (
        TOOL_CALL_FORMATS.get(name),
        REASONING_FORMATS["kimi_k3" if name == "kimi_k3" else "qwen3"],
    )
    marker_map = MarkerMap(vocabulary.markers, repr((calls, thinking)))
    return ParserConfig(marker_map, thinking, reasoning_state, calls, **{"tools": TOOLS} | options)


def deltas_of(vocabulary, expected, token_ids, stops=(), ends=None):
    """Yield the gateway's deltas for an output whose updates end at `ends`, by default at every token.

    An output without END counts as truncated by its length.
    """
    detokenizer = Detokenizer(vocabulary, vocabulary.skipped_token_ids)
    choice = Choice(Prompt([0]), Sampling(stop_token_ids=[END]), 0, detokenizer, stops, expected)
    for start, end in pairwise([0, *(range(1, len(token_ids)) if ends is None else ends), len(token_ids)]):
        reason = "length" if end == len(token_ids) else ""
        update = SequenceUpdate(offset=start, token_ids=token_ids[start:end], finish_reason=reason)
        if not choice.finish_reason and (delta := choice.absorb(update)):
            yield delta


def outcome(deltas, parse=json.loads):
    reply = merge_deltas(list(deltas))
    calls = [(call.name, parse(call.arguments)) for call in reply.tool_calls]
    return reply.reasoning, reply.text, calls, reply.finish_reason
