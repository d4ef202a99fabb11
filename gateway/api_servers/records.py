"""Keeps small tables of which each of a gateway's processes has a copy, such as the banned prompts."""

import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

from gateway.api_servers.messages import Record

MAX_RECORDS = 4096
# Usually a tenant, and the digest of its prompt.
Key = tuple[str, bytes]


class Records:
    """Holds the latest MAX_RECORDS values of one table, each until it expires.

    Reads use this process's copy. `publish` is called with each change, to pass it to the other processes,
    whose copies follow within milliseconds. Values must survive MessagePack, which turns a tuple into a list.
    """

    def __init__(self, table: str, publish: Callable[[Record], None] = lambda record: None) -> None:
        self._table, self._publish = table, publish
        self._records: dict[Key, Record] = {}  # The oldest first.
        self._listeners: list[WeakMethod[Callable[[], None]]] = []

    def subscribe(self, method: Callable[[], None]) -> None:
        """Call the bound `method` after each change by any process, for as long as its object lives."""
        # A `Revision` subscribes in a thread, so the list is replaced rather than changed in place.
        self._listeners = [*(each for each in self._listeners if each()), WeakMethod(method)]

    def __bool__(self) -> bool:
        """Return False if the table is empty, which spares the caller the hashing of a prompt."""
        while self._records and next(iter(self._records.values())).until <= time.monotonic():
            del self._records[next(iter(self._records))]
        return bool(self._records)

    def get(self, key: Key) -> Record | None:
        record = self._records.get(key)
        return record if record and record.until > time.monotonic() else None

    def all(self) -> list[Record]:
        return [record for record in self._records.values() if record.until > time.monotonic()]

    def put(self, key: Key, value: Any, seconds: float) -> None:
        """Set a value for `seconds`. If they are infinite, it lasts until `discard` or this process ends."""
        self.apply(record := Record(self._table, key, value, time.monotonic() + seconds))
        self._publish(record)

    def discard(self, key: Key) -> None:
        if key in self._records:
            self.put(key, None, 0)

    def apply(self, record: Record) -> None:
        """Make a change to this process's copy, without publishing it."""
        self._records.pop(record.key, None)
        if record.until > time.monotonic():
            self._records[record.key] = record
            if len(self._records) > MAX_RECORDS:
                del self._records[next(iter(self._records))]
        for listener in self._listeners:
            if method := listener():
                method()


class RecordTables:
    """Holds one process's tables by name, and frees those that are empty and that nothing else refers to.

    A table that has records is kept, since its revision may yet be loaded here, or may come back. `publish`
    is called with each change that this process makes.
    """

    def __init__(self, publish: Callable[[Record], None] = lambda record: None) -> None:
        self._publish = publish
        self._by_name: WeakValueDictionary[str, Records] = WeakValueDictionary()
        self._lock = threading.Lock()  # A `Revision` opens its tables in a thread.
        self._filled: set[Records] = set()  # The tables that had records after the latest change to any.

    def open(self, name: str) -> Records:
        """Return the table of this name, creating it if there is none."""
        with self._lock:
            return self._by_name.setdefault(name, Records(name, self._on_put))

    def apply(self, record: Record) -> None:
        """Take in a change that another process has published."""
        table = self.open(record.table)
        table.apply(record)
        self._keep_filled(table)

    def all(self) -> list[Record]:
        return [record for table in self._filled for record in table.all()]

    def _on_put(self, record: Record) -> None:
        self._keep_filled(self.open(record.table))
        self._publish(record)

    def _keep_filled(self, changed: Records) -> None:
        self._filled = {table for table in (*self._filled, changed) if table}
