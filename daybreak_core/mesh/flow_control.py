"""Defines the flow control of the stream from a worker to a gateway.

gRPC buffers megabytes, which is many seconds of tokens, and hands them over one message at a time. A gateway
that is slower than its worker would write each token to its socket alone, and fall ever further behind. So
the gateway acknowledges the outputs that it has handled, and the worker stops writing while too many are
unacknowledged. The steps that end meanwhile share one message, and each reply's tokens in it share one write.
"""

from daybreak.v1.worker_stream_pb2 import WorkerMessage

# This is about 50 ms of a gateway's work. It also covers 25,000 tokens a second over a round trip of 100 ms.
MAX_UNACKNOWLEDGED_OUTPUTS = 4096
OUTPUTS_PER_ACKNOWLEDGEMENT = MAX_UNACKNOWLEDGED_OUTPUTS // 4


def count_outputs(message: WorkerMessage) -> int:
    """Return the number of plain tokens and events in a worker's message."""
    return sum(len(batch.numbers) + len(batch.events) for batch in message.batches)
