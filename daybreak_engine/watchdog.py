"""Exits a worker's process when a step stops making progress, so that its requests fail over.

A hung step cannot be interrupted, and gRPC's own threads go on answering pings meanwhile. Exiting is the only
way to tell the gateways, and to have the launcher or Kubernetes start a replacement.
"""

import faulthandler
import signal
import threading
from collections.abc import Callable

from daybreak_core.settings import Settings
from daybreak_engine._watchdog import Countdown

# The cpu backend counts each small task that it finishes, so a step of any length shows progress.
DEFAULT_CPU_TIMEOUT_SECONDS = 60
# Other backends show progress only when a step ends, and the first step of a shape may compile kernels.
DEFAULT_TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.2

_kernel_counters: set[Callable[[], int]] = set()


def register_kernel_counter(counter: Callable[[], int]) -> None:
    """Register a backend's progress counter, by which the watchdog tells a slow step from a hung one.

    `counter()` must grow while the backend's kernels compute. `kernel_progress` sums all the counters.
    """
    _kernel_counters.add(counter)


def kernel_progress() -> int:
    """Return a counter that grows while this process's kernels compute, so the watchdog can detect a hang.

    It stays 0 if no backend has called `register_kernel_counter`.
    """
    return sum(counter() for counter in tuple(_kernel_counters))


def step_timeout(settings: Settings, device: str) -> int:
    """Return how many seconds a step may go without progress before the watchdog ends the process.

    That is --step-timeout, or by default 60 on the cpu backend and 300 on the others.
    """
    reports_progress = device == "cpu" and settings.backend in (None, "cpu")
    default = DEFAULT_CPU_TIMEOUT_SECONDS if reports_progress else DEFAULT_TIMEOUT_SECONDS
    return settings.step_timeout or default


class Watchdog:
    """Polls `progress` from a thread, and exits the process once its value has not changed for `seconds`.

    `progress` returns None while there is nothing to compute, which never counts as a hang. The countdown
    runs on a native thread, so the process also exits if some thread holds the GIL for that long. Every
    thread's stack is printed first.
    """

    def __init__(self, seconds: int, progress: Callable[[], object]) -> None:
        message = (
            f"A step has made no progress for {seconds} s, so this worker exits and its requests fail over. "
            "If the step was only slow, raise --step-timeout. The threads' stacks follow.\n"
        )
        faulthandler.register(signal.SIGUSR2, file=2)
        self._countdown = Countdown(seconds, message, signal.SIGUSR2)
        self._stopped = threading.Event()
        threading.Thread(target=self._poll, args=[progress], name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._countdown.cancel()
        self._stopped.set()

    def _poll(self, progress: Callable[[], object]) -> None:
        previous = None
        while not self._stopped.wait(POLL_SECONDS):
            current = progress()
            if current is None or current != previous:
                self._countdown.restart()
            previous = current
