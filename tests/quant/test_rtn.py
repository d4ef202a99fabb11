import os
import subprocess
import sys

import pytest
import torch

from quant.rtn import dequantize, fake_quantize_activations, quantize, rotate
from quant.schemes import Precision, WeightFormat, format_for


@pytest.fixture
def weight():
    return torch.randn(300, 576, generator=torch.Generator().manual_seed(0))


def test_the_schemes_compute_what_their_names_say():
    assert format_for("w8a8", Precision.ANY, 1024) == WeightFormat(8, 1024, 8, rotation=128)
    assert format_for("w8a8", Precision.ANY, 576) == WeightFormat(8, 576, 8, rotation=64)
    assert format_for("w4a8", Precision.ANY, 576) == WeightFormat(4, 32, 8)
    assert format_for("w4a16", Precision.ANY, 576) == WeightFormat(4, 32, 16)
    assert format_for("w4a16", Precision.HIGH, 576) == WeightFormat(8, 576, 16, rotation=64)
    assert format_for("w8a8", Precision.FLOAT, 576) is None
    assert format_for("w4a8", Precision.ANY, 588) is None


def test_rotating_both_sides_keeps_the_product(weight):
    torch.testing.assert_close(
        rotate(weight, 64) @ rotate(weight, 64).T, weight @ weight.T, atol=1e-3, rtol=1e-5
    )


def test_the_rotation_shields_other_channels_from_an_outlier(weight):
    x = weight.clone()
    x[:, 5] = 100

    def error(rotation):
        return (rotate(fake_quantize_activations(x, WeightFormat(8, 576, 8, rotation)), rotation) - x).norm()

    assert error(64) < error(0) / 4


def test_the_4_bit_search_beats_scaling_by_the_peak(weight):
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / step).round().clamp(-8, 7) * step
    searched = quantize(weight, WeightFormat(4, 32, 8))
    assert (searched.codes.min(), searched.codes.max()) == (-8, 7)
    assert (dequantize(searched) - weight).norm() < 0.97 * (plain - groups).norm()


@pytest.mark.parametrize("format", [WeightFormat(4, 32, 8), WeightFormat(8, 64, 8, 64)])
def test_zeros_stay_zeros(format):
    assert not dequantize(quantize(torch.zeros(3, 64), format)).any()


def test_codes_do_not_depend_on_the_hosts_math_library():
    script = (
        "import hashlib, numpy, torch; from quant.rtn import quantize; from quant.schemes import *\n"
        "weight = torch.from_numpy(numpy.random.default_rng(0).normal(size=(1024, 1024)).astype('f'))\n"
        "for scheme in ('w8a8', 'w4a8'):\n"
        "    matrix = quantize(weight, format_for(scheme, Precision.ANY, 1024))\n"
        "    print(hashlib.sha256(matrix.codes.numpy().tobytes() + matrix.scales.numpy().tobytes()).digest())"
    )
    hosts = [{}, {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "default"}]
    here, there = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | host) for host in hosts
    )
    assert here == there
