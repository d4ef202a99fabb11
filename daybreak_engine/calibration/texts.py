"""The tokens to calibrate on: from plain text, from chats, or written by the model."""

import json
import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation import read_generation_defaults
from daybreak_core.chat.messages import ROLES, Chat, Message, ToolCall
from daybreak_core.chat.template import load_chat_format
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.text import read_text, well_formed
from daybreak_core.tokenizer.tokenizer import Tokenizer, load_tokenizer
from daybreak_engine.engine import EngineCore
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler.request import EngineCoreRequest

log = logging.getLogger(__name__)

WINDOW, MAX_CHAT_TOKENS = 512, 2048
CHARACTERS_PER_TOKEN = 8  # More than most text has.
MIN_TOKENS = 256
AT_ONCE = 32
TASKS = (
    "Write an encyclopedia article about {}.",
    "Write a short story that involves {}.",
    "Write a Python program that has to do with {}, and explain it.",
    "Make up a word problem about {}, and solve it step by step.",
    "Answer the questions that people most often ask about {}.",
    "Write a news report about {}, and then translate it into French and into Chinese.",
    "Give facts about {} as a table, and then as JSON.",
)
TOPICS = (
    "rivers", "a bakery", "the Roman Empire", "vaccines", "chess", "interest rates", "volcanoes", "a trial",
    "jazz", "databases", "football", "the Moon", "elections", "gardening", "prime numbers", "a train journey",
    "painting", "electric cars", "whales",
)  # fmt: skip


def read_sequences(model: Model, path: Path, tokens: int) -> list[list[int]]:
    """About so many tokens, from all over the file, in a fixed shuffled order."""
    text, tokenizer = read_text(path, "--calibration"), load_tokenizer(model)
    is_records = path.suffix.lower() in (".jsonl", ".json") or text.lstrip().startswith('{"')
    window, sequences, found = _window(model, tokens), dict[tuple[int, ...], None](), 0
    longest = max(window, min(MAX_CHAT_TOKENS, model.max_model_len, tokens // 8))
    for sequence in (_records if is_records else _passages)(model, tokenizer, text, path, window):
        # A repeat could be both fitted to and scored.
        if len(cut := tuple(sequence[:longest])) > 1 and cut not in sequences:
            sequences[cut] = None
            if (found := found + len(cut)) >= tokens:
                break
    if found < MIN_TOKENS or len(sequences) < 2:
        raise SetupError(
            f"--calibration {path} has only {found} tokens in {len(sequences)} distinct passages. Give at "
            f"least {MIN_TOKENS} in two, or leave it out, and the model writes its own text."
        )
    if found < tokens:
        log.warning("%s gave %d of %d tokens. A chat counts up to %d", path, found, tokens, longest)
    return list(map(list, sequences))


def _window(model: Model, tokens: int) -> int:
    return min(WINDOW, model.max_model_len, tokens // 4)


def _shuffled(items: list[Any]) -> list[Any]:
    return random.Random(0).sample(items, len(items))


def _windows(tokenizer: Tokenizer, text: str, window: int) -> list[list[int]]:
    opening, ids = tokenizer.encode("", add_special_tokens=True), tokenizer.encode_plain(text)
    step = window - len(opening)
    return [opening + ids[first : first + step] for first in range(0, len(ids) or 1, step)]


def _passages(model: Model, tokenizer: Tokenizer, text: str, path: Path, window: int) -> Iterator[list[int]]:
    """One window from each stretch of the text, and only then a second."""
    size, rests = min(window * CHARACTERS_PER_TOKEN, len(text) // 2 + 1), []
    for start in _shuffled(list(range(0, len(text), size))):
        first, *others = _windows(tokenizer, text[start : start + size], window)
        rests += others
        yield first
    yield from _shuffled(rests)


def _records(model: Model, tokenizer: Tokenizer, text: str, path: Path, window: int) -> Iterator[list[int]]:
    def fault(number: int, what: object) -> SetupError:
        return SetupError(
            f"Line {number} of --calibration {path} cannot be used: {what}. Each line must be like "
            '{"messages": [{"role": "user", "content": "Hi"}]} or {"text": "Hi"}.'
        )

    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [(number, _parse(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise fault(number, error) from None
        except (AttributeError, KeyError, TypeError):
            raise fault(number, "it has another shape") from None
    chat_format, rests = load_chat_format(model, tokenizer), []
    for number, record in _shuffled(records):
        if isinstance(record, str):
            first, *others = _windows(tokenizer, record, window)
            rests += others
            yield first
        elif chat_format is None:
            raise fault(number, "it is a chat, and the model has no chat template")
        else:
            try:
                yield chat_format.encode(record).token_ids
            except RequestError as error:
                raise fault(number, error) from None
    yield from _shuffled(rests)


def _parse(line: str) -> str | Chat:
    def plain(text: str) -> str:
        return well_formed(text)

    record = json.loads(line)
    if "messages" not in record:
        return plain(record["text"])
    messages = []
    for message in record["messages"]:
        if message["role"] not in ROLES:
            raise ValueError(f"the role must be one of {', '.join(ROLES)}")
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError("a message has no `content`")
        content = message.get("content") or []
        parts = [{"text": content}] if isinstance(content, str) else content
        if any("text" not in part for part in parts):
            raise ValueError("calibration takes only text, since vision towers stay in float")
        calls = [
            ToolCall(plain(call["function"]["name"]), plain(call["function"]["arguments"]), call.get("id"))
            for call in message.get("tool_calls") or ()
        ]
        texts = tuple(plain(part["text"]) for part in parts)
        messages.append(
            Message(message["role"], texts, tool_call_id=message.get("tool_call_id"), tool_calls=tuple(calls))
        )
    if not messages:
        raise ValueError("it has no messages")
    tools = record.get("tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("`tools` must be a list of objects")
    return Chat(messages, add_generation_prompt=False, tools=tools)


def write_sequences(
    settings: Settings, model: Model, tokens: int, advance: Callable[[int], None]
) -> list[list[int]]:
    """The model's replies to varied tasks, drawn from its own distribution as it is served by default."""
    tokenizer, window = load_tokenizer(model), _window(model, tokens)
    chat_format = load_chat_format(model, tokenizer)
    ends = read_generation_defaults(model, tokenizer).end_token_ids
    settings = replace(settings, device="cpu", quantization=None, max_num_seqs=AT_ONCE)
    model = replace(model, max_model_len=window)
    engine = EngineCore(
        load_runner(settings, model),
        max_model_len=window,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
    )
    sequences: list[list[int]] = []
    while (lacking := tokens - sum(map(len, sequences))) > 0:
        running = {}
        for number in range(len(sequences), len(sequences) + -(-lacking // window)):
            task = TASKS[number % len(TASKS)].format(TOPICS[number % len(TOPICS)])
            if chat_format:
                prompt = chat_format.encode(Chat([Message("user", (task,))])).token_ids
            else:
                prompt = tokenizer.encode(task + "\n\n", add_special_tokens=True)
            prompt = prompt[-(window // 2) :]
            sampling = SamplingParams(window - len(prompt), temperature=1, seed=number, stop_token_ids=ends)
            engine.add(sequence := engine.prepare(EngineCoreRequest(prompt, sampling)))
            running[sequence] = list(prompt)
            advance(len(prompt))
        while engine.has_work:
            for update in engine.step():
                if update.error:
                    raise update.error
                running[update.request] += update.token_ids
                advance(len(update.token_ids))
        sequences += running.values()
    return sequences
