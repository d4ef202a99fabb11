"""Runs calls to the hub or an object store with a timeout, whatever their clients' own retries are."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

# For a request whose answer is small: a listing, or a file's metadata.
METADATA_TIMEOUT_SECONDS = 20.0


def start_call(function: Callable[[], T]) -> Future[T]:
    """Run `function` on a daemon thread. A pool's threads would delay the exit while a call stalls."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="remote-call", daemon=True).start()
    return future


def wait_for_call(future: Future[T], timeout: float) -> T:
    """Return the call's result, or raise TimeoutError and leave the call behind."""
    if not wait([future], timeout).done:
        raise TimeoutError(f"timed out after {timeout:g} s")
    return future.result()


def call_for_metadata(function: Callable[[], T]) -> T:
    """Return the result of a request with a small answer, or raise TimeoutError."""
    return wait_for_call(start_call(function), METADATA_TIMEOUT_SECONDS)
