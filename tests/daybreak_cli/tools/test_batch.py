"""Tests `daybreak batch` against a real gateway with scripted workers."""

import json
import os
import pty
import signal
import subprocess
import sys

import grpc
import pytest
import typer

from daybreak_cli import http
from daybreak_cli.commands.batch import batch
from daybreak_cli.tools.batch.records import PRIORITY
from daybreak_core.errors import SetupError
from tests.gateway.conftest import user
from tests.gateway.scripted import ScriptedMesh, until


def line(name, url="/v1/completions", **body):
    body = body or {"prompt": f"{name}é\u2028", "echo": True, "max_tokens": 2}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Files:
    def __init__(self, folder, url):
        self.requests, self.out, self.url = folder / "in.jsonl", folder / "out.jsonl", url
        self.command = [
            sys.executable,
            "-m",
            "daybreak_cli",
            "batch",
            self.requests,
            "--out",
            self.out,
            "--url",
            url,
        ]

    def write(self, *lines):
        self.requests.write_text("".join(f"{each}\n" for each in lines), "utf-8")

    def run(self):
        try:
            batch(self.requests, self.out, url=self.url)
            self.status = 0
        except typer.Exit as ending:
            self.status = ending.exit_code
        return self.results()

    def results(self):
        return [json.loads(each) for each in self.out.read_text().splitlines()]

    def texts(self):
        return [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in self.results()]


@pytest.fixture
def files(mesh, tmp_path):
    return Files(tmp_path, mesh.url)


def answers(names):
    return [(name, f"{name}é\u2028He") for name in names]


