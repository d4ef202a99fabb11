"""Runs a rollout's canary phase, which decides whether a new model revision may be promoted.

The canary's answers to fixed prompts are first compared with the stable revision's. The canary then gets a
rising fraction of live traffic, while failures and latency are compared.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from daybreak_cli.http import ApiError
from daybreak_cli.tools.rollout.admin_client import RolloutClient
from daybreak_cli.tools.rollout.checks import (
    CanaryCheck,
    ObservedStats,
    check_answers,
    check_failures,
    check_latencies,
)
from daybreak_cli.tools.rollout.prompts import FixedPrompt, built_in_prompts
from daybreak_cli.tools.rollout.statistics import similarity
from daybreak_core.errors import SetupError

POLL_SECONDS = 0.5
# How many times a stage may be evaluated. Each "unsure" verdict doubles the stage's length.
MAX_EVALUATIONS = 3
# How long the canary may be unready. A gateway that has just started needs a moment to discover it.
UNREADY_SECONDS = 10.0
STALL_SECONDS = 300.0
NUM_EXTRA_SENDERS = 2


@dataclass(frozen=True)
class RolloutConfig:
    """Holds the settings of a canary rollout: the traffic stages, and the limits that the canary must meet.

    `shares` has one entry for each stage: the fraction of new conversations that go to the canary. A stage
    lasts at least `stage_seconds`, and until each revision has had `min_requests` conversations in it.
    `min_similarity` is the lowest mean similarity of answers, from 0 to 1, and `max_slowdown` the highest
    ratio of the canary's median latency to the stable revision's.
    """

    shares: Sequence[float]
    stage_seconds: float
    min_requests: int
    min_similarity: float
    max_slowdown: float
    # Empty means the built-in prompts.
    prompts: Sequence[FixedPrompt]


class CanaryRejectedError(Exception):
    """Signals that the canary must be rolled back. The message gives the reason."""


class CanaryPhase:
    """Tests a new model revision (the canary) against the stable one on answers, failures and latency.

    The gateways withdraw the canary unless they get regular keep-alive calls, so `run` sends those throughout
    and leaves slow requests to other tasks. The constructor's `first_report` is the gateway's reply to the
    rollout's "begin" step.
    """

    def __init__(
        self,
        client: RolloutClient,
        config: RolloutConfig,
        canary: str,
        first_report: Mapping[str, Any],
        log: Callable[[str], None],
    ) -> None:
        self._client, self._config, self._log = client, config, log
        self._stable, self._canary = first_report["stable"], canary
        info = first_report["revisions"][self._stable]
        self._prompts = config.prompts or built_in_prompts(
            has_chat_template=info["has_chat_template"], accepts_images=info["accepts_images"]
        )
        self._fingerprint = first_report["revisions"][canary]["fingerprint"]
        self._stats = ObservedStats(self._stable, canary)
        self._ready_at = time.monotonic()
        # Set while clients send too few requests for the stage to end on time.
        self._is_behind = asyncio.Event()
        # The latest result of each check, by the check's name and the stage's share.
        self.checks: dict[tuple[str, float], CanaryCheck] = {}

    async def run(self) -> None:
        """Compare the two revisions' answers to fixed prompts, and then run each stage of live traffic.

        Return if the canary passes every check, and raise `CanaryRejectedError` if it does not. A failure of
        the gateway, or of the stable revision on a fixed prompt, raises SetupError. The caller promotes the
        canary or rolls it back.
        """
        await self._compare_answers()
        senders = [asyncio.create_task(self._send_extra_traffic(first)) for first in range(NUM_EXTRA_SENDERS)]
        try:
            for stage in range(len(self._config.shares)):
                await self._run_stage(self._config.shares[: stage + 1])
        finally:
            await _cancel(*senders)

    async def _compare_answers(self) -> None:
        """Check that both revisions give similar answers to the fixed prompts, before any live traffic."""
        self._log(
            f"Comparing the answers of {self._canary} and {self._stable} to {len(self._prompts)} prompts."
        )

        async def compare_all() -> list[float]:
            return [await self._compare(prompt) for prompt in self._prompts]

        comparison = asyncio.create_task(compare_all())
        try:
            while not comparison.done():
                await self._renew_lease(0)
                await asyncio.wait([comparison], timeout=POLL_SECONDS)
        finally:
            await _cancel(comparison)
        # Image prompts are judged separately, or the many texts would hide a damaged vision encoder.
        groups: dict[str, list[float]] = {}
        for prompt, value in zip(self._prompts, comparison.result(), strict=True):
            groups.setdefault("answers on images" if prompt.has_image else "answers", []).append(value)
        self._record_checks(
            [check_answers(name, each, self._config.min_similarity) for name, each in groups.items()]
        )

    async def _compare(self, prompt: FixedPrompt) -> float:
        """Return the similarity of the two revisions' greedy answers to one prompt.

        An API error raises SetupError if it is the stable revision's, and `CanaryRejectedError` if it is the
        canary's.
        """
        try:
            expected = await self._client.answer(prompt, self._stable)
        except ApiError as error:
            raise SetupError(f"The stable revision did not answer {prompt.name}: {error}") from error
        try:
            return similarity(expected, await self._client.answer(prompt, self._canary))
        except ApiError as error:
            raise CanaryRejectedError(f"It did not answer {prompt.name}: {error}") from error

    async def _run_stage(self, shares: Sequence[float]) -> None:
        """Send the fraction `shares[-1]` of new conversations to the canary, and check failures and latency.

        The other `shares` are those of the earlier stages, whose conversations also count in the failure
        check. An inconclusive result doubles the stage's length, at most twice. Raises `CanaryRejectedError`
        if the canary does not pass.
        """
        config, share, start = self._config, shares[-1], time.monotonic()
        self._log(f"Sending {100 * share:g}% of new conversations to {self._canary}.")
        for evaluation in range(MAX_EVALUATIONS):
            await self._observe(
                shares, start, config.stage_seconds * 2**evaluation, config.min_requests * 2**evaluation
            )
            checks = [check_failures(self._stats, shares)]
            checks += check_latencies(self._stats, share, config.max_slowdown)
            self._record_checks(checks)
            if not (unsure := " and ".join(check.name for check in checks if check.verdict == "unsure")):
                return
            if evaluation + 1 < MAX_EVALUATIONS:
                self._log(f"It looks worse on {unsure}, which may be chance. Watching longer.")
        raise CanaryRejectedError(
            f"It still looked worse on {unsure} when the stage had been lengthened twice."
        )

    async def _observe(self, shares: Sequence[float], start: float, seconds: float, min_count: int) -> None:
        """Poll the gateway for statistics until the current stage has enough data to be judged.

        That is when `seconds` have passed since the monotonic time `start`, each revision has had `min_count`
        conversations, and the canary is ready. Each poll is also a keep-alive, and turns the synthetic
        traffic on or off. `shares` holds the canary's traffic fraction in each stage so far, ending with the
        current one. A significant excess of failures raises `CanaryRejectedError` at once, and so does a
        count that stays short and unchanged for `STALL_SECONDS`.
        """
        count, counted_at = 0, time.monotonic()
        while True:
            is_ready, now = await self._renew_lease(shares[-1]), time.monotonic()
            self._record_checks([check_failures(self._stats, shares)])
            before, count = count, min(each.num_conversations for each in self._stats.at_share(shares[-1]))
            if count >= min_count and now - start >= seconds and is_ready:
                return
            if count > before or count >= min_count:
                counted_at = now
            elif now - counted_at > STALL_SECONDS:
                raise CanaryRejectedError(
                    f"One of the revisions finished no request for {STALL_SECONDS:.0f} s."
                )
            is_behind = count < min_count and count * seconds <= min_count * (now - start)
            (self._is_behind.set if is_behind else self._is_behind.clear)()
            await asyncio.sleep(POLL_SECONDS)

    async def _send_extra_traffic(self, first: int) -> None:
        """Add synthetic conversations whenever clients send too few for the stage to end on time.

        Cycles through the fixed prompts that have no assistant message, or built-in ones if there are none
        such, starting at index `first`. It ignores failed requests, and runs until cancelled.
        """
        first_turns = [prompt for prompt in self._prompts if prompt.is_first_turn] or built_in_prompts(
            has_chat_template=False, accepts_images=False
        )
        for prompt in itertools.islice(itertools.cycle(first_turns), first, None):
            await self._is_behind.wait()
            try:
                await self._client.send_conversation(prompt)
            except SetupError:
                await asyncio.sleep(POLL_SECONDS)

    async def _renew_lease(self, share: float) -> bool:
        """Send a keep-alive that gives the canary the fraction `share` of new conversations.

        Store the statistics from the gateway's reply, and return whether the canary's workers are ready.
        Raises `CanaryRejectedError` if the canary was withdrawn, or its workers have changed or stayed
        unready.
        """
        report = await self._client.step("hold", share)
        if report["outcome"]:
            raise CanaryRejectedError(
                "The gateways withdrew it, having heard nothing from this command for too long."
            )
        self._stats.update(report["canary_stats"])
        info = report["revisions"].get(self._canary)
        if info and info["is_ready"]:
            if info["fingerprint"] != self._fingerprint:
                raise CanaryRejectedError("Its workers were replaced by ones with other weights or settings.")
            self._ready_at = time.monotonic()
            return True
        if time.monotonic() - max(self._ready_at, self._client.last_outage_at) > UNREADY_SECONDS:
            raise CanaryRejectedError("Its workers are gone, or do not answer.")
        return False

    def _record_checks(self, checks: Sequence[CanaryCheck]) -> None:
        """Store the checks' results, and reject the canary if any of them failed."""
        self.checks |= {(check.name, check.share): check for check in checks}
        if failed := [check.name for check in checks if check.verdict == "fail"]:
            raise CanaryRejectedError(f"It did not pass on {' and '.join(failed)}.")


async def _cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel the tasks that are still running, and wait for them to end."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
