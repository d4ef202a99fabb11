"""Writes and reads checkpoints with the libraries that define their formats.

    libraries.py JOBS.json

It runs in an environment of its own, and imports nothing from Daybreak. A job is [function, source folder,
result folder, options]. Each leaves `logits.safetensors` in its result folder: the library's own float32
logits for the quantized model.
"""

import importlib.machinery
import json
import shutil
import sys
import traceback
import types
from pathlib import Path

import torch
import transformers
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from safetensors.torch import save_file

TOKENS = torch.tensor([list(b"Rivers carry water, and what the water has worn away, to the sea.")])
SAMPLES = torch.randint(256, (8, 64), generator=torch.Generator().manual_seed(0))


def load(folder, **options):
    is_visual = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if is_visual else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"], report
    return model


def note(model, out):
    save_file({"tokens": TOKENS[0], "logits": model(TOKENS).logits[0].float()}, out / "logits.safetensors")


def projections(model):
    return [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and n != "lm_head"]


def replace_weights(source, out, model, config):
    shutil.copytree(source, out)
    save_file({n: x.contiguous() for n, x in model.state_dict().items()}, out / "model.safetensors")
    values = json.loads((source / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(values | {"quantization_config": config}))


def without_init(package):
    """Register a package without running its `__init__`.

    These packages fail to import beside this transformers, but their packing code needs only torch.
    """
    module = sys.modules[package] = types.ModuleType(package)
    root, *rest = package.split(".")
    module.__path__ = [
        str(Path(importlib.machinery.PathFinder.find_spec(root).origin).parent.joinpath(*rest))
    ]


def read(source, out):
    """Load a quantized checkpoint with transformers, and save its logits.

    transformers ignores a `transform_config`, so compressed-tensors applies the run-time rotations.
    """
    values = json.loads((source / "config.json").read_text())
    config = values["quantization_config"]
    if config.get("config_groups", {}).get("group_0", {}).pop("not_loadable_by_transformers", None):
        try:
            load(source)
        except ValueError:
            source = shutil.copytree(source, source.with_suffix(".loadable"))
            (source / "config.json").write_text(json.dumps(values))
        else:
            raise AssertionError("transformers loads a checkpoint that it must refuse")
    if (
        config.get("format") == "int-quantized"
        and "num_experts_per_tok" in (source / "config.json").read_text()
    ):
        # transformers reads quantized experts only if they are packed. This patches it for the whole process.
        with load_quantizable_moe():
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    else:
        model = load(source)
    if transforms := config.get("transform_config"):
        from compressed_tensors.transform import TransformConfig, apply_transform_config

        for group in transforms["config_groups"].values():
            group["apply"] = [place for place in group["apply"] if place["location"] == "input"]
        model(TOKENS)  # This expands the weights.
        apply_transform_config(model, TransformConfig(**transforms))
    out.mkdir(exist_ok=True)
    note(model, out)


def llm_compressor(source, out, weights, inputs=None, rotation=None, calibrated=False, is_read=True):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import QuIPModifier

    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    recipe = [
        (GPTQModifier if calibrated else QuantizationModifier)(config_groups=groups, ignore=["lm_head"])
    ]
    if rotation:
        recipe.insert(
            0, QuIPModifier(rotations=["v"], transform_type="hadamard", transform_block_size=rotation)
        )
    batches = [{"input_ids": row[None], "attention_mask": torch.ones_like(row[None])} for row in SAMPLES]
    needs_data = calibrated or (inputs and not inputs["dynamic"])
    data = {"dataset": torch.utils.data.DataLoader(batches, batch_size=None)} if needs_data else {}
    model = load(source)
    oneshot(model=model, recipe=recipe, **data)
    if not is_read:
        out.mkdir()
        note(model, out)
    model.save_pretrained(out, save_compressed=True)
    shutil.copy(source / "tokenizer.json", out)
    if is_read:
        read(out, out)


def auto_gptq(source, out, symmetric, reordered):
    for package in (
        "auto_gptq",
        "auto_gptq.nn_modules",
        "auto_gptq.nn_modules.qlinear",
        "auto_gptq.quantization",
    ):
        without_init(package)
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    torch.cuda.synchronize = lambda: None  # It calls this on the CPU too.
    model = load(source)
    solvers = {name: GPTQ(module) for name, module in projections(model)}
    for solver in solvers.values():
        solver.quantizer.configure(4, perchannel=True, sym=symmetric, mse=False)
        solver.layer.register_forward_hook(lambda _, x, y, solver=solver: solver.add_batch(x[0], y))
    model(SAMPLES)
    for name, solver in solvers.items():
        linear = solver.layer
        scales, zeros, groups = solver.fasterquant(group_size=64, actorder=reordered)
        packed = QuantLinear(
            4, 64, linear.in_features, linear.out_features, False, weight_dtype=torch.float32
        )
        packed.pack(linear, scales, zeros, groups)
        model.set_submodule(name, packed)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": symmetric, "desc_act": reordered}
    replace_weights(source, out, model, config)
    note(model, out)


def autoawq(source, out):
    for package in ("awq", "awq.modules", "awq.modules.linear", "awq.utils"):
        without_init(package)
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, expanded = load(source), load(source)
    for name, linear in projections(model):
        low, high = linear.weight.unflatten(1, (-1, 64)).aminmax(dim=-1)
        scales = ((high - low) / 13).half()
        packed = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=(1 - low / scales).round().T)
        model.set_submodule(name, packed)
        values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T
        assert (values - linear.weight).abs().max() < scales.max()
        expanded.get_submodule(name).weight.copy_(values)
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
    replace_weights(source, out, model, config)
    note(expanded, out)


