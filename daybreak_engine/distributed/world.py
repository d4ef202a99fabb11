"""A worker's hold on all its ranks: starting them, talking to them, and noticing when one is lost."""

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
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.distributed.processes import RankProcesses
from daybreak_engine.distributed.rank_socket import (
    PING_SECONDS,
    SILENCE_SECONDS,
    SILENCE_WHILE_LOADING_SECONDS,
    Link,
    LinkError,
    Message,
    disagreement,
    terms_of,
)
from daybreak_engine.scheduler.step import RunnerLost, Usage

log = logging.getLogger(__name__)


class World:
    def __init__(self, settings: Settings, on_lost: Callable[[RunnerLost], object]) -> None:
        self.grid = Grid.of(settings)
        self.waited = [0.0] * self.grid.size  # Seconds in collectives, by rank.
        self.usage = [Usage()] * self.grid.size  # By rank, as of its last ping.
        self.progress = [0] * self.grid.size  # Likewise, each rank's `kernel_progress`.
        self._on_lost = on_lost
        self._links: dict[int, Link] = {}
        self._ids, self._lock = count(), threading.Lock()
        self._asked: dict[int, Future[Message]] = {}
        self._lost: RunnerLost | None = None
        self.facts: list[Message] = []

        token = secrets.token_hex() if self.grid.nodes == 1 else settings.mesh_token or ""
        with _listen(settings) as listener:
            self._processes = RankProcesses(settings, listener.getsockname()[1], token)
            try:
                store_port = self._admit(listener, token, terms_of(settings))
            except SetupError as error:
                self.close(str(error))
                raise
        for rank in self._links:
            threading.Thread(target=self._listen_to, args=[rank], daemon=True).start()
        starts = [self.ask(rank, {"do": "start", "store_port": store_port}) for rank in range(self.grid.size)]
        self.facts = [start.result() for start in starts]
        for rank, facts in enumerate(self.facts):
            if facts["fingerprint"] != self.facts[0]["fingerprint"]:
                self.close(
                    reason := f"Rank {rank} has other weights or rounding than rank 0. "
                    "Give every host the same MODEL, --quantization, --dtype and --hf-overrides."
                )
                raise SetupError(reason)

    def tell(self, rank: int, message: Message | bytes) -> None:
        """A loss shows in whatever is asked next, and through `on_lost`."""
        with contextlib.suppress(*LinkError):
            self._links[rank].send(message)

    def ask(self, rank: int, message: Message) -> Future[Message]:
        future: Future[Message] = Future()
        with self._lock:
            if self._lost:
                raise self._lost
            self._asked[number := next(self._ids)] = future
        self.tell(rank, message | {"id": number})
        return future

    def close(self, reason: str = "The worker has stopped.") -> RunnerLost | None:
        """End every rank, and fail all that was asked. None if that had been done."""
        with self._lock:
            if self._lost:
                return None
            self._lost, asked, self._asked = RunnerLost(reason), self._asked, {}
        self._processes.stop()
        for link in self._links.values():
            link.close()
        for future in asked.values():
            future.set_exception(self._lost)
        return self._lost

    def _admit(self, listener: socket.socket, token: str, terms: Message) -> int:
        """Wait for every rank's greeting. Returns the port of their rendezvous."""
        greetings: queue.SimpleQueue[tuple[Link, Message]] = queue.SimpleQueue()

        def greet(connected: socket.socket) -> None:
            try:
                link = Link(connected, token, is_worker=True)
                if greeting := link.receive(SILENCE_SECONDS):
                    greetings.put((link, greeting))
            except LinkError:
                log.warning("Turned away a connection to --master-port that lacks the --mesh-token.")

        if self.grid.nodes > 1:
            log.info("Waiting for %d more hosts at %s:%d", self.grid.nodes - 1, *listener.getsockname()[:2])
        listener.settimeout(0.05)
        store_port = 0
        while len(self._links) < self.grid.size:
            if (ended := self._processes.ended()) is not None:
                raise SetupError(f"Rank {ended} ended before it could start. See the log above.")
            with contextlib.suppress(TimeoutError):
                threading.Thread(target=greet, args=[listener.accept()[0]], daemon=True).start()
            # A rank says nothing more until all are here, so news can only be of its end.
            self._links = {rank: link for rank, link in self._links.items() if not link.has_news()}
            while not greetings.empty():
                link, greeting = greetings.get()
                rank, fault = greeting["rank"], disagreement(terms, greeting["terms"])
                if fault or rank in self._links:
                    reason = f"Rank {rank} cannot join: {fault or 'another host has its --node-rank'}."
                    log.warning("%s", reason)
                    with contextlib.suppress(*LinkError):
                        link.send({"do": "stop", "reason": reason})
                else:
                    self._links[rank], store_port = link, greeting["store_port"] or store_port
        return store_port

    def _listen_to(self, rank: int) -> None:
        link, heard = self._links[rank], time.monotonic()
        reason = f"Rank {rank} has not answered for {SILENCE_SECONDS:.0f} seconds."
        # A ping can be stuck behind a long message to a frozen rank, so it has a thread of its own.
        threading.Thread(target=self._ping, args=[rank], daemon=True).start()
        try:
            while time.monotonic() - heard < (
                SILENCE_SECONDS if self.facts else SILENCE_WHILE_LOADING_SECONDS
            ):
                if (message := link.receive(PING_SECONDS)) is None:
                    continue
                if "failure" in message:
                    reason = message["failure"]
                    break
                heard, self.waited[rank] = time.monotonic(), message["waited"]
                if "usage" in message:
                    self.usage[rank] = Usage(**message["usage"])
                    self.progress[rank] = message["progress"]
                with self._lock:
                    future = self._asked.pop(message["id"], None)
                if future:
                    future.set_result(message)
        except BlockingIOError:
            pass  # The silence came in the middle of a message.
        except LinkError:
            reason = (
                f"Rank {rank} has ended. If nobody killed it, its host ran out of memory, or see its log."
            )
        if (lost := self.close(reason)) and self.facts:
            self._on_lost(lost)

    def _ping(self, rank: int) -> None:
        while not self._lost:
            self.tell(rank, {"do": "ping", "id": None})
            time.sleep(PING_SECONDS)


def _listen(settings: Settings) -> socket.socket:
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
