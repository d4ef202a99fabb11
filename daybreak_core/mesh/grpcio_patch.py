"""Makes grpcio's asyncio layer free the operations of a call that is cancelled or fails.

It frees their buffers only after a batch of operations has succeeded and was still awaited. So each
abandoned stream would keep a message for ever: a few kilobytes of tokens, or megabytes of KV blocks.
"""

import asyncio
import contextlib
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

# Those in which `execute_batch` is known to await one future, and then to free the batch.
RELEASES = ("1.86.",)

_execute_batch = cygrpc.execute_batch


def free_abandoned_batches() -> None:
    """For the whole process."""
    if grpc.__version__.startswith(RELEASES):
        cygrpc.execute_batch = _execute_and_free


async def _execute_and_free(*arguments: Any) -> None:
    batch = _execute_batch(*arguments)
    ended: asyncio.Future[None] = batch.send(None)

    def free(_: object) -> None:
        ended.exception()  # Seen, even if nobody waits any more.
        # This ends its `await` as a success would, whatever the outcome was.
        with contextlib.suppress(StopIteration):
            batch.throw(StopIteration())

    ended.add_done_callback(free)
    await asyncio.shield(ended)
