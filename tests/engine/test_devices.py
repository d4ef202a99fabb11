"""A device that cannot be had is refused with its cause, and never swapped for the CPU."""

import sys
import warnings

import pytest
import torch

from engine.backends import open_backend
from mesh.errors import SetupError
from mesh.settings import Settings


@pytest.fixture(autouse=True)
def cuda_build(monkeypatch):
    """A CUDA build of torch on a host with no GPU, whatever this one is."""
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
def test_a_back_end_of_another_device(backend, device):
    assert f"{backend} back end cannot run on --device {device}" in refusal(backend=backend, device=device)


def test_auto_is_the_cpu_and_says_so_beside_an_accelerator(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("engine.backends.ACCELERATOR_NODES", [tmp_path])
    caplog.set_level("INFO")
    assert [open_backend(Settings(device=device)).name for device in ("auto", "cpu")] == ["cpu", "cpu"]
    assert caplog.text.count("give --device cuda or npu") == 1