def modelslim(source, out, kind):
    """Write a checkpoint with ModelSlim's own quantized layers and saver."""
    from msmodelslim import ir
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.ir.qal import QDType, QParam, QStorage
    from msmodelslim.model import IModel

    class Adapter(IModel):
        model_type, model_path, trust_remote_code = "qwen2", source, False

    layer, input_scheme = {
        "W8A8": (ir.W8A8StaticFakeQuantLinear, ir.int8_per_tensor_asym),
        "W8A8_MIX": (ir.W8A8PDMixFakeQuantLinear, ir.int8_per_tensor_asym),
        "W8A8_DYNAMIC": (ir.W8A8DynamicPerChannelFakeQuantLinear, ir.int8_per_token_sym),
        "W8A16": (ir.W8A16StaticPerChannelFakeQuantLinear, None),
        "W4A8_DYNAMIC": (ir.W4A8DynamicFakeQuantLinear, ir.int8_per_token_sym),
    }[kind]
    is_int4, model = kind.startswith("W4"), load(source)
    for name, linear in projections(model):
        scales = linear.weight.abs().amax(1) / (7 if is_int4 else 127)
        scheme = ir.int4_per_channel_sym if is_int4 else ir.int8_per_channel_sym
        inputs = QParam(input_scheme, {"scale": torch.tensor(0.05), "offset": torch.tensor(-9.0)})
        weights = QParam(scheme, {"scale": scales, "offset": torch.zeros_like(scales)})
        codes = QStorage(
            QDType.INT4 if is_int4 else QDType.INT8, (linear.weight / scales[:, None]).round().char()
        )
        model.set_submodule(name, layer(inputs, weights, codes, linear.bias))
    out.mkdir(mode=0o750)
    note(model, out)
    saver = AscendV1Saver(model, AscendV1Config(save_directory=str(out)), Adapter())
    saver.pre_run()
    saver.post_run()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for function, source, out, options in json.loads(Path(sys.argv[1]).read_text()):
        try:
            globals()[function](Path(source), Path(out), **options)
        except Exception:  # The other jobs' tests should not fail with it.
            Path(f"{out}.error").write_text(traceback.format_exc())
