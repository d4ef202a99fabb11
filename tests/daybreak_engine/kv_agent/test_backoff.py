"""Tests the pauses of KV loads, on a clock and scheduler statistics that the test advances."""

from types import SimpleNamespace

import pytest

from daybreak_engine.kv_agent import backoff
from daybreak_engine.kv_agent.backoff import (
    CHECK_BYTES,
    MAX_PAUSE_PER_BYTE,
    MIN_PAUSE_SECONDS,
    NORMAL_WAIT_PER_RUN,
    PAUSE_PER_WAIT,
    STALE_SECONDS,
    Backoff,
)


@pytest.mark.parametrize(
    ("ran", "waited", "pause"),
    [
        (0.001, 0, 0),
        (0.001, 0.0009 * NORMAL_WAIT_PER_RUN, 0),
        (0.01, 0.01 * NORMAL_WAIT_PER_RUN + 0.0002, 0.0002 * PAUSE_PER_WAIT),
        (0, 0.4 * MIN_PAUSE_SECONDS / PAUSE_PER_WAIT, 0),
        (1, 1, MAX_PAUSE_PER_BYTE * CHECK_BYTES),
        (1, None, 0),  # The system has no statistics.
    ],
)
async def test_a_load_pauses_by_its_wait_for_a_core_within_limits(monkeypatch, tmp_path, ran, waited, pause):
    pauses, stat, subject = [], tmp_path / "schedstat", Backoff()

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(backoff, "SCHEDSTAT", stat)
    monkeypatch.setattr(backoff, "asyncio", SimpleNamespace(sleep=sleep))
    # The host is quiet before the fourth check. That one, like the first, only takes a baseline.
    clock = SimpleNamespace(
        monotonic=lambda: sum(pauses) + 2 * STALE_SECONDS * (checks == 4), thread_time=lambda: checks * ran
    )
    monkeypatch.setattr(backoff, "time", clock)
    for checks in (1, 2, 3, 4):
        if waited is not None:
            stat.write_text(f"0 {round(1e9 * checks * waited)} 0\n")
        assert not await subject.after(CHECK_BYTES // 2)
        assert await subject.after(CHECK_BYTES // 2) == pytest.approx(pause * (checks in (2, 3)), abs=1e-7)
    assert pauses == pytest.approx([pause] * 2 if pause else [], abs=1e-7)


@pytest.mark.skipif(not backoff.SCHEDSTAT.exists(), reason="needs schedstat")
def test_the_kernels_statistics_can_be_read():
    subject = Backoff()
    assert subject._excess_wait() == 0 < subject._ran
    assert 0 <= subject._excess_wait() <= subject._waited
