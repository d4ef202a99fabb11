"""The command's calls to the gateway. After the first, they outlast a restart of the gateway or Redis."""

import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import Any

from daybreak_cli.http import RefusedError, post_json
from daybreak_cli.tools.rollout.prompts import FixedPrompt
from daybreak_cli.tools.rollout.statistics import Position
from daybreak_core.errors import SetupError

PATIENCE_SECONDS = 60.0
RETRY_SECONDS = 0.5
# The first step may wait for the revision's workers.
BEGIN_SECONDS, STEP_SECONDS, ANSWER_SECONDS = 90, 8, 120
ANSWER_TOKENS, TRAFFIC_TOKENS, LIKELIEST = 32, 16, 20
PASSING_CODES = ("overloaded", "rate_limit_exceeded", "shutting_down", "redis_away")
OWN_FIELDS = ("max_completion_tokens", "stream_options", "stream", "n", "echo", "resumable", "top_logprobs")


class Link:
    def __init__(self, url: str, api_key: str | None, model: str | None, revision: str) -> None:
        self._url, self._api_key = url, api_key
        self._subject = {"model": model, "revision": revision, "id": secrets.token_hex(8)}
        # When the gateway last could not be reached.
        self.away_at = 0.0

    def begin(self, *, force: bool) -> dict[str, Any]:
        step = {**self._subject, "step": "force" if force else "begin"}
        report = self._post("/admin/rollout", step, BEGIN_SECONDS)
        self._subject["model"] = report["model"]
        return report

    def step(self, step: str, share: float = 0) -> dict[str, Any]:
        return self._insist("/admin/rollout", {**self._subject, "step": step, "share": share}, STEP_SECONDS)

    def give_up(self) -> None:
        """Roll back if the gateway answers at once. Otherwise the lease ends by itself."""
        with contextlib.suppress(SetupError):
            self._post("/admin/rollout", {**self._subject, "step": "roll_back"}, STEP_SECONDS)

    def answer(self, prompt: FixedPrompt, revision: str) -> list[Position]:
        """That revision's greedy answer."""
        scores = {"logprobs": True, "top_logprobs": LIKELIEST} if prompt.is_chat else {"logprobs": LIKELIEST}
        path, body = self._request(prompt, ANSWER_TOKENS)
        reply = self._insist(path, body | scores, ANSWER_SECONDS + 10, {"x-daybreak-revision": revision})
        logprobs = reply["choices"][0]["logprobs"]
        if not prompt.is_chat:
            return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
        return [
            (place["token"], {each["token"]: each["logprob"] for each in place["top_logprobs"]})
            for place in logprobs["content"]
        ]

    def converse(self, prompt: FixedPrompt) -> None:
        """One new conversation, which draws its revision as a client's would."""
        session = {"x-session-id": f"rollout-{secrets.token_hex(8)}"}
        self._post(*self._request(prompt, TRAFFIC_TOKENS), ANSWER_SECONDS + 10, session)

    def _request(self, prompt: FixedPrompt, tokens: int) -> tuple[str, dict[str, Any]]:
        body = {name: value for name, value in prompt.body.items() if name not in OWN_FIELDS}
        body |= {"model": self._subject["model"], "temperature": 0, "max_tokens": tokens}
        return "/v1/chat/completions" if prompt.is_chat else "/v1/completions", body | {
            "timeout": ANSWER_SECONDS
        }

    def _insist(
        self, path: str, body: Mapping[str, Any], seconds: float, headers: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return self._post(path, body, seconds, headers)
            except SetupError as error:
                is_final = isinstance(error, RefusedError) and error.code not in PASSING_CODES
                if is_final or time.monotonic() > deadline:
                    raise
            self.away_at = time.monotonic()
            time.sleep(RETRY_SECONDS)

    def _post(
        self, path: str, body: Mapping[str, Any], seconds: float, headers: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        return post_json(self._url, self._api_key, path, body, seconds, headers)
