"""Tests `daybreak doctor` on a healthy host, and on hosts with faults."""

import platform
import re
import socket

import pytest
import torch
from typer.testing import CliRunner

from daybreak_cli.main import app
from daybreak_cli.tools.doctor import software
from daybreak_cli.tools.doctor.report import DoctorReport
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.reference import FUSIONS, OPERATORS
from testkit.mesh.processes import FREE_PORTS, daybreak


def test_a_healthy_host_passes_in_every_operator_and_scheme():
    result = daybreak("doctor", *FREE_PORTS)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = re.findall(r"^  (\w+) +(\w*).*\de[-+]\d\d +\d+\.\d+ ms +ok$", result.stdout, re.MULTILINE)
    assert {operator for operator, _ in rows} == {*OPERATORS, *FUSIONS, "pools", "capture_graph"}
    assert {first for operator, first in rows if operator == "fused_experts"} == {
        "none",
        "w8a8",
        "w4a16",
        "w4a8",
    }
    assert re.search(r"ok +Redis +\d+\.\d+.*privately", result.stdout)
    assert re.search(r"\n\d+ passed, 0 failed", result.stdout)


def doctor(*arguments, **variables):
    result = CliRunner().invoke(app, ["doctor", *map(str, (*FREE_PORTS, *arguments))], env=variables)
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result.exit_code, result.stdout


@pytest.fixture
def one_operator(monkeypatch):
    """Limit the operator checks to `add`, to keep a test fast."""
    from daybreak_cli.tools.doctor.operators import CASES

    monkeypatch.setattr(
        "daybreak_cli.tools.doctor.operators.CASES", [case for case in CASES if case.operator == "add"]
    )


def test_all_faults_are_reported_together_without_the_redis_password(redis_url, one_operator, monkeypatch):
    monkeypatch.setattr(CpuBackend, "add", lambda self, x, y, factor: x + y)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        wrong = re.sub("//:.*@", "//:hunter2@", redis_url)
        status, report = doctor("--grpc-port", taken.getsockname()[1], DAYBREAK_REDIS=wrong)
    assert status == 1
    assert re.search(r"FAIL +Redis .*another password", report)
    assert re.search(r"FAIL +--grpc-port .*in use", report)
    assert re.search(r"\n  add .*FAIL: error \S+, limit 3e-02", report)
    assert "3 failed" in report and "hunter2" not in report


def test_a_workers_config_file_is_checked_for_its_role(redis_url, one_operator, tmp_path):
    (config := tmp_path / "worker.toml").write_text(
        f'role = "decode"\nredis = "{redis_url}"\ndtype = "float16"'
    )
    status, report = doctor("--config", config)
    assert status == 0
    assert "--listen" in report and "--port" not in report and "Operators in float16" in report
    assert f"at redis://{redis_url.rpartition('@')[2]}" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_a_missing_gpu_fails_and_nothing_runs_on_the_cpu(redis_url):
    status, report = doctor("--device", "cuda", "--redis", redis_url, TRITON_INTERPRET=None)
    assert status == 1
    assert re.search(r"FAIL +backend +Cannot use --device cuda", report) and "Operators" not in report


@pytest.mark.parametrize(
    ("torch_npu", "finding"),
    [
        ("2.10.0.post4", r"ok +torch_npu +2.10.0.post4"),
        ("2.13.0", r"FAIL +torch_npu +2.13.0 is not made for torch 2.10.0.*torch-npu==2.10.0.\*"),
        (None, r"FAIL +torch_npu +not installed"),
    ],
)
def test_the_ascend_driver_cann_and_torch_npu_versions_are_reported(
    tmp_path, monkeypatch, capsys, torch_npu, finding
):
    files = {
        "driver/version.info": "ascendhal_version=7.35\nVersion=25.5.0\n",
        f"cann/{platform.machine()}-linux/ascend_toolkit_install.info": "arch=any\nversion=9.1.0\n",
        "cann/set_env.sh": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(software, "installed", {"torch": "2.10.0+cpu", "torch-npu": torch_npu}.get)
    for home in (tmp_path / "cann", ""):
        monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
        software.check_ascend(DoctorReport(), tmp_path)
    report = capsys.readouterr().out
    assert re.search(r"ok +driver +25.5.0\n +ok +CANN +9.1.0 in", report) and re.search(finding, report)
    assert f"Run `source {tmp_path}/cann/set_env.sh`" in report
