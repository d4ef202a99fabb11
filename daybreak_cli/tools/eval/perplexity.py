"""Perplexity on a text. It is cut from its start into windows, and the second half of each is scored."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import TypeVar

from daybreak_cli.endpoint import Endpoint, ServerError
from daybreak_cli.tools.eval.run import Result, for_each
from daybreak_core.errors import SetupError

USUAL_CHARACTERS = 4  # Of a token.
PIECE_CHARACTERS = 32_000

S = TypeVar("S", str, list[int])


def cut_windows(whole: S, size: int, most: int) -> list[S]:
    return [whole[start : start + size] for start in range(0, len(whole) - size + 1, size)[:most]]


def first_scored(size: int) -> int:
    """The position of a window's first token whose probability counts."""
    return size // 2 + 1


async def measure_perplexity(
    server: Endpoint, text: str, size: int, most: int, at_once: int, limit: float | None
) -> Result:
    with server.explained("tokenize the text"):
        tokens = await _tokenize(server, text, size * most)
    windows: Sequence[str | list[int]] = (
        cut_windows(tokens, size, most) if tokens else cut_windows(text, USUAL_CHARACTERS * size, most)
    )
    if not windows:
        raise SetupError(f"The text is shorter than one window of {size} tokens. Lower --window.")

    async def score(window: str | list[int]) -> list[float]:
        body = {"model": server.model, "prompt": window, "echo": True, "logprobs": 1, "temperature": 0}
        reply = await server.call("/v1/completions", body | {"max_tokens": 1})  # Not every server takes 0.
        length, scores = reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]["token_logprobs"]
        if len(scores) < length:
            raise ServerError("it gives none for the prompt")
        logprobs = [float(each) for each in scores[first_scored(length) : length]]
        if not all(map(math.isfinite, logprobs)):
            raise SetupError(f"{server.url} gives NaN or infinite log-probabilities. Check its model.")
        return logprobs

    with server.explained("give log-probabilities", "It needs `echo` and `logprobs`, and room for --window"):
        scored = await for_each(windows, score, at_once)
        means, count = [-statistics.fmean(each) for each in scored], sum(map(len, scored))
    loss = -math.fsum(map(math.fsum, scored)) / count
    perplexity = math.exp(min(loss, 700))
    # Tokens of one window are not independent, so the windows are the samples.
    error = perplexity * statistics.stdev(means) / math.sqrt(len(means)) if means[1:] else None
    unit = "tokens" if tokens else "characters"
    figures = {"perplexity": perplexity, "standard_error": error, "windows": len(windows), "cut_by": unit}
    return Result(
        f"perplexity in windows of {len(windows[0]):,} {unit}",
        (">Perplexity", ">Standard error", "Windows", "Scored tokens"),
        [(f"{perplexity:,.3f}", error, len(windows), count)],
        figures | {"scored_tokens": count},
        None
        if limit is None or perplexity <= limit
        else f"the perplexity is above --max-perplexity {limit:g}",
    )


async def _tokenize(server: Endpoint, text: str, wanted: int) -> list[int]:
    """In pieces that end between words, since servers refuse a huge text. Empty if it lacks vLLM's route."""
    tokens: list[int] = []
    for piece in re.finditer(rf"(?s).{{1,{PIECE_CHARACTERS}}}(?= \S|\Z)|.{{1,{PIECE_CHARACTERS}}}", text):
        body = {"model": server.model, "prompt": piece[0], "add_special_tokens": False}
        try:
            tokens += (await server.call("/tokenize", body))["tokens"]
        except ServerError as error:
            if error.status not in (404, 405):
                raise
        if not tokens or len(tokens) >= wanted:
            break
    return tokens
