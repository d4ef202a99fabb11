"""The course of a trial: the fixed prompts first, then each share of the traffic in turn."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from daybreak_cli.http import RefusedError
from daybreak_cli.tools.rollout.admin_client import Link
from daybreak_cli.tools.rollout.checks import (
    Check,
    Observations,
    check_answers,
    check_failures,
    check_latencies,
)
from daybreak_cli.tools.rollout.prompts import FixedPrompt, built_in
from daybreak_cli.tools.rollout.statistics import similarity
from daybreak_core.errors import SetupError

POLL_SECONDS = 0.5
# A stage whose result is unsure is made twice as long, until it has been judged this often.
LOOKS = 3
# A gateway that has just started needs a moment to learn the canary.
UNREADY_SECONDS = 10.0
STALL_SECONDS = 300.0
SENDERS = 2


@dataclass(frozen=True)
class Terms:
    shares: Sequence[float]
    stage_seconds: float
    min_requests: int
    min_similarity: float
    max_slowdown: float
    # Empty for the built-in ones.
    prompts: Sequence[FixedPrompt]


class RejectedError(Exception):
    """The canary is to be rolled back, for this reason."""


class Trial:
    """`run` renews the lease as it waits, so all slow calls are made on other threads."""

    def __init__(
        self, link: Link, terms: Terms, canary: str, begun: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        self._link, self._terms, self._say = link, terms, say
        self._stable, self._canary = begun["stable"], canary
        facts = begun["revisions"][self._stable]
        self._prompts = terms.prompts or built_in(chats=facts["chats"], sees=facts["sees"])
        self._fingerprint = begun["revisions"][canary]["fingerprint"]
        self._observations = Observations(self._stable, canary)
        self._ready_at = time.monotonic()
        self._is_behind, self._is_over = threading.Event(), False
        # By name and share. A later look replaces an earlier one.
        self.checks: dict[tuple[str, float], Check] = {}

    def run(self) -> None:
        """Returns if the canary has passed."""
        try:
            self._compare_answers()
            for first in range(SENDERS):
                threading.Thread(target=self._top_up, args=(first,), daemon=True).start()
            for stage in range(len(self._terms.shares)):
                self._run_stage(self._terms.shares[: stage + 1])
        finally:
            self._is_over = True
            self._is_behind.set()

    def _compare_answers(self) -> None:
        self._say(
            f"Comparing the answers of {self._canary} and {self._stable} to {len(self._prompts)} prompts."
        )
        scores: Future[list[float]] = Future()

        def compare() -> None:
            try:
                scores.set_result([self._compare(prompt) for prompt in self._prompts])
            except Exception as error:
                scores.set_exception(error)

        thread = threading.Thread(target=compare, daemon=True)
        thread.start()
        while thread.is_alive():
            self._hold(0)
            thread.join(POLL_SECONDS)
        # Apart, or a few images with a damaged vision tower would be lost among the texts.
        groups: dict[str, list[float]] = {}
        for prompt, score in zip(self._prompts, scores.result(), strict=True):
            groups.setdefault("answers on images" if prompt.has_image else "answers", []).append(score)
        self._judge([check_answers(name, each, self._terms.min_similarity) for name, each in groups.items()])

    def _compare(self, prompt: FixedPrompt) -> float:
        try:
            expected = self._link.answer(prompt, self._stable)
        except RefusedError as error:
            raise SetupError(f"The stable revision did not answer {prompt.name}: {error}") from error
        try:
            return similarity(expected, self._link.answer(prompt, self._canary))
        except RefusedError as error:
            raise RejectedError(f"It did not answer {prompt.name}: {error}") from error

    def _run_stage(self, shares: Sequence[float]) -> None:
        """That of the last of `shares`."""
        terms, share, start = self._terms, shares[-1], time.monotonic()
        self._say(f"Sending {100 * share:g}% of new conversations to {self._canary}.")
        for look in range(LOOKS):
            self._observe(shares, start, terms.stage_seconds * 2**look, terms.min_requests * 2**look)
            checks = [check_failures(self._observations, shares)]
            checks += check_latencies(self._observations, share, terms.max_slowdown)
            self._judge(checks)
            if not (doubts := " and ".join(check.name for check in checks if check.verdict == "unsure")):
                return
            if look + 1 < LOOKS:
                self._say(f"It looks worse on {doubts}, which may be chance. Watching longer.")
        raise RejectedError(f"It still looked worse on {doubts} when the stage had been lengthened twice.")

    def _observe(self, shares: Sequence[float], start: float, seconds: float, wanted: int) -> None:
        """Until the time is up and each revision has had enough conversations. Failures end it early."""
        count, counted_at = 0, time.monotonic()
        while True:
            is_ready, now = self._hold(shares[-1]), time.monotonic()
            self._judge([check_failures(self._observations, shares)])
            before, count = count, min(each.conversations for each in self._observations.cohorts(shares[-1]))
            if count >= wanted and now - start >= seconds and is_ready:
                return
            if count > before or count >= wanted:
                counted_at = now
            elif now - counted_at > STALL_SECONDS:
                raise RejectedError(f"One of the revisions finished no request for {STALL_SECONDS:.0f} s.")
            is_behind = count < wanted and count * seconds <= wanted * (now - start)
            (self._is_behind.set if is_behind else self._is_behind.clear)()
            time.sleep(POLL_SECONDS)

    def _top_up(self, first: int) -> None:
        """While clients send too few requests for a verdict in time, add some. The gateways count them."""
        openings = [prompt for prompt in self._prompts if prompt.is_opening] or built_in(
            chats=False, sees=False
        )
        for prompt in itertools.islice(itertools.cycle(openings), first, None):
            self._is_behind.wait()
            if self._is_over:
                return
            try:
                self._link.converse(prompt)
            except SetupError:
                time.sleep(POLL_SECONDS)

    def _hold(self, share: float) -> bool:
        """Whether the canary can serve just now."""
        report = self._link.step("hold", share)
        if report["outcome"]:
            raise RejectedError(
                "The gateways withdrew it, having heard nothing from this command for too long."
            )
        self._observations.update(report["tallies"])
        facts = report["revisions"].get(self._canary)
        if facts and facts["is_ready"]:
            if facts["fingerprint"] != self._fingerprint:
                raise RejectedError("Its workers were replaced by ones with other weights or settings.")
            self._ready_at = time.monotonic()
            return True
        if time.monotonic() - max(self._ready_at, self._link.away_at) > UNREADY_SECONDS:
            raise RejectedError("Its workers are gone, or do not answer.")
        return False

    def _judge(self, checks: Sequence[Check]) -> None:
        self.checks |= {(check.name, check.share): check for check in checks}
        if failed := [check.name for check in checks if check.verdict == "fail"]:
            raise RejectedError(f"It did not pass on {' and '.join(failed)}.")
