from daybreak.v1.admin_pb2 import StatusResponse
from daybreak_core.telemetry.metrics import exposition, series_of
from testkit.metrics import metric


def test_a_member_that_does_not_answer_is_not_ready():
    status = StatusResponse(id="decode-1", role="decode", state="unreachable")
    assert metric(exposition(series_of(status)).decode(), "ready", member="decode-1") == 0
