"""Tests when a worker reads its runner's usage, and what waits for that."""

import numpy as np

from daybreak_engine.scheduler.step import RunnerUsage
from testkit.mesh.in_process import Gate, eventually, read, sequence, text


async def test_only_a_status_call_reads_the_expert_counts_and_a_slow_read_holds_up_nothing(mesh):
    worker, download = await mesh.start("decode"), Gate()

    def usage():
        download()
        return RunnerUsage(layers=np.array([0]), expert_tokens=np.array([[3, 1]]))

    async def shows_the_counts():
        return (await worker.status()).details.expert_tokens == [3, 1]

    worker.runner.usage = usage
    try:
        await read(worker.decode(sequence(text(10), 4)))
        assert download.calls == 0
        assert (await worker.status()).decoded_tokens == 4
        await download.reached()
        await read(worker.decode(sequence(text(10), 4)))
        assert ((await worker.status()).decoded_tokens, download.calls) == (8, 1)
    finally:
        download.open()
    await eventually(shows_the_counts)
