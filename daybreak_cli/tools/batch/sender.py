"""Sends records to a gateway, several at a time, and waits out its bad moments."""

import json
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daybreak_cli.http import call_gateway
from daybreak_cli.tools.batch.records import Json, Record
from daybreak_core.errors import SetupError

# How long a gateway may be away or unable to serve. A full queue or a spent quota is waited for without end.
PATIENCE_SECONDS = 60.0
RETRY_SECONDS = 1.0
# The gateway's limit. It would close the connection on a larger body, which looks like an outage.
MAX_BODY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Outcome:
    record: Record
    response: Json | None
    error: Json | None


class Sender:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url, self._api_key = url, api_key

    def send_all(self, records: Sequence[Record], concurrency: int) -> Iterator[Outcome]:
        """Its threads are daemons: the end of the process closes their connections, which ends the work."""
        waiting = iter(records)
        outcomes: queue.SimpleQueue[Outcome | Exception] = queue.SimpleQueue()
        taking = threading.Lock()

        def take() -> Record | None:
            with taking:
                return next(waiting, None)

        def work() -> None:
            try:
                while record := take():
                    outcomes.put(self._outcome(record))
            except Exception as error:
                outcomes.put(error)

        for _ in range(min(concurrency, len(records))):
            threading.Thread(target=work, daemon=True).start()
        for _ in records:
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome
            yield outcome

    def _outcome(self, record: Record) -> Outcome:
        too_large = f"It is over {MAX_BODY_BYTES >> 20} MiB. Send less, or smaller images."
        if fault := too_large if len(record.body) > MAX_BODY_BYTES else record.fault:
            return Outcome(record, None, {"code": "invalid_line", "message": fault})
        status, body = self._settled(record)
        response = {"status_code": status, "request_id": body.get("id"), "body": body}
        if status == 200:
            return Outcome(record, response, None)
        error = body["error"]
        return Outcome(
            record, response, {"code": error.get("code") or error["type"], "message": error["message"]}
        )

    def _settled(self, record: Record) -> tuple[int, Json]:
        """The first answer that is about the request, and not about the server's state."""
        deadline = None
        while True:
            try:
                status, body, pause = self._ask(record)
                if status != 429:
                    return status, body
                deadline = None
            except SetupError:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > deadline:
                    raise
                pause = RETRY_SECONDS
            time.sleep(pause)

    def _ask(self, record: Record) -> tuple[int, Json, float]:
        """The status, the body, and how long to wait before asking again."""
        with call_gateway(self._url, self._api_key, record.url, record.body) as response:
            status, data = response.status, response.read()
        try:
            body = json.loads(data)
            _ = body["id"] if status == 200 else (body["error"]["type"], body["error"]["message"])
            pause = float(response.getheader("retry-after-ms", 1000 * RETRY_SECONDS)) / 1000
        except (ValueError, LookupError, TypeError):
            raise SetupError(
                f"{self._url} did not answer as a Daybreak gateway (HTTP {status}). Correct --url."
            ) from None
        if status == 503 and body["error"].get("code") != "too_many_failures":
            raise SetupError(body["error"]["message"])
        return status, body, pause
