"""Calls a gateway with an admin key, to list its workers and to send requests to specific workers."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from daybreak_cli.http import HttpClient, Json
from daybreak_cli.tools.bench.workload import COMMON_WORDS
from daybreak_cli.tools.sample_images import chat_about, draw_colours

WORKERS_HEADER = "x-daybreak-workers"
COMPLETIONS = "/v1/completions"
ROLES = ("vision", "prefill", "decode")
GREEDY = {"temperature": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class ScoredReply:
    """Holds the token ids and logprobs of one generated reply. `==` ignores the other fields."""

    tokens: list[int]
    logprobs: list[float]
    # At each position, the log-probability of the likeliest token minus that of the runner-up.
    margins: list[float] = field(compare=False)
    cached_tokens: int = field(compare=False)


class MeshClient(HttpClient):
    """Sends the test requests of `daybreak verify` to a gateway, and can route each to specific workers.

    Naming the workers needs an admin API key.
    """

    # If set, requests go only to these workers, which are those of one revision.
    worker_ids: Sequence[str] = ()

    async def services(self, *roles: str, ready: bool = True) -> list[Json]:
        """Return the `/admin/status` entry of each ready worker of this model that has one of `roles`.

        With `ready=False`, return the entries of the workers that are not ready instead. If `worker_ids` is
        set, only those workers are considered.
        """
        return [
            each
            for each in (await self.call("/admin/status"))["services"]
            if each["role"] in roles
            and (each["state"] == "ready", each.get("model")) == (ready, self.model)
            and each["id"] in (self.worker_ids or [each["id"]])
        ]

    async def counters(self, name: str) -> dict[str, float]:
        """Return each ready worker's status counter `name`, such as "decoded_tokens", by worker id.

        A worker that does not report the counter gets 0.
        """
        return {each["id"]: each.get(name, 0) for each in await self.services(*ROLES)}

    async def new_prompt(self, rng: random.Random, length: int) -> list[int]:
        """Return the token ids of a prompt of random words, cut to `length` tokens."""
        text = " ".join(rng.choices(COMMON_WORDS, k=length))
        tokens: list[int] = (await self.call("/tokenize", {"model": self.model, "prompt": text}))["tokens"]
        return tokens[:length]

    def completion(self, prompt: Sequence[int], max_tokens: int, **fields: Any) -> Json:
        """Return the body of a greedy completion request that asks for token ids and log-probabilities.

        The reply ignores EOS, so it has `max_tokens` tokens. `fields` are added, and may override the
        temperature.
        """
        return self._body(max_tokens, prompt=list(prompt), logprobs=2, **fields)

    def image_chat(self, seed: int, max_tokens: int, mode: str = "RGB") -> Json:
        """Return the body of a greedy chat request about the image generated from `seed`.

        With `mode` "RGBA" the vision encoder gets the same pixels, but the image's hash differs, so nothing
        that was cached for the "RGB" image is reused.
        """
        messages = chat_about(draw_colours(seed).convert(mode), "What is this?")
        return self._body(max_tokens, messages=messages, logprobs=True, top_logprobs=2)

    def _body(self, max_tokens: int, **fields: Any) -> Json:
        whole = {"model": self.model, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
        return whole | GREEDY | fields

    async def ask(self, body: Json, *workers: str, bypass_cache: bool = False) -> ScoredReply:
        """Send a completion or chat request, and return the reply's tokens and logprobs.

        `workers` are the ids of the workers that must serve the request. With none, the gateway chooses,
        among `worker_ids` if that is set. `bypass_cache` makes a completion skip the prefix cache, by asking
        for prompt logprobs. It has no effect on a chat.
        """
        is_chat = "messages" in body
        reply = await self.call(
            "/v1/chat/completions" if is_chat else COMPLETIONS,
            body | ({"echo": True} if bypass_cache and not is_chat else {}),
            worker_header(*workers or self.worker_ids),
        )
        choice, cached = reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        tokens, scores = choice["token_ids"], choice["logprobs"]
        if is_chat:
            logprobs = [entry["logprob"] for entry in scores["content"]]
            tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in scores["content"]]
        else:
            logprobs = scores["token_logprobs"][-len(tokens) :]
            tops = [sorted(top.values(), reverse=True) for top in scores["top_logprobs"][-len(tokens) :]]
        # Two tokens with the same text appear as one entry, and their margin is then taken as 0.
        return ScoredReply(tokens, logprobs, [top[0] - top[:2][-1] for top in tops], cached)

    async def prompt_logprobs(self, tokens: Sequence[int]) -> list[float]:
        """Return the log-probability of each token after the first, with `tokens` sent as a prompt."""
        reply = await self.call(
            COMPLETIONS, self.completion(tokens, 0, echo=True), worker_header(*self.worker_ids)
        )
        return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def worker_header(*workers: str) -> dict[str, str]:
    """Return the header that restricts a request to these workers, or no header if none is given."""
    return {WORKERS_HEADER: " ".join(workers)} if workers else {}
