"""Runs a service, or one of a gateway's API servers, as a child process that can be restarted."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import encode_settings

logger = logging.getLogger(__name__)

# What a gateway's child process has in place of a role.
API_SERVER = "api-server"
# How long a cancelled service may take to clean up before SIGALRM ends its process.
STOP_SECONDS = 5
# The delay before a restart doubles with each one.
FIRST_RESTART_SECONDS = 0.1
# This is well below the 60 s for which a request waits for a worker.
MAX_RESTART_SECONDS = 5.0
# The restart delay is reset for a service that has run this long.
STABLE_SECONDS = 30.0


class ServiceProcess:
    """Runs `daybreak_cli.launcher.service` as a child process. The same object is used for each restart."""

    def __init__(self, settings: Settings, role: str) -> None:
        self.role = role
        self.pid: int | None = None
        # Whether the last run ended with a drain or a stop, and not with a failure.
        self.exited_cleanly = False
        # Under the launcher `settings.role` stays None, which tells a worker that it shares this host.
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at, self._delay = 0.0, FIRST_RESTART_SECONDS
        # The event loop's own subprocesses will not do, since uvloop forks to start them.
        self._waiter = ThreadPoolExecutor(1, "waiter")

    async def run_once(self, *fds: int) -> str:
        """Start the process, wait until it exits, and return a sentence that says why it exited.

        The process inherits `fds`, and gets their numbers as arguments. Cancelling the call stops the
        process.
        """
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb") as reasons:
            try:
                process = self._start(writing, *fds)
            finally:
                os.close(writing)
            assert process.stdin is not None
            exited = asyncio.get_running_loop().run_in_executor(self._waiter, process.wait)
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(encode_settings(self._settings))
                code = await asyncio.shield(exited)
            finally:
                process.stdin.close()  # Tells the service to stop.
                await asyncio.wait([exited], timeout=STOP_SECONDS + 1)
                process.kill()  # This does nothing if it has exited.
                await exited
            self.exited_cleanly = code == 0
            return reasons.read().decode(errors="replace") or self._describe_exit(code)

    async def wait_to_restart(self, reason: str) -> None:
        """Log why the process exited, and wait before its restart, with exponential backoff."""
        if time.monotonic() - self._started_at > STABLE_SECONDS:
            self._delay = FIRST_RESTART_SECONDS
        logger.warning("%s Restarting %s in %.1f s.", reason, self.role, self._delay)
        await asyncio.sleep(self._delay)
        self._delay = min(self._delay * 2, MAX_RESTART_SECONDS)

    def kill(self) -> None:
        """End the process at once, if it is running."""
        if self._process:
            self._process.kill()

    def _start(self, *fds: int) -> subprocess.Popen[bytes]:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "daybreak_cli.launcher.service", self.role, *map(str, fds)],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=fds,
            # Ctrl-C then reaches only the parent, so a child's exit is not mistaken for a crash.
            start_new_session=True,
        )
        self.pid, self._started_at = process.pid, time.monotonic()
        return process

    def _describe_exit(self, code: int) -> str:
        subject = "An API server" if self.role == API_SERVER else f"The {self.role} service"
        if code == -signal.SIGKILL:
            return f"{subject} was killed. If nobody did that, the host ran out of memory."
        if code == 0:
            return f"{subject} was drained or stopped."
        if code < 0:
            return f"{subject} ended on a signal: {signal.strsignal(-code)}."
        return f"{subject} exited with status {code}."
