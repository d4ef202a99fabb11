"""Provides timeouts for calls to the hub or an object store, and removes credentials from error text.

The timeout holds however long the clients' own retries would take. A call that times out is left running on
its thread.
"""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

# For a request whose answer is small: a listing, or a file's metadata.
METADATA_TIMEOUT_SECONDS = 20.0
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
_MIN_SECRET_LENGTH = 8  # A shorter value is an ordinary setting, and could be part of any word.


def start_call(function: Callable[[], T]) -> Future[T]:
    """Run `function` on a daemon thread, and return its future.

    A thread pool would delay the process's exit while a call is stalled.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="remote-call", daemon=True).start()
    return future


def wait_for_call(future: Future[T], timeout: float) -> T:
    """Return a call's result, or raise TimeoutError and leave the call running."""
    if not wait([future], timeout).done:
        raise TimeoutError(f"timed out after {timeout:g} s")
    return future.result()


def call_for_metadata(function: Callable[[], T]) -> T:
    """Run a small network request, such as a file listing, with a timeout, and return its result.

    Raises TimeoutError after `METADATA_TIMEOUT_SECONDS`, and leaves the request running on its thread.
    """
    return wait_for_call(start_call(function), METADATA_TIMEOUT_SECONDS)


def without_credentials(text: str) -> str:
    """Remove secret environment values, and the logins and queries of URLs, from an error's text.

    Clients quote the URL that they requested, with its login and signature, or an invalid header. An
    environment value counts as secret if it has at least 8 characters and its variable's name contains
    SECRET, TOKEN, PASSWORD or _KEY. It is replaced by `$NAME`.
    """
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(secret := value.strip()) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, f"${name}")
    text = re.sub(r"(?<=://)\S*@|[^\s:/]*:(?!//)\S*@", "", text)  # A mistyped endpoint may lack its scheme.
    return re.sub(r"""(://[^\s?]*)\?[^\s"']*""", r"\1", text)


def reason_of(error: Exception) -> str:
    """Return the first line of an error's message, with credentials removed.

    If the message is empty, return the name of the error's type.
    """
    return without_credentials(str(error)).strip().partition("\n")[0] or type(error).__name__
