"""The process of one service, started by `--role` or, as `python -m daybreak_cli.launcher.service`, by the
launcher.
"""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import TYPE_CHECKING, NoReturn, get_type_hints

from pydantic import TypeAdapter

from daybreak_cli.launcher.memory import settle_heap, trim_regularly, tune_malloc
from daybreak_core.errors import SetupError
from daybreak_core.host.resources import executor_threads
from daybreak_core.mesh.shutdown import Departure
from daybreak_core.settings import Settings
from daybreak_core.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from daybreak_core.telemetry.metrics_server import MetricsPort

logger = logging.getLogger(__name__)

PACKAGES = {
    "gateway": "gateway",
    "vision": "vision_svc",
    "prefill": "prefill_svc",
    "decode": "decode_svc",
    "kvstore": "kvstore",
}
STOP_SECONDS = 5
# How long a service that has stopped waits for the collector to take its last spans.
FLUSH_SECONDS = 1


_launcher_has_ended = threading.Event()


def on_stop_signal(callback: Callable[[], object], on_sigterm: Callable[[], object] | None = None) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, callback)
    loop.add_signal_handler(signal.SIGTERM, on_sigterm or callback)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
        loop.add_signal_handler(signal.SIGHUP, callback)


def open_metrics_port(role: str | None, settings: Settings) -> "MetricsPort | None":
    """In a whole mesh, the gateway's process has it."""
    if not settings.metrics_port or not (settings.role or settings.node_rank or role == "gateway"):
        return None
    from daybreak_core.telemetry.metrics_server import (
        MetricsPort,  # It imports gRPC, which must wait for `configure_logging`.
    )

    return MetricsPort(settings)


def run_service(
    role: str, settings: Settings, report: Callable[[str], object], port: "MetricsPort | None" = None
) -> NoReturn:
    """Serve until a signal or a drain, then end the process. `report` gets the text of a SetupError."""
    tune_malloc()
    trim_regularly()
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(executor_threads(), "asyncio"))
    code = loop.run_until_complete(_serve(role, settings, report, port))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # A normal exit would wait for a thread that is still loading weights.
    os._exit(code)


async def _serve(
    role: str, settings: Settings, report: Callable[[str], object], port: "MetricsPort | None"
) -> int:
    service = importlib.import_module(f"{PACKAGES[role]}.service")
    from daybreak_core.mesh.grpcio_patch import (
        free_abandoned_batches,  # gRPC is imported after logging is set up.
    )

    free_abandoned_batches()
    departure = Departure(on_ready=settle_heap)

    async def serve() -> None:
        if opened := port or open_metrics_port(role, settings):
            opened.watch(departure.nodes)
        await service.serve(settings, departure=departure)

    task = asyncio.create_task(serve())

    def stop() -> None:
        if not task.cancelling():
            task.cancel()
            signal.alarm(STOP_SECONDS)  # Unhandled, so it ends even a process that is stuck.

    def drain() -> None:
        """A second SIGTERM stops it at once, and so does the end of the whole mesh."""
        if not departure.possible or departure.wanted.is_set() or _launcher_has_ended.is_set():
            stop()
        elif not task.cancelling():
            departure.wanted.set()
            signal.alarm(settings.drain_timeout + 2 * STOP_SECONDS)

    on_stop_signal(stop, drain)
    await asyncio.wait([task])
    deadline = time.monotonic() + FLUSH_SECONDS
    for node in departure.nodes:
        node.tracing.await_closed(deadline)
    error = None if task.cancelled() else task.exception()
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, SetupError):
        report(str(error))
    elif error:
        logger.error("The service failed.", exc_info=error)
    return 1 if error else 0


def encode_settings(settings: Settings) -> bytes:
    """One line for a child's standard input, which unlike its command line is private."""
    return json.dumps(asdict(settings), default=os.fspath).encode() + b"\n"


def decode_settings(line: bytes) -> Settings:
    """Rebuild the settings that `encode_settings` wrote.

    Only the plain types are restored. The launcher has run the validators, and has filled in values, such as
    an empty mesh token, that a user may not give.
    """
    plain_types, values = get_type_hints(Settings), json.loads(line)
    return Settings(**{name: TypeAdapter(plain_types[name]).validate_python(values[name]) for name in values})


def _stop_with_launcher() -> None:
    """The launcher holds the other end of standard input, which closes however the launcher ends."""
    os.read(0, 1)
    _launcher_has_ended.set()
    signal.alarm(STOP_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _child_main() -> None:
    """The arguments are the role, which shows in `ps`, and a pipe for the reason why it cannot start."""
    role, pipe = sys.argv[1], int(sys.argv[2])
    os.set_inheritable(pipe, False)
    if line := sys.stdin.buffer.readline():
        threading.Thread(target=_stop_with_launcher, daemon=True).start()
        settings = decode_settings(line)
        configure_logging(role, settings.log_format)
        # The launcher reads only after the exit, so the text must fit the pipe.
        run_service(role, settings, lambda text: os.write(pipe, text.encode(errors="replace")[:4096]))


if __name__ == "__main__":
    _child_main()
