"""Pauses a CPU decode worker between steps, to give its cores to a prefill worker on the same host.

The operating system divides the cores evenly between the two. But a decode step reads nearly the same weights
for four requests as for sixteen, so while prompts queue up, it costs little to delay small steps.
"""

import math
from collections.abc import Sequence

from daybreak_core.host.resources import cpu_limit
from daybreak_core.settings import Settings
from daybreak_engine.scheduler.request import RequestStatus

MAX_PAUSE_SECONDS = 0.3
# The limit on the sum of pauses, which resets when another request starts decoding. Pausing pays only if more
# requests join the batch soon, and that does not happen while long prompts are being prefilled.
PAUSE_BUDGET_SECONDS = 2.0


def competes_with_prefill(settings: Settings) -> bool:
    """Return whether the prefill and decode workers on this host together have more threads than cores.

    The result is False if there is no prefill worker. It is also False with --role, because a service that
    was started alone does not know which other workers share its host.
    """
    cores = cpu_limit()
    threads = (settings.threads or cores) * (settings.prefill_workers + settings.decode)
    return settings.role is None and settings.prefill_workers > 0 and threads > cores


class Pacer:
    """Chooses how long a CPU decode worker pauses after each step, to leave cores to a prefill worker."""

    def __init__(self) -> None:
        self._running = 0
        self._last_step_seconds = math.inf
        self._budget = PAUSE_BUDGET_SECONDS

    def pause_after(self, step_seconds: float, statuses: Sequence[RequestStatus]) -> float:
        """Return the seconds to pause after a decode step, given its duration and all requests' statuses.

        The pause is proportional to the shorter of the last two steps, and to the number of requests that
        wait for prefill, divided by the number that are decoding. It is 0 if none is decoding. The first
        waiting request is not counted, so a single prompt, however long, causes no pause. A pause is at most
        `MAX_PAUSE_SECONDS`, and is charged to a budget of `PAUSE_BUDGET_SECONDS`, which refills when the
        number of decoding requests grows.
        """
        queued = statuses.count(RequestStatus.NEW) + statuses.count(RequestStatus.LOADING_KV) - 1
        running = statuses.count(RequestStatus.RUNNING)
        if running > self._running:
            self._budget = PAUSE_BUDGET_SECONDS
        self._running = running
        # A step may have waited for a core. The pause would multiply that delay, so one slow step is ignored.
        step_seconds, self._last_step_seconds = min(step_seconds, self._last_step_seconds), step_seconds
        if queued <= 0 or not running:
            return 0.0
        pause = min(MAX_PAUSE_SECONDS, self._budget, 2 * step_seconds * queued / running)
        self._budget -= pause
        return pause
