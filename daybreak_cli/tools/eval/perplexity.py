"""Measures a served model's perplexity on a text.

The text is cut into consecutive windows. The first half of each window is context, and only the second half
is scored.
"""

import math
import re
import statistics
from collections.abc import Sequence
from typing import TypeVar

from daybreak_cli.http import HttpClient, ServerError
from daybreak_cli.tools.eval.run import EvalResult, map_with_progress
from daybreak_core.errors import SetupError

CHARACTERS_PER_TOKEN = 4  # Sizes the windows when the server cannot tokenize.
MAX_TOKENIZE_CHARACTERS = 32_000

S = TypeVar("S", str, list[int])


def cut_windows(whole: S, size: int, max_windows: int) -> list[S]:
    """Split the start of a text or token list into at most `max_windows` full windows of length `size`."""
    return [whole[start : start + size] for start in range(0, len(whole) - size + 1, size)[:max_windows]]


def first_scored(size: int) -> int:
    """Return the position in a window of `size` tokens from which tokens count towards the perplexity.

    Earlier tokens serve only as context.
    """
    return size // 2 + 1


async def measure_perplexity(
    client: HttpClient, text: str, size: int, max_windows: int, max_concurrency: int, limit: float | None
) -> EvalResult:
    """Compute perplexity from the server's prompt logprobs over windows of `size` tokens.

    At most `max_windows` windows are cut from the start of `text`, and the second half of each is scored. If
    the server cannot tokenize, a window is `CHARACTERS_PER_TOKEN * size` characters. The result fails if the
    perplexity is above `limit`, unless that is None.
    """
    with client.explain_errors("tokenize the text"):
        tokens = await _tokenize(client, text, size * max_windows)
    windows: Sequence[str | list[int]] = (
        cut_windows(tokens, size, max_windows)
        if tokens
        else cut_windows(text, CHARACTERS_PER_TOKEN * size, max_windows)
    )
    if not windows:
        raise SetupError(f"The text is shorter than one window of {size} tokens. Lower --window.")

    async def score(window: str | list[int]) -> list[float]:
        body = {"model": client.model, "prompt": window, "echo": True, "logprobs": 1, "temperature": 0}
        reply = await client.call("/v1/completions", body | {"max_tokens": 1})  # Not every server takes 0.
        length, scores = reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]["token_logprobs"]
        if len(scores) < length:
            raise ServerError("it gives none for the prompt")
        logprobs = [float(each) for each in scores[first_scored(length) : length]]
        if not all(map(math.isfinite, logprobs)):
            raise SetupError(f"{client.url} gives NaN or infinite log-probabilities. Check its model.")
        return logprobs

    with client.explain_errors(
        "give log-probabilities", "It needs `echo` and `logprobs`, and room for --window"
    ):
        scored = await map_with_progress(windows, score, max_concurrency)
        means, count = [-statistics.fmean(each) for each in scored], sum(map(len, scored))
    loss = -math.fsum(map(math.fsum, scored)) / count
    perplexity = math.exp(min(loss, 700))
    # Tokens of one window are not independent, so the standard error is taken over windows.
    error = perplexity * statistics.stdev(means) / math.sqrt(len(means)) if means[1:] else None
    unit = "tokens" if tokens else "characters"
    figures = {"perplexity": perplexity, "standard_error": error, "windows": len(windows), "cut_by": unit}
    return EvalResult(
        f"perplexity in windows of {len(windows[0]):,} {unit}",
        (">Perplexity", ">Standard error", "Windows", "Scored tokens"),
        [(f"{perplexity:,.3f}", error, len(windows), count)],
        figures | {"scored_tokens": count},
        None
        if limit is None or perplexity <= limit
        else f"the perplexity is above --max-perplexity {limit:g}",
    )


async def _tokenize(client: HttpClient, text: str, wanted: int) -> list[int]:
    """Tokenize the text on the server, stopping once there are at least `wanted` tokens or the text ends.

    The result is empty if the server has no `/tokenize`. The text is sent in pieces that end between words
    where possible, since servers reject a huge request.
    """
    tokens: list[int] = []
    for piece in re.finditer(
        rf"(?s).{{1,{MAX_TOKENIZE_CHARACTERS}}}(?= \S|\Z)|.{{1,{MAX_TOKENIZE_CHARACTERS}}}", text
    ):
        body = {"model": client.model, "prompt": piece[0], "add_special_tokens": False}
        try:
            tokens += (await client.call("/tokenize", body))["tokens"]
        except ServerError as error:
            if error.status not in (404, 405):
                raise
        if not tokens or len(tokens) >= wanted:
            break
    return tokens
