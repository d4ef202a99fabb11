"""An unavailable device is rejected with the cause, and only `auto` falls back to the CPU."""

import sys
import warnings

import pytest
import torch

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.auto_device import resolve_device
from daybreak_engine.backends import open_backend
from daybreak_engine.distributed.rendezvous import claim_device


@pytest.fixture(autouse=True)
def cuda_build(monkeypatch):
    """Simulate a CUDA build of torch on a host with no GPU."""
    for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def refusal(**settings):
    with pytest.raises(SetupError) as error:
        open_backend(Settings(**settings))
    return str(error.value)


@pytest.mark.parametrize(
    "settings",
    [{"device": "cuda"}, {"backend": "triton"}, {"device": "cuda", "backend": "reference"}],
    ids=str,
)
def test_no_gpu(settings):
    assert "no GPU or no NVIDIA driver. Check that `nvidia-smi`" in refusal(**settings)


def test_the_cpu_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA. Install the CUDA build" in refusal(device="cuda")


def test_the_drivers_own_complaint(monkeypatch):
    complaint = "CUDA initialization: the driver is too old (found version 11040)"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(complaint, stacklevel=1))
    assert complaint in refusal(device="cuda")


def test_a_hidden_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in refusal(device="cuda")


@pytest.mark.parametrize(("capability", "cause"), [((7, 5), "capability 7.5"), ((9, 0), "Triton is not")])
def test_an_old_gpu_or_no_triton(monkeypatch, capability, cause):
    answers = {"is_available": True, "current_device": 0, "get_device_name": "GPU"}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert cause in refusal(device="cuda")


def test_the_interpreter_does_not_pass_for_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "on the CPU, not on --device cuda. Unset it" in refusal(device="cuda")


@pytest.mark.parametrize(("backend", "device"), [("cpu", "cuda"), ("triton", "cpu"), ("ascend", "cuda")])
def test_a_backend_of_another_device(backend, device):
    assert f"{backend} backend cannot run on --device {device}" in refusal(backend=backend, device=device)


@pytest.fixture
def gpu_driver(monkeypatch, tmp_path):
    monkeypatch.setattr("daybreak_engine.auto_device.DEVICE_FILES", {"cuda": [tmp_path]})


# The probe's child process, with the reference backend on the CPU standing in for a GPU's backend.
STAND_IN = """
import os, time, torch, daybreak_engine.backends, daybreak_engine.probe.device
daybreak_engine.backends.open_triton = lambda: {}
daybreak_engine.probe.device.main()
"""


@pytest.mark.parametrize(
    ("opening", "device", "warning"),
    [
        ("daybreak_engine.backends.Backend(torch.device('cpu'))", "cuda", ""),
        ("os._exit(9)", "cpu", "ended with status 9"),
    ],
)
def test_a_command_picks_the_accelerator_if_its_probe_passes(
    gpu_driver, monkeypatch, caplog, opening, device, warning
):
    monkeypatch.setattr(
        "daybreak_engine.auto_device.PROBE_COMMAND", [sys.executable, "-c", STAND_IN.format(opening)]
    )
    assert resolve_device(Settings()).device == device
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_auto_falls_back_to_the_cpu_and_says_why(gpu_driver, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (open_backend(Settings()).name, resolve_device(Settings()).device) == ("cpu", "cpu")
    assert caplog.text.count("failed its probe. Cannot use --device cuda: torch") == 2


@pytest.mark.parametrize("joining", [{"role": "decode"}, {"nnodes": 2}])
def test_a_worker_that_joins_others_does_not_fall_back_to_the_cpu(gpu_driver, monkeypatch, joining):
    monkeypatch.setattr("daybreak_engine.auto_device.PROBE_COMMAND", ["false"])
    with pytest.raises(SetupError, match=r"cuda failed its probe.*--device cpu"):
        resolve_device(Settings(**joining))
    assert resolve_device(Settings(device="cpu", **joining)).device == "cpu"


def test_auto_probes_nothing_for_a_gateway_or_with_an_option_of_the_cpus(gpu_driver, monkeypatch, tmp_path):
    monkeypatch.setattr("daybreak_engine.auto_device.PROBE_COMMAND", ["true"])
    cases = [{}, {"role": "gateway"}, {"latent_pool_dir": tmp_path}, {"instruction_set": "portable"}]
    assert [resolve_device(Settings(**case)).device for case in cases] == ["cuda", "auto", "cpu", "cpu"]


def test_a_device_that_hangs_does_not_hang_the_start(gpu_driver, monkeypatch, caplog):
    monkeypatch.setattr("daybreak_engine.auto_device.PROBE_COMMAND", ["sleep", "100"])
    monkeypatch.setattr("daybreak_engine.auto_device.PROBE_TIMEOUT_SECONDS", 0.1)
    assert resolve_device(Settings()).device == "cpu" and "did not answer" in caplog.text


@pytest.mark.parametrize(
    ("probe", "settings", "workers"),
    [("true", {}, 0), ("true", {"prefill": 1}, 1), ("true", {"route": "split"}, 1), ("false", {}, 1)],
)
def test_auto_splits_an_accelerator_only_if_asked(gpu_driver, monkeypatch, probe, settings, workers):
    monkeypatch.setattr("daybreak_engine.auto_device.PROBE_COMMAND", [probe])
    assert resolve_device(Settings(**settings)).prefill_workers == workers


def test_more_ranks_than_gpus_are_pointed_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SetupError, match="--device cpu"):
        claim_device(Settings(device="cuda", tensor_parallel_size=2), range(2), 0)


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"device": "cpu"}, (64, 512)),
        ({"device": "cuda"}, (256, 2048)),
        ({"device": "npu", "max_num_seqs": 8}, (8, 2048)),
        ({"device": "npu", "max_num_batched_tokens": 512}, (256, 512)),
    ],
)
def test_the_batch_limits_default_by_device(options, limits):
    assert Settings(**options).batch_limits == limits
