"""Starts a worker's rank processes, sends them commands, and detects when one of them dies or hangs."""

import contextlib
import ipaddress
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.executor.processes import RankProcesses
from daybreak_engine.executor.rank_socket import (
    PING_SECONDS,
    SILENCE_SECONDS,
    SILENCE_WHILE_LOADING_SECONDS,
    Message,
    RankSocket,
    RankSocketError,
    describe_mismatch,
    handshake_settings,
)
from daybreak_engine.scheduler.step import RunnerLost

log = logging.getLogger(__name__)


class World:
    """Holds the connections to all of a worker's ranks, on every host.

    Construction blocks until every rank has connected and loaded its shard, and raises SetupError if one
    fails to. Each rank is then pinged every second. If a rank exits or stops answering, all ranks are stopped
    and `on_lost` is called.
    """

    def __init__(self, settings: Settings, on_lost: Callable[[RunnerLost], object]) -> None:
        self.config = ParallelConfig.of(settings)
        self.waited = [0.0] * self.config.world_size  # Seconds in collectives, by rank.
        self.progress = [0] * self.config.world_size  # Each rank's `kernel_progress`, as of its last ping.
        # By rank, what is given the messages of its KV agent. It is called on that rank's listener thread.
        self.on_kv_message: dict[int, Callable[[bytes], None]] = {}
        self._on_lost = on_lost
        self._sockets: dict[int, RankSocket] = {}
        self._ids, self._lock = count(), threading.Lock()
        self._asked: dict[int, Future[Message]] = {}
        self._lost: RunnerLost | None = None
        self.info: list[Message] = []

        token = secrets.token_hex() if self.config.nnodes == 1 else settings.mesh_token or ""
        with _listen(settings) as listener:
            self._processes = RankProcesses(settings, listener.getsockname()[1], token)
            try:
                store_port = self._admit(listener, token, handshake_settings(settings))
            except SetupError as error:
                self.close(str(error))
                raise
        for rank in self._sockets:
            threading.Thread(target=self._listen_to, args=[rank], daemon=True).start()
        starts = [
            self.ask(rank, {"do": "start", "store_port": store_port})
            for rank in range(self.config.world_size)
        ]
        self.info = [start.result() for start in starts]
        for rank, info in enumerate(self.info):
            if info["fingerprint"] != self.info[0]["fingerprint"]:
                self.close(
                    reason := f"Rank {rank} has other weights or quantization than rank 0. "
                    "Give every host the same MODEL, --quantization, --dtype and --hf-overrides."
                )
                raise SetupError(reason)

    def tell(self, rank: int, message: Message | bytes) -> None:
        """Send a command to a rank, without expecting a reply.

        A lost connection raises nothing here: the next `ask` and `on_lost` report it.
        """
        with contextlib.suppress(*RankSocketError):
            self._sockets[rank].send(message)

    def ask(self, rank: int, message: Message) -> Future[Message]:
        """Send a command to a rank, and return the future of its reply.

        Raise RunnerLost if any rank has died or stopped answering, or if `close` was called. If that happens
        before the reply arrives, the future fails with RunnerLost.
        """
        number, future = self.expect_reply()
        self.tell(rank, message | {"id": number})
        return future

    def expect_reply(self) -> tuple[int, Future[Message]]:
        """Return an "id" for a command that the caller will send, and the future of its reply, like `ask`."""
        future: Future[Message] = Future()
        with self._lock:
            if self._lost:
                raise self._lost
            self._asked[number := next(self._ids)] = future
        return number, future

    def close(self, reason: str = "The worker has stopped.") -> RunnerLost | None:
        """Stop every rank, and fail the futures of all unanswered commands with `RunnerLost(reason)`.

        This host's ranks are killed, and other hosts' ranks exit when their connections close. Return the
        exception, or None if `close` had already been called.
        """
        with self._lock:
            if self._lost:
                return None
            self._lost, asked, self._asked = RunnerLost(reason), self._asked, {}
        self._processes.stop()
        for connection in self._sockets.values():
            connection.close()
        for future in asked.values():
            future.set_exception(self._lost)
        return self._lost

    def _admit(self, listener: socket.socket, token: str, shared_settings: Message) -> int:
        """Accept connections until every rank has connected with `token` and the same `shared_settings`.

        Return the port of the torch.distributed store, which rank 0 reports in its handshake. A rank with
        other settings, or a duplicate, is told to stop, and the wait goes on. Raise SetupError if one of this
        host's ranks exits.
        """
        hellos: queue.SimpleQueue[tuple[RankSocket, Message]] = queue.SimpleQueue()

        def handshake(connected: socket.socket) -> None:
            try:
                connection = RankSocket(connected, token, is_worker=True)
                if hello := connection.receive(SILENCE_SECONDS):
                    hellos.put((connection, hello))
            except RankSocketError:
                log.warning("Rejected a connection to --master-port that lacks the --mesh-token.")

        if self.config.nnodes > 1:
            log.info(
                "Waiting for %d more hosts at %s:%d", self.config.nnodes - 1, *listener.getsockname()[:2]
            )
        listener.settimeout(0.05)
        store_port = 0
        while len(self._sockets) < self.config.world_size:
            if (ended := self._processes.ended()) is not None:
                raise SetupError(f"Rank {ended} ended before it could start. See the log above.")
            with contextlib.suppress(TimeoutError):
                threading.Thread(target=handshake, args=[listener.accept()[0]], daemon=True).start()
            # A rank sends nothing more until all have joined, so a readable socket means that it has exited.
            self._sockets = {
                rank: connection for rank, connection in self._sockets.items() if not connection.is_readable()
            }
            while not hellos.empty():
                connection, hello = hellos.get()
                rank, fault = hello["rank"], describe_mismatch(shared_settings, hello["settings"])
                if fault or rank in self._sockets:
                    reason = f"Rank {rank} cannot join: {fault or 'another host has its --node-rank'}."
                    log.warning("%s", reason)
                    with contextlib.suppress(*RankSocketError):
                        connection.send({"do": "stop", "reason": reason})
                else:
                    self._sockets[rank], store_port = connection, hello["store_port"] or store_port
        return store_port

    def _listen_to(self, rank: int) -> None:
        """Receive one rank's replies and resolve their futures. Stop all ranks if this one fails or hangs."""
        connection, heard = self._sockets[rank], time.monotonic()
        reason = f"Rank {rank} has not answered for {SILENCE_SECONDS:.0f} seconds."
        # A ping can be stuck behind a long message to a frozen rank, so it has a thread of its own.
        threading.Thread(target=self._ping, args=[rank], daemon=True).start()
        try:
            while time.monotonic() - heard < (
                SILENCE_SECONDS if self.info else SILENCE_WHILE_LOADING_SECONDS
            ):
                if (message := connection.receive(PING_SECONDS)) is None:
                    continue
                if "kv" in message:
                    self.on_kv_message[rank](message["kv"])
                    continue
                if "failure" in message:
                    reason = message["failure"]
                    break
                heard, self.waited[rank] = time.monotonic(), message["waited"]
                if "progress" in message:
                    self.progress[rank] = message["progress"]
                with self._lock:
                    future = self._asked.pop(message["id"], None)
                if future:
                    future.set_result(message)
        except BlockingIOError:
            pass  # The silence came in the middle of a message.
        except RankSocketError:
            reason = (
                f"Rank {rank} has ended. If nobody killed it, its host ran out of memory, or see its log."
            )
        if (lost := self.close(reason)) and self.info:
            self._on_lost(lost)

    def _ping(self, rank: int) -> None:
        while not self._lost:
            self.tell(rank, {"do": "ping", "id": None})
            time.sleep(PING_SECONDS)


def _listen(settings: Settings) -> socket.socket:
    """Open the socket to which ranks connect: on --master-port with several hosts, or else on a free port.

    Raise SetupError if that fails, or if --master-addr is public or a wildcard and --insecure is not set.
    """
    host, port = settings.master_addr, settings.master_port if settings.nnodes > 1 else 0
    try:
        address = ipaddress.ip_address(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
        if (address.is_global or address.is_unspecified) and not settings.insecure:
            raise SetupError(
                f"--master-addr {host} is not a private address, and the ranks' collectives cannot be "
                "authenticated. Give an address on a private network, or --insecure behind a firewall."
            )
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host}:{port} for the other ranks: {error.strerror}. "
            "--master-addr must be an address of the host with --node-rank 0, and --master-port free there."
        ) from error
