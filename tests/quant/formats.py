"""Writes other tools' quantized formats in numpy, following the formats' descriptions.

Each writer turns a float checkpoint into a quantized one and its twin: a float checkpoint with the values
that the quantized one stands for. test_libraries.py has the formats' own libraries write such files.
"""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

PROJECTIONS = r".*\.layers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight"


def words(codes, bits):
    """Pack unsigned codes into int32 along the last axis, the first in the lowest bits."""
    parts = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    return (parts << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def hadamard(size):
    return np.array([[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)])


def rounded(weight, bits, group, symmetric=True, dtype=torch.float16, groups=None):
    """Quantize a matrix. Return its signed codes, zero points, scales and dequantized values."""
    groups = np.arange(weight.shape[1]) // (group or weight.shape[1]) if groups is None else groups
    top = 2 ** (bits - 1)
    parts = [weight[:, groups == n] for n in range(groups.max() + 1)]
    low, high = (np.stack([pick(part, 1, initial=0) for part in parts], 1) for pick in (np.min, np.max))
    scales = np.maximum(high, -low) / (top - 1) if symmetric else (high - low) / (2 * top - 2)
    stored = torch.from_numpy(scales).to(dtype)
    scales = stored.float().numpy()
    zeros = (
        np.zeros_like(scales) if symmetric else np.clip(np.round(-low / scales) - top + 1, 1 - top, top - 1)
    )
    codes = np.clip(np.round(weight / scales[:, groups]) + zeros[:, groups], -top, top - 1)
    return (
        codes.astype(np.int32),
        zeros.astype(np.int32),
        stored,
        (codes - zeros[:, groups]) * scales[:, groups],
    )


def scattered_groups(name, inputs, group):
    """Return a random `g_idx`. Matrices that share an input get the same one, as in real calibration."""
    seed = sum(re.sub(r"\b([qkv]|gate|up)_proj", "", name).encode())
    return np.random.default_rng(seed).permutation(inputs) // group


def compressed_tensors(bits=4, group=64, symmetric=True, activations=None, rotation=0, dtype=torch.bfloat16):
    """Return a writer and its config. `activations` is None, "dynamic", or a static (scale, zero point)."""

    def write(name, weight):
        turn = (
            np.kron(np.eye(weight.shape[1] // rotation), hadamard(rotation) / rotation**0.5)
            if rotation
            else None
        )
        codes, zeros, scales, values = rounded(
            weight @ turn if rotation else weight, bits, group, symmetric, dtype
        )
        tensors, top = {"weight_scale": scales}, 2 ** (bits - 1)
        if activations:
            tensors["weight"] = codes.astype(np.int8)
        else:
            tensors |= {"weight_packed": words(codes + top, bits), "weight_shape": np.array(weight.shape)}
        if not symmetric:
            tensors["weight_zero_point"] = words(zeros.T + top, bits).T
        if isinstance(activations, tuple):
            tensors |= {
                "input_scale": np.float32([activations[0]]),
                "input_zero_point": np.int8([activations[1]]),
            }
        return tensors, values @ turn if rotation else values

    is_static = isinstance(activations, tuple)
    inputs = {"num_bits": 8, "type": "int", "dynamic": not is_static, "symmetric": not is_static}
    scheme = {
        "targets": ["Linear"],
        "weights": {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group},
        "input_activations": activations and inputs | {"strategy": "tensor" if is_static else "token"},
    }
    places = [{"targets": ["re:.*_proj$"], "location": where} for where in ("input", "weight_input")]
    transforms = {"v": {"type": "hadamard", "head_dim": rotation, "apply": places}} if rotation else {}
    return write, {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if activations else "pack-quantized",
        "config_groups": {"group_0": scheme},
        "transform_config": {"config_groups": transforms},
    }


def gptq(bits=4, group=64, symmetric=True, reordered=False, version="gptq"):
    def write(name, weight):
        inputs, top = weight.shape[1], 2 ** (bits - 1)
        groups = (
            scattered_groups(name, inputs, group) if reordered else np.arange(inputs) // (group or inputs)
        )
        codes, zeros, scales, values = rounded(weight, bits, group, symmetric, groups=groups)
        return {
            "qweight": words(codes + top, bits).T,
            "qzeros": words(zeros.T + top - (version == "gptq"), bits),
            "scales": scales.T,
            "g_idx": groups.astype(np.int32),
            "bias": np.zeros(len(weight), np.float16),
        }, values

    config = {"bits": bits, "group_size": group or -1, "sym": symmetric, "desc_act": reordered}
    return write, config | {"quant_method": "gptq", "checkpoint_format": version}


def awq(group=64):
    def interleaved(codes):
        return words((codes.T + 8).reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)[..., 0]

    def write(name, weight):
        codes, zeros, scales, values = rounded(weight, 4, group, symmetric=False)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, values

    return write, {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "zero_point": True,
        "version": "gemm",
    }


def fp8(block=(128, 128)):
    def write(name, weight):
        grid = [-(-side // size) for side, size in zip(weight.shape, block, strict=True)]
        scales = np.random.default_rng(len(name)).uniform(0.002, 0.008, grid).astype(np.float32)
        each = np.kron(scales, np.ones(block, np.float32))[: len(weight), : weight.shape[1]]
        codes = torch.from_numpy(weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float().numpy() * each

    return write, {"quant_method": "fp8", "weight_block_size": list(block), "activation_scheme": "dynamic"}


def modelslim(kind, static=(0.05, -9), as_bits=False):
    def write(name, weight, bias=0):
        codes, zeros, scales, values = rounded(weight, 4 if kind[1] == "4" else 8, None, dtype=torch.float32)
        tensors = {"weight": codes.astype(np.int8)}
        if kind != "W8A8":
            tensors |= {"weight_scale": scales, "weight_offset": zeros.astype(np.float32)}
        if kind in ("W8A8", "W8A8_MIX"):
            products = scales.numpy()[:, 0] * np.float32(static[0])
            tensors |= {
                "input_scale": np.float32(static[:1]),
                "input_offset": np.float32(static[1:]),
                "deq_scale": products.view(np.int32).astype(np.int64) if as_bits else products,
                "quant_bias": np.round(bias / products - codes.sum(1) * static[1]).astype(np.int32),
            }
        if kind == "W4A8_DYNAMIC":
            tensors["weight"] = (codes[0::2] & 15 | codes[1::2] << 4).astype(np.int8)
            tensors["scale_bias"] = 8 * values.sum(1, keepdims=True).astype(np.float32)
        return tensors, values

    return write, {"model_quant_type": kind, "version": "1.0.0", "group_size": 0}


def convert(source, root, format, matrices=PROJECTIONS):
    """Quantize a checkpoint, and return the quantized folder and its float twin."""
    write, config = format
    folder, twin = (shutil.copytree(source, root / name) for name in ("quantized", "twin"))
    floats, stored, kinds = load_file(source / "model.safetensors"), {}, {}
    is_modelslim = "model_quant_type" in config
    for name in [name for name in floats if re.fullmatch(matrices, name) and floats[name].shape[1] % 32 == 0]:
        module = name.removesuffix("weight")
        bias = [floats[f"{module}bias"].numpy()] if is_modelslim and f"{module}bias" in floats else []
        tensors, values = write(name, floats[name].float().numpy(), *bias)
        stored |= {module + part: torch.as_tensor(tensor).contiguous() for part, tensor in tensors.items()}
        floats[name], kinds[name] = torch.from_numpy(values).float(), config.get("model_quant_type")
    stored |= {name: tensor for name, tensor in floats.items() if name not in kinds}
    save_file(floats, twin / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / ("quant_model_weights.safetensors" if is_modelslim else "model.safetensors"))
    if is_modelslim:
        description = dict.fromkeys(stored, "FLOAT") | kinds | config
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    else:
        edit_json(folder / "config.json", lambda values: values.update(quantization_config=config))
    return folder, twin


def edit_json(path, edit):
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))
