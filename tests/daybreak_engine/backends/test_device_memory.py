"""Tests `Accelerator`'s copies on the simulated device, and that the simulation shows what it must."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from daybreak_engine.accelerator import Accelerator
from tests.daybreak_engine.backends.device_memory import DEVICE, deferring
from tests.daybreak_engine.backends.triton.cuda_stand_in import cuda


@pytest.fixture
def accelerator():
    runtime = cuda()
    with deferring(runtime.streams):
        yield Accelerator(DEVICE, runtime)


WAITS = {
    "item": lambda x, _: x.sum().item(),
    "bool": lambda x, _: bool(x.any()),
    "int": lambda x, _: int(x[0]),
    "equal": lambda x, _: torch.equal(x, x),
    "cpu": lambda x, _: x.cpu(),
    "to the host": lambda x, _: x.to("cpu"),
    "tolist": lambda x, _: x.tolist(),
    "nonzero": lambda x, _: x.nonzero(),
    "unique": lambda x, _: x.unique(),
    "boolean mask": lambda x, _: x[x > 0],
    "list of indices": lambda x, _: x[[0, 2]],
    "tensor": lambda x, _: torch.tensor([1, 2], device=x.device),
    "new_tensor": lambda x, _: x.new_tensor([1, 2]),
    "to the device": lambda x, _: torch.ones(3).to(x.device),
    "pageable upload": lambda x, _: x.copy_(torch.ones_like(x, device="cpu"), non_blocking=True),
    "pageable download": lambda x, _: torch.empty(3, dtype=x.dtype).copy_(x, non_blocking=True),
    "blocking download": lambda x, device: device.pinned([3], x.dtype).copy_(x),
    "stream": lambda _, device: device.synchronize(),
    "event": lambda _, device: device.record().synchronize(),
}


@pytest.mark.parametrize("kind", WAITS)
def test_every_kind_of_wait_is_counted(accelerator, kind):
    x = accelerator.upload(np.arange(3)) * 2 + torch.ones(3, dtype=torch.int64, device=DEVICE)
    assert accelerator.runtime.streams.waits == []
    WAITS[kind](x, accelerator)
    assert len(accelerator.runtime.streams.waits) == 1


def test_host_and_device_tensors_do_not_mix(accelerator):
    x = accelerator.upload(np.arange(3))
    with pytest.raises(AssertionError, match="host tensor"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="NumPy"):
        x.numpy()


def test_several_steps_in_flight_keep_their_own_inputs_and_results(accelerator):
    array, buffer, downloads = np.zeros(4, np.int32), torch.empty(4, dtype=torch.int32, device=DEVICE), []
    for step in range(3):
        array[:] = step
        downloads.append(accelerator.download(accelerator.upload(array, buffer).mul_(10), buffer[::2]))
    assert not downloads[0].event.query()
    assert [[part.tolist() for part in each.result()] for each in downloads] == [
        [[value] * 4, [value] * 2] for value in (0, 10, 20)
    ]
    streams = accelerator.runtime.streams
    assert [(wait.cause, wait.is_ahead) for wait in streams.waits] == [("event", n < 2) for n in range(3)]
    assert streams.downloaded_bytes == 3 * 6 * 4


def test_a_staging_buffer_that_is_touched_too_early_gives_a_wrong_result(accelerator):
    staged, fetched = accelerator.pinned([1], torch.int32).fill_(1), accelerator.pinned([1], torch.int32)
    fetched.copy_(staged.to(DEVICE, non_blocking=True), non_blocking=True)
    assert fetched.item() != 1
    staged.fill_(2)
    accelerator.synchronize()
    assert fetched.item() == 2


@pytest.mark.parametrize("is_ordered", [True, False])
def test_the_copy_stream_sees_a_step_only_after_its_event(accelerator, is_ordered):
    page = torch.zeros(4, device=DEVICE)
    accelerator.synchronize()
    page += 1
    step = accelerator.record()

    def read():
        if is_ordered:
            step.synchronize()
        with accelerator.copying():
            download = accelerator.download(page)
        return download.result()[0].tolist()

    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(read).result() == [int(is_ordered)] * 4
