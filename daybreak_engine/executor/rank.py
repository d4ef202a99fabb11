"""Implements the process of one rank, which runs a shard of the model on commands from the worker process.

It starts as `python -m daybreak_engine.executor.rank N`.

Any error exits the process, because afterwards the ranks' collectives would no longer match.
"""

import json
import logging
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

from daybreak_core.errors import SetupError
from daybreak_core.host.memory import freeze_heap, trim_regularly, tune_malloc
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import decode_settings
from daybreak_core.telemetry.logs import configure_logging
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.executor.rank_socket import (
    SILENCE_SECONDS,
    SILENCE_WHILE_LOADING_SECONDS,
    Message,
    RankSocket,
    RankSocketError,
    handshake_settings,
    struct_of,
)
from daybreak_engine.executor.replica_kv import selections_of
from daybreak_engine.kv_agent.endpoint import RankEndpoint, start_loop
from daybreak_engine.scheduler.step import RunnerOutput, SchedulerOutput
from daybreak_engine.watchdog import Watchdog, kernel_progress, step_timeout

if TYPE_CHECKING:
    from daybreak_engine.executor.shard import Shard

log = logging.getLogger("daybreak_engine.executor.rank")


class Rank:
    """Executes the worker's commands on one shard of the model.

    A listener thread receives all messages. The main thread runs steps and the scheduler's KV copies in the
    order of their arrival. On an accelerator it only enqueues a step, and another thread waits for the step's
    end and replies, so that the next step can be enqueued meanwhile. KV transfers have threads of their own
    (see `kv_agent.endpoint`).
    """

    def __init__(self, connection: RankSocket) -> None:
        self._socket = connection
        self._shard: Shard | None = None
        self._commands: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._replier, self._usage_replier = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        # The latest step's command, and the function that waits for that step's output.
        self._step: tuple[Message, Callable[[], RunnerOutput]] | None = None

    def serve(self, settings: Settings, rank: int) -> None:
        """Send the handshake to the worker, load this rank's shard, and execute commands for ever."""
        family = socket.AF_INET6 if ":" in self._socket.local_host else socket.AF_INET
        listener = socket.create_server((settings.master_addr, 0), family=family) if rank == 0 else None
        store_port = listener.getsockname()[1] if listener else None
        self._socket.send({"rank": rank, "settings": handshake_settings(settings), "store_port": store_port})
        threading.Thread(target=_or_exit, args=[self._listen], daemon=True).start()
        from daybreak_engine.executor.shard import Shard  # Imports torch, which takes seconds.

        start = self._commands.get()
        self._shard = shard = Shard(settings, rank, self._socket.local_host, start["store_port"], listener)
        # The worker's own watchdog times the steps. This one only ends a rank whose GIL is stuck, because
        # such a rank would not notice its worker exit.
        Watchdog(step_timeout(settings, shard.runner.device), lambda: None)
        info, pools, host = shard.info(), shard.runner.kv, self._socket.local_host
        device = shard.runner.device.partition(":")[0]
        self._kv = RankEndpoint(
            start_loop(), settings, rank, host, pools, selections_of(info), device, self._send_kv, _fail
        )
        freeze_heap()  # A full collection of torch's objects would stall the steps of every rank.
        self._reply(start, info)
        while True:
            command = self._commands.get()
            if command["do"] == "kv_copy":
                shard.runner.kv.enqueue(*command["arguments"])
            elif command["do"] == "step":
                step = struct_of(command.pop("step"), SchedulerOutput)
                self._step = command, shard.runner.start(step)
                if not step.masked_samples:
                    self._report_step(shard)
                shard.assist()
            elif command["do"] == "sample":
                shard.runner.sample(command["bitmask"])
                self._report_step(shard)
            else:
                shard.assist()

    def _report_step(self, shard: "Shard") -> None:
        """Reply with the latest step's output once it has ended, if this is the rank that does so."""
        assert self._step is not None
        command, wait = self._step

        def reply() -> None:
            self._reply(command, {"output": wait()})

        if shard.reports_outputs and shard.runner.is_asynchronous:
            self._replier.submit(_or_exit, reply)
        elif shard.reports_outputs:
            reply()

    def _listen(self) -> None:
        """Receive the worker's messages, and queue steps and KV copies for the main thread.

        Pings, usage queries and KV transfers are handled at once, even during a step. The process exits if
        the worker says to stop, or is silent for too long.
        """
        timeout = None  # The worker sends nothing until every host has connected.
        while message := self._socket.receive(timeout):
            timeout = SILENCE_SECONDS if self._shard else SILENCE_WHILE_LOADING_SECONDS
            if message["do"] == "ping":
                self._reply(message, {"progress": kernel_progress()})
            elif message["do"] == "usage":
                self._usage_replier.submit(_or_exit, self._report_usage, message)
            elif message["do"] == "stop":
                _exit(message["reason"])
            elif message["do"] == "kv":
                self._kv.link.receive(message["data"])
            else:
                self._commands.put(message)
        _exit("The worker has stopped answering.")

    def _report_usage(self, command: Message) -> None:
        """Reply with the rank's usage, on a thread of its own: the expert counters wait for KV copies."""
        assert self._shard is not None
        self._reply(command, {"usage": self._shard.usage()})

    def _send_kv(self, data: bytes) -> None:
        _or_exit(self._socket.send, {"kv": data})

    def _reply(self, command: Message, reply: Message) -> None:
        if "id" in command:
            self._socket.send(
                reply | {"id": command["id"], "waited": self._shard.waited if self._shard else 0}
            )


