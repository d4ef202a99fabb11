"""Tests that an interrupt ends its own block, and swallows no other cancellation."""

import asyncio

import pytest

from gateway.interrupt import Interrupt


async def start(*interrupts):
    """Return a task that waits inside the scopes of `interrupts`, the first one outermost."""

    async def wait(rest):
        if not rest:
            await asyncio.Event().wait()
        async with rest[0].scope():
            await wait(rest[1:])

    task = asyncio.create_task(wait(interrupts))
    await asyncio.sleep(0)
    return task


async def test_firing_twice_raises_once():
    task = await start(interrupt := Interrupt(KeyError))
    interrupt.fire(), interrupt.fire()
    with pytest.raises(KeyError):
        await task
    assert interrupt.is_idle and not task.cancelling()


async def test_a_cancellation_at_the_same_time_wins():
    task = await start(interrupt := Interrupt(KeyError))
    interrupt.fire(), task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_the_outer_of_two_interrupts_wins():
    task = await start(outer := Interrupt(KeyError), inner := Interrupt(ValueError))
    inner.fire(), outer.fire()
    with pytest.raises(KeyError):
        await task


async def test_a_block_that_ends_first_is_not_interrupted_later():
    interrupt = Interrupt(KeyError)
    async with interrupt.scope():
        interrupt.fire()
    async with interrupt.scope():
        await asyncio.sleep(0.002)
    assert not asyncio.current_task().cancelling()
