"""Makes golden values with an independent implementation, and lists the schemes to compare with them."""

from daybreak_cli.tools.verify.model.checks import make_checkpoint_reader, make_reference
from daybreak_cli.tools.verify.model.golden import read_golden
from daybreak_core.architectures.registry import FAMILIES, open_model
from daybreak_core.hub.source import fetch_weights
from daybreak_core.settings import Settings
from quant.checkpoint import Checkpoint
from testkit.checkpoints import write_checkpoint
from testkit.golden.kimi import write_kimi_golden

# The families that have a reference implementation other than Daybreak's own.
INDEPENDENT = [family for family in FAMILIES if family != "kimi_k3"]
SCHEMES = {
    "float32": {"quantization": "none", "dtype": "float32"},
    "bfloat16": {"quantization": "none", "dtype": "bfloat16"},
    "w8a8": {"quantization": "w8a8"},
    "w4a16": {"quantization": "w4a16"},
    "w4a8": {"quantization": "w4a8", "kv_cache_dtype": "int8"},
}


def reference_of(name):
    """Return the golden values of a model, given its folder or hub name."""
    model = open_model(settings := Settings(str(name), threads=1))
    sources = make_checkpoint_reader(model, Checkpoint(fetch_weights(settings.model)))
    return make_reference(settings, model, sources, None)


def tiny_reference(family, root, seed=0):
    """Write a family's random checkpoint, and return its folder and its golden values."""
    folder = write_checkpoint(family, root / f"{family}-{seed}", seed)
    if family == "kimi_k31":
        return folder, read_golden(write_kimi_golden(folder, root / f"kimi-{seed}.safetensors"))
    return folder, reference_of(folder)