def _exit(reason: str | None) -> NoReturn:
    if reason:
        log.error("%s", reason)
    os._exit(1)


def _fail(error: BaseException) -> NoReturn:
    log.error("The rank failed.", exc_info=error)
    _exit(None)


def _or_exit(function: Callable[..., None], *arguments: object) -> None:
    """Call `function`, and exit the process if it raises."""
    try:
        function(*arguments)
    except RankSocketError:
        _exit(None)  # The worker has closed the connection, and logs the reason itself.
    except BaseException as error:
        _fail(error)


def _connect(settings: Settings, port: int, token: str) -> RankSocket:
    """Connect to the worker, retrying until it listens, because hosts may start in any order.

    The process exits if the handshake with `token` fails.
    """
    said = False
    while True:
        try:
            connected = socket.create_connection((settings.master_addr, port), SILENCE_SECONDS)
        except OSError as error:
            if not said:
                log.info("Waiting for the first host at %s:%d (%s)", settings.master_addr, port, error)
            said = True
            time.sleep(0.5)
            continue
        try:
            return RankSocket(connected, token, is_worker=False)
        except RankSocketError:
            _exit(f"{settings.master_addr}:{port} refused this rank. Give every host the same --mesh-token.")


def _stop_with_parent() -> None:
    os.read(0, 1)
    _exit(None)


def main() -> None:
    rank, (port, token) = int(sys.argv[1]), json.loads(sys.stdin.buffer.readline())
    settings = decode_settings(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    configure_logging(f"rank {rank}", settings.log_format)
    if rank != ParallelConfig.of(settings).ranks_on(settings.node_rank).start:
        logging.getLogger("daybreak_engine").setLevel(logging.WARNING)
    tune_malloc()  # A rank moves KV over gRPC, as a service does.
    trim_regularly()
    connection = _connect(settings, port, token)
    try:
        Rank(connection).serve(settings, rank)
    except SetupError as error:
        connection.send({"failure": str(error)})
        _exit(str(error) if settings.node_rank else None)
    except RuntimeError:
        # If another rank's death broke a collective, the worker kills this process meanwhile, which spares
        # the log a misleading traceback.
        time.sleep(2)
        raise


if __name__ == "__main__":
    _or_exit(main)
