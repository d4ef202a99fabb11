"""Emptying a worker that has been asked to leave.

A reply moves as a prompt does: it is parked after its next token, and another worker pulls it.
"""

from collections.abc import Callable
from functools import partial

from engine.sequence import Stage
from worker.driver import Driver

# Replies take turns, so that each pauses for little more than its own transfer.
CONCURRENT_MOVES = 8


def shed(driver: Driver, has_heir: Callable[[], bool]) -> bool:
    """Send on what can go now, and tell whether nothing is left. With no heir, all runs on here."""
    jobs = list(driver.jobs.values())
    if jobs and has_heir():
        moves = sum(job.leaving and job.sequence.reply_length > 0 for job in jobs)
        for job in jobs:
            sequence = job.sequence
            if sequence.stage in (Stage.NEW, Stage.WAITING, Stage.LOADING):
                job.turn_away()
            elif not job.leaving and moves < CONCURRENT_MOVES:
                job.leaving = True
                moves += sequence.reply_length > 0
                driver.submit(partial(setattr, sequence, "park", True))
    return not jobs
