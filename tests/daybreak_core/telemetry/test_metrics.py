"""Tests the metric families that are built from a service's status."""

from daybreak.v1.admin_pb2 import StatusDetails, StatusResponse
from daybreak_core.telemetry.metrics import duration_histogram, exposition, series_of, to_durations
from testkit.metrics import metric


def test_a_member_that_does_not_answer_is_not_ready():
    status = StatusResponse(id="decode-1", role="decode", state="unreachable")
    assert metric(exposition(series_of(status)).decode(), "ready", member="decode-1") == 0


def test_the_histograms_of_two_members_are_cumulative_and_share_one_family():
    durations = duration_histogram()
    for seconds in (0.005, 0.3, 1000):
        durations.observe(seconds)
    details = StatusDetails(queue_time=to_durations(durations))
    statuses = [StatusResponse(id=name, role="decode", details=details) for name in "ab"]
    text = exposition(family for status in statuses for family in series_of(status)).decode()
    name, bounds = "request_queue_time_seconds", ("0.005", "0.25", "0.5", "600.0", "+Inf")
    assert [metric(text, f"{name}_bucket", member="a", le=bound) for bound in bounds] == [1, 1, 2, 2, 3]
    assert (metric(text, f"{name}_count"), metric(text, f"{name}_sum", member="b")) == (6, 1000.305)
    assert text.count(f"# TYPE daybreak_{name} ") == 1
