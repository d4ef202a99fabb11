"""Patches a memory leak in grpcio's asyncio layer, which affects calls that are cancelled or fail.

grpcio frees a batch of operations only if the batch succeeds while it is still awaited. So each abandoned
stream would leak a message: a few kilobytes of tokens, or megabytes of KV blocks.

The patch replaces a private function, so it works only with releases whose code has been checked. To support
a new one, add it to `KNOWN_RELEASES`, raise the cap in pyproject.toml, and run this module's tests. One of
them fails once grpcio has stopped leaking, and this module can then be deleted.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from daybreak_core.errors import SetupError

# The releases in which `cygrpc.execute_batch` is known to await one future, and then to free the batch.
KNOWN_RELEASES = ("1.86",)


def check_grpcio_version() -> None:
    """Raise SetupError unless Daybreak's memory leak patch is known to work with the installed grpcio."""
    if ".".join(grpc.__version__.split(".")[:2]) not in KNOWN_RELEASES:
        pins = " ".join(
            f"'grpcio{extra}=={KNOWN_RELEASES[-1]}.*'" for extra in ("", "-health-checking", "-reflection")
        )
        raise SetupError(
            f"grpcio {grpc.__version__} is installed, but Daybreak's fix for its memory leak is known to "
            f"work only with grpcio {' or '.join(KNOWN_RELEASES)}. Run `pip install {pins}`."
        )


def free_abandoned_batches() -> None:
    """Patch grpcio, for the whole process, so that cancelled or failed calls do not leak their messages.

    Raises SetupError if the patch has not been checked against the installed grpcio release.
    """
    check_grpcio_version()
    from grpc._cython import cygrpc  # type: ignore[attr-defined]  # Another release may lack it.

    if not isinstance(cygrpc.execute_batch, functools.partial):
        cygrpc.execute_batch = functools.partial(_execute_and_free, cygrpc.execute_batch)


async def _execute_and_free(execute_batch: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
    """Run grpcio's `execute_batch`, and free the batch of gRPC operations even on failure or cancellation."""
    batch = execute_batch(*arguments)
    ended: asyncio.Future[None] = batch.send(None)

    def free(_: object) -> None:
        ended.exception()  # Marks an error as retrieved, since the caller may have been cancelled.
        # This resumes grpcio's coroutine as if its `await` had succeeded, so that it frees the batch.
        with contextlib.suppress(StopIteration):
            batch.throw(StopIteration())

    ended.add_done_callback(free)
    await asyncio.shield(ended)
