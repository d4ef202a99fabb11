"""Makes a rollout's calls to the gateway: the steps of `/admin/rollout`, and requests to the model."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Mapping

from daybreak_cli.http import RETRY_INTERVAL_SECONDS, ApiError, HttpClient, Json, ServerError, with_retries
from daybreak_cli.tools.rollout.prompts import FixedPrompt
from daybreak_cli.tools.rollout.statistics import TokenLogprobs

# The first step has the longest timeout, because the gateway may wait for the revision's workers.
BEGIN_TIMEOUT_SECONDS, STEP_TIMEOUT_SECONDS, ANSWER_TIMEOUT_SECONDS = 90, 8, 120
# How long a restarted gateway may take to discover the workers, from whose records it learns the traffic
# split. Until then it answers as if there were no rollout, or with one of these error codes.
DISCOVERY_SECONDS = 10.0
UNDISCOVERED_CODES = ("model_not_found", "revision_not_found", "no_worker")
ANSWER_TOKENS, TRAFFIC_TOKENS, TOP_LOGPROBS = 32, 16, 20
# These fields of an operator's prompt are dropped, because they would change the shape of the reply.
DROPPED_FIELDS = (
    "max_completion_tokens", "stream_options", "stream", "n", "echo", "resumable", "top_logprobs",
)  # fmt: skip


class RolloutClient:
    """Makes the HTTP calls to the gateway that a canary rollout of one model revision needs.

    The methods `step` and `answer` retry, so they outlast a restart of the gateway or of Redis.
    """

    def __init__(self, http: HttpClient, revision: str) -> None:
        self._http = http
        self._identity = {"model": http.model, "revision": revision, "id": secrets.token_hex(8)}
        # The monotonic time of the latest retry, when the gateway was last unavailable.
        self.last_outage_at = -math.inf
        # The serial number of the traffic split in the latest report.
        self._serial = 0

    async def begin(self, *, force: bool) -> Json:
        """Register the new revision as the canary, and return the gateway's JSON report on the rollout.

        With `force`, the revision gets all traffic at once, with no canary phase.
        """
        body = {**self._identity, "step": "force" if force else "begin"}
        report = await self._http.call("/admin/rollout", body, read_timeout=BEGIN_TIMEOUT_SECONDS)
        self._identity["model"], self._serial = report["model"], report["serial"]
        return report

    async def step(self, step: str, share: float = 0) -> Json:
        """Send "hold", "promote" or "roll_back" to `/admin/rollout`, and return the gateway's JSON report.

        "hold" is a keep-alive: it sends the fraction `share` of new conversations to the canary, and stops
        the gateways from withdrawing the canary for a while.

        If the report's traffic split is older than the previous report's, the gateway has not yet learned the
        current split, so the step is repeated. After `DISCOVERY_SECONDS` the current split is taken to be
        lost, and the report is accepted.
        """
        body, deadline = {**self._identity, "step": step, "share": share}, None
        while True:
            report = await self._call_with_retries("/admin/rollout", body, STEP_TIMEOUT_SECONDS)
            deadline = deadline or time.monotonic() + DISCOVERY_SECONDS
            if report["serial"] >= self._serial or time.monotonic() > deadline:
                self._serial = report["serial"]
                return report
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    async def give_up(self) -> None:
        """Try once to roll the canary back, and ignore a failure.

        The gateways withdraw the canary by themselves once they stop getting keep-alive calls.
        """
        with contextlib.suppress(ServerError):
            body = {**self._identity, "step": "roll_back"}
            await self._http.call("/admin/rollout", body, read_timeout=STEP_TIMEOUT_SECONDS)

    async def answer(self, prompt: FixedPrompt, revision: str) -> list[TokenLogprobs]:
        """Return the greedy answer of `revision` to the prompt, as a list of (token, top logprobs).

        The answer is cut off after `ANSWER_TOKENS` tokens.
        """
        path, body = self._request(prompt, ANSWER_TOKENS)
        body |= (
            {"logprobs": True, "top_logprobs": TOP_LOGPROBS} if prompt.is_chat else {"logprobs": TOP_LOGPROBS}
        )
        headers = {"x-daybreak-revision": revision}
        reply = await self._call_with_retries(path, body, ANSWER_TIMEOUT_SECONDS + 10, headers)
        logprobs = reply["choices"][0]["logprobs"]
        if not prompt.is_chat:
            return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
        return [
            (entry["token"], {each["token"]: each["logprob"] for each in entry["top_logprobs"]})
            for entry in logprobs["content"]
        ]

    async def send_conversation(self, prompt: FixedPrompt) -> None:
        """Send the prompt under a new session id, to add one conversation to the rollout's statistics.

        The gateway assigns the conversation to the stable revision or the canary, as it does for any client.
        """
        session = {"x-session-id": f"rollout-{secrets.token_hex(8)}"}
        await self._http.call(*self._request(prompt, TRAFFIC_TOKENS), session, ANSWER_TIMEOUT_SECONDS + 10)

    def _request(self, prompt: FixedPrompt, max_tokens: int) -> tuple[str, Json]:
        """Return the path and the body of a greedy request for the prompt.

        The rollout's model, temperature and timeout, and `max_tokens`, override the prompt's own. The
        prompt's `DROPPED_FIELDS` are left out.
        """
        body = {name: value for name, value in prompt.body.items() if name not in DROPPED_FIELDS}
        body |= {"model": self._identity["model"], "temperature": 0, "max_tokens": max_tokens}
        body |= {"timeout": ANSWER_TIMEOUT_SECONDS}
        return "/v1/chat/completions" if prompt.is_chat else "/v1/completions", body

    async def _call_with_retries(
        self, path: str, body: Json, read_timeout: float, headers: Mapping[str, str] | None = None
    ) -> Json:
        """POST `body` to `path` and return the reply, retrying while the gateway is unavailable.

        For `DISCOVERY_SECONDS` after an outage, errors about a missing model, revision or worker are retried
        too, since a restarted gateway needs time to find the workers.
        """
        is_retry = False

        async def call() -> Json:
            nonlocal is_retry
            if is_retry:
                self.last_outage_at = time.monotonic()
            is_retry = True
            return await self._http.call(path, body, headers, read_timeout)

        while True:
            try:
                return await with_retries(call)
            except ApiError as error:
                is_discovering = time.monotonic() - self.last_outage_at < DISCOVERY_SECONDS
                if not (is_discovering and error.code in UNDISCOVERED_CODES):
                    raise
            is_retry = False
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
