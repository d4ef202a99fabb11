"""Runs one service, such as a gateway or a decode worker, in this process, and handles its stop signals.

With --role, `daybreak serve` calls `run_service` itself. Otherwise the launcher runs this module in a child
process for each service. A gateway with `--api-server-count` runs it again for each of its API servers.
"""

import asyncio
import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import uvloop

from daybreak_cli.launcher.process import API_SERVER, STOP_SECONDS, ServiceProcess
from daybreak_core.errors import SetupError
from daybreak_core.host.memory import freeze_heap, trim_regularly, tune_malloc
from daybreak_core.host.resources import executor_threads
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import decode_settings
from daybreak_core.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from daybreak_core.telemetry.metrics_server import MetricsPort

logger = logging.getLogger(__name__)

# The package whose `service.serve` runs each role.
PACKAGES = {
    "gateway": "gateway",
    "vision": "vision_svc",
    "prefill": "prefill_svc",
    "decode": "decode_svc",
    "kvstore": "kvstore",
}
# How long a service that has stopped waits for the OpenTelemetry collector to take its last spans.
FLUSH_SECONDS = 1


_launcher_has_ended = threading.Event()


def on_stop_signal(callback: Callable[[], object], on_sigterm: Callable[[], object] | None = None) -> None:
    """Make the running event loop call `callback` on SIGINT, SIGHUP and SIGTERM.

    If `on_sigterm` is given, SIGTERM calls that instead. A SIGHUP that is ignored, as under nohup, stays so.
    """
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, callback)
    loop.add_signal_handler(signal.SIGTERM, on_sigterm or callback)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
        loop.add_signal_handler(signal.SIGHUP, callback)


def open_metrics_port(role: str | None, settings: Settings) -> "MetricsPort | None":
    """Start the HTTP server for --metrics-port and return it, or return None if this process has none.

    When `daybreak serve` starts all the services on one host, only the gateway's process opens the port.
    """
    if not settings.metrics_port or not (settings.role or settings.node_rank or role == "gateway"):
        return None
    # This imports gRPC, which must wait for `configure_logging`.
    from daybreak_core.telemetry.metrics_server import MetricsPort

    return MetricsPort(settings)


def run_service(
    role: str,
    settings: Settings,
    report: Callable[[str], object],
    port: "MetricsPort | None" = None,
    fds: Sequence[int] = (),
) -> NoReturn:
    """Serve `role` until it is stopped, is drained or fails, and then end the process with `os._exit`.

    A failure gives exit status 1. If it is a SetupError, `report` is called with the message, and any other
    is logged. `port` is the metrics server if the caller has already started it. With None, one is started
    here if the settings ask for it. `fds` are what an API server has inherited from its coordinator.
    """
    tune_malloc()
    trim_regularly()
    # Unlike asyncio's loop, uvloop forks to start a subprocess, so services use `subprocess.Popen` for that.
    loop = uvloop.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(executor_threads(), "asyncio"))
    code = loop.run_until_complete(_serve(role, settings, report, port, fds))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # A normal exit would wait for a thread that is still loading weights.
    os._exit(code)


def _is_coordinator(role: str, settings: Settings) -> bool:
    return role == "gateway" and settings.api_server_count > 1


def _main_function(role: str, settings: Settings, fds: Sequence[int]) -> Callable[..., Awaitable[None]]:
    """Import and return the function that runs this process, given the settings and a `drain_signal`."""
    if role == API_SERVER:
        from gateway.service import serve_api_server

        return partial(serve_api_server, link_fd=fds[0], counts_fd=fds[1])
    if _is_coordinator(role, settings):
        from gateway.api_servers import coordinator

        return partial(coordinator.serve, new_process=partial(ServiceProcess, role=API_SERVER))
    serve: Callable[..., Awaitable[None]] = importlib.import_module(f"{PACKAGES[role]}.service").serve
    return serve


async def _serve(
    role: str,
    settings: Settings,
    report: Callable[[str], object],
    port: "MetricsPort | None",
    fds: Sequence[int],
) -> int:
    """Run the service with signal handlers in place, and return the process's exit status."""
    main = _main_function(role, settings, fds)
    # This imports gRPC, which must wait for `configure_logging`.
    from daybreak_core.mesh.grpcio_patch import free_abandoned_batches

    drain_signal = DrainSignal(on_ready=lambda: freeze_heap("gateway" if role == API_SERVER else role))

    async def serve() -> None:
        free_abandoned_batches()
        if opened := port or open_metrics_port(role, settings):
            opened.watch(drain_signal.nodes)
        await main(settings, drain_signal=drain_signal)

    task = asyncio.create_task(serve())
    has_had_sigterm = False

    def stop() -> None:
        if not task.cancelling():
            task.cancel()
            signal.alarm(STOP_SECONDS)  # SIGALRM has no handler, so it ends even a stuck process.

    def drain() -> None:
        """Handle SIGTERM by starting a graceful drain of the service.

        The service is stopped at once instead if it is still starting, if it is already draining, or if the
        parent `daybreak serve` process has ended. But a signal to all of a gateway's processes may reach one
        after another has passed the drain on. So a draining API server goes on, and a coordinator stops only
        at the second SIGTERM that it gets itself.
        """
        nonlocal has_had_sigterm
        if _is_coordinator(role, settings):
            is_repeated, has_had_sigterm = has_had_sigterm, True
        else:
            is_repeated = drain_signal.drain_requested.is_set() and role != API_SERVER
        if not drain_signal.can_drain or is_repeated or _launcher_has_ended.is_set():
            stop()
        elif not task.cancelling():
            drain_signal.drain_requested.set()
            signal.alarm(settings.drain_timeout + 2 * STOP_SECONDS)

    on_stop_signal(stop, drain)
    await asyncio.wait([task])
    deadline = time.monotonic() + FLUSH_SECONDS
    for node in drain_signal.nodes:
        node.tracing.await_closed(deadline)
    error = None if task.cancelled() else task.exception()
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, SetupError):
        report(str(error))
    elif error:
        logger.error("The service failed.", exc_info=error)
    return 1 if error else 0


def _stop_with_launcher() -> None:
    """Block until the parent `daybreak serve` process ends, and then stop this process.

    Standard input is a pipe from the parent, so it closes even if the parent is killed.
    """
    os.read(0, 1)
    _launcher_has_ended.set()
    signal.alarm(STOP_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _child_main() -> None:
    """Run one service as a child of `daybreak serve`, with the settings read from standard input.

    `sys.argv` holds the role, so that the role shows in `ps`, and the file descriptor of a pipe to which the
    message of a start-up error is written. An API server gets further file descriptors.
    """
    role, (pipe, *fds) = sys.argv[1], map(int, sys.argv[2:])
    for fd in (pipe, *fds):
        os.set_inheritable(fd, False)
    if line := sys.stdin.buffer.readline():
        threading.Thread(target=_stop_with_launcher, daemon=True).start()
        settings = decode_settings(line)
        configure_logging("gateway" if role == API_SERVER else role, settings.log_format)
        # The launcher reads only after the exit, so the text must fit the pipe.
        run_service(
            role, settings, lambda text: os.write(pipe, text.encode(errors="replace")[:4096]), fds=fds
        )


if __name__ == "__main__":
    _child_main()