def test_results_have_openais_shape_and_requests_have_low_priority(mesh, files):
    files.write(line("a", "/v1/chat/completions", messages=user("Hi")), line("b", prompt="x", priority=3))
    first, second = files.run()
    assert (first["custom_id"], first["line"], first["error"], second["line"]) == ("a", 1, None, 2)
    assert (first["response"]["status_code"], first["response"]["request_id"][:8]) == (200, "chatcmpl")
    assert first["response"]["body"]["choices"][0]["message"]["content"] == "Hello there"
    assert {request.sequence.priority for request in mesh.script.requests("decode")} == {PRIORITY, 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(files, encoding, newline):
    text = "\ufeff" * (encoding == "utf-16-be") + newline.join(
        ["", line("a"), " ", "", f"\ufeff{line('b')} "]
    )
    files.requests.write_bytes(text.encode(encoding))
    assert [result["line"] for result in files.run()] == [2, 5]
    assert files.texts() == answers("ab")


def test_each_broken_line_gets_an_error_and_is_tried_again_once_mended(mesh, files, capsys):
    broken = {
        line("cut")[:-9]: "not JSON",
        "[1]": "not a JSON object",
        "[" * 100_000: "nested too deeply",
        '{"url": "/v1/completions"}': "`custom_id` is missing",
        line("a"): "Line 1 has the same",
        line("c", "/v1/embeddings"): "`url`",
        line("d").replace("POST", "GET"): "`method`",
        '{"custom_id": "e", "url": "/v1/completions"}': "`body`",
        line("f", stream=True): "`stream`",
        line("g", prompt="x", n=0): "`n` is 0",
    }
    files.write(line("a"), *broken, line("b"))
    results = files.run()
    assert [result["line"] for result in results] == list(range(1, 13))
    for result, cause in zip(results[1:-1], broken.values(), strict=True):
        assert cause in result["error"]["message"]
    assert results[-2]["response"]["status_code"] == 400
    report = capsys.readouterr().err
    assert "Line 2: It is not JSON" in report and "2 answered, 10 failed" in report

    files.write(line("b"), line("g"), line("a"))
    assert [result["line"] for result in files.run()] == [1, 2, 3]
    assert (files.texts(), len(mesh.script.requests("prefill"))) == (answers("bga"), 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n\n", "is empty"),
        (json.dumps([json.loads(line("a"))], indent=1).encode(), "Line 1: It is not JSON"),
        (line("é").encode("cp1252", "ignore"), "Save it as UTF-8"),
        (line("a", prompt="x").encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_file_that_is_no_batch_is_explained(files, data, cause):
    files.requests.write_bytes(data)
    with pytest.raises(SetupError, match=cause):
        files.run()
    assert not files.out.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_that_is_cut_inside_a_character_loses_only_that_line(files, encoding):
    files.requests.write_bytes(f"{line('a')}\n{{é".encode(encoding)[:-1])
    good, cut = files.run()
    assert (good["error"], cut["line"], "cut short" in cut["error"]["message"]) == (None, 2, True)


def test_no_other_file_is_overwritten(files):
    files.write(line("a"))
    files.run()
    ours = files.out.read_text()
    files.write(line("a", prompt="changed"))
    for text, cause in [
        ("My notes", "not a batch's result"),
        (ours, "a request that the input does not have"),
        (ours.replace("_v1_", "_v2_"), "another program or release"),
    ]:
        files.out.write_text(text)
        with pytest.raises(SetupError, match=cause):
            files.run()
        assert files.out.read_text() == text
    for out, cause in [
        (files.requests, "is the input file"),
        (files.requests.parent, "not a plain file"),
        (files.requests.parent / "absent" / "out", "Cannot write"),
    ]:
        files.out = out
        with pytest.raises(SetupError, match=cause):
            files.run()


def test_it_continues_from_an_output_that_is_cut_anywhere(mesh, files):
    files.write(*map(line, "abc"))
    files.run()
    whole = files.out.read_bytes()
    first = whole.index(b"\n")
    for length, kept in [(0, 0), (5, 0), (first - 1, 0), (first, 1), (first + 40, 1), (len(whole), 3)]:
        files.out.write_bytes(whole[:length] + b"\0" * (length % 2))
        mesh.script.calls.clear()
        files.run()
        assert (files.texts(), len(mesh.script.requests("prefill"))) == (answers("abc"), 3 - kept)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_ended_loses_and_doubles_nothing(mesh, files, ending):
    files.write(line("long", prompt="x", max_tokens=6), *map(line, "abcdefgh"))
    mesh.script.hangs["decode"] = 4
    master, terminal = pty.openpty()
    with subprocess.Popen(files.command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            shown = b""
            while b"8/9" not in shown:
                shown += os.read(master, 4096)
            with pytest.raises(SetupError, match="Another batch"):
                files.run()
        finally:
            process.send_signal(ending)
    os.close(master), os.close(terminal)
    assert process.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[ending]
    until(lambda: not mesh.open_calls())
    mesh.script.hangs.clear()
    files.run()
    assert (files.texts(), len(mesh.script.requests("prefill"))) == (
        [("long", "Hello "), *answers("abcdefgh")],
        10,
    )
    assert {path.name for path in files.out.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_a_full_queue_is_waited_for(folder, shared_redis, tmp_path):
    with ScriptedMesh(folder, shared_redis, max_queued_requests=1) as mesh:
        mesh.add("decode", max_num_seqs=1)
        mesh.script.progress = [0]  # Each reply takes a moment.
        files = Files(tmp_path, mesh.url)
        files.write(*map(line, "abcd"))
        files.run()
        assert files.texts() == answers("abcd")
        assert mesh.metric("refusals_total") > 0


def test_an_outage_is_waited_out_for_a_time_and_then_costs_no_line(mesh, files, monkeypatch):
    async def flaky(client, path, *arguments, **options):
        if path == "/v1/completions" and next(outages, False):
            raise http.ServerError("Cannot reach Daybreak")
        return await call(client, path, *arguments, **options)

    call = http.HttpClient.call
    monkeypatch.setattr(http.HttpClient, "call", flaky)
    monkeypatch.setattr(http, "RETRY_INTERVAL_SECONDS", 0.01)
    files.write(line("a"))
    outages = iter([True] * 3)
    files.run()
    monkeypatch.setattr(http, "MAX_OUTAGE_SECONDS", 0)
    files.write(line("a"), line("b"))
    outages = iter([True] * 3)
    with pytest.raises(SetupError, match="Cannot reach"):
        files.run()
    assert files.texts() == answers("a")


@pytest.mark.parametrize(("good", "bad", "status"), [("ab", "", 0), ("a", "b", 3), ("", "ab", 1)])
def test_the_exit_status_says_how_many_records_failed(files, good, bad, status):
    files.write(*map(line, good), *(line(name, prompt="x", n=0) for name in bad))
    for _ in ("a first run", "and one that continues it"):
        assert (len(files.run()), files.status) == (2, status)


def test_records_with_their_text_in_the_wrong_column_are_not_answered(mesh, files):
    messages = [{"role": "user", "text": "Why?"}]
    files.write(*(line(name, "/v1/chat/completions", messages=messages) for name in "ab"))
    responses = [result["response"] for result in files.run()]
    assert [response["status_code"] for response in responses] == [400, 400]
    assert {response["body"]["error"]["param"] for response in responses} == {"messages[0].content"}
    assert files.status == 1 and not mesh.script.calls


def test_a_new_output_is_private_and_another_keeps_its_mode(files):
    files.write(line("a"))
    subprocess.run(files.command, umask=0o022, check=True)
    assert files.out.stat().st_mode & 0o777 == 0o600
    files.out.chmod(0o640)
    files.run()
    assert files.out.stat().st_mode & 0o777 == 0o640


def test_a_workers_fault_is_that_lines_result(mesh, files):
    mesh.script.faults["decode"] = [(0, grpc.StatusCode.INTERNAL)]
    files.write(line("a"))
    assert files.run()[0]["response"]["status_code"] == 500
    files.run()
    assert files.texts() == answers("a")
