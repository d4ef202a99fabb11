"""A live mesh, as its admin sees it: its workers, and replies from those that one names."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from daybreak_cli.endpoint import Endpoint, Json
from daybreak_cli.tools.bench.workload import COMMON_WORDS
from daybreak_cli.tools.sample_images import chat_about, draw_colours

WORKERS_HEADER = "x-daybreak-workers"
COMPLETIONS = "/v1/completions"
ROLES = ("vision", "prefill", "decode")
GREEDY = {"temperature": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: list[float]
    # How far the likeliest token of each position leads the next.
    leads: list[float] = field(compare=False)
    cached_tokens: int = field(compare=False)


class Mesh(Endpoint):
    only: Sequence[str] = ()  # If set, the ids of the workers that get its requests: those of one revision.

    async def services(self, *roles: str, ready: bool = True) -> list[Json]:
        """The model's workers that are ready, or else those that are not."""
        return [
            each
            for each in (await self.call("/admin/status"))["services"]
            if each["role"] in roles
            and (each["state"] == "ready", each.get("model")) == (ready, self.model)
            and each["id"] in (self.only or [each["id"]])
        ]

    async def counters(self, name: str) -> dict[str, float]:
        return {each["id"]: each.get(name, 0) for each in await self.services(*ROLES)}

    async def new_prompt(self, draw: random.Random, length: int) -> list[int]:
        text = " ".join(draw.choices(COMMON_WORDS, k=length))
        tokens: list[int] = (await self.call("/tokenize", {"model": self.model, "prompt": text}))["tokens"]
        return tokens[:length]

    def completion(self, prompt: Sequence[int], max_tokens: int, **fields: Any) -> Json:
        return self._body(max_tokens, prompt=list(prompt), logprobs=2, **fields)

    def picture_chat(self, seed: int, max_tokens: int, mode: str = "RGB") -> Json:
        """In "RGBA" a tower gets the same pixels, and no cache knows them for the same."""
        messages = chat_about(draw_colours(seed).convert(mode), "What is this?")
        return self._body(max_tokens, messages=messages, logprobs=True, top_logprobs=2)

    def _body(self, max_tokens: int, **fields: Any) -> Json:
        whole = {"model": self.model, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
        return whole | GREEDY | fields

    async def ask(self, body: Json, *workers: str, afresh: bool = False) -> Reply:
        """`afresh` asks for a text prompt's log-probabilities too, so that no cached block is used."""
        is_chat = "messages" in body
        reply = await self.call(
            "/v1/chat/completions" if is_chat else COMPLETIONS,
            body | ({"echo": True} if afresh and not is_chat else {}),
            pinned(*workers or self.only),
        )
        choice, cached = reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        tokens, scores = choice["token_ids"], choice["logprobs"]
        if is_chat:
            logprobs = [entry["logprob"] for entry in scores["content"]]
            tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in scores["content"]]
        else:
            logprobs = scores["token_logprobs"][-len(tokens) :]
            tops = [sorted(top.values(), reverse=True) for top in scores["top_logprobs"][-len(tokens) :]]
        # Two tokens that are spelt alike show as one, and their lead is unknown.
        return Reply(tokens, logprobs, [top[0] - top[:2][-1] for top in tops], cached)

    async def score(self, tokens: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""
        reply = await self.call(COMPLETIONS, self.completion(tokens, 0, echo=True), pinned(*self.only))
        return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def pinned(*workers: str) -> dict[str, str]:
    return {WORKERS_HEADER: " ".join(workers)} if workers else {}
