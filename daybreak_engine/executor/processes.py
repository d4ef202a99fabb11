"""Starts and stops the processes of a worker's ranks on one host."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from typing import NoReturn

from daybreak_core.errors import SetupError
from daybreak_core.host.resources import compute_threads
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import encode_settings
from daybreak_engine.distributed.parallel_config import ParallelConfig

log = logging.getLogger(__name__)

DRAIN_MARGIN_SECONDS = 5  # The first host may receive its own SIGTERM later than this one.


class RankProcesses:
    """Starts a process for each of this host's ranks.

    Each rank connects to the worker at --master-addr and `port`, and authenticates with `token`. A rank exits
    when its standard input closes, so no rank outlives this process, even if this process is killed.
    """

    def __init__(self, settings: Settings, port: int, token: str) -> None:
        ranks = ParallelConfig.of(settings).ranks_on(settings.node_rank)
        settings = replace(settings, threads=settings.threads or max(1, compute_threads() // len(ranks)))
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        for rank in ranks:
            process = self._processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", "daybreak_engine.executor.rank", str(rank)],
                stdin=subprocess.PIPE,
                start_new_session=True,
                # Progress bars would draw over each other.
                env=os.environ | ({} if rank == ranks.start else {"TERM": "dumb"}),
            )
            assert process.stdin is not None
            process.stdin.write(json.dumps([port, token]).encode() + b"\n" + encode_settings(settings))
            process.stdin.flush()

    def ended(self) -> int | None:
        """Return the first rank whose process has exited, or None if all are running."""
        return next((rank for rank, process in self._processes.items() if process.poll() is not None), None)

    def stop(self) -> None:
        """Send SIGKILL to all of this host's rank processes, and wait for them to exit.

        Ranks have nothing to save, and a frozen rank would ignore any other signal.
        """
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()


def serve_ranks(settings: Settings) -> NoReturn:
    """Start this host's rank processes, wait until one of them exits, and then kill the rest.

    This is the main function of every host but the first (--node-rank above 0) of a multi-host worker.

    A supervisor sends SIGTERM to all of a worker's hosts at once, but the first host needs these ranks to
    finish its requests. So after the first SIGTERM the ranks keep running, for up to the drain timeout and a
    short margin, and the process then exits with status 0. If a rank exits before any SIGTERM, SetupError is
    raised.
    """
    deadline = math.inf

    def drain(*_: object) -> None:
        nonlocal deadline
        deadline = time.monotonic() + settings.drain_timeout + DRAIN_MARGIN_SECONDS
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        log.info("Keeping the ranks while the first host drains. A second SIGTERM ends them now.")

    signal.signal(signal.SIGTERM, drain)
    processes = RankProcesses(settings, settings.master_port, settings.mesh_token or "")
    try:
        while (rank := processes.ended()) is None and time.monotonic() < deadline:
            time.sleep(0.5)
    finally:
        processes.stop()
    if deadline < math.inf:
        sys.exit(0)
    raise SetupError(f"Rank {rank} has ended, and with it the worker. Start it again on every host.")
