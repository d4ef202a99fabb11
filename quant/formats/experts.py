"""Splits fused expert tensors into one entry per expert, and resolves alternative names of weights."""

import re
from functools import partial

from torch import Tensor

from quant.formats.contents import CheckpointListing, WeightEntry

# Patterns of tensors of [experts, outputs, inputs], with the matrices that each stacks along `outputs`.
FUSED_EXPERTS = {
    r"(.*\.)(?:experts\.gate_up_proj|input_linear\.weight)": ("gate_proj", "up_proj"),
    r"(.*\.)(?:experts\.down_proj|output_linear\.weight)": ("down_proj",),
}
# Maps part of a name that a model asks for to what a checkpoint may have in its place.
ALTERNATIVE_NAMES = {
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".router.layer.": ".router.",
    "model.": "model.language_model.",
}


def split_fused_experts(contents: CheckpointListing) -> None:
    """Replace each fused 3-D MoE tensor in the list of weights with one entry per expert and projection.

    Also renames entries to the names that the model loads, such as `gate_proj` to `w1`.
    """
    entries = contents.entries

    def read(name: str, expert: int, first: int, rows: int) -> Tensor:
        return contents.checkpoint.read(name, expert)[first : first + rows]

    for name, entry in [(name, entry) for name, entry in entries.items() if len(entry.shape) == 3]:
        for pattern, parts in FUSED_EXPERTS.items():
            if (match := re.fullmatch(pattern, name)) and entry.shape[1] % len(parts) == 0:
                experts, outputs, inputs = entries.pop(name).shape
                rows = outputs // len(parts)
                for expert in range(experts):
                    for place, part in enumerate(parts):
                        if (own := f"{match[1]}experts.{expert}.{part}.weight") in entries:
                            raise contents.error(own, f"is stored a second time, in {name}")
                        reader = partial(read, name, expert, place * rows, rows)
                        entries[own] = WeightEntry((rows, inputs), entry.dtype, reader)

    for name in [name for name in contents.wanted if name not in entries]:
        for ours, theirs in ALTERNATIVE_NAMES.items():
            if ours in name and (other := name.replace(ours, theirs)) in entries:
                entries[name] = entries.pop(other)
