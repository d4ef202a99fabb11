"""Writes small random checkpoints in the published formats.

No tensor is left at 0 or 1, so a skipped norm, bias, gate or clamp changes the logits. `write_checkpoint`
picks the family's writer: `decoders`, `hybrids`, `kimi`, `qwen`, or else `plain`. `common` holds their
tokenizer. `minimal` writes the nearly free model on which benchmarks measure the host's work.
"""

from importlib import import_module
from pathlib import Path

from testkit.checkpoints import decoders, kimi
from testkit.checkpoints.common import TOKEN_ID, VOCAB_SIZE

__all__ = ["HYBRIDS", "QWEN35", "TOKEN_ID", "VOCAB_SIZE", "is_dense", "is_plain", "write_checkpoint"]

HYBRIDS = ("deepseek_v3", "deepseek_v32", "kimi_linear", "glm5_next")
QWEN35 = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
WRITERS = {"decoders": decoders.FAMILIES, "kimi": kimi.ARCHITECTURES, "hybrids": HYBRIDS, "qwen": QWEN35}


def is_plain(family):
    """Return whether the family has no writer of its own, and is written as a generic dense decoder."""
    return not any(family in families for families in WRITERS.values())


def is_dense(family):
    return is_plain(family) or family in ("llama", "qwen2", "qwen3", "idefics3", "qwen3_5", "qwen3_5_text")


def write_checkpoint(family, folder, seed=0, **options):
    """Write a family's random checkpoint and return its folder. `options` go to the family's writer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    name = next((name for name, families in WRITERS.items() if family in families), "plain")
    # Imported on demand, since most writers import transformers, which takes seconds.
    import_module(f"{__name__}.{name}").write(family, folder, seed, **options)
    return folder
